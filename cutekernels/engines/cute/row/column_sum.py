"""Sums over rows, such as a weight's gradient: fp32 partials from each cluster, then a second kernel.

Every addition has a fixed place in the order, so the result repeats bitwise.
"""

import cutlass.cute as cute
from cutlass import Float32, Int64

from cutekernels.core.sizes import ceil_div, next_power_of_two
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.fragment import Fragment
from cutekernels.engines.cute.ptx import Value
from cutekernels.engines.cute.row.plan import Operand, RowPlan
from cutekernels.engines.cute.row.thread import Thread, shared_memory

_LOADS_IN_FLIGHT = 8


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
            total = _sum_shared(scratch + 4 * column, tile.rows, 4 * tile.block_columns)
            ptx.store("st.global.b32", target + Int64(4 * column), [total])


class FinalSum:
    """Adds up the partials. Narrow rows have many, so several groups of threads share each column."""

    threads = 512

    def __init__(self, plan: RowPlan) -> None:
        self.plan = plan
        self.groups = max(1, min(2**17 // next_power_of_two(plan.width), 32))
        self.columns = self.threads // self.groups
        self.blocks = ceil_div(plan.width, self.columns)
        self.shared_bytes = 4 * self.threads

    def trace(self, operand: Operand, partials: Value, clusters: Value, output: Value) -> None:
        index, shared = cute.arch.thread_idx()[0], shared_memory()
        block = cute.arch.block_idx()[0]
        if self.plan.batched:
            batch, block = Int64(block // self.blocks), block % self.blocks
            partials += batch * Int64(clusters) * (4 * self.plan.tile.columns)
            output += batch * (self.plan.width * operand.itemsize)
        column = block * self.columns + index % self.columns
        inside = column < self.plan.width
        total = ptx.Variable([Float32(0)])
        for first in ptx.loop(index // self.columns, clusters, self.groups * _LOADS_IN_FLIGHT):
            words = []
            for cluster in (first + i * self.groups for i in range(_LOADS_IN_FLIGHT)):
                address = partials + 4 * Int64(cluster * self.plan.tile.columns + column)
                words += ptx.load("ld.global.cg.b32", address, predicate=inside & (cluster < clusters))
            total.set([total.get()[0] + _sum_pairwise([word.bitcast(Float32) for word in words])])
        ptx.store_shared(shared + 4 * index, total.get())
        cute.arch.sync_threads()
        with ptx.when(inside & (index < self.columns)):
            result = _sum_shared(shared + 4 * index, self.groups, 4 * self.columns)
            word = ptx.pack([result, result], operand.dtype)[0]
            ptx.store(f"st.global.b{8 * operand.itemsize}", output + Int64(column * operand.itemsize), [word])


def _sum_shared(address: Value, count: int, stride: int) -> Value:
    return _sum_pairwise([ptx.load_shared(address + i * stride, 1)[0].bitcast(Float32) for i in range(count)])


def _sum_pairwise(values: list[Value]) -> Value:
    half = len(values) // 2
    return _sum_pairwise(values[:half]) + _sum_pairwise(values[half:]) if half else values[0]
