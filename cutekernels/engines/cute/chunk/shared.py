"""Matrices and lines in shared memory."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from cutekernels.dispatch.arch import WARP
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.chunk.arrays import Array
from cutekernels.engines.cute.chunk.matmuls import Band, Operand
from cutekernels.engines.cute.chunk.plan import BAND, DTYPE, GRANULE, GRANULE_BYTES, LINE, MatrixBuffer
from cutekernels.engines.cute.chunk.tensor_maps import TensorMap
from cutekernels.engines.cute.chunk.warp import Warp
from cutekernels.engines.cute.chunk.warpgroup import describe
from cutekernels.engines.cute.fragment import Fragment
from cutekernels.engines.cute.ptx import Words

_NUMBER_BYTES = 4


@dataclasses.dataclass
class View(Operand):
    """Whole blocks of a matrix, which a warp reads or writes."""

    warp: Warp
    address: Int32  # Of the buffer.
    buffer: MatrixBuffer
    rows: int
    columns: int
    first: tuple[Int32, Int32] = (
        0,
        0,
    )  # Its row and column. Like its sizes, they are after any transposition.
    is_transposed: bool = False

    def __post_init__(self) -> None:
        self.arch = self.warp.arch

    @property
    def T(self) -> "View":
        return self._view(self.columns, self.rows, self.first[::-1], not self.is_transposed)

    def band(self, index: Int32, rows: int = BAND) -> "View":
        """One of the runs of so many rows."""
        return self._view(
            rows, self.columns, (self.first[0] + index * rows, self.first[1]), self.is_transposed
        )

    def strip(self, index: Int32, columns: int = BAND) -> "View":
        return self.T.band(index, columns).T

    def load(self) -> Band:
        return Band(self.arch, [word for at in range(self.columns // BAND) for word in self.as_left(at)])

    def store(self, band: Band) -> None:
        opcode = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * self.is_transposed}.shared.b16"
        for at in range(self.columns // BAND):
            ptx.store(opcode, self._row_of(0, at), band.as_left(at))

    def after(self, left: Operand, plus: Fragment | None) -> Fragment:
        if not self.warp.queue:
            return super().after(left, plus)
        downs = range(left.columns // BAND)
        descriptors = [describe(self.buffer, sum(self._place_of(down, 0))) for down in downs]
        return self.warp.queue.start(
            [*map(left.as_left, downs)], descriptors, self.columns, self.is_transposed, plus
        )

    def has_block(self, down: int, across: int) -> bool:
        is_triangle = self.buffer.is_lower and self.rows == self.columns == self.buffer.rows
        return not is_triangle or (down <= across if self.is_transposed else across <= down)

    def as_left(self, across: int) -> Words:
        return self._load(0, across, self.is_transposed)

    def as_right(self, down: int, across: int) -> Words:
        return self._load(down, across, not self.is_transposed)

    def _view(self, rows: int, columns: int, first: tuple[Int32, Int32], is_transposed: bool) -> "View":
        return View(self.warp, self.address, self.buffer, rows, columns, first, is_transposed)

    def _load(self, down: int, across: int, transposes: bool) -> Words:
        opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposes}.shared.b16"
        return ptx.load(opcode, self._row_of(down, across), 4)

    def _place_of(self, down: int, across: int) -> tuple[Int32, Int32]:
        """The address of a block's first row in its panel, and the bytes along that before the swizzle."""
        buffer, place = self.buffer, (self.first[0] + down * BAND, self.first[1] + across * BAND)
        row, column = place[::-1] if self.is_transposed else place
        panels = (column & -buffer.panel) * (buffer.rows * DTYPE.itemsize)
        return self.address + panels + row * buffer.pitch, (column & (buffer.panel - 1)) * DTYPE.itemsize

    def _row_of(self, down: int, across: int) -> Int32:
        """Each thread names one row of one of a block's squares."""
        lane, (start, along) = self.warp.lane, self._place_of(down, across)
        square = lane >> 3 & 1, lane >> 4
        below, beside = square[::-1] if self.is_transposed else square
        return start + (self._swizzled(below * GRANULE + (lane & 7), beside) ^ along)

    def _swizzled(self, row: Int32, granule: Int32) -> Int32:
        """The bytes from a panel's start. Eight rows of a granule lie in different banks."""
        plain = row * self.buffer.pitch + granule * GRANULE_BYTES
        return plain ^ (plain >> 3 & (self.buffer.pitch - GRANULE_BYTES))


class _Granule(NamedTuple):
    address: Int32
    row: int  # This and the next are from the thread's first granule.
    column: int
    is_held: Boolean


class Matrix(View):
    """A whole buffer, which a power of two of the block's threads fill or empty together.

    Adjacent threads copy adjacent bytes. `cp.async` is several times slower if they scatter them.
    """

    def __init__(
        self, warp: Warp, address: Int32, buffer: MatrixBuffer, team: range, barrier: cute.Pointer | None
    ) -> None:
        super().__init__(warp, address, buffer, buffer.rows, buffer.columns)
        self._team, self._across, self._barrier = team, buffer.panel // GRANULE, barrier

    def fetch(self, source: Array) -> None:
        """Start copying its first columns, with zeros below its last row."""
        self._copy(
            source,
            self._fetch_granules,
            lambda by: by.load(source.corner, self.buffer, self.address, self._barrier),
        )

    def send(self, target: Array) -> None:
        """Copy as many rows as it has, or start to."""
        self._copy(target, self._send_granules, lambda by: by.store(target.corner, self.buffer, self.address))

    def _copy(
        self, array: Array, by_threads: Callable[[Array], None], by_tma: Callable[[TensorMap], None]
    ) -> None:
        """TMA would not stop at the array's last row."""
        if not array.map:
            return by_threads(array)
        is_whole = isinstance(array.shape[0], int) or array.shape[0] >= self.rows
        with ptx.when(ptx.both(is_whole, self.warp.index == self._team.start // WARP)):
            by_tma(array.map)
        if is_whole is not True:
            with ptx.when(~is_whole):
                by_threads(array)

    def _fetch_granules(self, source: Array) -> None:
        own, is_lower = self._own(source), self.buffer.is_lower
        for each in self._granules():
            place, exists = own.row_after(each.row) + each.column * DTYPE.itemsize, self._exists(source, each)
            if is_lower:
                ptx.copy_async(
                    each.address, place, GRANULE_BYTES, GRANULE_BYTES, ptx.both(each.is_held, exists)
                )
            else:
                with ptx.when(each.is_held):
                    ptx.copy_granule_async(each.address, place, Boolean(exists))

    def _send_granules(self, target: Array) -> None:
        own, granules = self._own(target), list(self._granules())
        loaded = [ptx.load_shared(each.address, 4, each.is_held) for each in granules]
        for each, words in zip(granules, loaded, strict=True):
            place = own.row_after(each.row) + each.column * DTYPE.itemsize
            ptx.store("st.global.v4.b32", place, words, ptx.both(each.is_held, self._exists(target, each)))

    def clear(self) -> None:
        for each in self._granules():
            ptx.store_shared(each.address, [Int32(0)] * 4, each.is_held)

    def share(self) -> Iterator[Fragment]:
        """This thread's granules, for sums over the whole matrix."""
        for each in self._granules():
            yield Band(self.arch, ptx.load_shared(each.address, 4, each.is_held)).widened()

    def _first(self) -> tuple[Int32, Int32]:
        """The row of the thread's first granule, and its place in that."""
        thread = self.warp.thread - self._team.start
        return thread >> (self._across.bit_length() - 1), self.warp.lane & (self._across - 1)

    def _own(self, array: Array) -> Array:
        row, granule = self._first()
        return array[row:, granule * GRANULE :]

    def _exists(self, array: Array, each: _Granule) -> Boolean:
        """In global memory."""
        row, granule = self._first()
        if self.buffer.is_lower:
            return (granule * GRANULE + each.column) & -BAND <= row + each.row
        return isinstance(array.shape[0], int) or array.shape[0] - row > each.row

    def _granules(self) -> Iterator[_Granule]:
        (first, granule), down = self._first(), len(self._team) // self._across
        own = self.address + self._swizzled(first, granule)
        for row in range(0, self.rows, down):
            for column in range(0, self.columns, self.buffer.panel):
                address = own + row * self.buffer.pitch + column * self.rows * DTYPE.itemsize
                yield _Granule(address, row, column, row + down <= self.rows or first < self.rows - row)


@dataclasses.dataclass(frozen=True)
class Lines:
    """A run of lines. But for `fetch`, the methods act on the first."""

    warp: Warp
    address: Int32
    count: int
    team: range  # The threads that copy.

    def __getitem__(self, line: Int32) -> "Lines":
        return self._after(line * LINE)

    def band(self, index: Int32, numbers: int = BAND) -> "Lines":
        """From the start of one of the runs of so many numbers."""
        return self._after(index * numbers)

    def fetch(self, source: Array) -> None:
        """Start copying contiguous lines to all of these."""
        offset, size = (self.warp.thread - self.team.start) * GRANULE_BYTES, self.count * LINE * _NUMBER_BYTES
        for first in range(0, size, step := len(self.team) * GRANULE_BYTES):
            is_held = first + step <= size or offset < size - first
            own = offset + first
            ptx.copy_async(self.address + own, source.address + own, GRANULE_BYTES, GRANULE_BYTES, is_held)

    def load(self) -> Fragment:
        return self._fragment(self._numbers(2 * self.warp.lane, 2))

    def store(self, line: Fragment) -> None:
        ptx.store_shared(self._after(2 * self.warp.lane).address, line.values)

    def last(self) -> Fragment:
        return self._fragment(self._numbers(LINE - 1, 1))

    def by_row(self) -> Fragment:
        """A band in which each row has its own number."""
        return self._fragment([n for at in (0, GRANULE) for n in self._numbers(self.warp.row + at, 1) * 2])

    def by_column(self, columns: int = LINE) -> Fragment:
        own = self._after(self.warp.column)
        return self._fragment([n for at in range(0, columns, GRANULE) for n in own._numbers(at, 2) * 2])

    def store_by_row(self, band: Fragment) -> None:
        own = self._after(self.warp.row)
        for at, value in zip((0, GRANULE), band.values[::2], strict=True):
            ptx.store_shared(own._after(at).address, [value], self.warp.column == 0)

    def store_by_column(self, band: Fragment) -> None:
        own = self._after(self.warp.column)
        for at in range(0, len(band.values), 4):
            ptx.store_shared(own._after(2 * at).address, band.values[at : at + 2], self.warp.row == 0)

    def _after(self, numbers: Int32) -> "Lines":
        return dataclasses.replace(self, address=self.address + numbers * _NUMBER_BYTES)

    def _numbers(self, first: Int32, count: int) -> list[Float32]:
        return [word.bitcast(Float32) for word in ptx.load_shared(self._after(first).address, count)]

    def _fragment(self, values: list[Float32]) -> Fragment:
        return Fragment(self.warp.arch, values)
