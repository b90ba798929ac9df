"""Sums over rows, such as a weight's gradient: fp32 partials from each cluster, then a FinalSum.

Every addition has a fixed place in the order, so the result repeats bitwise.
"""

import cutlass.cute as cute
from cutlass import Float32, Int64

from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.final_sum import sum_shared
from cutekernels.engines.cute.fragment import Fragment
from cutekernels.engines.cute.ptx import Value
from cutekernels.engines.cute.row.thread import Thread


class Partial:
    """One thread's running sums over the rows that it visits."""

    def __init__(self, thread: Thread) -> None:
        self.thread = thread
        self.sums = ptx.Variable([Float32(0)] * (thread.tile.steps * thread.tile.vector))

    def add(self, fragment: Fragment, live: Value) -> None:
        old = self.sums.get()
        new = (fragment + Fragment(fragment.arch, old)).values
        self.sums.set([ptx.select(live, *choices) for choices in zip(new, old, strict=True)])

    def flush(self, partials: Value) -> None:
        """Add up the block's rows, and write them as the cluster's row of `partials`."""
        thread, tile, sums = self.thread, self.thread.tile, self.sums.get()
        scratch, block_column = thread.shared + thread.plan.staging_offset, thread.block * tile.block_columns
        mine = scratch + 4 * (thread.row * tile.block_columns + thread.column - block_column)
        cute.arch.sync_threads()
        for step in range(tile.steps):
            vector = sums[step * tile.vector : (step + 1) * tile.vector]
            ptx.store_shared(mine + 4 * step * thread.span, vector)
        cute.arch.sync_threads()
        target = partials + 4 * (Int64(thread.cluster) * tile.columns + Int64(block_column))
        for column in ptx.loop(thread.index, tile.block_columns, tile.threads):
            total = sum_shared(scratch + 4 * column, tile.rows, 4 * tile.block_columns)
            ptx.store("st.global.b32", target + Int64(4 * column), [total])
