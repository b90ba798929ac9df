"""One contender training one job, in a process of its own: the peers change transformers for good."""

import itertools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import cutekernels as ck
from cutekernels.cli.jobs import loops, trainers
from cutekernels.cli.jobs.contender import Contender
from cutekernels.cli.jobs.job import LOOP, Job
from cutekernels.cli.jobs.profile import Profiler
from cutekernels.cli.jobs.results import JobResult
from cutekernels.cli.processes import attempt
from cutekernels.dispatch.counts import Tokens
from cutekernels.integrations.memory.budget import budgets

WARM_UP_STEPS, PROFILED_STEPS = 3, 2


class Step(NamedTuple):
    ended: float
    tokens: int  # Since training began.
    loss: float
    gradient_norm: float
    peak_bytes: int


def load_libraries(contender: Contender, job: Job) -> None:
    """What any training script has imported. It stays off the card, which would look shared to the others."""
    os.environ.update(HF_HUB_OFFLINE="1", TRL_EXPERIMENTAL_SILENCE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    contender.load(job)
    import trl

    getattr(trl, f"{job.trainer}Trainer" if job.is_trls else "SFTTrainer")


def warm_up(contender: Contender, job: Job, device: str) -> None:
    """Fill the disk caches."""
    load_libraries(contender, job)
    _train(contender, job, device, job.steps(WARM_UP_STEPS), id, id)


def measure(contender: Contender, job: Job, device: str, settling: int, timed: int) -> JobResult:
    """On a GPU it then takes some more steps under the profiler."""
    import trl

    settling, total = job.steps(settling), job.steps(settling) + job.steps(timed)
    profiled = job.steps(PROFILED_STEPS) if device == "cuda" else 0
    result: JobResult = {"trl": trl.__version__}
    profiler: Profiler | str = "it did not start"
    settled, counted, passes = ck.summary(), ck.summary().tokens, list[int]()

    def after_step(done: int) -> None:
        nonlocal profiler, settled
        if done == settling:
            settled = ck.summary()
        if done == total and contender.is_ours:
            result["summary"] = str(summary := ck.summary())
            result["recomputed"] = summary.layers.recomputed - settled.layers.recomputed
            result["replayed"] = summary.passes.replayed - settled.passes.replayed
            result["graph_gibibytes"] = (
                sum(pool.size for each in budgets.values() for pool in each.pools) / 2**30
            )
            result["largest_pass"] = max(passes)
        if profiled and done == total:
            profiler = attempt(Profiler)
        elif profiled and done == total + profiled:
            result["profile"] = profiler if isinstance(profiler, str) else attempt(profiler.finish, profiled)

    def at_edge(batch: Any) -> None:
        nonlocal counted
        if not isinstance(profiler, str):
            profiler.mark()
        elif batch is not None:
            before, counted = counted, ck.summary().tokens
            passes.append(_computed(before, counted, batch))

    steps = _train(contender, job, device, total + profiled, after_step, at_edge)
    if profiled:
        result["profiled_tokens"] = (steps[-1].tokens - steps[total].tokens) / profiled
    del steps[total + 1 :]
    seconds = [step.ended - before.ended for before, step in itertools.pairwise(steps)]
    tokens = [step.tokens - before.tokens for before, step in itertools.pairwise(steps)]
    is_random = job.lora and (job.lora.dropout or not contender.starts_adapters_as_stock)
    return result | {
        "tokens_per_second": sum(tokens[settling:]) / sum(seconds[settling:]),
        "gibibytes": steps[-1].peak_bytes / 2**30,
        "first_step_seconds": seconds[0],
        "seconds": seconds,
        "tokens": tokens,
        "losses": [step.loss for step in steps[1:]],
        "gradient_norms": [step.gradient_norm for step in steps[1:]],
        "random_adapters": bool(is_random),
    }


def _train(
    contender: Contender,
    job: Job,
    device: str,
    count: int,
    after_step: Callable[[int], object],
    at_edge: Callable[[Any], object],
) -> list[Step]:
    """The start, which comes before the contender's changes, and then each step."""
    steps: list[Step] = []

    def note(tokens: int, loss: float, gradient_norm: float) -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
        steps.append(Step(time.perf_counter(), tokens, loss, gradient_norm, peak))

    def log(tokens: int, loss: float, gradient_norm: float) -> None:
        note(tokens, loss, gradient_norm)
        after_step(len(steps) - 1)

    with tempfile.TemporaryDirectory() as folder:
        trainer = trainers.make(contender, job, device, count, folder)
        if job.in_nf4 and not any(type(each).__name__ == "Linear4bit" for each in trainer.model.modules()):
            raise RuntimeError("it did not quantise the base")
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        note(0, 0.0, 0.0)
        contender.prepare(job, trainer)
        (loops.handwritten if job.trainer == LOOP else loops.trainers_own)(trainer, log, at_edge)
    return steps


def _computed(before: Tokens, after: Tokens, batch: Any) -> int:
    """The tokens that the decoder has computed for one batch."""
    if passes := after.passes - before.passes:
        return (after.computed - before.computed) // passes
    return batch["input_ids"].numel() if "input_ids" in batch else 0
