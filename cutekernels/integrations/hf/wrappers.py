"""Wraps the methods of one trainer, and leaves its class as it is."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from cutekernels.integrations.rewrite import Function
from cutekernels.integrations.rewrite.guards import home_of


class _Wrapper(functools.partial):
    """Marks ours. `functools.wraps` would copy an attribute to a wrapper of the user's."""


class _Inherited:
    """The method that the trainer's class has at the time of each call. A script may replace it later.

    The replacement may call a wrapper that the script read before. Like a bound method, that one must lead
    to the old method. So it gives its place on the trainer to a new wrapper, and follows the class no more.
    """

    def __init__(self, trainer: object, name: str, found: Function) -> None:
        self._trainer, self._name, self._found = trainer, name, found

    @property
    def __wrapped__(self) -> Any:
        outer = vars(self._trainer).get(self._name)
        if not (isinstance(outer, _Wrapper) and outer.args[0] is self):
            return self._found
        member = inspect.getattr_static(kind := type(self._trainer), self._name)
        return member.__get__(self._trainer, kind) if hasattr(member, "__get__") else member

    def __call__(self, *args: object, **kwargs: object) -> object:
        if (method := self.__wrapped__) != self._found:
            old = vars(self._trainer).pop(self._name)
            wrap(self._trainer, self._name, old.func, *old.args[1:])
        return method(*args, **kwargs)


def wrap(trainer: object, name: str, wrapper: Function, *args: object) -> None:
    """`wrapper` gets the method, then `args`, and then the call's own arguments."""
    method = getattr(trainer, name)
    inner = method if name in vars(trainer) else _Inherited(trainer, name, method)
    ours: Any = functools.update_wrapper(_Wrapper(wrapper, inner, *args), method)
    ours.__wrapped__, vars(trainer)[name] = inner, ours


def follow_copies(trainer: object) -> None:
    """Otherwise the wrappers of a shallow copy would train the original."""
    wrap(trainer, "__reduce_ex__", _reduce)


def _reduce(reduce: Callable[[int], tuple[Any, ...]], protocol: int) -> tuple[Any, ...]:
    make, args, *rest = reduce(protocol)
    return _blank, (make, *args), *rest


def _blank(make: Function, *args: object) -> object:
    copy = make(*args)
    vars(copy)["__setstate__"] = functools.partial(_fill, copy)
    return copy


def _fill(copy: object, state: Any) -> None:
    del vars(copy)["__setstate__"]
    getattr(copy, "__setstate__", vars(copy).update)(state)
    for name, wrapper in _ours(copy):
        _remove(copy, name)
        given = (copy if type(each) is type(copy) else each for each in wrapper.args[1:])
        wrap(copy, name, wrapper.func, *given)


def has_any(trainer: object) -> bool:
    return bool(_ours(trainer))


def remove_all(trainer: object) -> None:
    for name, _ in _ours(trainer):
        _remove(trainer, name)


def _ours(trainer: object) -> list[tuple[str, _Wrapper]]:
    """One that is itself being copied has no arguments yet."""
    return [(name, each) for name, each in vars(trainer).items() if isinstance(each, _Wrapper) and each.args]


def _remove(trainer: object, name: str) -> None:
    if not isinstance(inner := vars(trainer).pop(name).args[0], _Inherited):
        vars(trainer)[name] = inner


def without_ours(method: Function) -> Function:
    return inspect.unwrap(method, stop=lambda each: not home_of(each).startswith("cutekernels."))


def is_transformers_own(method: Function) -> bool:
    return home_of(without_ours(method)) == "transformers.trainer"
