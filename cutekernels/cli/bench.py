"""Train a model's shape for a few steps on this card, stock and patched, and compare the two."""

import argparse
import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from rich.table import Table

import cutekernels as ck
from cutekernels._versions import installed_version
from cutekernels.cli import arguments, models
from cutekernels.cli.jobs import training
from cutekernels.cli.jobs.contender import Contender
from cutekernels.cli.jobs.job import Job, Lora
from cutekernels.cli.jobs.profile import KINDS
from cutekernels.cli.jobs.results import JobResult, disagreement
from cutekernels.cli.processes import Run, measure_apart
from cutekernels.cli.reports import CommandError, Outcome, current_card, device
from cutekernels.dispatch.records import dtype_name
from cutekernels.dispatch.tables import table

SETTLING_STEPS, TIMED_STEPS = 6, 10
_CHAT = Job({}, prompt=120, answer=280, batch=8, accumulation=2)
_LIBRARIES = "transformers", "trl", "peft", "flash-attn-4"


class _Stock(Contender):
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args

    def base(self, job: Job, tokenizer: object, device: str, folder: str) -> Any:
        torch.manual_seed(0)
        return models.build(models.read_config(self._args), job.dtype, device, self._args.trust_remote_code)


class _Patched(_Stock):
    is_ours = True

    def prepare(self, job: Job, trainer: Any) -> None:
        ck.patch(trainer)


def declare(parser: argparse.ArgumentParser) -> None:
    models.declare(parser, is_required=True)
    rows = "rows x tokens, as 4x2048; default: chat samples of uneven length, in two batches of 8"
    parser.add_argument("--shape", type=arguments.shape, action="append", help=rows)
    parser.add_argument(
        "--dtype", type=arguments.dtype, action="append", help="of the weights; default: bf16"
    )


def run(args: argparse.Namespace) -> Outcome:
    if missing := [
        name for name in ("trl", "peft")[: 1 + bool(args.lora)] if not importlib.util.find_spec(name)
    ]:
        raise arguments.UsageError(f"bench trains with TRL; pip install {' '.join(missing)}")
    job = _job_for(args)
    if (card := current_card()) is None:
        raise CommandError("nothing was timed: PyTorch sees no NVIDIA GPU")
    contenders = {"stock": _Stock(args), "patched": _Patched(args)}
    runs = [
        Run(partial(training.load_libraries, one, job), partial(_measure, one, job))
        for one in contenders.values()
    ]
    found = dict(zip(contenders, measure_apart([], runs), strict=True))
    timed = {name: each for name, each in found.items() if not isinstance(each, str)}

    failures = [f"the {name} run failed: {each}" for name, each in found.items() if isinstance(each, str)]
    problem = "; ".join(failures) or disagreement(timed["patched"], timed["stock"])
    verdict = f"On {card.name}, {problem}" if failures else _verdict(card.name, problem, **timed)
    facts = {
        "model": args.model,
        "job": job._asdict() | {"lora": job.lora and job.lora._asdict(), "dtype": dtype_name(job.dtype)},
        "libraries": {name: installed_version(name) for name in _LIBRARIES},
        "runs": {name: timed.get(name) or {"error": each} for name, each in found.items()},
    }
    summary = [timed["patched"]["summary"], ""] if "patched" in timed else []
    return Outcome(not problem, verdict, facts, [*summary, _table_of(timed), ""] if timed else [])


def _job_for(args: argparse.Namespace) -> Job:
    config, dtype, (rows, tokens) = models.read_arguments(args, (1, 2))
    text, lora = config.get_text_config(), Lora(args.lora, dropout=0.0) if args.lora else None
    models.build(models.shortened(config), dtype, "meta", args.trust_remote_code)  # A mistake gets one line.
    job = _CHAT._replace(
        sizes={"model_type": config.model_type, "vocab_size": text.vocab_size}, lora=lora, dtype=dtype
    )
    positions = getattr(text, "max_position_embeddings", None)
    if args.shape and positions and tokens > positions:
        raise arguments.UsageError(
            f"argument --shape: the model has {positions} positions; got rows of {tokens}"
        )
    if args.shape:
        return job._replace(prompt=1, answer=tokens - 1, batch=rows, accumulation=1, has_fixed_lengths=True)
    return job._replace(longest=min(job.longest, positions // 2)) if positions else job


def _measure(contender: Contender, job: Job) -> JobResult:
    with contextlib.redirect_stdout(sys.stderr):  # Standard output holds the report alone.
        return training.measure(contender, job, device(), SETTLING_STEPS, TIMED_STEPS)


def _verdict(card: str, problem: str | None, stock: JobResult, patched: JobResult) -> str:
    speed = patched["tokens_per_second"] / stock["tokens_per_second"]
    losses = f"does NOT train as stock does: {problem}" if problem else "its losses agree"
    return f"On {card}, the patched run has {speed:.2f} times stock's speed, and {losses}."


def _table_of(runs: dict[str, JobResult]) -> Table:
    columns = [dict(_figures(each)) for each in runs.values()]
    titles = dict.fromkeys(title for each in columns for title in each)
    return table(("", *runs), ((title, *(each.get(title, "-") for each in columns)) for title in titles))


def _figures(run: JobResult) -> Iterator[tuple[str, str]]:
    yield "tokens a second", f"{run['tokens_per_second']:,.0f}"
    yield "peak GiB", f"{run['gibibytes']:.1f}"
    yield "first step, s", f"{run['first_step_seconds']:.1f}"
    yield "first loss", f"{run['losses'][0]:.3f}"
    yield "last loss", f"{run['losses'][-1]:.3f}"
    if isinstance(profile := run.get("profile"), dict):
        yield from ((f"GPU ms in a step: {kind}", f"{profile['kinds'][kind]:.1f}") for kind in KINDS)
