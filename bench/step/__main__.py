"""Time whole training steps of Hugging Face models: patched, stock, compiled and under Liger-Kernel."""

import argparse
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from functools import partial

from rich.table import Table

from bench import report, stored
from bench.step import training
from bench.step.training import CONTENDERS, MODELS
from cutekernels.cli.processes import Run, measure_apart

_FIGURES = {
    "milliseconds": ("ms per step", ".1f"),
    "gibibytes": ("peak GiB", ".1f"),
    "first_step_seconds": ("first step, s", ".1f"),
    "first_loss": ("first loss", ".3f"),
    "last_loss": ("last loss", ".3f"),
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.step", description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, help="default: all; LoRA needs PEFT")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="default: all that are installed")
    parser.add_argument("--steps", type=int, default=10, help="timed ones; default: %(default)s")
    report.declare_files(parser, "step.json")
    args = parser.parse_args(argv)
    if args.show:
        stored.use_or_exit(parser, args.show, "steps", show)
        return 0

    installed = [name for name, each in CONTENDERS.items() if importlib.util.find_spec(each.module)]
    if args.steps < 1:
        parser.error(f"--steps must be at least 1; got {args.steps}")
    if missing := set(args.only or ()) - set(installed):
        parser.error(f"--only names what is not installed: {', '.join(sorted(missing))}")
    possible = [name for name in MODELS if "rank" not in MODELS[name] or importlib.util.find_spec("peft")]
    if missing := set(args.model or ()) - set(possible):
        parser.error(f"--model {min(missing)} needs PEFT: pip install peft")
    report.check_destination(parser, args.json)
    report.check_transformers(parser)
    report.check_gpu(parser)

    results = report.describe_run(args.steps) | {"steps": []}
    results["versions"]["transformers"] = importlib.metadata.version("transformers")
    models, names = (list(dict.fromkeys(each)) for each in (args.model or possible, args.only or installed))
    for entry in _run(models, names, args.steps):
        results["steps"].append(entry)
        report.save(results, args.json)
    show(results)
    return int(any("error" in each and "cutekernels" in each["contender"] for each in results["steps"]))


def _run(models: Sequence[str], names: Sequence[str], steps: int) -> Iterator[stored.Step]:
    entries = [
        (model, name)
        for model in models
        for name in names
        if CONTENDERS[name].takes_lora or "rank" not in MODELS[model]
    ]
    warm_ups = [[partial(training.warm_up, n, model) for model, n in entries if n == name] for name in names]
    runs = [Run(training.load_libraries, partial(training.measure, n, model, steps)) for model, n in entries]
    for (model, name), found in zip(entries, measure_apart(warm_ups, runs), strict=True):
        facts = stored.Step(model=model, contender=name)
        yield facts | (stored.Step(error=found) if isinstance(found, str) else found)


def step_table(steps: list[stored.Step]) -> Table:
    table = report.table("model", "contender", *(title for title, _ in _FIGURES.values()))
    for entry in steps:
        figures = (
            format(entry.get(name), form) if name in entry else "-" for name, (_, form) in _FIGURES.items()
        )
        table.add_row(entry["model"], entry["contender"], *figures)
    return table


def show(results: stored.Report) -> None:
    console = report.terminal()
    console.print(report.heading(results), step_table(results["steps"]), sep="\n")
    for entry in results["steps"]:
        if "error" in entry:
            console.print(f"{entry['contender']} failed {entry['model']}: {entry['error']}")


if __name__ == "__main__":
    sys.exit(main())
