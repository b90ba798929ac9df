"""Show the path and the plan that a call would take. Needs no GPU."""

import argparse
import json

import cutekernels as ck
from cutekernels.cli import arguments
from cutekernels.cli.reports import Outcome, current_card
from cutekernels.dispatch.arch import Arch

BLACKWELL = Arch(10, 0)


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.add_call(parser, required=True)
    parser.add_argument("--arch", type=arguments.arch, help=f"default: this GPU's, or else {BLACKWELL}")


def run(args: argparse.Namespace) -> Outcome:
    card = None if args.arch else current_card()
    arch = args.arch or (card.arch if card else BLACKWELL)
    cases = (recipe.case for recipe in arguments.recipes(args))
    explained = (ck.explain(case.op.function, arch=str(arch), **case.arguments("meta")) for case in cases)
    calls = ck.Trace(call for each in explained for call in each)
    fallbacks = sum(bool(call.fallbacks) for call in calls)
    verdict = f"On {arch}, {fallbacks or 'none'} of these {len(calls)} calls would fall back."
    return Outcome(
        True, verdict, {"target": str(arch), "calls": json.loads(calls.to_json())["calls"]}, [calls]
    )
