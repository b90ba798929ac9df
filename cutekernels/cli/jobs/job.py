"""What a job is."""

import math
from typing import Any, NamedTuple

import torch

PLAIN, LOOP = "plain", "loop"  # transformers' trainer, and a handwritten loop. The others have TRL's names.


class Lora(NamedTuple):
    rank: int = 16
    dropout: float = 0.05
    modules: tuple[str, ...] | None = None  # By default, all linear layers.
    parameters: tuple[str, ...] | None = None

    @property
    def options(self) -> dict[str, Any]:
        """As PEFT names them."""
        targets = {"target_modules": self.modules, "target_parameters": self.parameters}
        return {"r": self.rank, "lora_alpha": 2 * self.rank} | {k: [*v] for k, v in targets.items() if v}


class Job(NamedTuple):
    sizes: dict[str, str | int]  # Of the model's config.
    prompt: int  # The median lengths.
    answer: int
    batch: int
    accumulation: int = 1
    lora: Lora | None = Lora()
    trainer: str = "SFT"
    longest: int = 900  # Of a prompt, and of an answer.
    dtype: torch.dtype = torch.bfloat16  # Of the weights.
    has_fixed_lengths: bool = False
    packed_row: int | None = None
    can_unpad: bool = True  # Whether TRL can run it without padding.
    share_of_steps: float = 1.0
    in_nf4: bool = False  # Whether bitsandbytes quantises the base, as for QLoRA.
    tower: dict[str, int] | None = None  # A vision tower's sizes. Each sample then begins with an image.

    @property
    def is_trls(self) -> bool:
        return self.trainer not in (PLAIN, LOOP)

    def steps(self, usual: int) -> int:
        return math.ceil(usual * self.share_of_steps)
