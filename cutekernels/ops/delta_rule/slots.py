"""For the reference: moves tokens to their chunks' slots and back, with no word from the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from cutekernels.ops.delta_rule.operands import CHUNK


class Slots:
    """All rows of a batch have the same. Without boundaries, a row is one sample."""

    def __init__(self, query: Tensor, factors: Tensor, cu_seqlens: Tensor | None) -> None:
        (_, self._count, self._heads, *_), self._dtype = factors.shape, factors.dtype
        tokens, device = query.shape[1], query.device
        bounds = torch.arange(2, device=device) * tokens if cu_seqlens is None else cu_seqlens.long()
        slots, every = torch.arange(self._count, device=device), torch.arange(tokens, device=device)
        self._is_packed = cu_seqlens is not None
        self._firsts = bounds // CHUNK + torch.arange(len(bounds), device=device)  # Of each sample.
        self._samples = torch.searchsorted(self._firsts[1:-1], slots, right=True)  # Of each slot.
        starts = bounds[self._samples] + (slots - self._firsts[self._samples]) * CHUNK
        held = starts[:, None] + torch.arange(CHUNK, device=device)
        self._exists = held < bounds[self._samples + 1, None]
        self._tokens = held.where(self._exists, tokens)
        owners = torch.searchsorted(bounds[1:-1], every, right=True)
        self._places = self._firsts[owners] * CHUNK + every - bounds[owners]

    def gather(self, tensor: Tensor) -> Tensor:
        """`[batch, slots, value heads, CHUNK, head size or 1]`, with zeros past a sample's end."""
        heads = tensor if tensor.ndim == 4 else tensor[..., None]
        heads = torch.nn.functional.pad(heads.to(self._dtype), (0, 0, 0, 0, 0, 1))
        chunks = heads[:, self._tokens].transpose(2, 3)
        return chunks.repeat_interleave(self._heads // tensor.shape[2], 2).contiguous()

    def scatter(self, out: Tensor, chunks: Tensor) -> None:
        out.copy_(chunks.transpose(2, 3).flatten(1, 2)[:, self._places].view(out.shape))

    def read(self, saved: Tensor, otherwise: float = 0.0) -> Tensor:
        """A tensor that lies in slots, but for those with no tokens."""
        is_used = self._exists[:, 0].view(-1, *[1] * (saved.ndim - 2))
        return saved.to(self._dtype).where(is_used, otherwise)

    def carry(
        self,
        step: Callable[[int, Tensor], Tensor],
        first: Tensor | None,
        last: Tensor | None,
        like: Tensor,
        backwards: bool = False,
    ) -> None:
        """Takes each sample's state from `first` through `step(slot, state)` to `last`.

        `like` has a state's shape in each slot.
        """
        samples = len(self._firsts) - 1 if self._is_packed else len(like)
        shape = samples, *like.shape[2:]
        states = like.new_zeros(shape, dtype=self._dtype) if first is None else first.contiguous().clone()
        for at in reversed(range(self._count)) if backwards else range(self._count):
            own = self._samples[at : at + 1] if self._is_packed else slice(None)
            states[own] = step(at, states[own])
        if last is not None:
            last.copy_(states)
