"""A run's results as tables."""

import statistics

from rich.table import Table

from bench import report
from bench.jobs.contenders import OURS, STOCK
from bench.jobs.standings import defeats, standings, standings_table
from bench.stored import Report
from cutekernels.cli.jobs.profile import KINDS, busy_time
from cutekernels.cli.jobs.results import JobResult, disagreement


def key_of(entry: JobResult) -> tuple[str, int, str]:
    return entry["job"], entry["layers"], entry["contender"]


def slower_than_stock(entries: list[JobResult]) -> list[str]:
    """A line for each job that our defaults train more slowly."""
    timed = [each for each in entries if "error" not in each]
    speeds = (
        (each["job"], each["tokens_per_second"], _stock_for(each, timed)["tokens_per_second"])
        for each in timed
        if each["contender"] == OURS
    )
    return [
        f"{OURS} is slower than stock in {job}: {ours:,.0f} against {stock:,.0f} tokens a second"
        for job, ours, stock in speeds
        if ours < stock
    ]


def _stock_for(entry: JobResult, entries: list[JobResult]) -> JobResult:
    """Or the entry itself, if stock did not run its job."""
    wanted = entry["job"], entry["layers"], STOCK
    return next((each for each in entries if key_of(each) == wanted), entry)


def _agreement(entry: JobResult, entries: list[JobResult]) -> str:
    if (stock := _stock_for(entry, entries)) is entry:
        return "-"
    return f"no: {why}" if (why := disagreement(entry, stock)) else "yes"


def _figures(entries: list[JobResult]) -> Table:
    titles = "tokens a second", "peak GiB", "first step, s", "first loss", "last loss", "agrees with stock"
    table = report.table("job", "layers", "contender", *titles)
    for entry in entries:
        table.add_row(
            *map(str, key_of(entry)),
            f"{entry['tokens_per_second']:,.0f}",
            f"{entry['gibibytes']:.2f}",
            f"{entry['first_step_seconds']:.1f}",
            f"{entry['losses'][0]:.3f}",
            f"{entry['losses'][-1]:.3f}",
            _agreement(entry, entries),
        )
    return table


def our_table(entries: list[JobResult]) -> Table:
    titles = "tokens a second", "peak GiB", "first step, s", "graphs' pool, GiB", "GPU busy in a pass"
    table = report.table("job", *titles)
    for entry in entries:
        if entry["contender"] == OURS and isinstance(profile := entry.get("profile"), dict):
            share = statistics.median(busy / whole for busy, whole in profile["passes"])
            sizes = map(
                "{:.1f}".format, (entry["gibibytes"], entry["first_step_seconds"], entry["graph_gibibytes"])
            )
            table.add_row(entry["job"], f"{entry['tokens_per_second']:,.0f}", *sizes, f"{share:.0%}")
    return table


def peak_table(entries: list[JobResult]) -> Table:
    table = report.table("job", "largest pass, tokens", "peak GiB", "tokens a second")
    for entry in entries:
        figures = f"{entry['largest_pass']:,}", f"{entry['gibibytes']:.2f}"
        table.add_row(entry["job"], *figures, f"{entry['tokens_per_second']:,.0f}")
    return table


def gpu_table(entries: list[JobResult]) -> Table:
    table = report.table("job", "contender", "GPU ms per step", "peak GiB", "tokens a second")
    for entry in entries:
        if isinstance(profile := entry.get("profile"), dict):
            figures = (
                f"{busy_time(profile):.0f}",
                f"{entry['gibibytes']:.2f}",
                f"{entry['tokens_per_second']:,.0f}",
            )
            table.add_row(entry["job"], entry["contender"], *figures)
    return table


def show(results: Report) -> None:
    console, entries = report.terminal(), results["jobs"]
    console.print(report.heading(results), _figures([e for e in entries if "error" not in e]), sep="\n")
    if found := standings(entries):
        console.print(standings_table(found), *defeats(found), sep="\n")
    profiles = report.table("GPU ms per step", "contender", "busy", *KINDS)
    for entry in entries:
        if isinstance(profile := entry.get("profile"), dict):
            times = busy_time(profile), *(profile["kinds"][kind] for kind in KINDS)
            profiles.add_row(entry["job"], entry["contender"], *(f"{each:.1f}" for each in times))
    if profiles.row_count:
        console.print(profiles)
    for entry in entries:
        if "summary" in entry:
            console.print(f"{entry['job']}, {entry['contender']}:\n{entry['summary']}\n")
    for entry in entries:
        if isinstance(entry.get("profile"), str):
            console.print(f"{entry['job']}, {entry['contender']} has no profile: {entry['profile']}")
        if "error" in entry:
            console.print(f"{entry['contender']} failed {entry['job']}: {entry['error']}")
    for line in slower_than_stock(entries):
        console.print(line)
