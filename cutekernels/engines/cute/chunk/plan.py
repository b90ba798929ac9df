"""Everything that a chunk kernel is compiled for, and the shared memory that follows from it."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import torch

from cutekernels.dispatch.arch import WARP
from cutekernels.engines.cute.plan import Plan

DTYPE = torch.bfloat16  # Of every matmul's operands.
BAND = 16  # The rows that a warp holds, and the side of a matmul's blocks.
GRANULE = 8  # Adjacent elements that a thread moves at once.
GRANULE_BYTES = 16
LINE = 2 * WARP  # The numbers in a line, of which each thread holds two.
OPEN_DIMS = 2  # The leading dimensions of an operand, whose sizes and strides are passed at launch.
_BANKS_BYTES = 128


@dataclasses.dataclass(frozen=True)
class Tile:
    warps: int
    stages: int = 1
    resident: int = 1  # Blocks on each SM.

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def __str__(self) -> str:
        return f"warps={self.warps} stages={self.stages} resident={self.resident}"


class MatrixBuffer(NamedTuple):
    """A matrix in shared memory, as strips that are one granule wide."""

    rows: int
    columns: int
    is_lower: bool = False  # Whether its blocks above the diagonal are zeros, and so never moved or read.

    @property
    def across(self) -> int:
        """Adjacent threads that copy one row."""
        strips = self.columns // GRANULE
        return min(strips & -strips, _BANKS_BYTES // GRANULE_BYTES)

    @property
    def pitch(self) -> int:
        """The bytes from strip to strip. The padding spreads a row's granules over the banks."""
        return self.rows * GRANULE_BYTES + _BANKS_BYTES // self.across

    @property
    def size(self) -> int:
        return self.columns // GRANULE * self.pitch


class LineBuffer(NamedTuple):
    """Lines of fp32 in shared memory."""

    lines: int

    @property
    def size(self) -> int:
        return self.lines * LINE * torch.float32.itemsize


Buffers = Mapping[str, MatrixBuffer | LineBuffer]


class Space(NamedTuple):
    """A block's shared memory."""

    once: Buffers
    staged: Buffers  # Each of the pipeline's stages has these.

    def size(self, stages: int) -> int:
        return size_of(self.once) + stages * size_of(self.staged)


def size_of(buffers: Buffers) -> int:
    return sum(each.size for each in buffers.values())


class Operand(NamedTuple):
    name: str
    dtype: torch.dtype
    open_dims: int
    inner: tuple[int, ...]  # The sizes of its other dimensions, which are contiguous.


@dataclasses.dataclass(frozen=True)
class ChunkPlan(Plan):
    program = "cutekernels.engines.cute.chunk.program"
    planners = ("cutekernels.engines.cute.chunk.kernel",)

    operands: tuple[Operand, ...]  # Those present, in launch order.
    space: Space
    copied: tuple[str, ...] = dataclasses.field(repr=False)  # The operands that pass through a copy.

    @property
    def shared_bytes(self) -> int:
        return self.space.size(self.tile.stages)

    @property
    def traits(self) -> tuple[object, ...]:
        return self.tile, len(self.operands)

    def __str__(self) -> str:
        return f"chunks {self.tile}" + " tuned" * self.tuned + "".join(f", copies {n}" for n in self.copied)
