"""What a chunk kernel's body is given: its place, its shared memory, and the flow of control."""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from cutekernels.dispatch.arch import SWIZZLE_BYTES, WARP, Arch
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.chunk.pipelines import Fetch, Pipeline, Relay
from cutekernels.engines.cute.chunk.plan import BARRIER_BYTES, Buffers, ChunkPlan, MatrixBuffer, size_of
from cutekernels.engines.cute.chunk.shared import Lines, Matrix
from cutekernels.engines.cute.chunk.warp import Warp
from cutekernels.engines.cute.fragment import Fragment
from cutekernels.engines.cute.loops import Carried, last_where


class Block:
    when, choose = staticmethod(ptx.when), staticmethod(ptx.select)
    carried, last_where = Carried, staticmethod(last_where)

    def __init__(self, plan: ChunkPlan, arch: Arch) -> None:
        self.index, self.warp = Int32(cute.arch.block_idx()[0]), Warp(arch, plan.tile.wgmma)
        self.tile, self._space = plan.tile, plan.space
        self._address = ptx.shared_memory(SWIZZLE_BYTES)
        self.shared = self._placed(plan.space.once, self._address)

    def sync(self) -> None:
        cute.arch.sync_threads()

    def commit(self) -> None:
        """Ends a group of fetches."""
        cute.arch.cp_async_commit_group()

    def wait(self, but: int = 0) -> None:
        """For this thread's groups, but for the last few."""
        cute.arch.cp_async_wait_group(but)
        self.publish()

    def publish(self) -> None:
        """Lets `wgmma` and TMA read what this thread has written to shared memory, after a barrier."""
        if self.tile.wgmma:
            ptx.asm("fence.proxy.async.shared::cta;")

    def barrier(self, step: Int32) -> cute.Pointer | None:
        """The mbarrier on which TMA counts the bytes of that step's stage, if it moves any."""
        if not self._space.mapped:
            return None
        address = self._start_of(self.tile.stages) + self.divmod(step, self.tile.stages)[1] * BARRIER_BYTES
        return cute.make_ptr(cutlass.Int64, address, cutlass.AddressSpace.smem, assumed_align=BARRIER_BYTES)

    def loop(self, count: Int32) -> Iterator[Int32]:
        yield from [0] if isinstance(count, int) and count == 1 else ptx.loop(0, count)

    def fold(
        self,
        count: Int32,
        step: Callable[[Int32, list[Fragment]], Sequence[Fragment]],
        initial: Sequence[Fragment],
    ) -> list[Fragment]:
        """A loop in which each step takes its index and what the step before it returned."""
        held = Carried(initial)
        for index in self.loop(count):
            held.set(step(index, held.get()))
        return held.get()

    def divmod(self, index: Int32, size: Int32) -> tuple[Int32, Int32]:
        """Unsigned, which spares the instructions that correct for a sign."""
        if isinstance(index, int):
            return divmod(index, size)
        return Int32(Uint32(index) // Uint32(size)), Int32(Uint32(index) % Uint32(size))

    def pipeline(self, count: Int32, fetch: Fetch) -> Pipeline:
        return Pipeline(self, count, fetch)

    def relay(self, count: Int32, fetch: Fetch) -> Relay:
        return Relay(self, count, fetch)

    def stage(self, step: Int32) -> SimpleNamespace:
        _, index = self.divmod(step, self.tile.stages)
        return self._placed(self._space.staged, self._start_of(index), self.barrier(step))

    def _start_of(self, stage: Int32) -> Int32:
        return self._address + size_of(self._space.once) + stage * size_of(self._space.staged)

    def _placed(
        self, buffers: Buffers, address: Int32, barrier: cute.Pointer | None = None
    ) -> SimpleNamespace:
        """The matrices come first, which keeps them aligned."""
        placed: dict[str, Matrix | Lines] = {}
        team = range(self.tile.workers * WARP if self.tile.movers else 0, self.tile.threads)
        for name, buffer in sorted(buffers.items(), key=lambda each: not isinstance(each[1], MatrixBuffer)):
            if isinstance(buffer, MatrixBuffer):
                placed[name] = Matrix(self.warp, address, buffer, team, barrier)
            else:
                placed[name] = Lines(self.warp, address, buffer.lines, team)
            address += buffer.size
        return SimpleNamespace(**placed)
