"""The tokens that one thread walks, for a few adjacent channels.

A thread fetches its own rows to its own slots of shared memory, some steps ahead, so no kernel has a barrier.
All runs lie in one line of tokens, in which each row of a batch is a sample.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from cutekernels.core.operands import Role
from cutekernels.dispatch.arch import WARP, Arch
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.fragment import Condition, Fragment
from cutekernels.engines.cute.loops import Carried, last_where
from cutekernels.engines.cute.window.plan import BOUNDARIES, STEP, Operand, WindowPlan


class Memory(NamedTuple):
    runs: Int32
    length: Int32  # The tokens that each run owns.
    tokens: Int32
    spacing: Int32  # The number of boundaries; or without any, the tokens in each sample.
    pitches: Mapping[Operand, Int64]  # In bytes.
    addresses: Mapping[Operand, Int64]
    partials: Mapping[Operand, Int64]  # Of each COLUMN_SUM: an fp32 row for each run.


class Run:
    carried = Carried

    def __init__(self, plan: WindowPlan, arch: Arch, memory: Memory) -> None:
        self.plan, self.arch, self.memory, tile = plan, arch, memory, plan.tile
        block, self._thread = Uint32(cute.arch.block_idx()[0]), cute.arch.thread_idx()[0]
        self._index = Int32(block // plan.across)
        channel = (Int32(block % plan.across) * tile.threads + self._thread) * tile.vector
        # A thread past the last channel repeats the last thread's work, and stores nothing.
        self._exists = plan.channels % (tile.threads * tile.vector) == 0 or channel < plan.channels
        self._channel = Int64(ptx.select(self._exists, channel, plan.channels - tile.vector))
        self._first = self._index * memory.length
        self._walked = cutlass.min(memory.length, memory.tokens - self._first) + plan.delay
        self._fetched = cutlass.min(self._walked, memory.tokens - self._first)
        self._shared = ptx.shared_memory()
        self.zeros = Fragment(arch, [Float32(0)] * tile.vector)
        for stage in range(tile.stages):
            self._fetch(Int32(stage * STEP), Int32(stage))

    def __iter__(self) -> Iterator["Token"]:
        """Its own tokens, and then as many as the plan's delay."""
        stages = self.plan.tile.stages
        for start in ptx.loop(0, self._walked, WARP):
            positions = self._position(self._first + start + cute.arch.lane_idx())
            for step in ptx.loop(start, cutlass.min(start + WARP, self._walked), STEP):
                stage = Int32(Uint32(step) // STEP % stages)
                cute.arch.cp_async_wait_group(stages - 1)
                staged = [self._staged(stage, index) for index in range(STEP)]
                for index, rows in enumerate(staged):
                    position = Int32(cute.arch.shuffle_sync(positions, step + index))
                    yield Token(self, step + index, position, rows)
                self._fetch(step + stages * STEP, stage)

    def parameters(self, operand: Operand) -> list[Fragment]:
        """A fragment for each of a channel's elements."""
        count, itemsize = operand.per_channel, operand.dtype.itemsize
        address = self.memory.addresses[operand] + self._channel * (count * itemsize)
        words = self.plan.tile.vector * count * itemsize // 4
        vector = math.gcd(words, self.plan.tile.vector * itemsize // 4, 4)
        values = ptx.unpack(ptx.load_vectors("ld.global", address, words, vector, True), operand.dtype)
        return [Fragment(self.arch, values[index::count]) for index in range(count)]

    def earlier(self, operand: Operand, count: int) -> list[Fragment]:
        """The rows of so many tokens before the first, the latest first."""
        words = self._access(operand) // 4
        opcode = f"ld.global{ptx.vector_suffix(words)}"
        places = ((self._row(operand, Int32(-lag)), self._first >= lag) for lag in range(1, count + 1))
        loaded = [ptx.load(opcode, address, words, exists) for address, exists in places]
        return [Fragment(self.arch, ptx.unpack(each, operand.dtype)) for each in loaded]

    def owns(self, offset: Int32) -> Boolean:
        """Whether the token so far after the first is this run's."""
        return ptx.both(Uint32(offset) < Uint32(self._walked - self.plan.delay), self._exists)

    def store(self, operand: Operand, offset: Int32, values: Fragment) -> None:
        words = ptx.pack(values.values, operand.dtype)
        ptx.store_vectors("st.global", self._row(operand, offset), words, len(words), self.owns(offset))

    def store_sums(self, operand: Operand, sums: Sequence[Fragment]) -> None:
        """This run's part of a COLUMN_SUM, given as `parameters` gives it."""
        values = [each for channel in zip(*(each.values for each in sums), strict=True) for each in channel]
        channel = Int64(self._index) * self.plan.channels + self._channel
        address = self.memory.partials[operand] + channel * (4 * operand.per_channel)
        ptx.store_vectors("st.global", address, values, 4, self._exists)

    def _access(self, operand: Operand) -> int:
        return self.plan.tile.vector * operand.dtype.itemsize

    def _row(self, operand: Operand, offset: Int32) -> Int64:
        first = self.memory.addresses[operand] + self._channel * operand.dtype.itemsize
        return first + Int64(self._first + offset) * self.memory.pitches[operand]

    def _slots(self, stage: Int32, index: int) -> Iterator[tuple[Operand, Int32]]:
        """Where each input's row is staged, for this token of a step."""
        operands, threads = self.plan.having(Role.READ), self.plan.tile.threads
        for at, operand in enumerate(operands):
            slot = (index * len(operands) + at) * threads + self._thread
            yield operand, self._shared + stage * self.plan.stage_bytes + slot * self._access(operand)

    def _fetch(self, step: Int32, stage: Int32) -> None:
        for index in range(STEP):
            for operand, slot in self._slots(stage, index):
                size, exists = self._access(operand), step + index < self._fetched
                ptx.copy_async(slot, self._row(operand, step + index), size, size, exists)
        cute.arch.cp_async_commit_group()

    def _staged(self, stage: Int32, index: int) -> dict[Operand, ptx.Words]:
        slots = self._slots(stage, index)
        return {operand: ptx.load_shared(slot, self._access(operand) // 4) for operand, slot in slots}

    def _position(self, token: Int32) -> Int32:
        """In its sample. Past the last token it is 0, so that nothing there reaches back."""
        boundaries = next((each for each in self.plan.operands if each.name == BOUNDARIES), None)
        if boundaries is None:
            position = Int32(Uint32(token) % Uint32(self.memory.spacing))
        else:
            position = token - self._last_boundary(boundaries, token)
        return ptx.select(token < self.memory.tokens, position, 0)

    def _last_boundary(self, boundaries: Operand, token: Int32) -> Int32:
        """At or before the token. Of an int64 it reads the low half."""

        def boundary(index: Int32) -> Int32:
            address = self.memory.addresses[boundaries] + Int64(index) * boundaries.dtype.itemsize
            return Int32(ptx.load("ld.global.b32", address)[0])

        return boundary(last_where(self.memory.spacing, lambda index: boundary(index) <= token))


class Token(NamedTuple):
    run: Run
    offset: Int32  # From the run's first token.
    position: Int32  # In its sample.
    rows: Mapping[Operand, ptx.Words]

    def load(self, operand: Operand) -> Fragment:
        """Past the last token, the values are arbitrary."""
        return Fragment(self.run.arch, ptx.unpack(self.rows[operand], operand.dtype))

    def add(self, total: Fragment, term: Fragment, lag: int = 0, once: bool = False) -> Fragment:
        """`total + term`, if the token `lag` before this one is of the same sample; and otherwise `total`.

        With `once`, only the run that owns this token adds.
        """
        counts = ptx.both(not lag or self.position >= lag, not once or self.run.owns(self.offset))
        return Condition(total, [counts]).choose(term + total, total)

    def store(self, operand: Operand, values: Fragment) -> None:
        """The result of the token that is the plan's delay before this one."""
        self.run.store(operand, self.offset - self.run.plan.delay, values)
