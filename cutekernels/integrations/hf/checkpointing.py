"""Hands the gradient checkpoints of a decoder's layers to `memory`, while a call of that decoder runs.

A layer reads two attributes to learn whether and how to checkpoint. A patched class has them as properties,
so the user's own settings stay on the instance, and may change at any time.
"""

import dataclasses
import functools
import operator
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, ModuleList

from cutekernels._compat import is_compiled, submodules
from cutekernels.core import tiles
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.hf import walks
from cutekernels.integrations.hf.masks import is_cache
from cutekernels.integrations.memory import budget
from cutekernels.integrations.memory.passes import Pass
from cutekernels.integrations.memory.policy import Policy, saves_memory
from cutekernels.integrations.rewrite import Function
from cutekernels.integrations.rewrite.subclasses import Change, Result

_FLAG, _FUNCTION = "gradient_checkpointing", "_gradient_checkpointing_func"


class _Running(NamedTuple):
    memory: Pass
    layers: frozenset[Module]
    insists: bool  # Whether layers are checkpointed whatever the user's setting.


class _Thread(threading.local):
    running: _Running | None = None
    is_capturing = False


_this_thread = _Thread()


@dataclasses.dataclass(frozen=True, eq=False)
class StockLayer(Change):
    """It keeps its forward. Being patched only gives it the properties."""

    names = ("stock_layer",)

    def is_hidden_by(self, forward: Function) -> bool:
        return False


def layers_of(decoder: Module) -> list[Module]:
    """Those that transformers can checkpoint."""
    stacks = (each for each in submodules(decoder).values() if isinstance(each, ModuleList))
    return [layer for stack in stacks for layer in stack if _is_layer(type(layer))]


def is_checkpointed(decoder: Module) -> bool:
    return any(vars(layer).get(_FLAG) for layer in layers_of(decoder))


def run_decoder(
    key: object,
    policy: Policy,
    decoder: Module,
    forward: Callable[..., Result],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Result:
    """For a call with no cache. `forward` takes the keywords, and `key` stands for the decoder as patched."""
    layers, is_training = layers_of(decoder), decoder.training and torch.is_grad_enabled()
    if insists := is_training and saves_memory(policy):
        kwargs = kwargs | {"use_cache": False}  # As under transformers' own checkpointing.

    def attempt() -> Result:
        memory = Pass(key, policy, layers, _count_tokens(args, kwargs))
        outputs = _with(_Running(memory, frozenset(layers), insists), functools.partial(forward, **kwargs))
        memory.finish()
        if is_training and not memory.count and any(map(is_compiled, layers)):
            lose_fusion("memory", "its layers are compiled, with their checkpoints", warns=insists)
        return outputs

    with tiles.wanted(saves_memory(policy)):  # A checkpointed layer has its own choice.
        return budget.with_second_try(attempt)


def with_second_try(forward: Callable[[], Result], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
    """For a call with these arguments. One that fills the caller's cache cannot be repeated."""
    if torch.compiler.is_compiling() or not any(map(is_cache, (*args, *kwargs.values()))):
        return budget.with_second_try(forward)
    budget.clear_the_way()
    return forward()


def is_left_to_stock(decoder: Module) -> bool:
    """Whether the running decoder has checkpoints that `memory` does not see."""
    return _this_thread.running is None and decoder.training and is_checkpointed(decoder)


def keeps_all() -> bool:
    """Whether `memory` has left no layer of the running decoder to be recomputed."""
    return _this_thread.running is None or _this_thread.running.memory.keeps_all


def without_checkpoints(forward: Callable[[], Result]) -> Result:
    """For a graph of layers that keep all."""
    _this_thread.is_capturing = True
    try:
        return forward()
    finally:
        _this_thread.is_capturing = False


def members_for(stock: type[Module]) -> Mapping[str, object]:
    """Of a patched class, if it is a layer's."""
    if not _is_layer(stock):
        return {}

    def flag(layer: Module) -> object:
        running = _running_for(layer)
        return (running is not None and running.insists) or layer.__dict__.get(_FLAG, getattr(stock, _FLAG))

    def function(layer: Module) -> object:
        if (running := _running_for(layer)) is not None:
            if _this_thread.is_capturing:
                return operator.call
            is_users = layer.__dict__.get(_FLAG) and _FUNCTION in layer.__dict__
            return functools.partial(_run_layer, running, layer, vars(layer)[_FUNCTION] if is_users else None)
        if _FUNCTION not in layer.__dict__:
            raise AttributeError(_FUNCTION)
        return layer.__dict__[_FUNCTION]

    quick = {"train": walks.train} if stock.train is Module.train else {}
    return quick | {_FLAG: _over_instance(_FLAG, flag), _FUNCTION: _over_instance(_FUNCTION, function)}


def _over_instance(name: str, get: Callable[[Module], object]) -> property:
    return property(
        get, lambda layer, value: vars(layer).update({name: value}), lambda layer: vars(layer).pop(name)
    )


def _is_layer(kind: type) -> bool:
    return issubclass(
        kind, getattr(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", ())
    )


def _running_for(layer: Module) -> _Running | None:
    running = None if is_dynamo_compiling() else _this_thread.running
    return running if running is not None and layer in running.layers else None


def _run_layer(running: _Running, layer: Module, users: Function | None, *args: Any) -> object:
    """Inside, a layer sees its own settings, as it will when it is recomputed."""
    return _with(None, functools.partial(running.memory.run_layer, layer, users, *args))


def _with(running: _Running | None, function: Callable[[], Result]) -> Result:
    outer, _this_thread.running = _this_thread.running, running
    try:
        return function()
    finally:
        _this_thread.running = outer


def _count_tokens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    given = *args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"), kwargs.get("hidden_states")
    return next((each.shape[:2].numel() for each in given if isinstance(each, Tensor)), 0)
