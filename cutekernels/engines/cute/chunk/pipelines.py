"""Two ways to fetch the coming steps' operands while a step is worked on."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Protocol

import cutlass.cute as cute
from cutlass import Int32, Uint32

from cutekernels.dispatch.arch import WARP
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.chunk.arrays import Array
from cutekernels.engines.cute.chunk.plan import Tile
from cutekernels.engines.cute.chunk.shared import Matrix
from cutekernels.engines.cute.chunk.warp import Warp

Fetch = Callable[[Int32, SimpleNamespace], None]  # Of a step and its stage.
Results = Callable[[Int32, SimpleNamespace], Sequence[tuple[Matrix, Array]]]  # Where each lies, and goes.

_HANDED_OVER, _TAKEN_AWAY, _MOVERS = 1, 2, 3  # Named barriers.


class Staged(Protocol):
    """A block."""

    tile: Tile
    warp: Warp

    def stage(self, step: Int32) -> SimpleNamespace: ...
    def commit(self) -> None: ...
    def wait(self, but: int = 0) -> None: ...
    def sync(self) -> None: ...
    def publish(self) -> None: ...
    def barrier(self, step: Int32) -> cute.Pointer | None: ...


class _Stages:
    def __init__(self, block: Staged, count: Int32, fetch: Fetch) -> None:
        self._block, self._count, self._fetch, self._stages = block, count, fetch, block.tile.stages

    def _request(self, step: Int32) -> None:
        with ptx.when(Int32(step) < self._count), self._block.warp.afresh():
            self._fetch(step, self._block.stage(step))
            self._as_leader(cute.arch.mbarrier_arrive, step)
        self._block.commit()

    def _as_leader(self, action: Callable[[cute.Pointer], None], step: Int32) -> None:
        """One thread of the warp that drives TMA acts on the step's mbarrier, if there is one."""
        if (barrier := self._block.barrier(step)) is not None:
            with ptx.when(self._block.warp.index == self._block.tile.workers), cute.arch.elect_one():
                action(barrier)


class Pipeline(_Stages):
    """All warps both fetch and work."""

    def __init__(self, block: Staged, count: Int32, fetch: Fetch) -> None:
        super().__init__(block, count, fetch)
        for step in range(self._stages - 1):
            self._request(step)

    def take(self, step: Int32) -> SimpleNamespace:
        """A barrier, after which all that was fetched before the pipeline has come too."""
        block, ahead = self._block, self._stages - 1
        if ahead:
            block.wait(ahead - 1)
        block.sync()
        self._request(step + ahead)
        if not ahead:
            block.wait()
            block.sync()
        return block.stage(step)


class Relay(_Stages):
    """The tile's movers fetch the operands and send the results, so the workers wait for no memory."""

    @contextlib.contextmanager
    def working(self, results: Results) -> Iterator[None]:
        warp, tile = self._block.warp, self._block.tile
        with ptx.when(warp.index >= tile.workers):
            self._move(results)
        with ptx.when(warp.index < tile.workers):
            self._sync(_HANDED_OVER)
            yield
            self._sync(_TAKEN_AWAY)

    def stages(self) -> Iterator[SimpleNamespace]:
        """A worker's loop. Each step's results are handed over at its end."""
        for step in ptx.loop(0, self._count):
            if self._stages == 1:
                self._sync(_TAKEN_AWAY)
            # A warp that loads its own right operands has too many addresses to hold.
            with contextlib.nullcontext() if self._block.tile.wgmma else self._block.warp.afresh():
                yield self._block.stage(step)
            self._block.publish()
            self._sync(_HANDED_OVER)

    def claim(self) -> None:
        """Call it before a step stores a result. It waits until the movers have read the last ones."""
        if self._stages > 1:
            self._sync(_TAKEN_AWAY)

    def _move(self, results: Results) -> None:
        block, stages, movers = self._block, self._stages, self._block.tile.movers * WARP
        for step in range(stages):
            self._prepare(step)
        ptx.sync_named_barrier(_MOVERS, movers)
        for step in range(stages):
            self._request(step)
        self._wait(0, stages - 1)
        self._sync(_HANDED_OVER)
        self._release()
        for step in ptx.loop(0, self._count):
            if stages > 1:
                self._wait(step + 1, stages - 2)
            self._sync(_HANDED_OVER)
            for matrix, target in results(step, block.stage(step)):
                matrix.send(target)
            if block.barrier(step) is not None:
                cute.arch.cp_async_bulk_commit_group()
                cute.arch.cp_async_bulk_wait_group(0, read=True)
            ptx.sync_named_barrier(_MOVERS, movers)
            if stages > 1:
                self._release()
            self._request(step + stages)
            if stages == 1:
                self._wait(step + 1, 0)
                self._release()

    def _prepare(self, step: int) -> None:
        self._as_leader(lambda barrier: cute.arch.mbarrier_init(barrier, 1), step)
        for each in vars(self._block.stage(step)).values():
            if self._block.tile.wgmma and isinstance(each, Matrix) and each.buffer.is_lower:
                each.clear()  # It is read whole.
        if step == self._stages - 1:
            self._block.publish()

    def _wait(self, step: Int32, later: int) -> None:
        """For the step's stage, after which so many have been requested."""
        self._block.wait(later)
        if (barrier := self._block.barrier(step)) is not None:
            with ptx.when(Int32(step) < self._count):
                cute.arch.mbarrier_wait(barrier, Int32(Uint32(step) // self._stages) & 1)

    def _sync(self, barrier: int) -> None:
        ptx.sync_named_barrier(barrier, self._block.tile.threads)

    def _release(self) -> None:
        ptx.asm(f"barrier.arrive {_TAKEN_AWAY}, {self._block.tile.threads};")
