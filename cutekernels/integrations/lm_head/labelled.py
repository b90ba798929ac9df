"""Tells the host how many tokens have labels, without leaving the GPU idle."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cutekernels._compat import version_of
from cutekernels.integrations.lm_head.mirrors import HostCopy, can_follow

IGNORED = -100


class _Given(NamedTuple):
    source: object
    host: HostCopy


class _Thread(threading.local):
    given: _Given | None = None


_this_thread = _Thread()


def counting(call: Callable[[], object], labels: object, shift_labels: object) -> object:
    """Runs a call of a model that was given these labels."""
    source = labels if shift_labels is None else shift_labels
    if torch.compiler.is_compiling() or _copy_of(source) or not (host := HostCopy.of(source)):
        return call()
    outer, _this_thread.given = _this_thread.given, _Given(source, host)
    try:
        return call()
    finally:
        _this_thread.given = outer


def count_of(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> int | None:
    """How many of the next tokens are labelled. None unless the model has left its labels as they came."""
    source = labels if shift_labels is None else shift_labels
    if torch.compiler.is_compiling() or ignore_index != IGNORED or not (host := _copy_of(source)):
        return None
    return int((host.read()[..., int(shift_labels is None) :] != IGNORED).sum())


def _copy_of(source: object) -> HostCopy | None:
    if (given := _this_thread.given) is None or given.source is not source or not isinstance(source, Tensor):
        return None
    return given.host if can_follow(source) and given.host.version == version_of(source) else None
