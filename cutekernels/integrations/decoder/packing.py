"""A batch's real tokens, end to end in one row. The indices are worked out on the host."""

import functools
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

Flags = NDArray[np.bool_]
Indices = NDArray[np.int64]
# Where `verify` collects those that layers are given.
packings: "ContextVar[list[Packing] | None]" = ContextVar("packings", default=None)


class Packing:
    def __init__(
        self,
        real: Flags,
        starts: Flags,
        firsts: Indices | None,
        device: torch.device,
        has_state: bool = False,
    ) -> None:
        """`real` and `starts` say which of `[batch, length]` are tokens, and which of those begin a sample.

        `firsts` has for each real token the number of the one that is computed in its place, or its own.
        With `has_state`, some layers carry a state along each row.
        """
        self.real, (self.batch, self.length), self.has_state = real, real.shape, has_state
        self._device, self._places = device, np.flatnonzero(real)
        numbers = np.arange(len(self._places))
        firsts = numbers if firsts is None else firsts
        self._is_kept = firsts == numbers
        self._sources = (self._is_kept.cumsum() - 1)[firsts]  # Of each real token, in the packed row.
        self._samples = starts[real].cumsum() - 1
        self.tokens = int(self._is_kept.sum())
        self.padding, self.shared = real.size - len(numbers), len(numbers) - self.tokens

    def pack(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """From a batch, or one row that stands for all, to a batch of one. The tokens lie along `dim`."""
        rows = tensor.movedim(dim, 1)
        rows = rows.expand(self.batch, *rows.shape[1:]).flatten(0, 1)
        if self.padding or self.shared:
            rows = rows.index_select(0, self._kept.to(rows.device))
        return rows[None].movedim(1, dim)

    def unpack(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """The reverse, with zeros at the padding."""
        rows = tensor.movedim(dim, 1)[0]
        if self.padding or self.shared:
            rows = self._to_batch(rows)
        return rows.unflatten(0, (self.batch, self.length)).movedim(1, dim)

    def unpack_rows(self, tensor: Tensor) -> Tensor:
        """The same, also for a matrix with a row for each token."""
        return self.unpack(tensor[None]).flatten(0, 1) if tensor.ndim == 2 else self.unpack(tensor)

    def unpack_once(self, tensor: Tensor) -> Tensor:
        """As `unpack`, but with a shared token in only one of its places."""
        rows = tensor.new_zeros(self.batch * self.length, *tensor.shape[2:])
        return rows.index_copy_(0, self._kept.long(), tensor[0]).unflatten(0, (self.batch, self.length))

    def add_copies(self, tensor: Tensor) -> Tensor:
        """As `pack`, but a shared token gets the sum over its places, as its gradient does."""
        return self._to_batch.sums(tensor.flatten(0, 1))[None]

    def with_prefixes(self, heads: Tensor) -> Tensor:
        """Packed keys or values, `[1, heads, tokens, size]`, in which each sample has its whole prefix."""
        return self._to_samples.on_heads(heads) if self.shared else heads

    def cu_seqlens_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """For the queries, and for the keys `with_prefixes`."""
        queries, keys = self._cu_seqlens
        return queries.to(device), keys.to(device)

    def rows_on(self, device: torch.device) -> Tensor:
        """The boundaries of the batch's rows, which may each hold several samples. No prefix is shared."""
        return self._rows.to(device)

    @property
    def row_lengths(self) -> Indices:
        return self.real.sum(1)

    @functools.cached_property
    def _rows(self) -> Tensor:
        return _uploaded(np.append(0, self.row_lengths.cumsum()), self._device)

    @functools.cached_property
    def _cu_seqlens(self) -> tuple[Tensor, Tensor]:
        queries, keys = (np.append(0, each.cumsum()) for each in self.lengths)
        first = _uploaded(queries, self._device)
        return first, _uploaded(keys, self._device) if self.shared else first

    @functools.cached_property
    def max_seqlen(self) -> tuple[int, int]:
        queries, keys = self.lengths
        return int(queries.max()), int(keys.max())

    @functools.cached_property
    def _queries(self) -> Indices:
        return np.bincount(self._samples[self._is_kept], minlength=self._samples[-1] + 1)

    @functools.cached_property
    def lengths(self) -> tuple[Indices, Indices]:
        """Each sample's queries and keys. One that is all prefix has no query, and is left out."""
        return self._queries[self._queries > 0], np.bincount(self._samples)[self._queries > 0]

    @property
    def key_sources(self) -> Indices:
        """Where each of those keys is in the packed row."""
        return self._sources[self._queries[self._samples] > 0]

    @functools.cached_property
    def _kept(self) -> Tensor:
        return _uploaded(self._places[self._is_kept], self._device)

    @functools.cached_property
    def _to_batch(self) -> "Copier":
        sources = np.full(self.batch * self.length, -1)
        sources[self._places] = self._sources
        return _copier_for(sources, self._device)

    @functools.cached_property
    def _to_samples(self) -> "Copier":
        return _copier_for(self.key_sources, self._device)


class Copier:
    """Copies rows by index, with zeros for -1. The gradients of a row's copies add up in a fixed order."""

    def __init__(self, sources: Tensor, copies: Tensor, offsets: Tensor, zeros: Tensor | None = None) -> None:
        self._sources, self._copies, self._offsets, self._zeros = sources, copies, offsets, zeros

    @staticmethod
    def tables_for(sources: Indices) -> list[Indices]:
        """Its first three arguments: the sources, each row's copies in turn, and where those begin."""
        counts = np.bincount(sources[sources >= 0])
        return [
            sources.clip(0),
            sources.argsort(kind="stable")[(sources < 0).sum() :],
            counts.cumsum() - counts,
        ]

    def __call__(self, rows: Tensor) -> Tensor:
        return _Copy.apply(rows, self)

    def on_heads(self, heads: Tensor) -> Tensor:
        """For `[1, heads, tokens, size]`."""
        return self(heads[0].transpose(0, 1)).transpose(0, 1)[None]

    def copies(self, rows: Tensor) -> Tensor:
        copied = rows.index_select(0, self._sources.to(rows.device))
        return copied if self._zeros is None else copied.index_fill_(0, self._zeros.to(rows.device), 0)

    def sums(self, copies: Tensor) -> Tensor:
        """`index_add` would add in the order in which threads arrive, and round at each term."""
        places, offsets = self._copies.to(copies.device), self._offsets.to(copies.device)
        sums = F.embedding_bag(places, copies.reshape(len(copies), -1), offsets, mode="sum")
        return sums.view(-1, *copies.shape[1:])


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, copier: Copier) -> Tensor:
        ctx.copier = copier
        return copier.copies(rows)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.copier.sums(upstream), None


def _copier_for(sources: Indices, device: torch.device) -> Copier:
    tables, zeros = (
        (_uploaded(each, device) for each in Copier.tables_for(sources)),
        np.flatnonzero(sources < 0),
    )
    return Copier(*tables, *[_uploaded(zeros, device).long()] if zeros.size else [])


def _uploaded(indices: Indices, device: torch.device) -> Tensor:
    return torch.from_numpy(indices.astype(np.int32)).to(device, non_blocking=True)
