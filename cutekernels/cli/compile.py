"""Fill the disk cache ahead of time. Needs no GPU."""

import argparse

from cutekernels._compiling import compile_all, is_cached, launches_in
from cutekernels.cli import arguments, models
from cutekernels.cli.model_steps import ModelStep
from cutekernels.cli.reports import CommandError, Outcome, current_card, require_cutedsl
from cutekernels.engines.cute import cache
from cutekernels.ops.attention.ahead import passes_in
from cutekernels.testing.builds import explained
from cutekernels.testing.typical import variants


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.add_call(parser)
    models.declare(parser)
    parser.add_argument("--arch", type=arguments.arch, help="default: this GPU's")
    arguments.add_workers(parser)


def run(args: argparse.Namespace) -> Outcome:
    step = ModelStep(args) if models.is_given(args) else None
    recipes, card = [] if step else arguments.recipes(args), None if args.arch else current_card()
    if not (arch := args.arch or (card and card.arch)):
        raise arguments.UsageError("argument --arch: is needed where there is no GPU, as in --arch sm_100")
    require_cutedsl(arch)
    if problem := cache.write_problem():
        raise CommandError(problem)

    cases = (case for recipe in recipes for case in variants(recipe.case))
    calls = step.calls(arch) if step else [call for case in cases for call in explained(case, str(arch))]
    launches, passes = launches_in(calls), passes_in(calls)
    missing = [launch for launch in launches if not is_cached(launch, arch)]
    failures = compile_all(missing, arch, args.workers, passes)
    problems = list(dict.fromkeys(str(call) for call in calls if call.fallbacks))
    problems += [f"{each}: {failure}" for each, failure in zip(passes, failures, strict=False) if failure]
    compiled, attention = 0, failures[: len(passes)].count(None)
    for launch, failure in zip(missing, failures[len(passes) :], strict=True):
        if is_cached(launch, arch):
            compiled += 1
        else:
            problems.append(f"{launch[0].key}: {failure or 'it could not be stored'}")

    cached, folder = len(launches) - len(missing), str(cache.directory())
    verdict = f"{compiled} kernels compiled for {arch}, and {cached} found already, in {folder}"
    verdict += f", which also has FlashAttention-4's for {attention} passes" * bool(attention)
    counts = {"compiled": compiled, "cached": cached, "attention": attention}
    facts = {"target": str(arch), "cache": folder, **counts, "problems": problems}
    return Outcome(not problems, verdict, facts, [f"Not compiled: {problem}" for problem in problems])
