"""The rows that a thread visits: where they lie, and their prefetching."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from cutekernels.ops._cute import ptx
from cutekernels.ops._cute.column_sum import Partial
from cutekernels.ops._cute.fragment import Fragment
from cutekernels.ops._cute.loads import Staging, load_aligned, load_numbers, load_parameter, prefetch_block
from cutekernels.ops._cute.plan import Operand
from cutekernels.ops._cute.ptx import Value, Words
from cutekernels.ops._cute.reduce import Reducer
from cutekernels.ops._cute.row import Place, Row
from cutekernels.ops._cute.thread import Thread
from cutekernels.ops._operands import PER_ROW, Role
from cutekernels.ops._plan import ceil_div


class Memory(NamedTuple):
    """The launch's arguments: where the operands lie."""

    clusters: Value  # For each batch.
    batches: Value
    rows: Value  # In each batch.
    sizes: Sequence[Value]
    strides: Mapping[Operand, Sequence[Value]]  # In bytes.
    addresses: Mapping[Operand, Value]
    partials: Mapping[Operand, Value]


class Rows:
    """What a kernel body is given. Iterates over the rows that this thread has a share in."""

    def __init__(self, thread: Thread, memory: Memory) -> None:
        self.thread, self.memory = thread, memory
        self.width = thread.plan.width
        self.reducer = Reducer(thread)
        self.pool = Reducer(thread.in_pool()) if thread.plan.pool else self.reducer
        self.partials = {operand: Partial(thread) for operand in memory.partials}
        self._batch = thread.cluster // memory.clusters if thread.plan.batched else Int32(0)
        self._cluster = thread.cluster - self._batch * memory.clusters  # Within the batch.
        self._labels: tuple[Operand, int, Operand | None] | None = None

    def parameter(self, operand: Operand) -> Fragment:
        """This thread's columns of a parameter."""
        words = load_parameter(self.thread, operand, self.memory.addresses[operand])
        return Fragment(self.thread.arch, ptx.unpack(words, operand.dtype))

    def labelled(self, labels: Operand | None, ignore_index: int, first: Operand | None = None) -> "Rows":
        """Mask the rows whose label is `ignore_index`. The scalar `first` is the class of column 0."""
        self._labels = (labels, ignore_index, first) if labels else None
        return self

    def unless(self, scalar: Operand, value: float) -> Iterator[Row]:
        """No rows at all if this scalar has this value."""
        with ptx.when(load_numbers(scalar, self.memory.addresses[scalar], True)[0] != value):
            yield from self

    def __iter__(self) -> Iterator[Row]:
        thread, tile = self.thread, self.thread.tile
        if tile.resident and tile.stages:
            yield from self._prefetched()
        else:
            for turn in self._turns():
                at = self._locate(turn)
                yield Row(
                    self, thread, at, None if tile.parts > thread.plan.spread else self.load(thread, at)
                )
        for operand, partial in self.partials.items():
            partial.flush(self.memory.partials[operand])

    def load(self, thread: Thread, at: Place) -> dict[Operand, Words]:
        """Every input's words in the part of the row where `thread` stands."""
        if thread.tile.cluster > 1 and thread.tile.parts == 1 and self._labels:
            at = at._replace(live=at.present)  # A short-lived cluster cannot afford to wait for its label.
        if not thread.tile.stages:
            words = {
                op: load_aligned(thread, op, at.addresses[op], at.live)
                for op in thread.plan.having(Role.READ)
            }
            self._look_ahead()
            return words
        staging = _Stagings(thread)
        staging.fetch(0, at)
        self._look_ahead()
        return staging.read(0, at)

    def _look_ahead(self) -> None:
        """Start a later block's share on its way to L2, so that memory stays busy while this block sums."""
        thread, plan = self.thread, self.thread.plan
        if not plan.lookahead:
            return
        inputs = plan.having(Role.READ)
        further = ceil_div(plan.lookahead, plan.tile.rows * plan.width * sum(op.itemsize for op in inputs))
        with ptx.when(thread.index % plan.tile.lanes == 0):
            at = self._locate(0, ahead=True, further=-further if plan.backwards else further)
            with ptx.when(at.live):
                for operand in inputs:
                    prefetch_block(thread, operand, at.addresses[operand])

    def _prefetched(self) -> Iterator[Row]:
        staging, stages = _Stagings(self.thread), self.thread.tile.stages
        for turn in range(stages):
            staging.fetch(turn, self._locate(turn, ahead=True))
        for turn in self._turns():
            at = self._locate(turn)
            words = staging.read(turn % stages, at)
            staging.fetch(turn % stages, self._locate(turn + stages, ahead=True))
            yield Row(self, self.thread, at, words)
        cute.arch.cp_async_wait_group(0)

    def _turns(self) -> Iterator[Value]:
        """The same number for all threads of a cluster, so that they can wait for each other."""
        if not self.thread.tile.resident:
            yield 0
            return
        self.reducer.join_cluster()
        last_tile = Int32((self.memory.rows - 1) // self.thread.tile.rows)
        yield from ptx.loop(0, (last_tile - self._cluster) // self.memory.clusters + 1)

    def _locate(self, turn: Value, ahead: bool = False, further: int = 0) -> Place:
        """`ahead` allows for a row that does not exist, such as that of the cluster `further` on."""
        thread, memory, plan = self.thread, self.memory, self.thread.plan
        cluster = Int64(turn) * Int64(memory.clusters) + Int64(self._cluster) + further
        index = cluster * plan.tile.rows + Int64(thread.row)
        present = index < memory.rows if ahead or plan.tile.rows > 1 else True
        live = present = index >= 0 if further < 0 else present
        index += Int64(self._batch) * memory.rows
        for mask in plan.having(Role.MASK):
            if plan.ranked:
                low, high = ptx.load("ld.global.nc.v2.b32", memory.addresses[mask] + 8 * index, 2, present)
                entry = Int64(high) << 32 | Int64(low)
                index, valid = entry ^ (entry >> 63), entry >= 0
            else:
                valid = ptx.load("ld.global.nc.u8", memory.addresses[mask] + index, 1, present)[0] != 0
            live = ptx.both(present, valid)
        addresses = {
            op: memory.addresses[op] + index * (op.width * op.itemsize) for op in plan.having(*PER_ROW)
        }
        label = None
        if self._labels:
            labels, ignore_index, first = self._labels
            [label] = load_numbers(labels, addresses[labels], present)
            live = ptx.both(live, label != Int64(ignore_index))
            if first:
                label -= load_numbers(first, addresses[first], True)[0]

        coordinates: list[Value] = []
        for size in reversed(memory.sizes[1:]):
            coordinates.insert(0, Int64(Uint32(index) % Uint32(size)))
            index = Int64(Uint32(index) // Uint32(size))
        addresses |= {
            operand: sum(map(operator.mul, (index, *coordinates), strides), memory.addresses[operand])
            for operand, strides in memory.strides.items()
        }
        return Place(addresses, present, live, label)


class _Stagings:
    """All inputs' way through shared memory. Stages are read in the order in which they were fetched."""

    def __init__(self, thread: Thread) -> None:
        self.plan, self.each = thread.plan, {}
        offset = self.plan.staging_offset
        for operand in self.plan.having(Role.READ):
            self.each[operand] = Staging(thread, operand, offset)
            offset += self.plan.staged_bytes(operand)

    def fetch(self, stage: Value, at: Place) -> None:
        for operand, staging in self.each.items():
            staging.fetch(stage * self.plan.stage_bytes, at.addresses[operand], at.live)
        cute.arch.cp_async_commit_group()

    def read(self, stage: Value, at: Place) -> dict[Operand, Words]:
        """Wait for a stage and empty it."""
        cute.arch.cp_async_wait_group(self.plan.tile.stages - 1)
        cute.arch.sync_warp()
        words = {
            op: each.read(stage * self.plan.stage_bytes, at.addresses[op]) for op, each in self.each.items()
        }
        cute.arch.sync_warp()
        return words
