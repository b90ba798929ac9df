"""Lets a layer run again as it first ran, where the user has not asked for a checkpoint and expects none."""

from typing import Any

import torch
from torch.nn import Module

from cutekernels._compat import own_buffers
from cutekernels.integrations.rewrite import Function

_PLAIN = frozenset({bool, int, float, str, list})  # A list names the active adapters.
_LARGEST_BUFFER = 2**20  # Elements. Larger ones are quantised weights or tables, which no pass writes.
_Entry = tuple[dict[str, Any], str, Any]


class AsItFirstRan:
    """A later call sees the first one's settings and buffers, and what it does to them is undone."""

    def __init__(self, layer: Module, function: Function) -> None:
        self._layer, self._function = layer, function
        self._first: list[_Entry] | None = None

    def __call__(self, *args: object) -> object:
        if self._first is None:
            self._first = _copied(_entries_of(self._layer))
            return self._function(*args)
        now = [(holder, name, holder[name]) for holder, name, _ in self._first if name in holder]
        try:
            _put(_copied(self._first))
            return self._function(*args)
        finally:
            _put(now)


def _entries_of(layer: Module) -> list[_Entry]:
    entries: list[_Entry] = []
    for module in layer.modules():
        own, buffers = vars(module), own_buffers(module)
        for holder in (own, *(each for each in own.values() if type(each) is dict and each)):
            entries += [(holder, name, each) for name, each in holder.items() if type(each) in _PLAIN]
        entries += [(buffers, name, each) for name, each in buffers.items() if _is_small(each)]
    return entries


def _is_small(buffer: Any) -> bool:
    return type(buffer) is torch.Tensor and buffer.numel() <= _LARGEST_BUFFER and not buffer.requires_grad


def _copied(entries: list[_Entry]) -> list[_Entry]:
    return [(holder, name, _copy_of(each)) for holder, name, each in entries]


def _copy_of(value: Any) -> object:
    return value.clone() if type(value) is torch.Tensor else value.copy() if type(value) is list else value


def _put(entries: list[_Entry]) -> None:
    for holder, name, value in entries:
        if name in holder:
            holder[name] = value
