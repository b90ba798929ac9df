"""Time the legal plans on this card, verify each winner, and keep it for later processes."""

import argparse
from typing import Any

import torch

from cutekernels._compiling import launches_in
from cutekernels._terminal import progress
from cutekernels.cli import arguments, contests, models, switching, trial
from cutekernels.cli.model_steps import ModelStep
from cutekernels.cli.reports import CommandError, Outcome, current_card, device, require_cutedsl
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.dispatch.task import planning
from cutekernels.engines.cute import cache, tuning
from cutekernels.engines.cute.occupancy import on_card


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.add_call(parser)
    models.declare(parser)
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
    if args.main_loop_off and (args.op or args.shape or args.dtype or args.option or args.model):
        raise arguments.UsageError("argument --main-loop-off: is for all calls, so none can be described")
    step = ModelStep(args) if models.is_given(args) else None
    recipes, real = [] if step else arguments.recipes(args), current_card()
    if real is None:
        raise CommandError("nothing was tuned: PyTorch sees no NVIDIA GPU")
    card = real._replace(arch=planning.arch or real.arch)  # Borrowed plans are stored apart from its own.
    if args.main_loop_off:
        return switching.turn_off(card)
    require_cutedsl(real.arch)
    if problem := tuning.write_problem() or cache.write_problem():
        raise CommandError(f"nothing was tuned: {problem}")

    arch = on_card(card.arch, torch.device(device()))
    calls = step.calls(arch) if step else []
    recipes = step.recipes(calls) if step else recipes
    found = contests.find([recipe.case for recipe in recipes], arch, args.candidates)
    if step:  # A typical call may have kernels that the model does not.
        keys = {plan.key for plan, *_ in launches_in(calls)}
        found = [contest for contest in found if contest.key in keys]
    found = [contest for contest in found if not (contest.is_gemm and trial.is_guarded(arch))]
    guarded = switching.find(recipes, arch, args.candidates)
    if not found and not guarded:
        raise CommandError(f"nothing was tuned: {CUTEDSL} has no kernel for any of these calls")
    found = contests.compiled(found, real.arch, args.workers)
    timed = progress(found, "timing", len(found))
    results = [contests.keep(card, contests.decide(each, arch)) for each in timed]

    problems = [f"FAILED {line}" for line in contests.problems_in(results)]
    kept = len(results) - len(problems)
    verdict = f"{kept} of {len(results)} plans for {card.name} were verified and stored in {tuning.path()}"
    facts: dict[str, Any] = {"file": str(tuning.path()), "plans": results}
    parts = [contests.table_of(results), *problems]
    if guarded:  # Its failure is none of the other kernels'.
        loop = switching.turn_on(guarded, card, real.arch, args.workers)
        facts["main_loop"], parts, verdict = loop.facts, [*parts, *loop.parts], f"{verdict}; {loop.verdict}"
    return Outcome(not problems, verdict, facts, parts)
