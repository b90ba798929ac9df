"""The shapes that are raced."""

import dataclasses
import math
from typing import NamedTuple

import torch

import cutekernels as ck
from cutekernels.cli.arguments import OPS_BY_NAME
from cutekernels.testing.cases import Case, Shape
from cutekernels.testing.table.experts import TRANSPOSED
from cutekernels.testing.typical import typical_case

FP16_LOSS_SCALE = 2.0**13  # As in training. Without one, a mean's gradient is below what fp16 can hold.
_GPT_OSS = ck.Gate("silu", alpha=1.702, limit=7.0, up_offset=1.0)

Option = int | ck.Gate


class Race(NamedTuple):
    op: str
    shape: Shape
    # Input-sized tensors that forward plus backward must read or write. An op with matmuls has their number
    # here, and as its shape the tokens, the hidden size, and the vocabulary or the inner size.
    passes: int
    rivals: tuple[str, ...] | None = None  # All that take part beside cutekernels, if not everyone.
    dtype: torch.dtype = torch.bfloat16
    options: tuple[tuple[str, Option], ...] = ()

    @property
    def case(self) -> Case:
        options = dict(self.options)
        if self.op == "gated_mlp":
            options["joined"] = True  # The peers' best form.
        case = typical_case(OPS_BY_NAME[self.op], self.shape, self.dtype, options)
        if options.get("activation") == _GPT_OSS:  # It has biases, and stores its weights transposed.
            case = dataclasses.replace(case, dtypes={}, views=TRANSPOSED)
        scaled = self.dtype == torch.float16 and case.op.unreduced != {}  # A mean by default.
        return dataclasses.replace(case, loss_scale=FP16_LOSS_SCALE) if scaled else case

    @property
    def elements(self) -> int:
        """In one pass: the first input's, and the keys' too."""
        arguments = self.case.arguments("meta")
        return math.prod(self.shape) + (arguments["k"].numel() if "k" in arguments else 0)


_RMS_NORM_SHAPES = (
    (32768, 1024),
    (16384, 4096),
    (8192, 8192),
    (4096, 16384),
    (16384, 5120),
    (524288, 128),
    (1024, 65536),
    (16384, 4099),
)

_FUSED = (
    Race("fused_linear_cross_entropy", (8192, 4096, 128256), 3),
    Race("fused_linear_cross_entropy", (16384, 1024, 151936), 3),
    Race("fused_linear_jsd", (4096, 4096, 128256), 4),
)

# The other rivals take far longer.
_CLOSEST = ("cutekernels-library", "torch.compile", "liger-sm90", "quack")
_MLP_MATMULS = 6


def _dense(tokens: int, hidden: int, inner: int, classes: int) -> tuple[Race, Race]:
    """A model's loss and its MLP."""
    rivals = ("torch.compile", "quack")
    return (
        Race("fused_linear_cross_entropy", (tokens, hidden, classes), 3, rivals),
        Race("gated_mlp", (tokens, hidden, inner), _MLP_MATMULS, rivals),
    )


def _mixture(tokens: int, hidden: int, inner: int, **options: Option) -> Race:
    return Race("moe_mlp", (tokens, hidden, inner), _MLP_MATMULS, options=tuple(options.items()))


RACES = (
    *(Race("rms_norm", shape, 5) for shape in _RMS_NORM_SHAPES),
    Race("fused_add_rms_norm", (16384, 4096), 8),
    Race("fused_add_rms_norm", (8192, 8192), 8),
    *(Race("layer_norm", shape, 5) for shape in _RMS_NORM_SHAPES[:4]),
    Race("group_norm", (32, 512, 64, 64), 5),
    Race("group_norm", (16, 320, 96, 96), 5, ("eager", "torch.compile", "liger-triton")),  # A UNet's.
    *(Race("softmax", shape, 5) for shape in ((16384, 4096), (4096, 32768), (2048, 131072))),
    Race("swiglu", (8192, 14336), 8),
    Race("geglu", (8192, 14336), 8),
    Race("rope", (4, 32, 4096, 128), 4),  # With 8 heads of keys.
    Race("qk_norm", (4, 32, 4096, 128), 5),  # With RoPE.
    *(Race("gated_rms_norm", (8192, heads, 128), 8) for heads in (16, 32)),
    *(Race("causal_conv1d", (4, 2048, channels), 5) for channels in (6144, 8192)),  # With SiLU.
    *(Race("cross_entropy", (4096, classes), 3) for classes in (32000, 50257, 128256, 262144)),
    Race("logprob", (4096, 151936), 3),
    *(Race("kl_div", (4096, classes), 4) for classes in (32000, 128256)),
    *(Race("jsd", (4096, classes), 5) for classes in (32000, 128256)),
    *_FUSED,
    Race("fused_linear_logprob", (8192, 4096, 128256), 4, ("eager", *_CLOSEST)),
    *(race._replace(shape=(65536, *race.shape[1:]), rivals=_CLOSEST) for race in _FUSED),
    *(
        Race("gated_mlp", (8192, *sizes), _MLP_MATMULS)
        for sizes in ((1024, 3072), (2048, 8192), (4096, 12288))
    ),
    _mixture(8192, 2048, 768, experts=128, k=8),  # Qwen3-30B-A3B
    _mixture(8192, 4096, 14336, experts=8, k=2),  # Mixtral-8x7B
    _mixture(8192, 2880, 2880, experts=32, k=4, activation=_GPT_OSS, interleaved=True),  # gpt-oss-20b
    _mixture(8192, 2048, 1408, experts=64, k=6),  # DeepSeek-V2-Lite
)

OTHER_RACES = (
    *_dense(12345, 896, 4864, 151936),  # Qwen2.5-0.5B
    *_dense(7001, 1152, 6912, 262144),  # Gemma-3-1B
    *_dense(9999, 1536, 8960, 151936),  # Qwen2.5-1.5B
    *_dense(5555, 2560, 10240, 262208),  # Gemma-3-4B
    *_dense(6200, 3072, 8192, 32064),  # Phi-3-mini
    *_dense(4321, 3584, 18944, 152064),  # Qwen2.5-7B
    *_dense(2777, 5120, 14336, 131072),  # Mistral-Nemo
    *_dense(3500, 8192, 28672, 128256),  # Llama-3.1-70B
)

# No tile or rule is chosen by these. If one ever is, draw others.
FRESH_RACES = (
    *_dense(14000, 960, 2560, 49152),  # SmolLM2-360M
    *_dense(10240, 2048, 11008, 128256),  # SmolLM3-3B
    *_dense(4700, 4096, 11008, 100352),  # OLMo-2-7B
    *_dense(3900, 5120, 17920, 100352),  # Phi-4
    _mixture(12000, 2048, 1024, experts=64, k=8),  # OLMoE-1B-7B
    _mixture(5000, 4096, 6400, experts=16, k=2),  # Phi-3.5-MoE
)

# The cases of the chart and of the overall mean: those for which some peer has a kernel of its own.
_UNMATCHED = ("qk_norm", "gated_rms_norm", "causal_conv1d", "gated_mlp", "moe_mlp")
HEADLINE = {(race.op, race.shape) for race in RACES if race.rivals is None and race.op not in _UNMATCHED}

HOST_RACE = Race("rms_norm", (8, 4096), 5)
