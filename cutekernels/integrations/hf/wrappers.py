"""Wraps the methods of one trainer, and leaves its class as it is."""

import functools
import inspect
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


def has_any(trainer: object) -> bool:
    return any(isinstance(each, _Wrapper) for each in vars(trainer).values())


def remove_all(trainer: object) -> None:
    for name, wrapper in list(vars(trainer).items()):
        if isinstance(wrapper, _Wrapper) and isinstance(wrapper.args[0], _Inherited):
            del vars(trainer)[name]
        elif isinstance(wrapper, _Wrapper):
            vars(trainer)[name] = wrapper.args[0]


def without_ours(method: Function) -> Function:
    return inspect.unwrap(method, stop=lambda each: not home_of(each).startswith("cutekernels."))


def is_transformers_own(method: Function) -> bool:
    return home_of(without_ours(method)) == "transformers.trainer"
