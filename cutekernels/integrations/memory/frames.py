"""One call of a checkpointed layer. What it keeps is a cache, which the checkpoint can always make again."""

import enum
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutekernels._compat import saved_tensors_hooks, version_of
from cutekernels.core import reuse, tiles
from cutekernels.dispatch.counts import count_layers
from cutekernels.integrations.rewrite import Function


class Keeps(enum.IntEnum):
    NOTHING = 0
    ATTENTION = 1  # Its output, which costs the most for each byte.
    EVERYTHING = 2


class _Saved:
    """A tensor beside the checkpoint's stand-in for it. Autograd frees both when it has used them."""

    __slots__ = ("__weakref__", "stand_in", "tensor", "version")

    def __init__(self, tensor: Tensor, stand_in: object) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.version, self.stand_in = version_of(tensor), stand_in


class Frame:
    def __init__(self, keeps: Keeps, is_tiled: bool, before_backward: Callable[["Frame"], None]) -> None:
        """Only a non-reentrant checkpoint can keep anything."""
        self.keeps, self._is_tiled, self._has_run = keeps, is_tiled, False
        self._before_backward: Callable[[Frame], None] | None = before_backward
        self._saved: list[weakref.ref[_Saved]] = []
        self._memo = reuse.Memo()

    def run(self, function: Function, *args: object) -> object:
        """What the checkpoint calls: in the forward pass, and again to recompute."""
        if self._has_run:
            self._enter_backward()
            self._memo.rewind()
            count_layers(recomputed=1, with_attention_kept=bool(self._memo))
        keeps_all, self._has_run = self.keeps is Keeps.EVERYTHING and not self._has_run, True
        token = reuse.memo.set(self._memo if self.keeps else None)
        try:
            with self._keeping() if keeps_all else tiles.wanted(self._is_tiled):
                return function(*args)
        finally:
            reuse.memo.reset(token)

    def shed(self) -> None:
        """Keep one grade less."""
        for saved in filter(None, (each() for each in self._saved)):
            saved.tensor = None
        self._saved.clear()
        self.keeps = Keeps(max(self.keeps - 1, 0))
        if not self.keeps:
            self._memo.clear()

    def _keeping(self) -> Any:
        """Within the checkpoint's own hooks, which therefore still know of every saved tensor."""
        put_off, recompute = saved_tensors_hooks()

        def pack(tensor: Tensor) -> _Saved:
            self._saved.append(weakref.ref(saved := _Saved(tensor, put_off(tensor))))
            return saved

        def unpack(saved: _Saved) -> Tensor:
            self._enter_backward()
            is_intact = (tensor := saved.tensor) is not None and version_of(tensor) == saved.version
            return tensor if is_intact else recompute(saved.stand_in)  # type: ignore[return-value]

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _enter_backward(self) -> None:
        if (callback := self._before_backward) is not None:
            self._before_backward = None
            callback(self)
