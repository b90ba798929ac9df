"""The kernel that ends a sum over rows, by adding up the fp32 partials that another kernel left.

Every addition has a fixed place in the order, so the result repeats bitwise.
"""

import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64

from cutekernels.core.sizes import ceil_div, next_power_of_two
from cutekernels.engines.cute import ptx

_LOADS_IN_FLIGHT = 8


class FinalSum:
    """Narrow rows have many partials, so several groups of threads share each column."""

    threads = 512
    shared_bytes = 4 * threads

    def __init__(self, width: int, pitch: int) -> None:
        """The rows of partials are `pitch` elements apart."""
        self.width, self.pitch = width, pitch
        self.groups = max(1, min(2**17 // next_power_of_two(width), 32))
        self.columns = self.threads // self.groups
        self.blocks = ceil_div(width, self.columns)

    def trace(self, block: Int32, partials: Int64, rows: Int32, output: Int64, dtype: torch.dtype) -> None:
        index, shared = cute.arch.thread_idx()[0], ptx.shared_memory()
        column = block * self.columns + index % self.columns
        inside = column < self.width
        total = ptx.Variable([Float32(0)])
        for first in ptx.loop(index // self.columns, rows, self.groups * _LOADS_IN_FLIGHT):
            words = []
            for row in (first + i * self.groups for i in range(_LOADS_IN_FLIGHT)):
                address = partials + 4 * Int64(row * self.pitch + column)
                words += ptx.load("ld.global.cg.b32", address, predicate=inside & (row < rows))
            total.set([total.get()[0] + _sum_pairwise([word.bitcast(Float32) for word in words])])
        ptx.store_shared(shared + 4 * index, total.get())
        cute.arch.sync_threads()
        with ptx.when(inside & (index < self.columns)):
            result = sum_shared(shared + 4 * index, self.groups, 4 * self.columns)
            ptx.store_element(output + Int64(column * dtype.itemsize), result, dtype)


def sum_shared(address: Int32, count: int, stride: int) -> Float32:
    return _sum_pairwise([ptx.load_shared(address + i * stride, 1)[0].bitcast(Float32) for i in range(count)])


def _sum_pairwise(values: list[Float32]) -> Float32:
    half = len(values) // 2
    return _sum_pairwise(values[:half]) + _sum_pairwise(values[half:]) if half else values[0]
