"""The schedulers of grouped products. Only the GPU knows how large each group is."""

from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.gemm.plan import ENDS, SIZES, GemmPlan, Grouping
from cutekernels.engines.cute.gemm.problem import Group, Problem
from cutekernels.engines.cute.gemm.scheduler import Place, Scheduler
from cutekernels.engines.cute.gemm.tile import STEP_DEPTH, WARP
from cutekernels.engines.cute.ptx import Value


def scheduler_for(plan: GemmPlan, problem: Problem) -> Scheduler:
    return {None: Scheduler, Grouping.ROWS: RowGroups, Grouping.SUMS: SumGroups}[plan.grouping](plan, problem)


class RowGroups(Scheduler):
    """The tiles are dealt as if each group were padded to whole ones. A panel may span several groups."""

    def __init__(self, plan: GemmPlan, problem: Problem) -> None:
        super().__init__(plan, problem)
        self._height, total = plan.tile.cluster * plan.tile.m, ptx.Variable([Int32(0)])
        for rows in self._padded_sizes():
            total.set([total.get()[0] + rows])
        down = Int32(Uint32(_warp_sum(*total.get())) // self._height)
        self._problem = problem._replace(down=down, tiles=down * problem.across)

    def _place(self, index: Value) -> Place:
        """The padded row lies in the first group that does not end before it."""
        place, state = super()._place(index), ptx.Variable([Int32(0)] * 3)
        for rows in self._padded_sizes():
            seen, groups, skipped = state.get()
            end = seen + _running_sum(rows)
            is_before, seen = end <= place.row, Int32(cute.arch.shuffle_sync(end, WARP - 1))
            state.set([seen, groups + Int32(is_before), skipped + ptx.select(is_before, rows, 0)])
        groups, skipped = map(_warp_sum, state.get()[1:])
        group = _group(self._problem, groups)
        return place._replace(row=group.start + place.row - skipped, group=group)

    def _padded_sizes(self) -> Iterator[Value]:
        """A warp's worth of groups at a time."""
        for first in ptx.loop(0, self._problem.groups, WARP):
            index = first + cute.arch.lane_idx()
            size = _entry(self._problem, SIZES, index, index < self._problem.groups)
            yield Int32(Uint32(size + (self._height - 1)) // self._height * self._height)


class SumGroups(Scheduler):
    """One group's tiles follow another's. An empty group still takes a step, of zeros."""

    def __init__(self, plan: GemmPlan, problem: Problem) -> None:
        super().__init__(plan, problem._replace(tiles=problem.tiles * problem.groups))
        self._each, self._steps = Uint32(problem.tiles), ptx.Variable([Int32(0)])

    @property
    def steps(self) -> Value:
        return self._steps.get()[0]

    def _place(self, index: Value) -> Place:
        group = _group(self._problem, Int32(index // self._each))
        steps = Int32(Uint32(ptx.select(group.size > 0, group.size - 1, 0)) // STEP_DEPTH) + 1
        return super()._place(index % self._each)._replace(steps=[steps], group=group)

    def _leave(self, place: Place) -> None:
        super()._leave(place)
        self._steps.set([self.steps + place.steps[0]])


def _group(problem: Problem, index: Value) -> Group:
    """A shuffle keeps each in a uniform register."""
    entries = _entry(problem, ENDS, index - 1, index > 0), _entry(problem, SIZES, index, True)
    return Group(index, *(Int32(cute.arch.shuffle_sync(each, 0)) for each in entries))


def _entry(problem: Problem, table: str, index: Value, exists: Value) -> Value:
    return Int32(ptx.load("ld.global.b32", problem.addresses[table] + Int64(index) * 4, 1, exists)[0])


def _warp_sum(value: Value) -> Value:
    return Int32(cute.arch.warp_redux_sync(value, "add"))


def _running_sum(value: Value) -> Value:
    """Over this lane and those before it."""
    for distance in (2**bit for bit in range(WARP.bit_length() - 1)):
        [earlier] = ptx.asm(f"shfl.sync.up.b32 $0, $1, {distance}, 0, -1;", value, outputs=[Int32])
        value += ptx.select(cute.arch.lane_idx() >= distance, earlier, 0)
    return value
