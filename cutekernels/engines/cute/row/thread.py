"""A thread's place in its tile."""

import copy

import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from cutekernels.core.sizes import round_up
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.row.plan import LINE_BYTES, RowPlan


class Thread:
    """In step `i`, the lanes of a strip hold adjacent vectors, starting `i * span` columns into it."""

    def __init__(self, plan: RowPlan, arch: Arch, block: Int32) -> None:
        """`block` counts from the first that has this plan."""
        self.plan, self.arch = plan, arch
        self.tile = tile = plan.tile
        self.shared = ptx.shared_memory(LINE_BYTES)
        self.span = tile.strip_lanes * tile.vector

        self.index = cute.arch.thread_idx()[0]
        self.cluster = Int32(Uint32(block) // (tile.cluster * plan.spread))
        self.block = Int32(Uint32(block) % tile.cluster)  # Within the cluster.
        self.row = self.index // tile.lanes if tile.rows > 1 else Int32(0)  # Within the block.
        self.lane = self.index % tile.strip_lanes  # Within the strip.
        # Within the part.
        self.strip = (self.block * tile.lanes + self.index % tile.lanes) // tile.strip_lanes
        self._move_to(Int32(Uint32(block) % plan.spread), tile.parts - 1)

    def in_part(self, part: Int32, last: int) -> "Thread":
        """`last` is the most that `part` can be."""
        moved = copy.copy(self)
        moved._move_to(part, last)
        return moved

    def in_pool(self) -> "Thread":
        """This thread in the pool taken as one row, with shared memory of its own."""
        pooled = Thread(self.plan.as_one_row(), self.arch, Int32(cute.arch.block_idx_in_cluster()))
        pooled.shared += self.plan.reducer_bytes
        return pooled

    def _move_to(self, part: Int32, last: int) -> None:
        strip_columns = self.tile.steps * self.span
        self.strip_column = (part * self.tile.strips + self.strip) * strip_columns
        self.column = self.strip_column + self.lane * self.tile.vector
        self._last_strip = (last + 1) * self.tile.part_columns - strip_columns

    def lane_after(self, count: int) -> Int32:
        """The lane of the warp that is `count` further round this strip."""
        lanes = self.tile.strip_lanes
        return (self.index & (32 - lanes)) | ((self.lane + count) & (lanes - 1))

    def never_ends_before(self, columns: int) -> bool:
        """Whether every strip has this many columns inside the row."""
        return self._last_strip + columns <= self.plan.width

    def is_before(self, limit: int, step: int, element: int) -> Boolean:
        """Whether this element of this step's vector is in a column before `limit`. A bool where possible."""
        offset = step * self.span + element
        if self._last_strip + offset + self.span - self.tile.vector < limit:
            return True
        if offset >= limit:
            return False
        # In whole vectors, so that a vector's elements mostly share one comparison.
        return self.column < round_up(limit - offset, self.tile.vector)

    def has_vector(self, step: int) -> Boolean:
        """Whether all of this step's vector lies inside the row."""
        return self.is_before(self.plan.width, step, self.tile.vector - 1)
