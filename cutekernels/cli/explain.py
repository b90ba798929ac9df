"""Show the path and the plan that a call would take, or a model's calls and its memory. Needs no GPU."""

import argparse
import dataclasses
import json
import re
import warnings

import torch

import cutekernels as ck
from cutekernels.cli import arguments, models, peaks
from cutekernels.cli.reports import Outcome, current_card
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute.gemm.plan import GemmPlan
from cutekernels.engines.cute.gemm.switch import WAY_OFF
from cutekernels.integrations.hf.cold_start import lacks_set_up, set_up_advice

BLACKWELL = Arch(10, 0)


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.add_call(parser)
    models.declare(parser)
    parser.add_argument("--arch", type=arguments.arch, help=f"default: this GPU's, or else {BLACKWELL}")


def run(args: argparse.Namespace) -> Outcome:
    card = None if args.arch else current_card()
    arch = str(args.arch or (card.arch if card else BLACKWELL))
    facts: dict[str, object] = {"target": arch}
    parts: list[object]
    if models.is_given(args):
        report, calls, estimates = _of_model(args, arch)
        facts |= {"patch": models.facts_of(report), "peaks": estimates}
        parts = [report, "", _condensed(calls), "", peaks.table_of(estimates)]
        parts += [f"{set_up_advice(args.model, args.lora)}."] if lacks_set_up(calls) else []
    elif missing := [f"--{name}" for name in ("op", "shape") if not getattr(args, name)]:
        raise arguments.UsageError(f"the following arguments are required: {', '.join(missing)}; or --model")
    else:
        cases = (recipe.case for recipe in arguments.recipes(args))
        explained = (ck.explain(case.op.function, arch=arch, **case.arguments("meta")) for case in cases)
        parts = [calls := ck.Trace(call for each in explained for call in each)]
    if any(isinstance(call.plan, GemmPlan) and call.plan.is_two_cta for call in calls):
        parts.append(f"{WAY_OFF}.")
    fallbacks = sum(bool(call.fallbacks) for call in calls)
    verdict = f"On {arch}, {fallbacks or 'none'} of these {len(calls)} calls would fall back."
    return Outcome(True, verdict, facts | {"calls": json.loads(calls.to_json())["calls"]}, parts)


def _of_model(args: argparse.Namespace, arch: str) -> tuple[ck.PatchReport, ck.Trace, dict[str, float]]:
    config, dtype, shape = models.read_arguments(args, tokens=(1, 2048))
    model = models.build(config, dtype, "meta", args.trust_remote_code)
    model = models.with_lora(model, args.lora) if args.lora else model
    with ck.use_backend(ck.get_backend()), warnings.catch_warnings(action="ignore"):  # The tables say it all.
        report = ck.patch(model)
        batch, on_cpu = (models.random_batch(config, shape, device) for device in ("meta", "cpu"))
        # PEFT's adapters are fp32, and are fused under a trainer's autocast.
        with models.running(), torch.autocast("cpu", torch.bfloat16, enabled=bool(args.lora)):
            calls = ck.explain(model, arch=arch, **on_cpu if args.lora else batch)
            return report, calls, peaks.estimate(model, on_cpu)


def _condensed(calls: ck.Trace) -> ck.Trace:
    """Each distinct call once, under its module's name without the layer's number."""
    by_module: dict[str, dict[str, ck.Call]] = {}
    for call in calls:
        name = re.sub(r"\b\d+\b", "*", call.module or "")
        alike = dataclasses.replace(call, module=name)
        by_module.setdefault(name, {})[repr(alike)] = alike
    return ck.Trace(call for distinct in by_module.values() for call in distinct.values())
