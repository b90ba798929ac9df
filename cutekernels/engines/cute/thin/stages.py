"""Brings the coming bands to shared memory, with zeros past every edge.

A thread reads back just the vectors of the wide matrices that it copied. All warps read each thin operand.
"""

import itertools

import cutlass.cute as cute
from cutlass import Boolean, Int32

from cutekernels.core.operands import Role
from cutekernels.engines.cute import mma, ptx
from cutekernels.engines.cute.ptx import Words
from cutekernels.engines.cute.thin.block import Strip
from cutekernels.engines.cute.thin.plan import BAND, SLAB_BYTES, VECTOR, VECTOR_BYTES, Operand

_SEED_BYTES = 8


class Stage:
    """Room for one band."""

    def __init__(self, strip: Strip, address: Int32) -> None:
        slabs = strip.problem.part.slabs(strip.problem.tile)
        starts = itertools.accumulate(slabs.values(), initial=0)
        self._strip, self._lane, self._slabs = strip, strip.lane, slabs
        self._warps = strip.problem.tile.warps
        self._starts = {each: address + at * SLAB_BYTES for each, at in zip(slabs, starts, strict=False)}

    def request(self, band: Int32, is_wanted: Boolean) -> None:
        strip, lane, part = self._strip, self._lane, self._strip.problem.part
        thin = [(each, slab) for each in part.having(Role.ROW_INPUT) for slab in range(self._slabs[each])]
        with ptx.when(is_wanted):
            for operand in part.having(Role.READ):
                for index, (source, exists) in enumerate(strip.vectors(operand, band)):
                    ptx.copy_granule_async(
                        self._slot(operand, index * self._warps + lane.warp), source, exists
                    )
            for index, (operand, slab) in enumerate(thin, 1):
                with ptx.when(lane.warp == -index % self._warps):  # The first warps add up the row results.
                    self._request_thin(operand, slab, band * BAND + (lane.index & (BAND - 1)))
        cute.arch.cp_async_commit_group()

    def wide(self, operand: Operand) -> Words:
        slabs = range(0, self._slabs[operand], self._warps)
        return [
            word for at in slabs for word in ptx.load_shared(self._slot(operand, at + self._lane.warp), 4)
        ]

    def thin(self, operand: Operand, transposes: bool = False) -> list[Words]:
        """A left operand for each 16 ranks."""
        return [mma.load_left(self._slot(operand, slab), transposes) for slab in range(self._slabs[operand])]

    def seeds(self, operand: Operand) -> list[Words]:
        """Of the thread's two rows."""
        rows = self._lane.row, self._lane.row + BAND // 2
        return [ptx.load_shared(self._starts[operand] + row * _SEED_BYTES, 2) for row in rows]

    def _request_thin(self, operand: Operand, slab: int, row: Int32) -> None:
        problem, index = self._strip.problem, self._lane.index
        if operand.rank:
            rank = slab * BAND + (index >> 4) * VECTOR
            exists = (row < problem.rows) & (rank < operand.rank)
            ptx.copy_granule_async(self._slot(operand, slab), problem.address(operand, row, rank), exists)
        else:
            slot, exists = self._starts[operand] + index * _SEED_BYTES, (index < BAND) & (row < problem.rows)
            # A row past the end has only zeros to mask, so any seed will do.
            ptx.copy_async(slot, problem.address(operand, row, 0), _SEED_BYTES, _SEED_BYTES, exists)

    def _slot(self, operand: Operand, slab: Int32) -> Int32:
        return self._starts[operand] + slab * SLAB_BYTES + self._lane.index * VECTOR_BYTES
