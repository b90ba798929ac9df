"""Labels whose values the host has too, so that it need not wait for the layers to learn which are scored.

They are copied before the layers are queued, and read after. So the host waits at most for the work that came
before this call of the model, and not at all if the model has synced meanwhile.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from cutekernels._compat import version_of, without_subclass_functions
from cutekernels.integrations.memory.transfers import Transfer
from cutekernels.replay.programs import describe

_FOLLOWED = Tensor.__getitem__, Tensor.__ne__, Tensor.ne  # With slices or numbers.


@dataclasses.dataclass(frozen=True)
class HostCopy(Transfer):
    version: int

    @classmethod
    def of(cls, source: object) -> Self | None:
        """None where a graph is being made, whose shapes cannot depend on values."""
        if not (isinstance(source, Tensor) and can_follow(source)):
            return None
        return cls.start(source, version_of(source))


def can_follow(source: Tensor) -> bool:
    """An inference tensor has no version, which would show a change."""
    if torch.compiler.is_compiling() or describe((source,)) is None:
        return False
    if source.is_inference() or not source.ndim:
        return False
    return not torch.cuda.is_current_stream_capturing() if source.is_cuda else source.is_cpu


class _Mirrored(Tensor):
    """Its slices and its comparisons with a number are mirrored too. As a mask, it indexes with no sync."""

    host: HostCopy
    family: list["_Mirrored"]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        with without_subclass_functions():
            if function not in _FOLLOWED or len(args) != 2:
                return function(*args, **kwargs or {})
            first, second = args
            if function is Tensor.__getitem__ and _is_mirrored(second) and _is_mask_of(first, second):
                places = second.host.read().flatten().nonzero()[:, 0].int()
                rows = first.flatten(0, second.ndim - 1)
                return rows.index_select(0, places.to(rows.device, non_blocking=True))
            result = function(first, second)
            if not (_is_mirrored(first) and _is_constant(second)) or result.is_inference():
                return result
            host = HostCopy(function(first.host.read(), second), None, version_of(result))
            return _mirrored(result, host, first.family)


@contextlib.contextmanager
def mirrored(labels: object) -> Iterator[object]:
    """For code that picks the labelled tokens with a mask. Afterwards, all that it has made is plain."""
    host, family = HostCopy.of(labels), list[_Mirrored]()
    try:
        yield _mirrored(labels, host, family) if host else labels
    finally:
        for each in family:
            del each.host, each.family
            each.__class__ = Tensor  # type: ignore[assignment]


def _mirrored(tensor: Any, host: HostCopy, family: list[_Mirrored]) -> _Mirrored:
    family.append(mirror := tensor.as_subclass(_Mirrored))
    mirror.host, mirror.family = host, family
    return mirror


def _is_mirrored(value: object) -> bool:
    return type(value) is _Mirrored and value.host.version == version_of(value)


def _is_mask_of(tensor: Tensor, mask: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, _Mirrored) and tensor.device == mask.device
    return is_plain and mask.dtype == torch.bool and mask.ndim > 0 and tensor.shape[: mask.ndim] == mask.shape


def _is_constant(value: object) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return type(value) is int or value is None or value is ...
