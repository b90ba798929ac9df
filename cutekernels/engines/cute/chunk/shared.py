"""Matrices and lines in shared memory."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32

from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.chunk.arrays import Array
from cutekernels.engines.cute.chunk.matmuls import Band, Operand
from cutekernels.engines.cute.chunk.plan import BAND, DTYPE, GRANULE, GRANULE_BYTES, LINE, MatrixBuffer
from cutekernels.engines.cute.chunk.warp import Warp
from cutekernels.engines.cute.fragment import Fragment
from cutekernels.engines.cute.ptx import Words

_NUMBER_BYTES = 4


@dataclasses.dataclass
class View(Operand):
    """Whole blocks of a matrix, which a warp reads or writes."""

    warp: Warp
    address: Int32
    rows: int
    columns: int
    steps: tuple[int, int]  # The bytes to the next square of 8×8: down, and across.
    is_lower: bool = False  # As it lies, before any transposition.
    is_transposed: bool = False

    def __post_init__(self) -> None:
        self.arch = self.warp.arch

    @property
    def T(self) -> "View":
        sizes = self.columns, self.rows
        return View(self.warp, self.address, *sizes, self.steps[::-1], self.is_lower, not self.is_transposed)

    def band(self, index: Int32, rows: int = BAND) -> "View":
        """One of the runs of so many rows."""
        address = self.address + index * (rows // GRANULE * self.steps[0])
        return View(self.warp, address, rows, self.columns, self.steps, False, self.is_transposed)

    def strip(self, index: Int32, columns: int = BAND) -> "View":
        return self.T.band(index, columns).T

    def load(self) -> Band:
        return Band(self.arch, [word for at in range(self.columns // BAND) for word in self.as_left(at)])

    def store(self, band: Band) -> None:
        opcode = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * self.is_transposed}.shared.b16"
        for at in range(self.columns // BAND):
            ptx.store(opcode, self._row_of(0, at), band.as_left(at))

    def has_block(self, down: int, across: int) -> bool:
        return not self.is_lower or (down <= across if self.is_transposed else across <= down)

    def as_left(self, across: int) -> Words:
        return self._load(0, across, self.is_transposed)

    def as_right(self, down: int, across: int) -> Words:
        return self._load(down, across, not self.is_transposed)

    def _load(self, down: int, across: int, transposes: bool) -> Words:
        opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposes}.shared.b16"
        return ptx.load(opcode, self._row_of(down, across), 4)

    def _row_of(self, down: int, across: int) -> Int32:
        """Each thread names one row of one of a block's squares, which are in order downwards first."""
        lane, (by_row, by_column) = self.warp.lane, self.steps
        own = (lane & 7) * GRANULE_BYTES + (lane >> 3 & 1) * by_row + (lane >> 4) * by_column
        return self.address + own + 2 * (down * by_row + across * by_column)


class _Granule(NamedTuple):
    address: Int32
    row: int  # This and the next are from the thread's first granule.
    column: int
    is_held: Boolean


class Matrix(View):
    """A whole buffer, which all the block's threads fill or empty together."""

    def __init__(self, warp: Warp, address: Int32, buffer: MatrixBuffer, threads: int) -> None:
        steps = GRANULE * GRANULE_BYTES, buffer.pitch
        super().__init__(warp, address, buffer.rows, buffer.columns, steps, buffer.is_lower)
        self._down, self._across = threads // buffer.across, buffer.across

    @property
    def _row(self) -> Int32:
        """This and the next are those of the thread's first granule."""
        return self.warp.thread >> (self._across.bit_length() - 1)

    @property
    def _strip(self) -> Int32:
        return self.warp.lane & (self._across - 1)

    def fetch(self, source: Array) -> None:
        """Start copying its first columns, with zeros below its last row."""
        own = source[self._row :, self._strip * GRANULE :]
        for address, row, column, is_held in self._granules():
            place = own.row_after(row) + column * DTYPE.itemsize
            if isinstance(source.shape[0], int):
                ptx.copy_async(address, place, GRANULE_BYTES, GRANULE_BYTES, is_held)
            else:
                with ptx.when(is_held):
                    ptx.copy_granule_async(address, place, own.shape[0] > row)

    def send(self, target: Array) -> None:
        """Copy as many rows as it has."""
        own, granules = target[self._row :, self._strip * GRANULE :], list(self._granules())
        loaded = [ptx.load_shared(each.address, 4, each.is_held) for each in granules]
        for (_, row, column, is_held), words in zip(granules, loaded, strict=True):
            exists = isinstance(target.shape[0], int) or own.shape[0] > row
            place = own.row_after(row) + column * DTYPE.itemsize
            ptx.store("st.global.v4.b32", place, words, ptx.both(is_held, exists))

    def share(self) -> Iterator[Fragment]:
        """This thread's granules, for sums over the whole matrix."""
        for each in self._granules():
            yield Band(self.warp.arch, ptx.load_shared(each.address, 4, each.is_held)).widened()

    def _granules(self) -> Iterator[_Granule]:
        first = self.address + self._row * GRANULE_BYTES + self._strip * self.steps[1]
        for row in range(0, self.rows, self._down):
            for strip in range(0, self.columns // GRANULE, self._across):
                is_held = row + self._down <= self.rows or self._row < self.rows - row
                if self.is_lower:
                    is_held = ptx.both(is_held, (self._strip + strip) >> 1 <= (self._row + row) >> 4)
                address = first + row * GRANULE_BYTES + strip * self.steps[1]
                yield _Granule(address, row, strip * GRANULE, is_held)


@dataclasses.dataclass(frozen=True)
class Lines:
    """A run of lines. But for `fetch`, the methods act on the first."""

    warp: Warp
    address: Int32
    count: int
    threads: int

    def __getitem__(self, line: Int32) -> "Lines":
        return self._after(line * LINE)

    def band(self, index: Int32, numbers: int = BAND) -> "Lines":
        """From the start of one of the runs of so many numbers."""
        return self._after(index * numbers)

    def fetch(self, source: Array) -> None:
        """Start copying contiguous lines to all of these."""
        offset, size = self.warp.thread * GRANULE_BYTES, self.count * LINE * _NUMBER_BYTES
        for first in range(0, size, step := self.threads * GRANULE_BYTES):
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
            ptx.store_shared(own._after(at).address, [value])

    def store_by_column(self, band: Fragment) -> None:
        own = self._after(self.warp.column)
        for at in range(0, len(band.values), 4):
            ptx.store_shared(own._after(2 * at).address, band.values[at : at + 2])

    def _after(self, numbers: Int32) -> "Lines":
        return dataclasses.replace(self, address=self.address + numbers * _NUMBER_BYTES)

    def _numbers(self, first: Int32, count: int) -> list[Float32]:
        return [word.bitcast(Float32) for word in ptx.load_shared(self._after(first).address, count)]

    def _fragment(self, values: list[Float32]) -> Fragment:
        return Fragment(self.warp.arch, values)
