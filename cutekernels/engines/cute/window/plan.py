"""Everything that a window kernel is compiled for."""

import dataclasses
from typing import NamedTuple

import torch

from cutekernels.core.operands import Role
from cutekernels.core.sizes import ceil_div
from cutekernels.engines.cute.plan import Plan

STEP = 4  # The tokens that a thread fetches together, and walks in one turn of its loop.
BOUNDARIES = "cu_seqlens"  # The operand that says where samples begin.


@dataclasses.dataclass(frozen=True)
class Tile:
    """A block's threads lie side by side, and walk the same tokens."""

    vector: int  # The adjacent channels that a thread holds.
    steps: int  # In a run. With 0, the runs are so long that all blocks are resident at once.
    stages: int  # The steps that are fetched ahead, to shared memory.
    threads: int
    resident: int  # The blocks that share an SM's registers.

    def __str__(self) -> str:
        run = STEP * self.steps or "resident"
        return f"tile={run}x{self.vector * self.threads} vector={self.vector} stages={self.stages}"


class Operand(NamedTuple):
    name: str
    role: Role
    dtype: torch.dtype
    per_channel: int  # Elements, for a PARAMETER or a COLUMN_SUM.


@dataclasses.dataclass(frozen=True)
class WindowPlan(Plan):
    """The numbers of tokens and samples, and each operand's pitch, are passed at launch."""

    program = "cutekernels.engines.cute.window.program"
    planners = ("cutekernels.engines.cute.window.kernel",)

    channels: int
    delay: int  # A token's result is stored so many tokens later. A run walks that far into the next.
    operands: tuple[Operand, ...]  # Those present, in launch order.
    copies: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    def having(self, *roles: Role) -> list[Operand]:
        return [operand for operand in self.operands if operand.role in roles]

    @property
    def across(self) -> int:
        """The blocks that share a run."""
        return ceil_div(self.channels, self.tile.vector * self.tile.threads)

    @property
    def stage_bytes(self) -> int:
        itemsizes = sum(operand.dtype.itemsize for operand in self.having(Role.READ))
        return STEP * self.tile.threads * self.tile.vector * itemsizes

    @property
    def shared_bytes(self) -> int:
        return self.tile.stages * self.stage_bytes

    @property
    def traits(self) -> tuple[tuple[str, int, int], ...] | None:
        sizes = tuple((each.name, each.dtype.itemsize, each.per_channel) for each in self.operands)
        return sizes if self.channels else None

    def __str__(self) -> str:
        copies = (f"copies:{name}" for name in self.copies)
        return " ".join([f"window {self.tile}", *copies]) + " tuned" * self.tuned
