"""Sums over a row: thread, then warp, then block or cluster. Every thread ends with the same bits."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import AddressSpace, Float32, Int32, Int64

from cutekernels.ops._cute import ptx
from cutekernels.ops._cute.plan import BARRIER_BYTES, MAX_SUMS
from cutekernels.ops._cute.ptx import Value
from cutekernels.ops._cute.thread import Thread
from cutekernels.ops._plan import WARP, next_power_of_two


def warp_sum(value: Value, lanes: int) -> Value:
    """The sum over each aligned group of `lanes` lanes."""
    for bit in range(lanes.bit_length() - 1):
        value += Float32(cute.arch.shuffle_sync_bfly(value, 1 << bit))
    return value


class Reducer:
    """Each strip posts its sum to a slot in every block of the row, and then reads all the slots.

    Rounds alternate between two sets of slots. No warp can be two rounds ahead of another, so one wait in
    each round is enough.
    """

    def __init__(self, thread: Thread) -> None:
        self.thread, self.tile = thread, thread.tile
        self.round = cute.make_rmem_tensor(1, Int32)
        self.round[0] = Int32(0)
        self.joined = self.tile.cluster == 1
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

    def sum(self, values: Sequence[Value]) -> list[Value]:
        assert len(values) <= MAX_SUMS
        thread, tile = self.thread, self.tile
        values = [warp_sum(value, tile.strip_lanes) for value in values]
        if tile.strips == 1:
            return values
        round_ = self.round[0]
        self.round[0] = round_ + 1
        slot = 4 * len(values)
        slots = thread.shared + BARRIER_BYTES + (round_ & 1) * thread.plan.slot_bytes
        slots += thread.row * (tile.strips * slot)
        if tile.cluster == 1:
            ptx.store_shared(slots + thread.strip * slot, values, thread.lane == 0)
            cute.arch.sync_threads()
        else:
            self._post_to_cluster(slots + thread.strip * slot, values, round_)

        lanes = min(next_power_of_two(tile.strips), WARP)
        totals: list[Value] = []
        for first in range(0, tile.strips, lanes):
            strip = first + thread.lane % lanes
            exists = True if first + lanes <= tile.strips else strip < tile.strips
            posted = [
                ptx.as_float(word) for word in ptx.load_shared(slots + strip * slot, len(values), exists)
            ]
            totals = (
                [total + value for total, value in zip(totals, posted, strict=True)] if totals else posted
            )
        return [warp_sum(total, lanes) for total in totals]

    def _post_to_cluster(self, slot: Value, values: Sequence[Value], round_: Value) -> None:
        thread, tile = self.thread, self.tile
        self.join_cluster()
        barrier = self._barrier(round_ & 1)
        with ptx.when(thread.index == 0):
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4 * len(values) * tile.strips)
        with ptx.when(thread.lane < tile.cluster):
            ptx.post_to_block(thread.lane, slot, values, Int32(barrier.toint()))
        cute.arch.mbarrier_wait(barrier, (round_ >> 1) & 1)

    def _barrier(self, index: Value) -> cute.Pointer:
        return cute.make_ptr(Int64, self.thread.shared + 8 * index, AddressSpace.smem, assumed_align=8)
