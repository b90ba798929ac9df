"""Wraps the methods of one trainer, and leaves its class as it is."""

import functools
import inspect
from typing import Any

from cutekernels.integrations.rewrite import Function
from cutekernels.integrations.rewrite.guards import home_of


class _Wrapper(functools.partial):
    """Marks ours. `functools.wraps` would copy an attribute to a wrapper of the user's."""


class _Inherited:
    """The method that the trainer's class has at the time of each call. A script may replace it later."""

    def __init__(self, trainer: object, name: str) -> None:
        self._trainer, self._name = trainer, name

    @property
    def __wrapped__(self) -> Any:
        member = inspect.getattr_static(kind := type(self._trainer), self._name)
        return member.__get__(self._trainer, kind) if hasattr(member, "__get__") else member

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.__wrapped__(*args, **kwargs)


def wrap(trainer: object, name: str, wrapper: Function, *args: object) -> None:
    """`wrapper` gets the method, then `args`, and then the call's own arguments."""
    method = getattr(trainer, name)
    inner = method if name in vars(trainer) else _Inherited(trainer, name)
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
