"""Draw reports of whole steps as a chart of their time and their memory."""

import argparse
import sys

from bench import chart, panels
from bench.stored import Report

_OURS, _COMPILED, _LIGER = "cutekernels", "torch.compile (with torchao, in FP8)", "Liger-Kernel"
_LAYOUT = panels.Layout(
    "A whole training step on an {card}; shorter is better",
    (panels.Panel("milliseconds", "ms per step", "{:.0f}"), panels.PEAK),
    {_OURS: chart.OURS, _COMPILED: chart.PEER, _LIGER: "#d0d7de"},
)
# Each contender's bar, and what its workload adds to the model's name.
_PLACES = {
    "cutekernels": (_OURS, ""),
    "torch.compile": (_COMPILED, ""),
    **dict.fromkeys(("liger-triton", "liger-cutedsl"), (_LIGER, "")),
    "cutekernels-fp8": (_OURS, " in FP8"),
    **dict.fromkeys(("torchao-tensorwise", "torchao-rowwise"), (_COMPILED, " in FP8")),
}


def workloads(results: Report) -> panels.Workloads:
    """The figures of each bar's fastest contender."""
    found: panels.Workloads = {}
    for step in results["steps"]:
        if step["contender"] in _PLACES and all(each.figure in step for each in _LAYOUT.panels):
            bar, suffix = _PLACES[step["contender"]]
            sizes = {"milliseconds": float(step["milliseconds"]), "gibibytes": float(step["gibibytes"])}
            bars = found.setdefault(step["model"].replace("+lora", " with LoRA") + suffix, {})
            bars[bar] = min(bars.get(bar, sizes), sizes, key=lambda each: each["milliseconds"])
    return found


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.step.chart", description=__doc__)
    return panels.draw_reports(parser, argv, "steps", workloads, _LAYOUT)


if __name__ == "__main__":
    sys.exit(main())
