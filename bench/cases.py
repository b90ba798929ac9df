"""The shapes that are raced, all in bf16."""

import math
from typing import NamedTuple

from cutekernels.testing.cases import NATIVE, Case, Shape
from cutekernels.testing.table import OPS


class Race(NamedTuple):
    op: str
    shape: Shape
    passes: int  # Input-sized tensors that forward plus backward must read or write.

    @property
    def case(self) -> Case:
        op = next(op for op in OPS if op.name == self.op)
        if op.tables:  # As Hugging Face passes them.
            views = dict.fromkeys(["q", "k", "dq_y", "dk_y"], "token-major")
            return Case(
                op,
                self.shape,
                NATIVE,
                views=views,
                mirrored=True,
                shapes=dict.fromkeys(op.tables, (1, *self.shape[2:])),
            )
        return Case(op, self.shape, NATIVE, options={"num_groups": 32} if op.options else {})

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
)

HOST_RACE = Race("rms_norm", (8, 4096), 5)
