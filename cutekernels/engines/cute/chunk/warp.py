"""What a warp holds in its registers: bands of a matrix, and lines.

A *band* is 16 rows. In fp32 it is a Fragment in the order of `mma`'s sums, which has four values for each
8 columns; with only four, it is one column and broadcasts. A *line* is a Fragment of two adjacent numbers.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from cutekernels.dispatch.arch import WARP, Arch
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.chunk.arrays import Array
from cutekernels.engines.cute.chunk.matmuls import Band, Operand, multiply
from cutekernels.engines.cute.chunk.plan import DTYPE, GRANULE
from cutekernels.engines.cute.chunk.warpgroup import Queue
from cutekernels.engines.cute.fragment import Condition, Fragment

_QUAD = 4  # Adjacent threads, which share their rows.


class Warp:
    def __init__(self, arch: Arch, has_wgmma: bool) -> None:
        self.queue = Queue(arch) if has_wgmma else None
        self.arch, self.lane = arch, Int32(cute.arch.lane_idx())
        self.index = self.uniform(Int32(cute.arch.thread_idx()[0] >> 5))

    @property
    def row(self) -> Int32:
        """This and the next are the thread's first in a band."""
        return self.lane >> 2

    @property
    def column(self) -> Int32:
        return (self.lane & 3) * 2

    @property
    def thread(self) -> Int32:
        """Within the block."""
        return self.index * WARP + self.lane

    def uniform(self, value: Int32) -> Int32:
        """A value that all its threads have. The assembler then keeps it, and what follows from it, once."""
        return Int32(cute.arch.shuffle_sync(value, 0))

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        """Addresses and masks are worked out anew within this, and so are not held through a loop."""
        lane, self.lane = self.lane, ptx.pinned(self.lane) & (WARP - 1)
        yield
        self.lane = lane

    # Bands.

    def zeros(self, columns: int) -> Fragment:
        return self.all_of(0.0, columns)

    def all_of(self, value: Float32, columns: int = GRANULE) -> Fragment:
        return Fragment(self.arch, [Float32(value)] * (columns // 2))

    def rounded(self, band: Fragment) -> Band:
        return Band(self.arch, ptx.pack(band.values, DTYPE))

    def split(self, band: Fragment) -> tuple[Band, Band]:
        """The rounded band, and what its rounding left. Their sum has 16 significant bits."""
        rounded = self.rounded(band)
        return rounded, self.rounded(band.settled() - rounded.widened())

    def matmuls(
        self, lefts: Sequence[Operand], right: Operand, plus: Sequence[Fragment] = ()
    ) -> list[Fragment]:
        """Each `left @ right + plus`. They share the loads of `right`."""
        if self.queue:
            return [left.times(right, total) for left, total in itertools.zip_longest(lefts, plus)]
        return multiply(lefts, right, plus or [self.zeros(right.columns)] * len(lefts))

    def columns_of(self, band: Fragment, first: int, count: int) -> Fragment:
        return band.part(first // 2, count // 2)

    def side_by_side(self, bands: Sequence[Fragment]) -> Fragment:
        return Fragment(self.arch, [value for band in bands for value in band.values])

    def where(
        self, band: Fragment, test: Callable[[Int32, Int32], Boolean], otherwise: Fragment | float = 0.0
    ) -> Fragment:
        """`test` takes an element's row and column within the band."""
        holds = [test(self.row + down, self.column + across) for down, across in _places(band)]
        return Condition(band, holds).choose(band, otherwise)

    def row_sums(self, band: Fragment) -> Fragment:
        values = band.values
        rows = [functools.reduce(operator.add, [*values[at::4], *values[at + 1 :: 4]]) for at in (0, 2)]
        top, bottom = ptx.butterfly(operator.add, rows, _QUAD)
        return Fragment(self.arch, [top, top, bottom, bottom])

    def row_dots(self, one: Fragment, other: Fragment) -> Fragment:
        total = self.zeros(GRANULE)
        for at in range(0, len(one.values), 4):
            total = one.part(at, 4) * other.part(at, 4) + total
        return self.row_sums(total)

    def column_sums(self, band: Fragment) -> Fragment:
        """Each row gets them."""
        values, firsts = band.values, range(0, len(band.values), 4)
        pairs = [values[at + side] + values[at + side + 2] for at in firsts for side in (0, 1)]
        sums = list(ptx.butterfly(operator.add, pairs, WARP // _QUAD, _QUAD))
        return Fragment(self.arch, [each for at in firsts for each in sums[at // 2 :][:2] * 2])

    def load_band(self, matrix: Array) -> Fragment:
        """Its first rows, an element at a time."""
        own = matrix[self.row :, self.column :]
        return Fragment(self.arch, [own[place].load() for place in _places(self.zeros(matrix.shape[1]))])

    def store_band(self, matrix: Array, band: Fragment) -> None:
        own = matrix[self.row :, self.column :]
        for place, value in zip(_places(band), band.values, strict=True):
            own[place].store(value)

    # Lines.

    def load_line(self, vector: Array) -> Fragment:
        """With zeros past its end."""
        own = vector[2 * self.lane :]
        return Fragment(self.arch, [own[at].load(own.shape[0] > at) for at in (0, 1)])

    def store_line(self, vector: Array, line: Fragment) -> None:
        own = vector[2 * self.lane :]
        for at, value in enumerate(line.values):
            own[at].store(value, own.shape[0] > at)

    def total(self, numbers: Fragment) -> Fragment:
        """Of all the warp's values."""
        return Fragment(self.arch, ptx.butterfly(operator.add, numbers.thread_sum().values, WARP))

    def sums_before(self, line: Fragment) -> Fragment:
        """For each number, the sum of those before it."""
        return Fragment(self.arch, self._running_sums("up", *line.values))

    def sums_after(self, line: Fragment) -> Fragment:
        return Fragment(self.arch, self._running_sums("down", *line.values[::-1])[::-1])

    def _running_sums(self, direction: str, first: Float32, second: Float32) -> list[Float32]:
        def shifted(value: Float32, lanes: int) -> Float32:
            edge = 0 if direction == "up" else WARP - 1
            shuffle = f"shfl.sync.{direction}.b32 $0|p, $1, {lanes}, {edge}, -1;"
            text = f"{{ .reg .pred p; {shuffle} selp.f32 $0, $0, 0f00000000, p; }}"
            return ptx.asm(text, value, outputs=[Float32])[0]

        total = shifted(first + second, 1)
        for bit in range(WARP.bit_length() - 1):
            total += shifted(total, 1 << bit)
        return [total, total + first]


def _places(band: Fragment) -> Iterator[tuple[int, int]]:
    """Each value's row and column, from the thread's first."""
    return ((at // 2 % 2 * GRANULE, at // 4 * GRANULE + at % 2) for at in range(len(band.values)))
