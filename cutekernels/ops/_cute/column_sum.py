"""Sums over rows, such as a weight's gradient: fp32 partials from each cluster, then a second kernel.

Every addition has a fixed place in the order, so the result repeats bitwise.
"""

import cutlass.cute as cute
from cutlass import Float32, Int64

from cutekernels.ops._cute import ptx
from cutekernels.ops._cute.fragment import Fragment
from cutekernels.ops._cute.plan import Operand, RowPlan
from cutekernels.ops._cute.ptx import Value
from cutekernels.ops._cute.thread import Thread, shared_memory
from cutekernels.ops._plan import ceil_div, next_power_of_two

_LOADS_IN_FLIGHT = 8


class Partial:
    """One thread's running sums over the rows that it visits."""

    def __init__(self, thread: Thread) -> None:
        self.thread = thread
        self.count = thread.tile.steps * thread.tile.vector
        self.sums = cute.make_rmem_tensor(self.count, Float32)
        self.sums.fill(0.0)

    def add(self, fragment: Fragment, live: Value) -> None:
        old = [self.sums[i] for i in range(self.count)]
        for i, new in enumerate((fragment + Fragment(fragment.arch, old)).values):
            self.sums[i] = ptx.select(live, new, old[i])

    def flush(self, partials: Value) -> None:
        """Add up the block's rows, and write them as the cluster's row of `partials`."""
        thread, tile = self.thread, self.thread.tile
        scratch, block_column = thread.shared + thread.plan.staging_offset, thread.block * tile.block_columns
        mine = scratch + 4 * (thread.row * tile.block_columns + thread.column - block_column)
        cute.arch.sync_threads()
        for step in range(tile.steps):
            vector = [self.sums[step * tile.vector + i] for i in range(tile.vector)]
            ptx.store_shared(mine + 4 * step * thread.span, vector)
        cute.arch.sync_threads()
        target = partials + 4 * Int64(thread.cluster * tile.columns + block_column)
        for column in ptx.loop(thread.index, tile.block_columns, tile.threads):
            total = _sum_shared(scratch + 4 * column, tile.rows, 4 * tile.block_columns)
            ptx.store("st.global.b32", target + Int64(4 * column), [total])


class SecondStage:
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
        column = cute.arch.block_idx()[0] * self.columns + index % self.columns
        inside = column < self.plan.width
        total = cute.make_rmem_tensor(1, Float32)
        total[0] = Float32(0)
        for first in ptx.loop(index // self.columns, clusters, self.groups * _LOADS_IN_FLIGHT):
            words = []
            for cluster in (first + i * self.groups for i in range(_LOADS_IN_FLIGHT)):
                address = partials + 4 * Int64(cluster * self.plan.tile.columns + column)
                words += ptx.load("ld.global.cg.b32", address, predicate=inside & (cluster < clusters))
            total[0] += _sum_pairwise([ptx.as_float(word) for word in words])
        cute.arch.sync_threads()
        ptx.store_shared(shared + 4 * index, [total[0]])
        cute.arch.sync_threads()
        with ptx.when(inside & (index < self.columns)):
            result = _sum_shared(shared + 4 * index, self.groups, 4 * self.columns)
            word = ptx.pack([result, result], operand.dtype)[0]
            ptx.store(f"st.global.b{8 * operand.itemsize}", output + Int64(column * operand.itemsize), [word])


def _sum_shared(address: Value, count: int, stride: int) -> Value:
    return _sum_pairwise([ptx.as_float(ptx.load_shared(address + i * stride, 1)[0]) for i in range(count)])


def _sum_pairwise(values: list[Value]) -> Value:
    half = len(values) // 2
    return _sum_pairwise(values[:half]) + _sum_pairwise(values[half:]) if half else values[0]
