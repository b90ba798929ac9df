"""The shapes that are raced, all in bf16."""

from typing import NamedTuple

from cutekernels.testing.cases import NATIVE, Case, Shape
from cutekernels.testing.table import OPS


class Race(NamedTuple):
    op: str
    shape: Shape
    passes: int  # Input-sized tensors that forward plus backward must read or write.

    @property
    def case(self) -> Case:
        return Case(next(op for op in OPS if op.name == self.op), self.shape, NATIVE)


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
)

HOST_RACE = Race("rms_norm", (8, 4096), 5)
