"""The order in which a persistent grid takes the tiles.

The rows come in groups whose left factor stays in L2. A group's tiles go down each column before the next
column, so the blocks that run together share their right factor too.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Uint32

from cutekernels.core.operands import Role
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.gemm.plan import GemmPlan
from cutekernels.engines.cute.gemm.problem import Problem
from cutekernels.engines.cute.gemm.tile import WARP
from cutekernels.engines.cute.ptx import Value


class Place(NamedTuple):
    row: Value  # The tile's first.
    column: Value
    across: Value  # The tiles to its left.
    turn: Value  # The tiles that this block has had before it.


class Scheduler:
    """Each warp walks the same tiles by itself. The blocks of a cluster walk side by side."""

    def __init__(self, plan: GemmPlan, problem: Problem) -> None:
        self._plan, self._problem = plan, problem
        self._turns = ptx.Variable([Int32(0)])

    @property
    def turns(self) -> Value:
        """The tiles so far."""
        return self._turns.get()[0]

    def __iter__(self) -> Iterator[Place]:
        tile, problem, block = self._plan.tile, self._problem, Uint32(cute.arch.block_idx()[0])
        down, group_down, group_tiles = map(Uint32, (problem.down, problem.group_down, problem.group_tiles))
        for index in map(Uint32, ptx.loop(block // tile.cluster, problem.tiles, problem.clusters)):
            top, within = index // group_tiles * group_down, index % group_tiles
            height = ptx.select(top + group_down < down, group_down, down - top)
            row, left = Int32(top + within % height) * (tile.cluster * tile.m), Int32(within // height)
            with ptx.when(self._is_selected(row)):
                yield Place(
                    row + Int32(block % tile.cluster) * tile.m, left * self._plan.width, left, self.turns
                )
                self._turns.set([self.turns + 1])

    def _is_selected(self, first: Value) -> Value:
        """Whether any of the cluster's rows is."""
        if not (selection := self._plan.having(Role.SELECTION)):
            return True
        marks, tile = Uint32(0), self._plan.tile
        for offset in range(0, tile.cluster * tile.m, WARP):
            row = first + offset + cute.arch.lane_idx()
            address = self._problem.row_address(selection[0], row)
            marks |= ptx.load("ld.global.b32", address, predicate=row < self._problem.m)[0]
        return cute.arch.vote_any_sync(marks != 0)
