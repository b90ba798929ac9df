"""A module is patched by giving it a subclass of its own class.

All modules of a class share that subclass, and so one compiled graph. Unlike a bound method on the instance,
it also survives `torch.save`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from cutekernels.integrations.forwards import hides_forward, innermost_slot, is_hub_kernel, is_own, layers

_MARK = "_cutekernels_change"
_HUB_KERNEL = "_cutekernels_hub_kernel"  # Where a Hub kernel waits while its module is patched.


class UnsafeError(Exception):
    """Why a change cannot be made."""


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    name: str  # Pickles hold it, so it stays.
    part: str  # The keyword of `patch` that asks for it.
    effect: str
    attributes: Callable[[Any], dict[str, Any]]  # Of the subclass, from the stock class.
    prove: Callable[[Any], object]  # Raises UnsafeError unless the stock class does what the change assumes.
    # What to bind on a patched instance when another library binds this forward there.
    chain: Callable[[Any, Any], Any] = lambda module, forward: forward

    def __post_init__(self) -> None:
        _CHANGES[self.name] = self


_CHANGES: dict[str, Change] = {}


def revive(stock: Any, change: str) -> Module:
    """An empty patched module, or a stock one if the installed code no longer admits the change."""
    try:
        _CHANGES[change].prove(stock)
    except UnsafeError:
        return object.__new__(stock)
    return object.__new__(patched_class(stock, _CHANGES[change]))


revive.__module__ = "cutekernels.integrations"  # Pickles of patched models hold that name.


@functools.cache
def patched_class(stock: Any, change: Change) -> Any:
    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return revive, (stock, change.name), module.__getstate__()

    def set_attribute(module: Module, name: str, value: Any) -> None:
        if name == "forward":
            _bind(module, value)
        else:
            stock.__setattr__(module, name, value)

    def kernel_condition(module: Module) -> bool:
        """`kernels` asks this before it chooses anew, and it may then choose none."""
        vars(module).pop(_HUB_KERNEL, None)
        return getattr(stock, "kernel_condition", lambda module: True)(module)

    # Saved configurations and FSDP's wrapping policies go by the class's name.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    methods = {"__reduce_ex__": reduce, "__setattr__": set_attribute, "kernel_condition": kernel_condition}
    return type(stock)(stock.__name__, (stock,), change.attributes(stock) | names | methods | {_MARK: change})


def while_patched(stock: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    """A forward that turns into the stock one after `unpatch`, since a wrapper may have kept hold of it."""

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        return (ours if hasattr(type(self), _MARK) else stock.forward)(self, *args, **kwargs)

    # torch.compile counts recompilations for each code object.
    forward.__code__ = forward.__code__.replace(co_name=f"{stock.__name__}_forward")
    return functools.update_wrapper(forward, stock.forward)


def stock_class(kind: type) -> Any:
    """Without our change. Classes that were put on top of it, as by `fully_shard`, are made again."""
    if _MARK in vars(kind):
        return kind.__bases__[0]
    if not hasattr(kind, _MARK):
        return kind
    return type(kind)(kind.__name__, tuple(map(stock_class, kind.__bases__)), dict(vars(kind)))


def become(module: Module, kind: Any) -> None:
    """A Hub kernel gives way to a patched class, and returns with a stock one."""
    attributes, slot, is_hidden = vars(module), innermost_slot(module), hides_forward(module)
    kernel = hub_kernel_of(module)
    attributes.pop(_HUB_KERNEL, None)
    module.__class__ = kind
    if is_hidden:
        return
    attributes.pop(slot, None)
    if kernel is not None:
        attributes[_HUB_KERNEL if hasattr(kind, _MARK) else slot] = kernel
    if slot != "forward":
        attributes.setdefault(slot, kind.forward.__get__(module))


def hub_kernel_of(module: Module) -> Any:
    """The Hub kernel that the module runs, or would run if it were not patched."""
    return next(filter(is_hub_kernel, map(vars(module).get, (innermost_slot(module), _HUB_KERNEL))), None)


def _bind(module: Any, forward: Any) -> None:
    """`module.forward = forward`, so that the patch stays in force."""
    attributes = vars(module)
    if is_hub_kernel(forward):
        attributes[_HUB_KERNEL] = forward
    elif is_own(module, forward):
        attributes.pop("forward", None)
    else:
        attributes["forward"] = getattr(module, _MARK).chain(module, forward)


def require_original(stock: Any, library: str, *friends: str) -> None:
    """The class's forward, with all that wraps it, is the library's own."""
    for function in layers(stock.forward):
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        if home.partition(".")[0] not in (library, *friends):
            raise UnsafeError(f"its forward comes from {home}, not from {library}")
