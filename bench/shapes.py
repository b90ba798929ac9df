"""Published shapes of models, built with random weights."""

from typing import TYPE_CHECKING

import torch

from cutekernels.cli.jobs.data import IMAGE_TOKEN

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Sizes = dict[str, str | int]


def _dense(layers: int, hidden: int, inner: int, heads: int, head_size: int = 128) -> Sizes:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": head_size,
    }


_QWEN3: Sizes = {"model_type": "qwen3", "vocab_size": 151936, "max_position_embeddings": 40960}
_LLAMA3: Sizes = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 131072}
_EXPERTS: Sizes = {
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
_HYBRID: Sizes = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "full_attention_interval": 4,
}
_GEMMA3: Sizes = {
    "model_type": "gemma3_text",
    "vocab_size": 262208,
    "num_key_value_heads": 4,
    "sliding_window": 1024,
}
_MISTRAL: Sizes = {"model_type": "mistral", "vocab_size": 32768, "tie_word_embeddings": False}
_QWEN2: Sizes = {"model_type": "qwen2", "vocab_size": 151936, "num_key_value_heads": 2}

CLIP_LARGE = {
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}
SHAPES: dict[str, Sizes] = {
    "Qwen3-0.6B": _dense(28, 1024, 3072, 16) | _QWEN3,
    "Qwen3-1.7B": _dense(28, 2048, 6144, 16) | _QWEN3,
    "Qwen3-4B": _dense(36, 2560, 9728, 32) | _QWEN3,
    "Qwen3-8B": _dense(36, 4096, 12288, 32) | _QWEN3 | {"tie_word_embeddings": False},
    "Qwen3-30B-A3B": _dense(48, 2048, 6144, 32) | _QWEN3 | _EXPERTS,
    "Qwen3.5-2B": _dense(24, 2048, 6144, 8, head_size=256) | _HYBRID,
    "Llama-3.1-8B": _dense(32, 4096, 14336, 32) | _LLAMA3 | {"tie_word_embeddings": False},
    "Llama-3.2-1B": _dense(16, 2048, 8192, 32, head_size=64) | _LLAMA3,
    "Llama-3.2-3B": _dense(28, 3072, 8192, 24) | _LLAMA3,
    "Gemma-3-4B": _dense(34, 2560, 10240, 8, head_size=256) | _GEMMA3,
    "Mistral-7B": _dense(32, 4096, 14336, 32) | _MISTRAL,
    "Qwen2.5-0.5B": _dense(24, 896, 4864, 14, head_size=64) | _QWEN2,
}


def with_layers(sizes: Sizes, most: int) -> Sizes:
    """A hybrid keeps a layer of full attention."""
    counts = ("num_hidden_layers", "full_attention_interval")
    return sizes | {name: min(int(sizes[name]), most) for name in counts if name in sizes}


def build(
    sizes: Sizes,
    dtype: torch.dtype,
    device: str,
    attention: str | None = None,
    tower: dict[str, int] | None = None,
) -> "PreTrainedModel":
    """The same weights each time. With a vision tower, it is a LLaVA."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, LlavaConfig

    config = AutoConfig.for_model(**{"tie_word_embeddings": True, "use_cache": False} | sizes)
    if tower:
        config = LlavaConfig(text_config=config, vision_config=dict(tower), image_token_index=IMAGE_TOKEN)
    kind = AutoModelForImageTextToText if tower else AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(device):
        return kind.from_config(config, dtype=dtype, attn_implementation=attention).train()
