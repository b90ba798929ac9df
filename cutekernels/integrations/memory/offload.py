"""Moves a layer's input to pinned memory and back, on a side stream, behind the computation.

The streams wait for each other before any memory is freed, so the allocator can reuse it at once.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cutekernels.core.sizes import ceil_div
from cutekernels.integrations.memory import host
from cutekernels.integrations.rewrite.overwrites import Mark

BLOCK = 16 * 2**20  # PyTorch rounds a pinned allocation up to a power of two, and blocks suit any length.


class Pool:
    """Pinning is slow, so the blocks are kept. All their copies are in the order of one stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._streams = device, torch.get_device_module(device)
        self._side, self.free = self._streams.Stream(device), list[Tensor]()

    def take(self, size: int) -> list[Tensor] | None:
        """None if the host has no room."""
        count, is_pinned = ceil_div(size, BLOCK), self.device.type == "cuda"
        if (missing := count - len(self.free)) > 0 and missing * BLOCK > host.spare_bytes():
            return None
        block = functools.partial(torch.empty, BLOCK, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        return [self.free.pop() if self.free else block() for _ in range(count)]

    def copy(self, tensor: Tensor, blocks: list[Tensor], to_host: bool) -> "_Transfer":
        main = self._streams.current_stream(self.device)
        self._side.wait_stream(main)
        with self._streams.stream(self._side):
            for part, block in zip(tensor.view(-1).view(torch.uint8).split(BLOCK), blocks, strict=True):
                target, source = (block[: len(part)], part) if to_host else (part, block[: len(part)])
                target.copy_(source, non_blocking=True)
        return _Transfer(tensor, main, self._side.record_event())


pool_of = functools.cache(Pool)


class _Transfer:
    """Holds a tensor that the side stream uses. Once this is gone, the main stream may use it too."""

    def __init__(self, tensor: Tensor, main: Any, end: Any) -> None:
        self.tensor, self._main, self._end = tensor, main, end

    def __del__(self) -> None:
        self._main.wait_event(self._end)


class Offloaded:
    def __init__(self, tensor: Tensor, pool: Pool, blocks: list[Tensor]) -> None:
        self._pool, self._blocks, self._mark = pool, blocks, Mark(tensor)
        self._shape, self._dtype = tensor.shape, tensor.dtype
        self._arriving: _Transfer | None = None

    def __del__(self) -> None:
        self._pool.free += self._blocks

    @contextlib.contextmanager
    def in_place_of(self, tensor: Tensor) -> Iterator[None]:
        """The copy runs meanwhile, and a checkpoint that saves the tensor saves this."""
        leaving, identity = self._pool.copy(tensor.detach(), self._blocks, to_host=True), id(tensor)

        def pack(saved: Tensor) -> "Tensor | Offloaded":
            return self if id(saved) == identity else saved.detach()

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                yield
        finally:
            del leaving

    def prefetch(self) -> _Transfer:
        if self._arriving is None:
            tensor = torch.empty(self._shape, dtype=self._dtype, device=self._pool.device)
            self._arriving = self._pool.copy(tensor, self._blocks, to_host=False)
        return self._arriving

    def fetch(self) -> Tensor:
        if self._mark.is_overwritten:
            raise RuntimeError("a checkpointed layer's input has been modified by an inplace operation")
        tensor, self._arriving = self.prefetch().tensor, None
        return tensor


def can_offload(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_contiguous() and tensor.numel() > 0


def offload(tensor: Tensor) -> Offloaded | None:
    """None if the host has no room. The copy starts in `in_place_of`."""
    pool = pool_of(tensor.device)
    return None if (blocks := pool.take(tensor.nbytes)) is None else Offloaded(tensor, pool, blocks)


def _unpack(saved: Tensor | Offloaded) -> Tensor:
    return saved.fetch() if isinstance(saved, Offloaded) else saved
