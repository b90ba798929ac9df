"""A job's trainer, as a contender sets it up."""

from typing import TYPE_CHECKING, Any

from cutekernels.cli.jobs import data
from cutekernels.cli.jobs.contender import Contender
from cutekernels.cli.jobs.job import Job

if TYPE_CHECKING:
    from transformers import Trainer


def make(contender: Contender, job: Job, device: str, steps: int, folder: str) -> "Trainer":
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
    elif job.is_trls:
        settings |= {"max_length": job.packed_row} | ({"packing": True} if job.packed_row else {})
    settings, tokenizer = settings | contender.settings(job), data.tokenizer(job)
    arguments = {"processing_class": tokenizer, "model": contender.base(job, tokenizer, device, folder)}
    arguments |= contender.adapters(job) | data.trainer_arguments(job, steps)
    if not job.is_trls:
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
