"""The jobs."""

import torch

from bench.shapes import CLIP_LARGE, SHAPES, with_layers
from cutekernels.cli.jobs.job import LOOP, PLAIN, Job, Lora


def cut_to(job: Job, layers: int | None) -> Job:
    return job._replace(sizes=with_layers(job.sizes, layers)) if layers else job


def is_hybrid(job: Job) -> bool:
    return "linear_num_value_heads" in job.sizes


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
    "experts-lora": Job(with_layers(SHAPES["Qwen3-30B-A3B"], 8), 120, 280, 8, lora=_ON_EXPERTS),
    "hybrid-lora": Job(with_layers(SHAPES["Qwen3.5-2B"], 12), 120, 280, 8, can_unpad=False),
    "grpo-lora": Job(SHAPES["Qwen3-1.7B"], 300, 200, 8, 2, Lora(dropout=0.0), "GRPO", can_unpad=False),
}
# Nothing is tuned to these.
FRESH_JOBS = {
    "gemma-lora": Job(SHAPES["Gemma-3-4B"], 400, 150, 4, 4, Lora(64, dropout=0.1)),
    "mistral-lora": Job(SHAPES["Mistral-7B"], 60, 500, 1, 8, Lora(8, modules=("q_proj", "v_proj"))),
    "kto-lora": Job(SHAPES["Llama-3.2-1B"], 200, 150, 8, 1, Lora(32, dropout=0.0), "KTO", can_unpad=False),
    "trainer-full": Job(SHAPES["Qwen2.5-0.5B"], 50, 120, 16, 1, None, PLAIN, dtype=torch.float32),
    "loop-lora": Job(SHAPES["Qwen3-0.6B"], 80, 200, 6, 3, Lora(32), LOOP),
    "vision-lora": Job(
        SHAPES["Llama-3.2-3B"], 30, 100, 4, 2, trainer=PLAIN, can_unpad=False, tower=CLIP_LARGE
    ),
}
ALL_JOBS = JOBS | FRESH_JOBS
