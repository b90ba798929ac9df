"""Tries Blackwell's main loop, which no card of ours has run, in a process that may be killed."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from cutekernels._compiling import compile_all
from cutekernels._source import SOURCE_HASH
from cutekernels.cli import workers
from cutekernels.cli.arguments import Recipe
from cutekernels.cli.cells import Cell, Findings, Setting, Source, case_of, examine, indices_of, report_of
from cutekernels.cli.reports import versions
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute.gemm.heuristics import LOOPS
from cutekernels.engines.cute.gemm.plan import GemmPlan, Loop
from cutekernels.engines.cute.gemm.switch import on_trial
from cutekernels.engines.cute.gemm.tile import TWO_CTA_COLUMNS
from cutekernels.engines.cute.plan import Launch
from cutekernels.engines.cute.tuning import Card
from cutekernels.testing.builds import launches, representatives
from cutekernels.testing.table import cases_on

SECONDS = 60  # For each cell. Its CuTe kernels are compiled beforehand, but Triton's are not.
# In each of these, every 2-CTA cluster takes several tiles, so all the barriers go through several phases.
_LONG = [
    Recipe("gated_mlp", (4099, 1032, 4104), torch.bfloat16, {}),
    Recipe("fused_linear_cross_entropy", (2100, 520, 12007), torch.bfloat16, {}),
    Recipe("fused_linear_logprob", (2100, 520, 12007), torch.bfloat16, {"chunk_size": 1024}),
]


class Attempt(NamedTuple):
    source: Source
    columns: int  # Of the tiles.


class Trial(NamedTuple):
    cells: list[Cell]  # As `check` reports them. Those after a hang or a fault are left out.

    @property
    def passed(self) -> bool:
        return not any(cell["problem"] for cell in self.cells)

    @property
    def facts(self) -> dict[str, object]:
        return {"passed": self.passed, "cells": self.cells}

    def failures(self, card: Card) -> list[str]:
        failed = (cell for cell in self.cells if cell["problem"])
        return bug_report(["\n  ".join([f"{c['case']}: {c['problem']}", *c["gemms"]]) for c in failed], card)


def bug_report(failures: Sequence[str], card: Card) -> list[str]:
    found = ", ".join(f"{name} {version}" for name, version in versions().items() if version)
    setting = f"Please report this, with: {card.name} ({card.arch}), source {SOURCE_HASH}, {found}"
    return [*(f"Blackwell's main loop FAILED {each}" for each in failures), setting] if failures else []


def is_guarded(arch: Arch | None) -> bool:
    """Whether its main loop is off until it has passed."""
    return arch is not None and LOOPS.get(arch) is Loop.SM100


def usual_sources(ops: Collection[str], arch: Arch, every: bool = False) -> list[Source]:
    """For each of these ops that has the loop: a long cell, and one for each class of plan, or all."""
    long = [recipe for recipe in _LONG if recipe.op in ops]
    cases = [case for case in cases_on(arch) if any(case.op.name == recipe.op for recipe in long)]
    cases = [case for case in cases if math.prod(case.shape) and not case.options.get("precision")]
    with on_trial():
        chosen = cases if every else [case for case, _ in representatives(cases, str(arch))]
    return [*indices_of(chosen), *long]


def run_trial(sources: Sequence[Source], setting: Setting, card: Arch, most_workers: int) -> Trial:
    """On each tile, against float64 and Triton's library form. Sources with no GEMM are left out."""
    every = (Attempt(source, columns) for columns in TWO_CTA_COLUMNS for source in sources)
    found = [(attempt, _launches(attempt, setting, card)) for attempt in every]
    found = [(attempt, own) for attempt, own in found if _gemms(own)]
    distinct = {repr(launch): launch for _, own in found for launch in own}
    compile_all(list(distinct.values()), card, most_workers)
    job = functools.partial(_examine, setting)
    results = workers.run_apart(job, [attempt for attempt, _ in found], "trying the main loop", SECONDS)
    ended = zip(found, results, strict=False)
    return Trial([{**report_of(each.source, result), "gemms": _gemms(own)} for (each, own), result in ended])


def _launches(attempt: Attempt, setting: Setting, card: Arch) -> list[Launch]:
    with on_trial(attempt.columns):
        return launches(case_of(attempt.source, setting.gradients), str(setting.planned or card))


def _gemms(found: Sequence[Launch]) -> list[str]:
    plans = (plan for plan, *_ in found if isinstance(plan, GemmPlan))
    return list(dict.fromkeys(f"{plan.key}: {plan}" for plan in plans))


def _examine(setting: Setting, attempt: Attempt) -> Findings:
    with on_trial(attempt.columns):
        return examine(setting, attempt.source)
