"""Copies of modules on the meta device, which a probe may run and change freely."""

import copy
import functools
import types
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cutekernels._compat import own_buffers, own_parameters, submodules
from cutekernels.integrations.rewrite import Function
from cutekernels.integrations.rewrite.subclasses import PREFIX, change_of, stock_class


def twin_of(
    module: Module, forward_for: Callable[[Module], Function | None], children: Collection[str] | None = None
) -> Module:
    """Of the stock class, and with no hooks. `forward_for` may give any module another forward."""
    twin = childless_twin(module, stock_class(module) if change_of(module) else type(module), _frozen)
    for name in [name for name in vars(twin) if name.startswith(PREFIX)]:
        del vars(twin)[name]
    for name, child in submodules(module).items():
        if children is None or name in children:
            submodules(twin)[name] = None if child is None else twin_of(child, forward_for)
    if forward := forward_for(module):
        vars(twin)["forward"] = types.MethodType(forward, twin)
    return twin


def childless_twin(module: Module, kind: type[Module], stand_in: Callable[[Tensor], Tensor]) -> Module:
    """With no hooks, no forward on the instance, and a stand-in for each tensor. Its state is its own."""
    twin = object.__new__(kind)
    Module.__init__(twin)
    copied = functools.partial(_copied, stand_in, {id(module): twin})
    basic = {*vars(twin), "forward"} - {"training"}
    vars(twin).update({name: copied(each) for name, each in vars(module).items() if name not in basic})
    for tensors_of in (own_parameters, own_buffers):
        tensors_of(twin).update({name: copied(each) for name, each in tensors_of(module).items()})
    return twin


def _copied(stand_in: Callable[[Tensor], Tensor], copies: dict[int, Any], value: Any) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Tensor):
        return stand_in(value)
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, _copied(stand_in, copies, value.__self__))
    if type(value) is tuple:
        return tuple(_copied(stand_in, copies, each) for each in value)
    if not (isinstance(value, (list, deque, dict, set)) or _is_a_record(value)):
        return value
    own = copies[id(value)] = copy.copy(value)
    held: Any = own if isinstance(own, (list, deque, dict)) else getattr(own, "__dict__", {})
    for place in [*held] if isinstance(held, dict) else range(len(held)):
        held[place] = _copied(stand_in, copies, held[place])
    return own


def _is_a_record(value: object) -> bool:
    """Whether it is only its attributes."""
    kind = type(value)
    is_plain = kind.__bases__ == (object,) and kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    return is_plain or kind is types.SimpleNamespace


def _frozen(tensor: Tensor) -> Tensor:
    return (
        Parameter(without_values(tensor), False) if isinstance(tensor, Parameter) else without_values(tensor)
    )


def without_values(value: object, shape: Collection[int] | None = None) -> Any:
    """A tensor as a meta one. Floats become fp32, so that no autocast is needed. Anything else stays."""
    if not isinstance(value, Tensor):
        return value
    dtype = torch.float32 if value.is_floating_point() else value.dtype
    return torch.empty(tuple(value.shape if shape is None else shape), dtype=dtype, device="meta")
