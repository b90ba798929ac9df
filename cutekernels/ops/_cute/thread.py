"""A thread's place in its tile."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cutekernels.dispatch.arch import Arch
from cutekernels.ops._cute.plan import RowPlan
from cutekernels.ops._cute.ptx import Value


def shared_memory() -> Value:
    """The address of the block's shared memory."""
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=16).toint())


class Thread:
    """In step `i`, the lanes of a strip hold adjacent vectors, starting `i * span` columns into it."""

    def __init__(self, plan: RowPlan, arch: Arch) -> None:
        self.plan, self.arch = plan, arch
        self.tile = tile = plan.tile
        self.shared = shared_memory()
        self.span = tile.strip_lanes * tile.vector

        self.index = cute.arch.thread_idx()[0]
        block = cute.arch.block_idx()[0]
        self.cluster, self.block = (
            block // tile.cluster,
            block % tile.cluster,
        )  # `block` is within the cluster.
        self.row = self.index // tile.lanes if tile.rows > 1 else Int32(0)  # Within the block.
        self.lane = self.index % tile.strip_lanes  # Within the strip.
        self.strip = (
            self.block * tile.lanes + self.index % tile.lanes
        ) // tile.strip_lanes  # Within the row.
        self.strip_column = self.strip * (tile.steps * self.span)
        self.column = self.strip_column + self.lane * tile.vector

    def never_ends_before(self, columns: int) -> bool:
        """Whether every strip has this many columns inside the row."""
        return self.tile.columns - self.tile.steps * self.span + columns <= self.plan.width

    def has_vector(self, step: int) -> Value:
        """Whether all of this step's vector lies inside the row."""
        if self.never_ends_before((step + 1) * self.span):
            return True
        return self.column <= self.plan.width - self.tile.vector - step * self.span
