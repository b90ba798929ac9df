"""A decoder's loop over its layers on one packed row: a function of tensors, which a graph can replace."""

import copy
import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels._compat import tree_flatten
from cutekernels.integrations.decoder.buckets import FixedPacking
from cutekernels.integrations.decoder.loops import replaced
from cutekernels.integrations.decoder.packing import Packing
from cutekernels.integrations.hf import checkpointing
from cutekernels.integrations.hf.attention import Route
from cutekernels.integrations.hf.looks import SCALARS
from cutekernels.integrations.hf.masks import LazyMask, Mask, is_cache
from cutekernels.integrations.hf.outputs import ROUTER
from cutekernels.integrations.hf.stacks import has_tokens
from cutekernels.integrations.rewrite import Function, UnsafeError

_FOR_OTHERS = "num_items_in_batch", "max_length_q", "max_length_k"  # Numbers that the layers only pass on.


class _Unread(Tensor):
    """In place of a tensor that no graph is given."""

    @classmethod
    def __torch_function__(cls, *given: object, **more: object) -> NoReturn:
        raise UnsafeError("its layers read a tensor that has no row for each token")


_UNREAD, _OUTPUT = torch.empty(0, device="meta").as_subclass(_Unread), object()


def packed(variables: dict[str, Any], packing: Packing) -> dict[str, Any]:
    shape = torch.Size((packing.batch, packing.length))

    def pack(value: Any) -> object:
        if isinstance(value, LazyMask):
            return value.mask
        if is_cache(value):
            return _PaddedCache(value, packing)
        return packing.pack(value) if has_tokens(value, shape) else value

    return replaced(variables, pack)


class _PaddedCache:
    """A model makes a cache unless it is told not to. That gets the keys and values in their padded shape."""

    def __init__(self, cache: Any, packing: Packing) -> None:
        self._cache, self._packing = cache, packing

    def update(self, key: Tensor, value: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        self._cache.update(self._packing.unpack(key, 2), self._packing.unpack(value, 2), *args, **kwargs)
        return key, value


class _NotedCache:
    """Notes the updates of a pass that is captured, with their tokens in dimension 1."""

    def __init__(self) -> None:
        self.updates: list[object] = []

    def update(self, key: Tensor, value: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        self.updates.append((key.transpose(1, 2), value.transpose(1, 2), args, kwargs))
        return key, value


class _Layout(NamedTuple):
    """All of a pass's outputs but the tensors."""

    tree: Any
    leaves: list[object]


class PackedLoop:
    def __init__(
        self, decoder: Module, loop: Function, variables: dict[str, Any], packing: Packing, route: Route
    ) -> None:
        """`variables` are packed."""
        self.decoder, self.packing, self._loop, self._route = decoder, packing, loop, route
        self._leaves, self._tree = tree_flatten({name: _own(each) for name, each in variables.items()})
        self._places = [at for at, each in enumerate(self._leaves) if _is_row(each, packing.tokens)]
        self.inputs: list[Tensor] = [self._leaves[at] for at in self._places]

    @property
    def form(self) -> object:
        """All of the variables that a graph has baked in. Raises UnsafeError for one of another kind."""
        rows = [(each.shape[2:], each.dtype, each.device, each.requires_grad) for each in self.inputs]
        return self._places, rows, [*map(_form_of, self._leaves)], _routers() is None, self._tree

    def run(self, rows: FixedPacking, inputs: list[Tensor]) -> tuple[list[Tensor], object]:
        """Returns the tensors among all that the layers give, and their layout."""
        cache, routers = _NotedCache(), _routers()
        route = dataclasses.replace(self._route, packing=rows, is_packed=True)  # type: ignore[arg-type]
        leaves = [_in_graph(each, route, cache) for each in self._leaves]
        for at, each in zip(self._places, inputs, strict=True):
            leaves[at] = each
        try:
            layers = functools.partial(self._loop, self.decoder, **self._tree.unflatten(leaves))
            results = checkpointing.without_checkpoints(layers)
            outputs, tree = tree_flatten((results, [each[None] for each in routers or ()], cache.updates))
        finally:
            if routers:
                routers.clear()
        tensors = [*filter(_is_output, outputs)]
        if not all(_is_row(each, inputs[0].shape[1]) and each.device == inputs[0].device for each in tensors):
            raise UnsafeError("its layers give a result that has no row for each token")
        return tensors, _Layout(tree, [_OUTPUT if _is_output(each) else each for each in outputs])

    def results(self, tensors: Sequence[Tensor], layout: Any) -> object:
        """What the loop returns. This also does what the layers would have done with their other outputs."""
        rest = iter(tensors)
        leaves = [next(rest) if each is _OUTPUT else each for each in layout.leaves]
        results, logits, updates = layout.tree.unflatten(leaves)
        if (routers := _routers()) is not None:
            routers += [each[0] for each in logits]
        for cache in [each for each in self._leaves if isinstance(each, _PaddedCache)][:1]:
            for key, value, args, kwargs in updates:
                cache.update(key.transpose(1, 2), value.transpose(1, 2), *args, **kwargs)
        return results


def _own(variable: Any) -> object:
    """Without the keywords that are for others."""
    if type(variable) is not dict:
        return variable
    return {name: _UNREAD if name in _FOR_OTHERS else each for name, each in variable.items()}


def _is_output(value: object) -> bool:
    return isinstance(value, Tensor) and value is not _UNREAD


def _is_row(value: object, tokens: int) -> bool:
    return type(value) is Tensor and value.shape[:2] == (1, tokens) and not value.is_meta


def _form_of(value: object) -> object:
    if isinstance(value, Mask):
        return value.implementation, value.window, value.is_recurrent
    if isinstance(value, (Tensor, _PaddedCache)):
        return type(value)
    if type(value) not in SCALARS:
        raise UnsafeError(f"its layers are given a {type(value).__name__}")
    return type(value), value


def _in_graph(value: object, route: Route, cache: _NotedCache) -> object:
    if isinstance(value, Mask):
        value = copy.copy(value)
        value.route = route
    return _UNREAD if isinstance(value, Tensor) else cache if isinstance(value, _PaddedCache) else value


def _routers() -> list[Tensor] | None:
    """Where transformers' hooks collect the routers' logits, if they are asked for."""
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    return (collector.get() or {}).get(ROUTER) if collector else None
