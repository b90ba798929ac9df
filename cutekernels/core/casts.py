"""Copies of fp32 weights in autocast's dtype, which several passes share.

A change through `.data` leaves no trace. So a copy is trusted only while its owner vouches for the weight.
"""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterable, Iterator

import torch
from torch import Tensor

from cutekernels._compat import copy_each, version_of


@dataclasses.dataclass(frozen=True, eq=False)
class Copy:
    weight: Tensor
    tensor: Tensor


class Casts:
    def __init__(self) -> None:
        self._weights: dict[int, Tensor] = {}  # By address.
        self._copies: dict[tuple[Hashable, torch.dtype], Copy] = {}
        self.versions: dict[Copy, int] = {}  # Of the weights, when they were last copied.

    def vouch_for(self, weights: Iterable[Tensor]) -> None:
        """They may have changed so far, but not through `.data` from now until the next call."""
        self._weights, self.versions = {each.data_ptr(): each for each in weights}, {}
        kept = {_key_of(each) for each in self._weights.values()}
        self._copies = {key: each for key, each in self._copies.items() if key[0] in kept}

    @contextlib.contextmanager
    def in_use(self, device: torch.device) -> Iterator[None]:
        """On any thread, since autograd has its own, but only on the current stream."""
        _Now.casts, _Now.stream = self, _stream_on(device)
        try:
            yield
        finally:
            _Now.casts = None

    def copy_of(self, tensor: Tensor, dtype: torch.dtype, may_make: bool) -> Copy | None:
        if (weight := self._weights.get(tensor.data_ptr())) is None or not tensor.is_set_to(weight):
            return None
        if (key := (_key_of(weight), dtype)) not in self._copies and may_make:
            with torch.inference_mode(False):
                self._copies[key] = Copy(weight, weight.new_empty(weight.shape, dtype=dtype))
        return self._copies.get(key)


class _Now:
    casts: Casts | None = None
    stream: object = None
    baked: set[Copy] | None = None


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy, which the caller must not change."""
    if (casts := _Now.casts) is not None:
        if _Now.baked is not None and (copy := casts.copy_of(tensor, dtype, may_make=False)):
            _Now.baked.add(copy)
            return copy.tensor
        is_ordered = _Now.baked is None and _stream_on(tensor.device) == _Now.stream
        if is_ordered and (copy := casts.copy_of(tensor, dtype, may_make=True)):
            renew([copy])
            return copy.tensor
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def renew(copies: Iterable[Copy]) -> None:
    """Afterwards each has its weight's values."""
    versions = _Now.casts.versions if _Now.casts else {}
    if stale := [each for each in copies if versions.get(each) != version_of(each.weight)]:
        copy_each([each.tensor for each in stale], [each.weight.detach() for each in stale])
        versions |= {each: version_of(each.weight) for each in stale}


@contextlib.contextmanager
def baking(baked: set[Copy]) -> Iterator[None]:
    """For the capture of a graph, which must `renew` what this collects before each replay."""
    _Now.baked = baked
    try:
        yield
    finally:
        _Now.baked = None


def _key_of(weight: Tensor) -> Hashable:
    return id(weight), weight.data_ptr(), weight.shape


def _stream_on(device: torch.device) -> object:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None
