"""Reductions over a row: thread, then warp, then block or cluster. Every thread ends with the same bits."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import AddressSpace, Float32, Int32, Int64

from cutekernels.core.sizes import next_power_of_two
from cutekernels.dispatch.arch import WARP
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.fragment import Fragment, maximum
from cutekernels.engines.cute.row.plan import BARRIER_BYTES
from cutekernels.engines.cute.row.thread import Thread


class Lanes(NamedTuple):
    """Reduces a fragment's values over each aligned group of this many lanes."""

    size: int
    spans_warp: bool = False  # Every group of the warp holds the same values.

    def sum(self, fragment: Fragment) -> Fragment:
        return self._butterfly(operator.add, fragment.thread_sum())

    def max(self, fragment: Fragment) -> Fragment:
        top = fragment.thread_max()
        if self.size == WARP or self.spans_warp:
            return Fragment(top.arch, [ptx.warp_max(top.values[0])])
        return self._butterfly(maximum, top)

    def _butterfly(self, merge: Callable[[Float32, Float32], Float32], fragment: Fragment) -> Fragment:
        return Fragment(fragment.arch, ptx.butterfly(merge, fragment.values, self.size))


# Merges partial results into one. It takes the Lanes, and then a fragment of candidates for each value.
Merge = Callable[..., Sequence[Fragment]]


def add_up(lanes: Lanes, *terms: Fragment) -> list[Fragment]:
    return [lanes.sum(term) for term in terms]


class Reducer:
    """Each strip posts its result to a slot in every block of the row, and then reads all the slots.

    Rounds alternate between two sets of slots. No warp can be two rounds ahead of another, so one wait in
    each round is enough.
    """

    def __init__(self, thread: Thread) -> None:
        self.thread, self.tile = thread, thread.tile
        self.round, self.posts = ptx.Variable([Int32(0)]), 0
        self.joined = self.tile.cluster == 1 or not thread.plan.sums
        if not self.joined:
            with ptx.when(thread.index < 2):
                cute.arch.mbarrier_init(self._barrier(thread.index), 1)
            cute.arch.mbarrier_init_fence()
            cute.arch.cluster_arrive_relaxed()

    def join_cluster(self) -> None:
        """Wait until the other blocks are ready for posts. Called late, the wait overlaps the first loads."""
        if not self.joined:
            cute.arch.cluster_wait()
            self.joined = True

    def reduce(
        self, merge: Merge, partials: Sequence[Fragment], identity: Sequence[float]
    ) -> Sequence[Fragment]:
        thread, tile = self.thread, self.tile
        assert len(partials) <= thread.plan.sums
        partials = merge(Lanes(tile.strip_lanes), *partials)
        if tile.strips == 1:
            return partials
        [round_] = self.round.get()
        self.round.set([round_ + 1])
        values = [partial.values[0] for partial in partials]
        values += [Float32(0)] * (next_power_of_two(len(values)) - len(values))
        slot = 4 * len(values)
        slots = thread.shared + BARRIER_BYTES + (round_ & 1) * thread.plan.slot_bytes
        slots += thread.row * (tile.strips * slot)
        if tile.cluster == 1:
            ptx.store_shared(slots + thread.strip * slot, values, thread.lane == 0)
            cute.arch.sync_threads()
        else:
            self._post_to_cluster(slots + thread.strip * slot, values, round_)

        lanes = min(next_power_of_two(tile.strips), WARP)
        posted = []
        for first in range(0, next_power_of_two(tile.strips), lanes):
            strip = first + thread.lane % lanes
            exists = first + lanes <= tile.strips or (first < tile.strips and strip < tile.strips)
            words = ptx.load_shared(slots + strip * slot, len(values), exists)
            pairs = zip(words, identity, strict=False)
            posted.append([ptx.select(exists, word.bitcast(Float32), blank) for word, blank in pairs])
        columns = (Fragment(thread.arch, column) for column in zip(*posted, strict=True))
        return merge(Lanes(lanes, spans_warp=True), *columns)

    def _post_to_cluster(self, slot: Int32, values: Sequence[Float32], round_: Int32) -> None:
        thread, tile = self.thread, self.tile
        self.join_cluster()
        barrier = self._barrier(round_ & 1)
        with ptx.when(thread.index == 0):
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4 * len(values) * tile.strips)
        if tile.resident:  # A post also says that all the warp's lanes have read the round before.
            cute.arch.sync_warp()
        else:
            self.posts += 1
            assert self.posts <= 2, "a third round would reuse the first one's slots, and needs that barrier"
        with ptx.when(thread.lane < tile.cluster):
            for i in range(0, len(values), 4):
                ptx.store_remote(thread.lane, slot + 4 * i, values[i : i + 4], Int32(barrier.toint()))
        cute.arch.mbarrier_wait(barrier, (round_ >> 1) & 1)

    def _barrier(self, index: Int32) -> cute.Pointer:
        return cute.make_ptr(Int64, self.thread.shared + 8 * index, AddressSpace.smem, assumed_align=8)
