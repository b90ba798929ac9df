"""The jobs."""

import math
from typing import NamedTuple

import torch

from bench.shapes import SHAPES, Sizes, with_layers


class Lora(NamedTuple):
    rank: int = 16
    dropout: float = 0.05
    modules: tuple[str, ...] | None = None  # By default, all linear layers.
    parameters: tuple[str, ...] | None = None


class Job(NamedTuple):
    sizes: Sizes
    prompt: int  # The median lengths.
    answer: int
    batch: int
    accumulation: int = 1
    lora: Lora | None = Lora()
    trainer: str = "SFT"
    dtype: torch.dtype = torch.bfloat16  # Of the weights.
    has_fixed_lengths: bool = False
    packed_row: int | None = None
    can_unpad: bool = True  # Whether TRL can run it without padding.
    share_of_steps: float = 1.0
    in_nf4: bool = False  # Whether bitsandbytes quantises the base, as for QLoRA.

    @property
    def is_hybrid(self) -> bool:
        return "linear_num_value_heads" in self.sizes

    def with_layers(self, most: int | None) -> "Job":
        return self._replace(sizes=with_layers(self.sizes, most)) if most else self

    def steps(self, usual: int) -> int:
        return math.ceil(usual * self.share_of_steps)


_ON_EXPERTS = Lora(
    dropout=0.0,
    modules=("q_proj", "k_proj", "v_proj", "o_proj"),
    parameters=("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
)

JOBS = {
    "chat-lora": Job(SHAPES["Qwen3-4B"], 120, 280, 8, 2),
    "chat-full": Job(SHAPES["Qwen3-1.7B"], 120, 280, 8, 2, lora=None, dtype=torch.float32),
    "packed-full": Job(SHAPES["Llama-3.2-1B"], 120, 280, 4, lora=None, packed_row=4096),
    "notebook-lora": Job(SHAPES["Llama-3.2-3B"], 40, 90, 2, 4),
    "dpo-lora": Job(SHAPES["Qwen3-1.7B"], 300, 200, 4, 2, Lora(dropout=0.0), "DPO", can_unpad=False),
    "long-lora": Job(SHAPES["Llama-3.2-1B"], 30000, 2000, 1, has_fixed_lengths=True, share_of_steps=0.2),
    "experts-lora": Job(SHAPES["Qwen3-30B-A3B"], 120, 280, 8, lora=_ON_EXPERTS).with_layers(8),
    "hybrid-lora": Job(SHAPES["Qwen3.5-2B"], 120, 280, 8, can_unpad=False).with_layers(12),
    "grpo-lora": Job(SHAPES["Qwen3-1.7B"], 300, 200, 8, 2, Lora(dropout=0.0), "GRPO", can_unpad=False),
}
