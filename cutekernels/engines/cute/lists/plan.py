"""Everything that a list kernel is compiled for."""

import dataclasses

import torch

from cutekernels.core.lists import SUMS_FOR_A_CHUNK
from cutekernels.engines.cute.plan import Plan


@dataclasses.dataclass(frozen=True)
class Tile:
    threads: int = 32 * SUMS_FOR_A_CHUNK  # Each warp has a sum.

    def __str__(self) -> str:
        return f"threads={self.threads}"


@dataclasses.dataclass(frozen=True)
class ListPlan(Plan):
    """The number of chunks is passed at launch."""

    program = "cutekernels.engines.cute.lists.program"
    planners = ("cutekernels.engines.cute.lists.kernel",)

    dtype: torch.dtype
    operands: tuple[str, ...]  # Those present, in launch order.

    @property
    def traits(self) -> tuple[object, ...]:
        return self.dtype, *self.constants.values()

    def __str__(self) -> str:
        return f"lists {self.tile}"
