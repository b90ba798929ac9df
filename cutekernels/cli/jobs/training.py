"""One contender training one job, in a process of its own: the peers change transformers for good."""

import itertools
import os
import tempfile
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

import cutekernels as ck
from cutekernels.cli.jobs import data
from cutekernels.cli.jobs.contender import Contender
from cutekernels.cli.jobs.job import PLAIN, Job
from cutekernels.cli.jobs.profile import Profiler
from cutekernels.cli.jobs.results import JobResult
from cutekernels.cli.processes import attempt
from cutekernels.dispatch.counts import Tokens
from cutekernels.integrations.memory.budget import budgets

if TYPE_CHECKING:
    from transformers import Trainer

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

    getattr(trl, "SFTTrainer" if job.trainer == PLAIN else f"{job.trainer}Trainer")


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
    """The start, which comes before the contender's changes, and then each step.

    `at_edge` gets None before each pass, and its batch after. A wrapper on `training_step` would not do:
    `patch` takes that for the user's code, which may change weights.
    """
    from transformers import PrinterCallback, TrainerCallback, TrainerState

    steps: list[Step] = []

    def note(tokens: int, loss: float, gradient_norm: float) -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
        steps.append(Step(time.perf_counter(), tokens, loss, gradient_norm, peak))

    def after_pass(batch: Any) -> int:
        at_edge(batch)
        if not trainer.accelerator.sync_gradients:
            at_edge(None)
        return count_operations(batch)

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: object, **kwargs: object) -> None:
            at_edge(None)

        def on_log(self, args: object, state: TrainerState, control: object, logs: dict, **_: object) -> None:
            if "loss" in logs:
                tokens = state.num_input_tokens_seen or logs["num_tokens"]
                note(int(tokens), float(logs["loss"]), float(logs["grad_norm"]))
                after_step(state.global_step)

    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(contender, job, device, count, folder)
        if job.in_nf4 and not any(type(each).__name__ == "Linear4bit" for each in trainer.model.modules()):
            raise RuntimeError("it did not quantise the base")
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(Clock())
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        note(0, 0.0, 0.0)
        contender.prepare(job, trainer)
        count_operations, trainer.floating_point_ops = trainer.floating_point_ops, after_pass
        trainer.train()
    return steps


def _computed(before: Tokens, after: Tokens, batch: Any) -> int:
    """The tokens that the decoder has computed for one batch."""
    if passes := after.passes - before.passes:
        return (after.computed - before.computed) // passes
    return batch["input_ids"].numel() if "input_ids" in batch else 0


def _trainer(contender: Contender, job: Job, device: str, steps: int, folder: str) -> "Trainer":
    import trl

    settings: dict[str, Any] = {
        "output_dir": folder,
        "use_cpu": device == "cpu",
        "bf16": True,
        "seed": 42,  # The default, but Unsloth has another, and would get other batches.
        "max_steps": steps,
        "per_device_train_batch_size": job.batch,
        "gradient_accumulation_steps": job.accumulation,
        "lr_scheduler_type": "constant",  # So that the losses do not depend on the number of steps.
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    if job.trainer == "GRPO":
        settings |= {"num_generations": data.GROUP, "max_completion_length": job.longest}
    elif job.trainer != PLAIN:
        settings |= {"max_length": job.packed_row} | ({"packing": True} if job.packed_row else {})
    settings, tokenizer = settings | contender.settings(job), data.tokenizer(job)
    arguments = {"processing_class": tokenizer, "model": contender.base(job, tokenizer, device, folder)}
    arguments |= contender.adapters(job) | data.trainer_arguments(job, steps)
    if job.trainer == PLAIN:
        return _plain_trainer(job, settings, **arguments)
    config = getattr(trl, f"{job.trainer}Config")(**settings)
    return getattr(trl, f"{job.trainer}Trainer")(args=config, **arguments)


def _plain_trainer(
    job: Job, settings: dict[str, Any], model: Any, peft_config: Any = None, **arguments: Any
) -> "Trainer":
    """It does by hand what TRL's trainers do with `peft_config` and `padding_free`."""
    from transformers import Trainer, TrainingArguments

    if peft_config:
        from peft import get_peft_model

        model = get_peft_model(model, peft_config)
    collator = data.collator(job, arguments["processing_class"], settings.pop("padding_free", False))
    config = TrainingArguments(**settings | {"include_num_input_tokens_seen": "non_padding"})
    return Trainer(model, config, data_collator=collator, **arguments)
