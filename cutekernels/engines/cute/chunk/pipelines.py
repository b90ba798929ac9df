"""Two ways to fetch the coming steps' operands while a step is worked on."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Protocol

from cutlass import Int32

from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.chunk.arrays import Array
from cutekernels.engines.cute.chunk.plan import Tile
from cutekernels.engines.cute.chunk.shared import Matrix
from cutekernels.engines.cute.chunk.warp import Warp

Fetch = Callable[[Int32, SimpleNamespace], None]  # Of a step and its stage.
Results = Callable[[Int32, SimpleNamespace], Sequence[tuple[Matrix, Array]]]  # Where each lies, and goes.

_HANDED_OVER, _TAKEN_AWAY = 1, 2  # Named barriers.


class Staged(Protocol):
    """A block."""

    tile: Tile
    warp: Warp

    def stage(self, step: Int32) -> SimpleNamespace: ...
    def commit(self) -> None: ...
    def wait(self, but: int = 0) -> None: ...
    def sync(self) -> None: ...


class _Stages:
    def __init__(self, block: Staged, count: Int32, fetch: Fetch) -> None:
        self._block, self._count, self._fetch, self._stages = block, count, fetch, block.tile.stages

    def _request(self, step: Int32) -> None:
        with ptx.when(Int32(step) < self._count), self._block.warp.afresh():
            self._fetch(step, self._block.stage(step))
        self._block.commit()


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
    """The tile's movers fetch the operands and send the results, so the workers wait for no memory.
"""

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
            with contextlib.nullcontext() if self._block.tile.wgmma else self._block.warp.afresh():
                yield self._block.stage(step)
            self._sync(_HANDED_OVER)

    def claim(self) -> None:
        """Call it before a step stores a result. It waits until the movers have read the last ones."""
        if self._stages > 1:
            self._sync(_TAKEN_AWAY)

    def _move(self, results: Results) -> None:
        block, stages = self._block, self._stages
        for step in range(stages):
            self._request(step)
        block.wait(stages - 1)
        self._sync(_HANDED_OVER)
        self._release()
        for step in ptx.loop(0, self._count):
            if stages > 1:
                block.wait(stages - 2)
            self._sync(_HANDED_OVER)
            sends = [matrix.pick_up(target) for matrix, target in results(step, block.stage(step))]
            if stages > 1:
                self._release()
            for send in sends:
                send()
            self._request(step + stages)  # A thread overwrites only granules that it has read itself.
            if stages == 1:
                block.wait()
                self._release()

    def _sync(self, barrier: int) -> None:
        ptx.sync_named_barrier(barrier, self._block.tile.threads)

    def _release(self) -> None:
        ptx.asm(f"barrier.arrive {_TAKEN_AWAY}, {self._block.tile.threads};")
