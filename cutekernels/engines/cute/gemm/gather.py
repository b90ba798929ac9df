"""Brings a left factor whose rows lie anywhere, which Hopper's TMA cannot do.

All the producer's threads copy 16 bytes at a time, eight of them to a line, and swizzle as TMA would.
"""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.gemm.plan import ALIGNMENT, SOURCES, GemmPlan, Grouping
from cutekernels.engines.cute.gemm.problem import Problem
from cutekernels.engines.cute.gemm.scheduler import Place
from cutekernels.engines.cute.gemm.tile import ITEMSIZE, LINE_BYTES, STEP_DEPTH, WARPGROUP
from cutekernels.engines.cute.ptx import Value

_SHARERS = LINE_BYTES // ALIGNMENT
_LINES = WARPGROUP // _SHARERS  # That are copied side by side.


class Gather:
    """For one tile. The gathered rows are the tile's own, or where groups divide the sum, each step's."""

    def __init__(self, plan: GemmPlan, problem: Problem, place: Place) -> None:
        assert place.group is not None
        self._plan, self._problem, self._place, self._group = plan, problem, place, place.group
        thread = Uint32(cute.arch.thread_idx()[0])
        self._line, granule = Int32(thread // _SHARERS), Int32(thread % _SHARERS)
        self._column = granule * (ALIGNMENT // ITEMSIZE)
        self._offset = self._line * LINE_BYTES + (granule ^ (self._line & (_SHARERS - 1))) * ALIGNMENT
        if plan.grouping is Grouping.ROWS:
            self._sources = self._look_up(place.row, plan.tile.m)

    def prepare(self, step: Value) -> None:
        """Start to load what the step's copies need, before the wait for its stage."""
        if self._plan.grouping is Grouping.SUMS:
            self._sources = self._look_up(self._group.start + step * STEP_DEPTH, STEP_DEPTH)

    def copy(self, step: Value, stage: Value, barrier: Value) -> None:
        """Each thread arrives on the barrier once its copies have landed."""
        if self._plan.grouping is Grouping.ROWS:
            # A row past the group's end repeats row 0, and gives a result that is not stored.
            self._copy_box(step * STEP_DEPTH, self._problem.ks[0], stage, lines=None)
        else:
            for first in range(0, self._plan.tile.m, STEP_DEPTH):
                remaining = self._group.size - step * STEP_DEPTH
                self._copy_box(
                    self._place.row + first, self._problem.m, stage + first * LINE_BYTES, remaining
                )
        ptx.asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", barrier)

    def _look_up(self, first: Value, count: int) -> Sequence[Value]:
        """The low words of the sources of this thread's lines, or 0 past the group's end."""
        rows = (first + self._line + offset for offset in range(0, count, _LINES))
        table = self._problem.addresses[SOURCES]
        return [
            ptx.load("ld.global.b32", table + Int64(row) * 8, 1, row < self._group.end)[0] for row in rows
        ]

    def _copy_box(self, first: Value, width: Value, box: Value, lines: Value | None) -> None:
        """From column `first` on. Zeros stand in past `width`, and past any limit on the lines."""
        name, column = self._plan.terms[0].left, first + self._column
        start, pitch = self._problem.addresses[name] + Int64(column) * ITEMSIZE, self._problem.pitches[name]
        for index, source in enumerate(self._sources):
            exists = ptx.both(column < width, lines is None or self._line + index * _LINES < lines)
            address = start + Int64(source) * Int64(Uint32(pitch))
            ptx.copy_granule_async(box + self._offset + index * _LINES * LINE_BYTES, address, exists)
