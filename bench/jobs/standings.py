"""Our speed in each job as a multiple of the best peer's, at its defaults and by hand."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from rich.table import Table

from bench import report
from bench.jobs.contenders import BY_HAND, LEAST, OURS
from cutekernels.cli.jobs.results import JobResult

_MATCHES = {  # Which of ours, and whether the peers are set up by hand.
    "÷ best at defaults": (OURS, False),
    "÷ best by hand": (OURS, True),
    '"least" ÷ best at defaults': (LEAST, False),
}


class Match(NamedTuple):
    ours: JobResult
    peer: JobResult

    @property
    def ratio(self) -> float:
        return self.ours["tokens_per_second"] / self.peer["tokens_per_second"]


Standings = dict[tuple[str, int], dict[str, Match]]  # By job and layers, and then by the match's title.


def standings(entries: list[JobResult]) -> Standings:
    found: Standings = {}
    timed = [each for each in entries if "error" not in each]
    for ours in timed:
        job = ours["job"], ours["layers"]
        peers = [e for e in timed if (e["job"], e["layers"]) == job and not e["contender"].startswith(OURS)]
        for title, (name, by_hand) in _MATCHES.items():
            rivals = [each for each in peers if each["contender"].endswith(BY_HAND) == by_hand]
            if ours["contender"] == name and rivals:
                best = max(rivals, key=lambda each: each["tokens_per_second"])
                found.setdefault(job, {})[title] = Match(ours, best)
    return found


def standings_table(found: Standings) -> Table:
    table = report.table("job", *_MATCHES)
    for (job, _), matches in found.items():
        cells = (
            f"{each.ratio:.2f} ({each.peer['contender']})" if each else "-"
            for each in map(matches.get, _MATCHES)
        )
        table.add_row(job, *cells)
    columns = ([each[title].ratio for each in found.values() if title in each] for title in _MATCHES)
    table.add_row(
        "geometric mean", *(f"{statistics.geometric_mean(each):.2f}" if each else "-" for each in columns)
    )
    return table


def defeats(found: Standings) -> Iterator[str]:
    """In speed; and for "least", in memory too."""
    for (job, _), matches in found.items():
        for match in matches.values():
            who, peaks = f"In {job}, {match.ours['contender']}", [each["gibibytes"] for each in match]
            if match.ratio < 1:
                yield f"{who} has {match.ratio:.2f} of the speed of {match.peer['contender']}"
            if match.ours["contender"] == LEAST and peaks[0] > peaks[1]:
                yield f"{who} peaks at {peaks[0]:.2f} GiB, and {match.peer['contender']} at {peaks[1]:.2f}"
