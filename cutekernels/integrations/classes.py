"""A module is patched by giving it a subclass of its own class.

All modules of a class share that subclass, and so one compiled graph. Unlike a bound method on the instance,
it also survives `torch.save`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module

_MARK = "_cutekernels_change"


class UnsafeError(Exception):
    """Why a change cannot be made."""


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    name: str
    part: str  # The keyword of `patch` that asks for it.
    effect: str
    attributes: Callable[[Any], dict[str, Any]]  # Of the subclass, from the stock class.
    prove: Callable[[Any], object]  # Raises UnsafeError unless the stock class does what the change assumes.


@functools.cache
def patched_class(stock: type, change: Change) -> Any:
    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        from cutekernels.integrations import revive

        return revive, (stock, change.name), module.__getstate__()

    # Saved configurations and FSDP's wrapping policies go by the class's name.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    attributes = change.attributes(stock) | names | {_MARK: change, "__reduce_ex__": reduce}
    return type(stock)(stock.__name__, (stock,), attributes)


def stock_class(kind: type) -> Any:
    """Without our change. Classes that were put on top of it, as by `fully_shard`, are made again."""
    if _MARK in vars(kind):
        return kind.__bases__[0]
    if not hasattr(kind, _MARK):
        return kind
    return type(kind)(kind.__name__, tuple(map(stock_class, kind.__bases__)), dict(vars(kind)))


def become(module: Module, kind: Any) -> None:
    follows = _has_device_hook(module)
    module.__class__ = kind
    if follows:
        vars(module)["_old_forward"] = kind.forward.__get__(module)


def hides_forward(module: Module) -> bool:
    """Whether a forward on the instance keeps calls from reaching that of a new class."""
    return "forward" in vars(module) and not _has_device_hook(module)


def _has_device_hook(module: Module) -> bool:
    """Accelerate's device hooks call the class's forward through `_old_forward`."""
    return getattr(vars(module).get("_old_forward"), "__func__", None) is type(module).forward


def hooks_of(module: Module) -> list[Any]:
    """Whatever expects to see the module called."""
    hooks: list[Any] = [module.forward] if "forward" in module.__dict__ else []
    for each in (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
        torch.nn.modules.module._global_forward_pre_hooks,
        torch.nn.modules.module._global_forward_hooks,
        torch.nn.modules.module._global_backward_pre_hooks,
        torch.nn.modules.module._global_backward_hooks,
    ):
        if each:
            hooks += each.values()
    return hooks


def require_original(stock: Any, library: str, *friends: str) -> None:
    """The class's forward, with all that wraps it, is the library's own."""
    for function in _layers(stock.forward):
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        if home.partition(".")[0] not in (library, *friends):
            raise UnsafeError(f"its forward comes from {home}, not from {library}")


def _layers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)
