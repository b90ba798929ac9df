"""A module is patched by giving it a subclass of its own class.

Modules of one class that get equal changes share that subclass, and so one compiled graph. Unlike a bound
method on the instance, it also survives `torch.save`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from cutekernels.dispatch.caller import call_as, caller
from cutekernels.integrations.forwards import hides_forward, innermost_slot, is_hub_kernel, is_own

_PREFIX = "_cutekernels_"  # Of all that we keep on a patched instance.
_MARK = "_cutekernels_change"
_NAME = "_cutekernels_name"
_HUB_KERNEL = "_cutekernels_hub_kernel"  # Where a Hub kernel waits while its module is patched.


class UnsafeError(Exception):
    """Why a change cannot be made."""


class Promise(NamedTuple):
    """An op that a patched module runs."""

    part: str  # The keyword of `patch` that asks for it.
    op: str
    always: bool = True  # False if a branch of the module's forward pass decides.


@dataclasses.dataclass(frozen=True)
class Change:
    """What a subclass does differently. Each kind of change has a function that proves it for a module."""

    names: ClassVar[tuple[str, ...]]  # Pickles hold these, so they stay.

    name: str  # One of `names`, or several joined by "+".
    promises: tuple[Promise, ...] = ()

    def __init_subclass__(cls) -> None:
        _KINDS.update(dict.fromkeys(cls.names, cls))

    @classmethod
    def revived(cls, module: Module, stock: Any, name: str) -> "Change":
        """The change for a module that was just unpickled. Raises UnsafeError if it no longer fits."""
        return cls(name)

    def is_hidden(self, module: Module) -> bool:
        """Whether a forward on the instance would keep calls from reaching this change."""
        return hides_forward(module)

    def attributes(self, stock: Any) -> dict[str, Any]:
        """Of the subclass."""
        return {}

    def adopt(self, module: Module) -> None:
        """Prepare an instance that was just given the subclass."""

    def chain(self, module: Module, forward: Any) -> Any:
        """What to bind on a patched instance when another library binds this forward there."""
        return forward


_KINDS: dict[str, type[Change]] = {}


def change_of(module: Module) -> Change | None:
    return getattr(type(module), _MARK, None)  # Not the instance's: an adapter would pass on its base's.


def name_of(module: Module) -> str | None:
    """A patched module's qualified name."""
    return vars(module).get(_NAME)


def set_name(module: Module, name: str | None) -> None:
    vars(module)[_NAME] = name


def as_caller(module: Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and record its calls as the module's."""
    if is_dynamo_compiling():
        return function(*args, **kwargs)
    return call_as(name_of(module), function, *args, **kwargs)


def apply_change(module: Module, change: Change) -> None:
    stock = stock_class(type(module))
    _become(module, _patched_class(stock, stock.forward, change))
    change.adopt(module)


def undo_change(module: Module) -> None:
    if change_of(module) is not None:
        _become(module, stock_class(type(module)))
        _forget(module)


def revive(stock: Any, change: str) -> Module:
    """An empty module. Its state makes it patched, or stock if the installed code no longer admits that."""
    return object.__new__(_reviving_class(stock, change))


revive.__module__ = "cutekernels.integrations"  # Pickles of patched models hold that name.


@functools.cache
def _reviving_class(stock: Any, name: str) -> Any:
    def set_state(module: Module, state: Any) -> None:
        module.__class__ = stock
        module.__setstate__(state)
        try:
            change = _KINDS[name.partition("+")[0]].revived(module, stock, name)
        except UnsafeError:
            _forget(module)
        else:
            module.__class__ = _patched_class(stock, stock.forward, change)

    return _subclass(stock, {"__setstate__": set_state})


@functools.cache
def _patched_class(stock: Any, forward: Any, change: Change) -> Any:
    """`forward` is the stock one. It keys the cache, since another library may replace it."""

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

    methods = {"__reduce_ex__": reduce, "__setattr__": set_attribute, "kernel_condition": kernel_condition}
    return _subclass(stock, change.attributes(stock) | methods | {_MARK: change, _NAME: None})


def _subclass(stock: Any, attributes: dict[str, Any]) -> Any:
    """Saved configurations and FSDP's wrapping policies go by the class's name."""
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock)(stock.__name__, (stock,), attributes | names)


def while_patched(stock: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    """A forward that turns into the stock one after `unpatch`, since a wrapper may have kept hold of it."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(type(self), _MARK):
            return stock.forward(self, *args, **kwargs)
        if is_dynamo_compiling():
            return ours(self, *args, **kwargs)
        token = caller.set(self._cutekernels_name)
        try:
            return ours(self, *args, **kwargs)
        finally:
            caller.reset(token)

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


def has_torchs_forward(stock: Any) -> bool:
    """The class's own home says nothing: `fully_shard` makes a subclass of a model's class inside torch."""
    return (getattr(stock.forward, "__module__", None) or "").startswith("torch.")


def hub_kernel_of(module: Module) -> Any:
    """The Hub kernel that the module runs, or would run if it were not patched."""
    return next(filter(is_hub_kernel, map(vars(module).get, (innermost_slot(module), _HUB_KERNEL))), None)


def _become(module: Module, kind: Any) -> None:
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


def _forget(module: Module) -> None:
    for name in [name for name in vars(module) if name.startswith(_PREFIX)]:
        del vars(module)[name]


def _bind(module: Any, forward: Any) -> None:
    """`module.forward = forward`, so that the patch stays in force."""
    attributes = vars(module)
    if is_hub_kernel(forward):
        attributes[_HUB_KERNEL] = forward
    elif is_own(module, forward):
        attributes.pop("forward", None)
    else:
        attributes["forward"] = getattr(module, _MARK).chain(module, forward)
