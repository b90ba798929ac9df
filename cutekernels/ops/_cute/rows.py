"""What a kernel body sees: rows to load, sum and store, with tails, alignment and barriers out of sight."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from cutekernels.ops._cute import ptx
from cutekernels.ops._cute.column_sum import Partial
from cutekernels.ops._cute.fragment import Fragment
from cutekernels.ops._cute.loads import Staging, load_aligned, load_parameter
from cutekernels.ops._cute.plan import Operand
from cutekernels.ops._cute.ptx import Value, Words
from cutekernels.ops._cute.reduce import Reducer
from cutekernels.ops._cute.stores import store_row
from cutekernels.ops._cute.thread import Thread
from cutekernels.ops._operands import Role


class Memory(NamedTuple):
    """The launch's arguments: where the operands lie."""

    clusters: Value  # In the grid.
    rows: Value
    sizes: Sequence[Value]
    strides: Mapping[Operand, Sequence[Value]]  # In bytes.
    addresses: Mapping[Operand, Value]
    partials: Mapping[Operand, Value]


class _Place(NamedTuple):
    addresses: Mapping[Operand, Value]
    present: Value  # False past the last row.
    live: Value  # Present, and not masked.


class Rows:
    """Iterates over the rows that this thread has a share in."""

    def __init__(self, thread: Thread, memory: Memory) -> None:
        self.thread, self.memory = thread, memory
        self.width = thread.plan.width
        self.reducer = Reducer(thread)
        self.partials = {operand: Partial(thread) for operand in memory.partials}

    def parameter(self, operand: Operand) -> Fragment:
        """This thread's columns of a parameter."""
        words = load_parameter(self.thread, operand, self.memory.addresses[operand])
        return Fragment(self.thread.arch, ptx.unpack(words, operand.dtype))

    def __iter__(self) -> Iterator["Row"]:
        yield from self._staged() if self.thread.tile.stages else self._direct()
        for operand, partial in self.partials.items():
            partial.flush(self.memory.partials[operand])

    def _direct(self) -> Iterator["Row"]:
        inputs = self.thread.plan.having(Role.READ)
        for turn in self._turns():
            at = self._locate(turn)
            yield Row(
                self, at, {op: load_aligned(self.thread, op, at.addresses[op], at.live) for op in inputs}
            )

    def _staged(self) -> Iterator["Row"]:
        plan, tile = self.thread.plan, self.thread.tile
        stagings, offset = {}, plan.staging_offset
        for operand in plan.having(Role.READ):
            stagings[operand] = Staging(self.thread, operand, offset)
            offset += plan.staged_bytes(operand)

        def fetch(turn: Value, stage: Value) -> None:
            at = self._locate(turn, ahead=bool(tile.resident))
            for operand, staging in stagings.items():
                staging.fetch(stage, at.addresses[operand], at.live)
            cute.arch.cp_async_commit_group()

        for turn in range(tile.stages):
            fetch(turn, turn * plan.stage_bytes)
        for turn in self._turns():
            at, stage = self._locate(turn), turn % tile.stages * plan.stage_bytes
            cute.arch.cp_async_wait_group(tile.stages - 1)
            cute.arch.sync_warp()
            words = {
                operand: staging.read(stage, at.addresses[operand]) for operand, staging in stagings.items()
            }
            if tile.resident:
                cute.arch.sync_warp()
                fetch(turn + tile.stages, stage)
            yield Row(self, at, words)
        cute.arch.cp_async_wait_group(0)

    def _turns(self) -> Iterator[Value]:
        """The same number for all threads of a cluster, so that they can wait for each other."""
        thread, memory = self.thread, self.memory
        if not thread.tile.resident:
            yield 0
            return
        self.reducer.join_cluster()
        last_tile = Int32((memory.rows - 1) // thread.tile.rows)
        yield from ptx.loop(0, (last_tile - thread.cluster) // memory.clusters + 1)

    def _locate(self, turn: Value, ahead: bool = False) -> _Place:
        thread, memory, plan = self.thread, self.memory, self.thread.plan
        index = (Int64(turn) * Int64(memory.clusters) + Int64(thread.cluster)) * plan.tile.rows + Int64(
            thread.row
        )
        live = present = index < memory.rows if ahead or plan.tile.rows > 1 else True
        for mask in plan.having(Role.MASK):
            if plan.ranked:
                low, high = ptx.load("ld.global.nc.v2.b32", memory.addresses[mask] + 8 * index, 2, present)
                entry = Int64(high) << 32 | Int64(low)
                index, valid = entry ^ (entry >> 63), entry >= 0
            else:
                valid = ptx.load("ld.global.nc.u8", memory.addresses[mask] + index, 1, present)[0] != 0
            live = ptx.both(present, valid)

        coordinates: list[Value] = []
        for size in reversed(memory.sizes[1:]):
            coordinates.insert(0, Int64(Uint32(index) % Uint32(size)))
            index = Int64(Uint32(index) // Uint32(size))
        addresses = {
            operand: sum(map(operator.mul, (index, *coordinates), strides), memory.addresses[operand])
            for operand, strides in memory.strides.items()
        }
        return _Place(addresses, present, live)


class Row:
    """One row of every operand. Masked rows read as zeros, are written as zeros and join no column sum."""

    def __init__(self, rows: Rows, place: _Place, words: Mapping[Operand, Words]) -> None:
        self._rows, self._thread, self._place, self._words = rows, rows.thread, place, words

    def load(self, operand: Operand) -> Fragment:
        """In fp32, with zeros past the row's end."""
        return Fragment(self._thread.arch, ptx.unpack(self._words[operand], operand.dtype))

    def sum(self, *fragments: Fragment) -> list[Fragment]:
        """The sum of each fragment over the whole row. Several together cost little more than one."""
        totals = self._rows.reducer.sum([fragment.thread_sum() for fragment in fragments])
        return [Fragment(self._thread.arch, [total]) for total in totals]

    def store(self, operand: Operand, fragment: Fragment) -> None:
        words = ptx.pack(fragment.values, operand.dtype)
        if self._thread.plan.having(Role.MASK):
            words = [ptx.select(self._place.live, word, 0) for word in words]
        store_row(self._thread, operand, self._place.addresses[operand], words, self._place.present)

    def accumulate(self, operand: Operand, fragment: Fragment) -> None:
        """Add this row's term to a column sum."""
        self._rows.partials[operand].add(fragment, self._place.live)
