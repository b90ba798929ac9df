"""Everything that a cast kernel is compiled for."""

import dataclasses

import torch

from cutekernels.core.precision import RUN, SQUARE
from cutekernels.dispatch.arch import WARP
from cutekernels.engines.cute.plan import Plan

VECTOR = 8  # The adjacent columns that a thread holds.
WARPS_DOWN = SQUARE // RUN


@dataclasses.dataclass(frozen=True)
class Tile:
    """A warp holds RUN rows, and a block SQUARE."""

    rows: int = 8  # That a thread holds. As many threads lie side by side in a warp.
    across: int = 1  # Warps side by side.

    @property
    def threads(self) -> int:
        return WARP * WARPS_DOWN * self.across

    @property
    def columns(self) -> int:
        return VECTOR * self.rows * self.across

    def __str__(self) -> str:
        return f"tile={SQUARE}x{self.columns} rows={self.rows}"


@dataclasses.dataclass(frozen=True)
class CastPlan(Plan):
    """The matrix's sizes and each operand's pitch are passed at launch."""

    program = "cutekernels.engines.cute.cast.program"
    planners = ("cutekernels.engines.cute.cast.kernel",)

    operands: tuple[tuple[str, torch.dtype], ...]  # Those present, in launch order.

    @property
    def traits(self) -> tuple[tuple[str, int], ...]:
        return tuple((name, dtype.itemsize) for name, dtype in self.operands)

    def __str__(self) -> str:
        return f"cast {self.tile}" + " tuned" * self.tuned
