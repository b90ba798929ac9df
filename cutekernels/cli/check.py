"""Run the ops on this card against Triton and float64, or a patched model against the stock one."""

import argparse
import collections
import functools
import sys
from collections.abc import Iterator

import torch
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from cutekernels.cli import arguments, models, trial
from cutekernels.cli.cells import (
    Cell,
    Errors,
    Findings,
    Path,
    Setting,
    Source,
    case_of,
    examine,
    indices_of,
    report_of,
)
from cutekernels.cli.model_check import check_model
from cutekernels.cli.reports import CommandError, Outcome, current_card, device
from cutekernels.cli.workers import Failure, run_all
from cutekernels.dispatch import backends
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CHAIN, CUTEDSL, TORCH
from cutekernels.dispatch.tables import table
from cutekernels.testing import borrowed_plans
from cutekernels.testing.builds import representatives
from cutekernels.testing.table import cases_on

_WORKER_BYTES = 4 * 2**30  # Of GPU memory: a context, and the table's largest cell in float64.
_KINDS = ("native", "fallback", "failed")
_FIGURES = ("max_abs", "mean_abs", "max_rel")


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.add_call(parser)
    models.declare(parser, has_lora=False)
    parser.add_argument(
        "--backend", type=arguments.backend, default=CUTEDSL, help=f"{', '.join(CHAIN)}; default: %(default)s"
    )
    parser.add_argument(
        "--check-grad", action=argparse.BooleanOptionalAction, default=True, help="default: with gradients"
    )
    parser.add_argument("--all", action="store_true", help="every cell of the test suite, not a sample")
    parser.add_argument(
        "--plans-for", type=arguments.arch, metavar="ARCH", help="run that architecture's plans on this card"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="show each cell's path and errors too")
    arguments.add_workers(parser)


def run(args: argparse.Namespace) -> Outcome:
    if args.shape and args.all:
        raise arguments.UsageError("argument --all: cannot be given with --shape")
    if args.option and not args.shape and args.model is None:
        raise arguments.UsageError("argument --option: needs --shape")
    if args.plans_for and args.backend != CUTEDSL:
        raise arguments.UsageError(f"argument --plans-for: needs --backend {CUTEDSL}")
    tokens = 2, 256 if device() == "cuda" else 16
    wanted = None if args.model is None else models.read_arguments(args, tokens)
    sources: list[Source] = [*arguments.recipes(args)] if args.shape and not wanted else []
    card = current_card()
    arch = card.arch if card else None
    _require_backend(args.backend, arch, args.plans_for)
    planned = args.plans_for if args.plans_for != arch else None
    caveat = f"; {borrowed_plans.caveat(planned, arch)}" if planned and arch else ""
    if wanted:
        with borrowed_plans.plans_for(planned):
            return check_model(args, *wanted, caveat)
    workers = 1 if args.shape else args.workers  # A user's shape may need all of the GPU's memory.
    if torch.cuda.is_available():
        workers = min(workers, torch.cuda.mem_get_info()[0] // _WORKER_BYTES)

    sources = sources or _from_table(args, planned or arch or Arch(10, 0))
    setting = Setting(args.backend, device(), args.check_grad, planned)

    def notify(source: Source, result: Findings | Failure) -> None:
        if (cell := report_of(source, result))["problem"]:  # At once, for a run that is stopped early.
            print(f"{cell['case']} failed", file=sys.stderr, flush=True)

    results = run_all(functools.partial(examine, setting), sources, workers, "checking", notify)
    cells = list(map(report_of, sources, results))

    counts = collections.Counter(_kind(cell, args.backend) for cell in cells)
    tally = {kind: counts[kind] for kind in _KINDS}
    verdict = (
        f"{args.backend} on {card.name if card else 'the CPU'}: {tally['native']} cells passed natively, "
        f"{tally['fallback']} passed by their declared fallback, and {tally['failed']} failed"
    )
    if not tally["native"]:
        verdict += f"; nothing passed on {args.backend}"
    tried = _try_main_loop(args, sources, setting, arch)
    if tried.cells:  # Its failure is none of the other kernels'.
        verdict += f"; Blackwell's main loop {_fate(tried)}"
    facts = {"backend": args.backend, "planned_for": planned and str(planned), "counts": tally}
    facts |= {"cells": cells, "main_loop": tried.facts if tried.cells else None}
    problems = [f"FAILED {cell['case']}: {cell['problem']}" for cell in cells if cell["problem"]]
    details = [part for cell in cells if args.verbose or args.shape for part in _details(cell)]
    parts = [*details, _totals(cells, args.backend), "", *problems, *(tried.failures(card) if card else ())]
    return Outcome(bool(tally["native"]) and not problems, verdict + caveat, facts, parts)


def _try_main_loop(
    args: argparse.Namespace, sources: list[Source], setting: Setting, card: Arch | None
) -> trial.Trial:
    if card is None or args.backend != CUTEDSL or not trial.is_guarded(setting.planned or card):
        return trial.Trial([])
    if not args.shape:
        sources = trial.usual_sources(args.op or arguments.OPS_BY_NAME, setting.planned or card, args.all)
        sources = [each for each in sources if not args.dtype or case_of(each, True).dtype in args.dtype]
    return trial.run_trial(sources, setting, card, args.workers)


def _fate(tried: trial.Trial) -> str:
    if tried.passed:
        return f"passed {len(tried.cells)} cells, and `cutekernels tune` turns it on where it is faster"
    return "FAILED, which changes nothing: it is off unless `cutekernels tune` has passed it"


def _require_backend(backend: str, arch: Arch | None, planned: Arch | None) -> None:
    if backend == TORCH:
        return
    if arch is None:
        problem: str | None = "PyTorch sees no NVIDIA GPU"
    elif refusal := backends.arch_refusal(backend, arch):
        problem = refusal.detail
    else:
        problem = borrowed_plans.plans_problem(planned, arch) if planned else None
    if problem:
        raise CommandError(f"nothing ran on {backend}: {problem}")


def _from_table(args: argparse.Namespace, arch: Arch) -> list[Source]:
    cases = [case for case in cases_on(arch) if case.op.name in (args.op or [case.op.name])]
    cases = [case for case in cases if case.dtype in (args.dtype or [case.dtype])]
    if not args.all:
        cases = [case for case, _ in representatives(cases, str(max(arch, backends.OLDEST[CUTEDSL])))]
    return [*indices_of(cases)]


def _kind(cell: Cell, backend: str) -> str:
    if cell["problem"]:
        return "failed"
    return "native" if all(path["backend"] == backend for path in cell["paths"]) else "fallback"


def _totals(cells: list[Cell], backend: str) -> Table:
    by_op = collections.defaultdict(list)
    for cell in cells:
        by_op[cell["case"].partition("-")[0]].append(_kind(cell, backend))
    rows = ((op, *(str(kinds.count(kind)) for kind in _KINDS)) for op, kinds in by_op.items())
    return table(("op", *_KINDS), rows)


def _details(cell: Cell) -> Iterator[RenderableType]:
    yield Text(cell["case"].replace("-", " ", 3), style="red" if cell["problem"] else "bold")
    yield Text("; ".join(dict.fromkeys(map(_describe, cell["paths"]))))
    figures = [
        (name, *(_figure(each["float64"], kind) for kind in _FIGURES), _figure(each.get("triton"), "max_abs"))
        for name, each in cell["errors"].items()
    ]
    yield table(("output", "max abs", "mean abs", "max rel", "max abs to Triton"), figures)
    yield ""


def _describe(path: Path) -> str:
    notes = [path["reason"], path["tuned"] and "tuned", path["planned_for"] and f"{path['planned_for']} plan"]
    return f"{path['phase']}: {path['backend']}" + "".join(f" ({note})" for note in notes if note)


def _figure(errors: Errors | None, kind: str) -> str:
    return "-" if errors is None else "not finite" if errors[kind] is None else f"{errors[kind]:.1e}"
