"""`tune`'s part for Blackwell's main loop, which it turns on where that passes and is the faster."""

import functools
from typing import Any

import torch

from cutekernels.cli import contests, trial, workers
from cutekernels.cli.arguments import Recipe
from cutekernels.cli.cells import Setting
from cutekernels.cli.contests import Contest, Decision
from cutekernels.cli.reports import CommandError, Outcome, device
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.dispatch.task import planning
from cutekernels.engines.cute import tuning
from cutekernels.engines.cute.gemm.switch import on_trial, stamp_of
from cutekernels.engines.cute.kernel import KERNELS
from cutekernels.engines.cute.plan import Key
from cutekernels.testing.borrowed_plans import plans_for

_FAILED = "Blackwell's main loop failed, and was not turned on"


def find(recipes: list[Recipe], arch: Arch, most: int) -> list[tuple[Recipe, Contest]]:
    if not trial.is_guarded(arch):
        return []
    found: dict[Key, tuple[Recipe, Contest]] = {}
    with on_trial():
        for recipe in recipes:
            for contest in contests.find([recipe.case], arch, max(most, 2)):  # The library form is second.
                if contest.is_gemm and contests.decides_form(contest, arch):
                    found.setdefault(contest.key, (recipe, contest))
    return list(found.values())


def turn_on(
    guarded: list[tuple[Recipe, Contest]], card: tuning.Card, real: Arch, most_workers: int
) -> Outcome:
    """A stored tile serves every option of its op, so all the op's cells must pass first."""
    torch.cuda.empty_cache()  # Other processes do the rest.
    sources = trial.usual_sources({recipe.op for recipe, _ in guarded}, card.arch)
    tried = trial.run_trial(sources, Setting(CUTEDSL, device(), True, planning.arch), real, most_workers)
    if not tried.passed:
        return Outcome(False, _FAILED, tried.facts | {"plans": []}, tried.failures(card))
    with on_trial():
        found = contests.compiled([contest for _, contest in guarded], real, most_workers)
    jobs = [(recipe, each.key, each.tiles) for (recipe, _), each in zip(guarded, found, strict=True)]
    results = workers.run_apart(functools.partial(_decide, card.arch, planning.arch), jobs, "timing")
    decisions = [
        Decision(each.key, problem=result.problem) if isinstance(result, workers.Failure) else result
        for each, result in zip(found, results, strict=False)
    ]
    passed = not any(each.problem for each in decisions)  # They all have the one loop.
    plans = [
        contests.keep(card, each, stamp_of(KERNELS[each.key.kernel])) if passed else each.facts
        for each in decisions
    ]
    facts = tried.facts | {"passed": passed, "plans": plans}
    if not passed:
        return Outcome(False, _FAILED, facts, trial.bug_report(contests.problems_in(plans), card))
    pairs = zip(decisions, plans, strict=True)
    faster = sum(not (each.winner.library or plan["problem"]) for each, plan in pairs)
    verdict = (
        f"Blackwell's main loop passed, and is on for the {faster} of {len(plans)} kernels where it wins"
    )
    return Outcome(True, verdict, facts, [contests.table_of(plans), *contests.problems_in(plans)])


def _decide(arch: Arch, planned: Arch | None, job: tuple[Recipe, Key, list[Any]]) -> Decision:
    recipe, key, tiles = job
    with plans_for(planned), on_trial():
        return contests.decide(Contest(recipe.case, key, tiles), arch)


def turn_off(card: tuning.Card) -> Outcome:
    keys = [key for owner, key in tuning.read(tuning.path()).stamps if owner == card]
    if problem := tuning.write_problem():
        raise CommandError(f"nothing was changed: {problem}")
    tuning.remove(card, keys)
    verdict = (
        f"Blackwell's main loop is off on {card.name}: {len(keys)} plans were removed from {tuning.path()}"
    )
    return Outcome(True, verdict, {"file": str(tuning.path()), "plans": [], "removed": len(keys)})
