"""Draw reports of jobs as a chart of their speed and their memory."""

import argparse
import sys

from bench import chart, panels
from bench.jobs.contenders import BY_HAND, LEAST, OURS, STOCK
from bench.stored import Report

_PEERS = {  # Each has a colour at its defaults, and a darker one by hand.
    "liger": ("Liger-Kernel", "#b6e3ff", "#218bff"),
    "torch.compile": ("torch.compile", "#ffd8b5", "#e16f24"),
    "unsloth": ("Unsloth", "#ecd8ff", "#a475f9"),
}
_BARS = {
    OURS: ("cutekernels", chart.OURS),
    LEAST: ('cutekernels, memory="least"', "#6fdd8b"),
    STOCK: ("stock", chart.PEER),
}
for _name, (_title, _usual, _darker) in _PEERS.items():
    _BARS |= {_name: (_title, _usual), _name + BY_HAND: (f"{_title}, by hand", _darker)}
_BARS[f"liger-fla{BY_HAND}"] = _BARS[f"liger{BY_HAND}"]
_SPEED = panels.Panel("tokens_per_second", "tokens a second", "{:,.0f}")
_LAYOUT = panels.Layout("Fine-tuning jobs on an {card}", (_SPEED, panels.PEAK), dict(_BARS.values()))


def workloads(results: Report) -> panels.Workloads:
    """The figures of each bar's fastest contender."""
    found: panels.Workloads = {each["job"]: {} for each in results["jobs"]}
    timed = (each for each in results["jobs"] if each["contender"] in _BARS and "error" not in each)
    for entry in sorted(timed, key=lambda each: each["tokens_per_second"]):
        figures = {"tokens_per_second": entry["tokens_per_second"], "gibibytes": entry["gibibytes"]}
        found[entry["job"]][_BARS[entry["contender"]][0]] = figures
    return {job: bars for job, bars in found.items() if bars}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.jobs.chart", description=__doc__)
    return panels.draw_reports(parser, argv, "jobs", workloads, _LAYOUT)


if __name__ == "__main__":
    sys.exit(main())
