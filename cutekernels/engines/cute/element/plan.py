"""Everything that an element kernel is compiled for."""

import dataclasses

import torch

from cutekernels.engines.cute.plan import Plan


@dataclasses.dataclass(frozen=True)
class Tile:
    threads: int = 128

    def __str__(self) -> str:
        return f"threads={self.threads}"


@dataclasses.dataclass(frozen=True)
class ElementPlan(Plan):
    """The number of elements is passed at launch."""

    program = "cutekernels.engines.cute.element.program"
    planners = ("cutekernels.engines.cute.element.kernel",)

    operands: tuple[tuple[str, torch.dtype], ...]  # Those present, in launch order.

    @property
    def traits(self) -> int:
        return len(self.operands)

    def __str__(self) -> str:
        return f"elements {self.tile}"
