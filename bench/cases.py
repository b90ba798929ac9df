"""The shapes that are raced."""

import dataclasses
import math
from typing import NamedTuple

import torch

from cutekernels.cli.arguments import OPS_BY_NAME
from cutekernels.testing.cases import Case, Shape
from cutekernels.testing.typical import typical_case

FP16_LOSS_SCALE = 2.0**13  # As in training. Without one, a mean's gradient is below what fp16 can hold.


class Race(NamedTuple):
    op: str
    shape: Shape
    # Input-sized tensors that forward plus backward must read or write. A fused loss has its bare matrix
    # products here, and tokens, hidden size and vocabulary as its shape.
    passes: int
    rivals: tuple[str, ...] | None = None  # All that take part beside cutekernels, if not everyone.
    dtype: torch.dtype = torch.bfloat16

    @property
    def case(self) -> Case:
        case = typical_case(OPS_BY_NAME[self.op], self.shape, self.dtype)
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

RACES = (
    *(Race("rms_norm", shape, 5) for shape in _RMS_NORM_SHAPES),
    Race("fused_add_rms_norm", (16384, 4096), 8),
    Race("fused_add_rms_norm", (8192, 8192), 8),
    *(Race("layer_norm", shape, 5) for shape in _RMS_NORM_SHAPES[:4]),
    Race("group_norm", (32, 512, 64, 64), 5),
    *(Race("softmax", shape, 5) for shape in ((16384, 4096), (4096, 32768), (2048, 131072))),
    Race("swiglu", (8192, 14336), 8),
    Race("geglu", (8192, 14336), 8),
    Race("rope", (4, 32, 4096, 128), 4),  # With 8 heads of keys.
    Race("qk_norm", (4, 32, 4096, 128), 5),  # With RoPE.
    *(Race("cross_entropy", (4096, classes), 3) for classes in (32000, 50257, 128256, 262144)),
    Race("logprob", (4096, 151936), 3),
    *(Race("kl_div", (4096, classes), 4) for classes in (32000, 128256)),
    *(Race("jsd", (4096, classes), 5) for classes in (32000, 128256)),
    *_FUSED,
    Race("fused_linear_logprob", (8192, 4096, 128256), 4, ("eager", "torch.compile", "liger-sm90")),
    *(
        race._replace(shape=(65536, *race.shape[1:]), rivals=("torch.compile", "liger-sm90", "quack"))
        for race in _FUSED
    ),
)

# The cases of the chart and of the overall mean: those for which some peer has a kernel of its own.
HEADLINE = {(race.op, race.shape) for race in RACES if race.rivals is None and race.op != "qk_norm"}

HOST_RACE = Race("rms_norm", (8, 4096), 5)
