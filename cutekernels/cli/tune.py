"""Time the legal plans on this card, verify each winner, and keep it for later processes."""

import argparse
import functools
from typing import Any

import torch

from cutekernels.cli import arguments, contests, trial, workers
from cutekernels.cli.arguments import Recipe
from cutekernels.cli.cells import Setting
from cutekernels.cli.contests import Contest, Decision
from cutekernels.cli.reports import CommandError, Outcome, current_card, device, progress, require_cutedsl
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.dispatch.tables import table
from cutekernels.dispatch.task import planning
from cutekernels.engines.cute import cache, tuning
from cutekernels.engines.cute.gemm.switch import on_trial
from cutekernels.engines.cute.occupancy import on_card
from cutekernels.engines.cute.plan import Key
from cutekernels.testing.borrowed_plans import plans_for


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.add_call(parser)
    parser.add_argument(
        "--candidates",
        type=arguments.count,
        default=24,
        help="the most for each kernel; default: %(default)s",
    )
    parser.add_argument(
        "--main-loop-off", action="store_true", help="turn Blackwell's main loop off again, and tune nothing"
    )
    arguments.add_workers(parser)


def run(args: argparse.Namespace) -> Outcome:
    if args.main_loop_off and (args.op or args.shape or args.dtype or args.option):
        raise arguments.UsageError("argument --main-loop-off: is for all calls, so none can be described")
    recipes, real = arguments.recipes(args), current_card()
    if real is None:
        raise CommandError("nothing was tuned: PyTorch sees no NVIDIA GPU")
    card = real._replace(arch=planning.arch or real.arch)  # Borrowed plans are stored apart from its own.
    if args.main_loop_off:
        return _turn_off(card)
    require_cutedsl(real.arch)
    if problem := tuning.write_problem() or cache.write_problem():
        raise CommandError(f"nothing was tuned: {problem}")

    arch = on_card(card.arch, torch.device(device()))
    found = contests.find([recipe.case for recipe in recipes], arch, args.candidates)
    found = [contest for contest in found if not (contest.is_gemm and trial.is_guarded(arch))]
    guarded = _guarded_contests(recipes, arch, args.candidates)
    if not found and not guarded:
        raise CommandError(f"nothing was tuned: {CUTEDSL} has no kernel for any of these calls")
    found = contests.compiled(found, real.arch, args.workers)
    results = [_keep(card, contests.decide(each, arch)) for each in progress(found, "timing", len(found))]

    problems = [f"FAILED {line}" for line in _problems(results)]
    kept = len(results) - len(problems)
    verdict = f"{kept} of {len(results)} plans for {card.name} were verified and stored in {tuning.path()}"
    facts: dict[str, Any] = {"file": str(tuning.path()), "plans": results}
    parts = [_table(results), *problems]
    if guarded:  # Its failure is none of the other kernels'.
        loop = _tune_main_loop(guarded, card, real.arch, args.workers)
        facts["main_loop"], parts, verdict = loop.facts, [*parts, *loop.parts], f"{verdict}; {loop.verdict}"
    return Outcome(not problems, verdict, facts, parts)


def _guarded_contests(recipes: list[Recipe], arch: Arch, most: int) -> list[tuple[Recipe, Contest]]:
    found: dict[Key, tuple[Recipe, Contest]] = {}
    with on_trial():
        for recipe in recipes if trial.is_guarded(arch) else ():
            for contest in contests.find([recipe.case], arch, max(most, 2)):  # The library form is second.
                if contest.is_gemm:
                    found.setdefault(contest.key, (recipe, contest))
    return list(found.values())


def _tune_main_loop(
    guarded: list[tuple[Recipe, Contest]], card: tuning.Card, real: Arch, most_workers: int
) -> Outcome:
    """A stored tile serves every option of its op, so all the op's cells must pass first."""
    sources = trial.usual_sources({recipe.op for recipe, _ in guarded}, card.arch)
    tried = trial.run_trial(sources, Setting(CUTEDSL, device(), True, planning.arch), real, most_workers)
    if not tried.passed:
        verdict = "Blackwell's main loop failed its trial, and was not turned on"
        return Outcome(False, verdict, tried.facts | {"plans": []}, tried.failures(card))
    with on_trial():
        found = contests.compiled([contest for _, contest in guarded], real, most_workers)
    jobs = [(recipe, each.key, each.tiles) for (recipe, _), each in zip(guarded, found, strict=True)]
    results = workers.run_apart(functools.partial(_decide, card.arch, planning.arch), jobs, "timing")
    decisions = [
        Decision(each.key, problem=result.problem) if isinstance(result, workers.Failure) else result
        for each, result in zip(found, results, strict=False)
    ]
    # A pass may run another contest's kernel with no switch of its own, so one failure stops them all.
    passed = not any(each.problem for each in decisions)
    plans = [_keep(card, each, stamped=True) if passed else each.facts for each in decisions]
    faster = sum(not each.winner.library for each in decisions) if passed else 0
    verdict = (
        f"Blackwell's main loop passed, and is on for the {faster} of {len(plans)} kernels where it is faster"
        if passed
        else "Blackwell's main loop failed on these calls, and was not turned on"
    )
    parts = (
        [_table(plans)] if passed else [f"Blackwell's main loop FAILED {line}" for line in _problems(plans)]
    )
    return Outcome(passed, verdict, tried.facts | {"passed": passed, "plans": plans}, parts)


def _decide(arch: Arch, planned: Arch | None, job: tuple[Recipe, Key, list[Any]]) -> Decision:
    recipe, key, tiles = job
    with plans_for(planned), on_trial():
        return contests.decide(Contest(recipe.case, key, tiles), arch)


def _keep(card: tuning.Card, decision: Decision, stamped: bool = False) -> dict[str, Any]:
    try:
        if not decision.problem:
            tuning.store(card, decision.key, decision.winner, stamped)
    except (OSError, tuning.TuningFileError) as error:
        decision = decision._replace(problem=str(error))
    return decision.facts


def _turn_off(card: tuning.Card) -> Outcome:
    keys = [key for owner, key in tuning.read(tuning.path()).stamps if owner == card]
    if problem := tuning.write_problem():
        raise CommandError(f"nothing was changed: {problem}")
    tuning.remove(card, keys)
    verdict = f"Blackwell's main loop is off on {card.name}: {len(keys)} plans left {tuning.path()}"
    return Outcome(True, verdict, {"file": str(tuning.path()), "plans": [], "removed": len(keys)})


def _problems(results: list[dict[str, Any]]) -> list[str]:
    return ["{op} ({kernel}): {problem}".format(**each) for each in results if each["problem"]]


def _table(results: list[dict[str, Any]]) -> Any:
    def row(result: dict[str, Any]) -> tuple[str, ...]:
        times = (f"{result[name]:.1f} us" if result[name] else "-" for name in ("built_in", "best"))
        kernel = "{op}\n{kernel}\n{width} x {dtype}".format(**result)
        return kernel, *times, "not stored" if result["problem"] else result["plan"]

    return table(("kernel", "built-in", "tuned", "plan"), map(row, results))
