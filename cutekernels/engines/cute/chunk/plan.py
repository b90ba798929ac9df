"""Everything that a chunk kernel is compiled for, and the shared memory that follows from it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from cutekernels.core.sizes import round_up
from cutekernels.dispatch.arch import SWIZZLE_BYTES, WARP
from cutekernels.engines.cute.plan import Plan

DTYPE = torch.bfloat16  # Of every matmul's operands.
BAND = 16  # The rows that a warp holds, and the side of a matmul's blocks.
GRANULE = 8  # Adjacent elements that a thread moves at once.
GRANULE_BYTES = 16
LINE = 2 * WARP  # The numbers in a line, of which each thread holds two.
OPEN_DIMS = 2  # The leading dimensions of an operand, whose sizes and strides are passed at launch.
BANKS_BYTES = 128
BARRIER_BYTES = 8


@dataclasses.dataclass(frozen=True)
class Tile:
    workers: int  # Warps.
    movers: int = 0  # Further warps, which make all the copies.
    stages: int = 1
    resident: int = 1  # Blocks on each SM.
    wgmma: bool = False  # Only Hopper has it. Each four workers must share their right operands.

    @property
    def threads(self) -> int:
        return (self.workers + self.movers) * WARP

    def __str__(self) -> str:
        warps = f"workers={self.workers} movers={self.movers}"
        return f"{warps} stages={self.stages} resident={self.resident}" + " wgmma" * self.wgmma


class MatrixBuffer(NamedTuple):
    """A matrix in shared memory, as panels of 64 or else 32 columns, in the swizzle that `wgmma` reads."""

    rows: int
    columns: int
    is_lower: bool = False  # Whether its blocks above the diagonal are zeros, which global memory lacks.

    @property
    def panel(self) -> int:
        """Its columns."""
        return math.gcd(self.columns, BANKS_BYTES // DTYPE.itemsize)

    @property
    def pitch(self) -> int:
        """The bytes from row to row."""
        return self.panel * DTYPE.itemsize

    @property
    def size(self) -> int:
        return self.rows * self.columns * DTYPE.itemsize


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
    mapped: Mapping[str, MatrixBuffer] = {}  # The operands that a relay moves by TMA, and their buffers.

    def size(self, stages: int) -> int:
        """Any mbarriers come last."""
        return size_of(self.once) + stages * (size_of(self.staged) + BARRIER_BYTES * bool(self.mapped))


def size_of(buffers: Buffers) -> int:
    """With padding, since every matrix must be aligned to the swizzle."""
    return round_up(sum(each.size for each in buffers.values()), SWIZZLE_BYTES)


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
