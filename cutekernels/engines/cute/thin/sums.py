"""The sums that reach across warps and blocks. Each is added up in a fixed order.

A block leaves its part in fp32, in slabs that hold four values for each thread of a warp. A second kernel
adds up those partials, and lays the result out.
"""

import functools
from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32, Int64, Uint32

from cutekernels.core.operands import Role
from cutekernels.engines.cute import mma, ptx
from cutekernels.engines.cute.thin.block import Lane, Problem, Strip
from cutekernels.engines.cute.thin.plan import (
    BAND,
    CHUNK,
    SLAB_BYTES,
    VECTOR,
    VECTOR_BYTES,
    Operand,
)

_AT_ONCE = 16  # Partials whose loads a thread has in flight.


class RowSums:
    """A slab is a band's 16 rows by an octet of ranks. A block's warps add theirs up in shared memory."""

    def __init__(self, strip: Strip, address: Int32) -> None:
        results = strip.problem.part.having(Role.ROW_RESULT)
        self._strip, self._address, self._warps = strip, address, strip.problem.tile.warps
        self.scales: dict[Operand, Float32] = {}
        self._octets = [(operand, octet) for operand in results for octet in range(operand.octets)]

    def offer(self, band: Int32, operand: Operand, octet: int, values: Sequence[Float32]) -> None:
        ptx.store_shared(
            self._slot(band, self._octets.index((operand, octet)), self._strip.lane.warp), values
        )

    def add_up(self, band: Int32, is_wanted: Boolean) -> None:
        """After a barrier that follows the band's offers."""
        problem, lane, block = self._strip
        for index, (operand, octet) in enumerate(self._octets):
            with ptx.when(ptx.both(is_wanted, lane.warp == index % self._warps)):
                total = _sum(
                    [ptx.load_shared(self._slot(band, index, warp), 4) for warp in range(self._warps)]
                )
                _leave(
                    problem.partial(operand, block, band * operand.octets + octet),
                    [each * self.scales[operand] for each in total],
                )

    def _slot(self, band: Int32, index: int, warp: Int32) -> Int32:
        slab = ((band & 1) * len(self._octets) + index) * self._warps + warp
        return self._address + slab * SLAB_BYTES + self._strip.lane.index * VECTOR_BYTES


class ColumnSum:
    """A slab is an octet of ranks by half of each vector in a chunk."""

    def __init__(self, strip: Strip, operand: Operand) -> None:
        self._strip, self._operand = strip, operand
        # For each chunk and each 16 ranks, those of each word of a vector.
        self.totals = [
            [[ptx.Variable(mma.zeros()) for _ in range(4)] for _ in range(0, operand.rank, BAND)]
            for _ in strip.chunks
        ]

    def leave(self, index: Int32) -> None:
        problem, operand = self._strip.problem, self._operand
        for column, totals in zip(self._strip.chunks, self.totals, strict=True):
            first = Int32(Uint32(column) // CHUNK) * (2 * operand.octets)
            for octet in range(operand.octets):
                vector = [value for word in totals[octet // 2] for value in word.get()[octet % 2 * 2 :][:2]]
                for half in range(2):
                    address = problem.partial(operand, index, first + 2 * octet + half)
                    _leave(address, vector[4 * half :][:4], column < problem.width)


def finish(problem: Problem, operand: Operand, lane: Lane, slab: Int32, adds: Boolean) -> None:
    """A warp's work in the second kernel. If it `adds`, a column sum joins what is there."""
    count, total = problem.count_partials(operand), ptx.Variable(mma.zeros())
    step = Int64(problem.slabs(operand)) * SLAB_BYTES
    for first in ptx.loop(0, count, _AT_ONCE):
        address, indices = problem.partial(operand, first, slab), range(_AT_ONCE)
        loaded = [ptx.load("ld.global.v4.b32", address + step * i, 4, i < count - first) for i in indices]
        total.set(_sum([total.get(), *loaded]))
    if operand.role is Role.ROW_RESULT:
        _place_rows(problem, operand, lane, Uint32(slab), total.get())
    else:
        _place_columns(problem, operand, lane, Uint32(slab), total.get(), adds)


def _place_rows(problem: Problem, operand: Operand, lane: Lane, slab: Uint32, values: list[Float32]) -> None:
    top, rank = Int32(slab // operand.octets) * BAND, Int32(slab % operand.octets) * VECTOR + 2 * lane.quarter
    for offset, word in zip((0, BAND // 2), ptx.pack(values, operand.dtype), strict=True):
        row = top + lane.row + offset
        ptx.store("st.global.b32", problem.address(operand, row, rank), [word], row < problem.rows)


def _place_columns(
    problem: Problem, operand: Operand, lane: Lane, slab: Uint32, values: list[Float32], adds: Boolean
) -> None:
    rank = Int32(slab // 2 % operand.octets) * VECTOR + lane.row
    first = Int32(slab // (2 * operand.octets) * CHUNK + slab % 2 * 4) + lane.quarter * VECTOR
    dtype, kind, exists = operand.dtype, f"global.u{8 * operand.dtype.itemsize}", first < problem.width
    addresses = [problem.address(operand, rank, first + offset) for offset in range(len(values))]
    earlier = [ptx.unpack(ptx.load(f"ld.{kind}", each, 1, exists & adds), dtype)[0] for each in addresses]
    for address, value in zip(addresses, _sum([values, earlier]), strict=True):
        ptx.store(f"st.{kind}", address, ptx.pack([value] * 2, dtype)[:1], exists)


def _sum(slabs: Sequence[Sequence[Uint32 | Float32]]) -> list[Float32]:
    add, places = functools.partial(ptx.function, "add.rn"), zip(*slabs, strict=True)
    return [functools.reduce(add, (value.bitcast(Float32) for value in each)) for each in places]


def _leave(address: Int64, values: Sequence[Float32], is_wanted: Boolean = True) -> None:
    ptx.store("st.global.v4.b32", address, values, is_wanted)
