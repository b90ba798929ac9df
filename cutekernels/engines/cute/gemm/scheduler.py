"""The order in which a persistent grid takes the tiles.

The rows come in panels whose left factor stays in L2. A panel's tiles go down each column before the next
column, so the blocks that run together share their right factor too.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Uint32

from cutekernels.core.operands import Role
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.gemm.plan import GemmPlan
from cutekernels.engines.cute.gemm.problem import Group, Problem
from cutekernels.engines.cute.gemm.tile import WARP
from cutekernels.engines.cute.ptx import Value


class Place(NamedTuple):
    row: Value  # The tile's first.
    column: Value
    across: Value  # The tiles to its left.
    turn: Value  # The tiles that this block has had before it.
    steps: Sequence[Value]  # Of each term.
    group: Group | None = None


class Scheduler:
    """Each warp walks the same tiles by itself. The blocks of a cluster walk side by side."""

    def __init__(self, plan: GemmPlan, problem: Problem) -> None:
        self._plan, self._problem = plan, problem
        self._turns = ptx.Variable([Int32(0)])

    @property
    def steps(self) -> Value:
        """Of the tiles before the current one."""
        return self._turns.get()[0] * sum(self._problem.steps[1:], self._problem.steps[0])

    def __iter__(self) -> Iterator[Place]:
        tile, problem, block = self._plan.tile, self._problem, Uint32(cute.arch.block_idx()[0])
        for index in map(Uint32, ptx.loop(block // tile.cluster, problem.tiles, problem.clusters)):
            place = self._place(index)
            with ptx.when(self._is_selected(place.row)):
                yield place._replace(row=place.row + Int32(block % tile.cluster) * tile.m)
                self._leave(place)

    def _place(self, index: Value) -> Place:
        """Of the cluster's first block."""
        tile, problem = self._plan.tile, self._problem
        down, panel_down, panel_tiles = map(Uint32, (problem.down, problem.panel_down, problem.panel_tiles))
        top, within = index // panel_tiles * panel_down, index % panel_tiles
        height = ptx.select(top + panel_down < down, panel_down, down - top)
        row, left = Int32(top + within % height) * (tile.cluster * tile.m), Int32(within // height)
        return Place(row, left * self._plan.width, left, self._turns.get()[0], problem.steps)

    def _leave(self, place: Place) -> None:
        self._turns.set([place.turn + 1])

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
