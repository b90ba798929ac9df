"""Copies of transformers' functions that stay on its PyTorch code, so that a probe can run them on the CPU.

transformers wraps such a function, and calls another package's kernel in its place if that is installed.
"""

import functools
import inspect
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

from cutekernels.integrations.hf.bindings import stock_function
from cutekernels.integrations.probes.purity import package_of
from cutekernels.integrations.rewrite import Function, UnsafeError
from cutekernels.integrations.rewrite.guards import Guards
from cutekernels.integrations.rewrite.hooks import layers

_KNOWN = "transformers", "kernels"


class WrappedCall(NamedTuple):
    package: str  # Whose kernel runs outside a probe, or "" if none does.
    keywords: dict[str, object]  # Those that it was given, and that any of its paths may look at.


class TorchPaths:
    """It admits only the library's own code, and notes all that it has read."""

    def __init__(self, guards: Guards) -> None:
        self._guards, self._copies = guards, dict[object, Function]()
        self.names: set[str] = set()  # Of the attributes and globals in the code.
        self.keywords: set[str] = set()  # That the code, or a kernel in its place, may look at.
        self.tables: list[dict[str, object]] = []  # In which it may look up a setting.
        self.calls: list[WrappedCall] = []

    def copy_of(self, function: object) -> Function:
        """Without its wrappers."""
        if function in self._copies:
            return self._copies[function]
        *wrappers, inner = chain = [*layers(stock_function(function))]
        for each in chain:
            if not (inspect.isfunction(each) and package_of(each) in _KNOWN):
                raise UnsafeError(f"its {getattr(inner, '__name__', 'forward')} is not transformers' own")
            self._guards.note_function(each)
        kernel = next((each for each in map(_kernel_in, wrappers) if each not in (None, inner)), None)
        keywords = _keywords_of(chain) | {*(inspect.signature(kernel).parameters if kernel else ())}
        scope = dict(inner.__globals__)
        plain = FunctionType(inner.__code__, scope, None, inner.__defaults__, inner.__closure__)
        plain.__kwdefaults__ = inner.__kwdefaults__
        noted = functools.partial(
            self._noted, plain, kernel.__module__.split(".")[0] if kernel else "", keywords
        )
        self._copies[function] = noted if any(map(_kernel_in, wrappers)) else plain
        self.names.update(inner.__code__.co_names)
        self.keywords |= keywords
        for name, value in self._guards.named_by(inner.__code__, inner.__globals__):
            if isinstance(value, dict):
                self.tables.append(value)
            elif callable(value) and not inspect.isclass(value) and not _is_given(value, inner):
                scope[name] = self.copy_of(value)
        return self._copies[function]

    def _noted(
        self, plain: Function, package: str, known: set[str], /, *args: object, **kwargs: object
    ) -> object:
        self.calls.append(WrappedCall(package, {name: kwargs[name] for name in known.intersection(kwargs)}))
        return plain(*args, **kwargs)


def _is_given(function: Any, caller: FunctionType) -> bool:
    """Whether it is PyTorch's, or one of the library's helpers from another file."""
    if inspect.isbuiltin(function) or (inspect.isroutine(function) and package_of(function) == "torch"):
        return True
    is_plain = inspect.isfunction(function) and not hasattr(function, "__wrapped__")
    return (
        is_plain and package_of(function) == "transformers" and function.__globals__ is not caller.__globals__
    )


def _kernel_in(wrapper: FunctionType) -> Function | None:
    return inspect.getclosurevars(wrapper).nonlocals.get("implementation")


def _keywords_of(functions: Iterable[FunctionType]) -> set[str]:
    """Their parameters, and the words that they hold."""
    codes = [each.__code__ for each in functions]
    parameters = (code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] for code in codes)
    words = {each for code in codes for each in code.co_consts if type(each) is str and each.isidentifier()}
    return words.union(*parameters)
