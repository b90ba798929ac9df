"""A module is patched by giving it a subclass of its own class, and a Change for that subclass to follow.

Unlike a method that is bound on the instance, a subclass survives `torch.save` and DataParallel's replicas.
"""

import dataclasses
import functools
import inspect
import pkgutil
import types
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.utils import parametrize

from cutekernels.dispatch.caller import call_as, caller
from cutekernels.integrations.rewrite import Function
from cutekernels.integrations.rewrite.overwrites import Watch
from cutekernels.integrations.rewrite.source import with_closure

PREFIX = "_cutekernels_"  # Of all that we keep on a patched instance.
_CHANGE = "_cutekernels_change"
_NAME = "_cutekernels_name"

P = ParamSpec("P")
Result = TypeVar("Result")
_Methods = Callable[[type[Module]], dict[str, object]]  # More members for the subclass of a stock class.


class Promise(NamedTuple):
    """An op that a patched module runs."""

    part: str  # The keyword of `patch` that asks for it.
    op: str
    always: bool = True  # False if a branch of the module's forward pass decides.
    obstacle: str | None = None  # What keeps it from running for now, such as a hook.


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    """What a patched module does differently. Each kind of change has a function that proves it."""

    names: ClassVar[tuple[str, ...]] = ()  # Pickles hold these, so they stay.

    name: str  # One of `names`, or several joined by "+".
    promises: tuple[Promise, ...] = ()
    watch: Watch = dataclasses.field(default_factory=Watch, kw_only=True)  # Over the input that its op saves.

    def __init_subclass__(cls) -> None:
        KINDS.update(dict.fromkeys(cls.names, cls))

    def __deepcopy__(self, memo: object) -> "Change":
        return self  # A parametrised module copies its attributes, where others go through `__reduce_ex__`.

    @classmethod
    def revived(cls, module: Module, stock: type[Module], name: str) -> "Change":
        """The change for a module that was just unpickled. Raises UnsafeError if it no longer fits."""
        return cls(name)

    @classmethod
    def attributes(cls, stock: type[Module]) -> dict[str, object]:
        """Of the subclass."""
        return {}

    def adopt(self, module: Module) -> None:
        """Prepare an instance that was just given the subclass."""

    def is_hidden_by(self, forward: Function) -> bool:
        """Whether another library's forward on the instance would keep calls from reaching this change."""
        return True

    def chain(self, module: Module, forward: Function) -> Function:
        """What to bind on a patched instance when another library binds this forward there."""
        return forward


KINDS: dict[str, type[Change]] = {}


class NewForward(Change):
    """A change whose `run` takes the place of the forward pass."""

    def run(self, module: Any, stock: type[Module], args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """`stock` is the class, whose forward may have been replaced since the proof."""
        raise NotImplementedError

    @classmethod
    def attributes(cls, stock: type[Module]) -> dict[str, object]:
        def forward(self: Any, *args: object, **kwargs: object) -> object:
            if not isinstance(type(self), _Patched):  # A wrapper has kept hold of this since `unpatch`.
                return stock.forward(self, *args, **kwargs)
            if is_dynamo_compiling():
                return self._cutekernels_change.run(self, stock, args, kwargs)
            token = caller.set(self._cutekernels_name)
            try:
                return self._cutekernels_change.run(self, stock, args, kwargs)
            finally:
                caller.reset(token)

        # torch.compile counts recompilations for each code object.
        forward.__code__ = forward.__code__.replace(co_name=f"{stock.__name__}_forward")
        return {"forward": functools.update_wrapper(forward, stock.forward)}


class _Patched(type):
    """A wrap policy takes one layer's class and looks for its instances, so these match as the stock does."""

    def __call__(cls, *args: object, **kwargs: object) -> object:
        """A new instance is a stock one."""
        return _without_change(cls)(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)

    def __subclasscheck__(cls, other: type) -> bool:
        """Not by `issubclass`: an abstract base class would ask its subclasses, and so this one again."""
        return type.__subclasscheck__(cls.__bases__[0] if _CHANGE in vars(cls) else cls, other)


def change_of(module: Module) -> Change | None:
    return module._cutekernels_change if isinstance(type(module), _Patched) else None  # type: ignore[return-value]


def name_of(module: Module) -> str | None:
    """A patched module's qualified name."""
    return vars(module).get(_NAME)


def set_name(module: Module, name: str | None) -> None:
    vars(module)[_NAME] = name


def as_caller(module: Module, function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs) -> Result:
    """Call `function`, and record its calls as the module's."""
    if is_dynamo_compiling():
        return function(*args, **kwargs)
    return call_as(name_of(module), function, *args, **kwargs)


def stock_class(module: Module) -> type[Module]:
    """Without our change, and without the class that a parametrisation makes for this one module."""
    return _without_change(type(module).__bases__[0] if _is_parametrised(module) else type(module))


def stock_forward(module: Module) -> Function:
    """The forward that its class would have without our change."""
    kind = type(module)
    ours = getattr(kind, "_cutekernels_class", None)
    return (ours.__bases__[0] if ours is not None and kind.forward is ours.forward else kind).forward


def is_of_class(module: Module, stock: type[Module]) -> bool:
    """Whether its class is exactly this one, or ours for it as we made that."""
    kind = type(module)
    if not isinstance(kind, _Patched) or kind.__bases__[0] is not stock:
        return kind is stock
    return kind.forward is (kind._cutekernels_forward or stock.forward)  # type: ignore[attr-defined]


def become(module: Module, change: Change | None, methods: _Methods) -> None:
    """Give it the change, or take any away."""
    kind = stock = stock_class(module)
    if change is None:
        vars(module).pop(_CHANGE, None)
    else:
        kind = _patched_class(stock, stock.forward, type(change), methods)  # type: ignore[arg-type]
        vars(module)[_CHANGE] = change
    if _is_parametrised(module):  # PyTorch expects that class on top, to remove a parametrisation from it.
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind


def takes_subclasses(stock: type[Module]) -> bool:
    """Its `__init_subclass__` may insist on keywords."""
    hook = stock.__init_subclass__
    parameters = inspect.signature(hook).parameters.values() if inspect.ismethod(hook) else ()
    return all(p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters)


def has_torchs_forward(stock: type[Module]) -> bool:
    """The class's own home says nothing: `fully_shard` makes a subclass of a model's class inside torch."""
    forward = getattr(stock, "forward", stock)  # TorchScript's classes give none.
    return (getattr(forward, "__module__", None) or "").startswith("torch.")


def names_like(stock: type[Module]) -> dict[str, object]:
    """Saved configurations and FSDP's wrapping policies go by the class's name."""
    return {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}


@functools.cache
def _patched_class(
    stock: type[Module], forward: Function, kind: type[Change], methods: _Methods
) -> type[Module]:
    """`forward` is the stock one. It keys the cache, since the subclass shows its signature."""

    def reduce(module: Module, protocol: int) -> tuple[object, ...]:
        state = dict(module.__getstate__())
        revive = pkgutil.resolve_name("cutekernels.integrations:revive")
        return revive, (stock_class(module), state.pop(_CHANGE).name), state

    ours = {"__reduce_ex__": reduce, _CHANGE: None, _NAME: None}
    attributes = kind.attributes(stock) | methods(stock) | ours | names_like(stock)
    subclass = _metaclass(stock.__class__)(stock.__name__, (stock,), attributes)
    subclass._cutekernels_class = subclass  # For any classes that are put on top of it.
    subclass._cutekernels_forward = attributes.get("forward")
    return subclass


@functools.cache
def _metaclass(stock: type) -> type:
    return _Patched if stock is type else type(stock.__name__, (_Patched, stock), {})


@functools.lru_cache(256)
def _without_change(kind: type) -> type:
    """Classes that were put on top of ours, as by `fully_shard`, are made again."""
    if not isinstance(kind, _Patched):
        return kind
    if _CHANGE in vars(kind):
        return kind.__bases__[0]
    cell = types.CellType()
    members = {name: _with_class_cell(each, cell) for name, each in vars(kind).items()}
    cell.cell_contents = type(kind.__name__, tuple(map(_without_change, kind.__bases__)), members)
    return cell.cell_contents


def _with_class_cell(member: object, cell: types.CellType) -> object:
    """A method that calls `super()` knows its class by a cell."""
    if not isinstance(member, types.FunctionType) or "__class__" not in member.__code__.co_freevars:
        return member
    cells = zip(member.__code__.co_freevars, member.__closure__ or (), strict=True)
    return with_closure(member, (cell if name == "__class__" else each for name, each in cells))


def _is_parametrised(module: Module) -> bool:
    return type(module).__name__.startswith("Parametrized") and parametrize.is_parametrized(module)
