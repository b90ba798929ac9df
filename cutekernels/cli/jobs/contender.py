"""Who trains a job. This base is stock TRL, but for its model."""

import abc
from typing import TYPE_CHECKING, Any

from cutekernels.cli.jobs.job import Job

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast, Trainer


class Contender(abc.ABC):
    is_ours = False
    starts_adapters_as_stock = True

    def load(self, job: Job) -> None:  # noqa: B027
        """Runs before TRL is imported."""

    def settings(self, job: Job) -> dict[str, Any]:
        """Those of the trainer's config."""
        return {}

    @abc.abstractmethod
    def base(
        self, job: Job, tokenizer: "PreTrainedTokenizerFast", device: str, folder: str
    ) -> "PreTrainedModel":
        """With the same weights each time. The folder lasts until training ends."""

    def adapters(self, job: Job) -> dict[str, Any]:
        """The trainer's arguments that put them on the base."""
        if not job.lora:
            return {}
        from peft import LoraConfig

        options = {"lora_dropout": job.lora.dropout, "target_modules": "all-linear"} | job.lora.options
        return {"peft_config": LoraConfig(task_type="CAUSAL_LM", **options)}

    def prepare(self, job: Job, trainer: "Trainer") -> None:  # noqa: B027
        """The last thing before training."""
