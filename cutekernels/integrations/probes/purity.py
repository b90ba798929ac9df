"""Whether a module's Python does anything but compute, which a replay would leave out.

The libraries' own code is taken as known. Any other is admitted by what it names and stores.
"""

import builtins
import dis
import inspect
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch.nn import Module

from cutekernels.integrations.rewrite import UnsafeError
from cutekernels.integrations.rewrite.guards import Guards, home_of

_PURE_BUILTINS = """abs all any bool dict divmod enumerate float getattr hasattr int isinstance len list map
    max min range reversed round slice str sum super tuple type zip
    AssertionError NotImplementedError RuntimeError TypeError ValueError"""
_PURE_PACKAGES = "torch", "math", "einops", "contextlib", "functools"
_STORES = "STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR", "IMPORT_NAME"
_CONSTANTS = bool, int, float, str, type(None)


def prove_pure(
    kinds: Iterable[type[Module]], helpers: Iterable[object], libraries: Collection[str]
) -> Guards:
    """For modules of these classes, which hold these functions and objects. Returns what the proof read."""
    reader = _Reader(libraries)
    for kind in kinds:
        reader.read_members(kind, ("forward", "__call__"))
    for helper in helpers:
        if inspect.ismethod(helper) or inspect.isfunction(helper):
            reader.read(type(getattr(helper, "__self__", None)), getattr(helper, "__func__", helper))
        elif not any(map(reader.is_known, (helper, *type(helper).__mro__))):
            raise UnsafeError(f"its layers hold a {type(helper).__name__}, whose calls a replay would skip")
    return reader.guards


def package_of(value: object) -> str:
    home = value.__name__ if inspect.ismodule(value) else value.__module__ if inspect.isclass(value) else None
    return (home or home_of(value)).partition(".")[0]


class _Reader:
    def __init__(self, libraries: Collection[str]) -> None:
        self.guards, self._libraries = Guards(), libraries
        self._seen: set[tuple[type, object]] = set()

    def is_known(self, value: object) -> bool:
        return package_of(value) in (*self._libraries, *_PURE_PACKAGES)

    def read_members(self, kind: type, names: Iterable[str]) -> None:
        """In every base, as `super()` may reach any."""
        for name in names:
            for base in (base for base in kind.__mro__[:-1] if name in vars(base)):
                member = vars(base)[name]
                member = member.fget if isinstance(member, property) else member
                member = member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
                if inspect.isfunction(member):
                    self.read(kind, member)
                elif not self.is_known(base):
                    self._admit(kind, member, f"{base.__qualname__} uses {name}")

    def read(self, kind: type, function: Any) -> None:
        """A function that runs for a module of this class."""
        if not inspect.isfunction(function) or (kind, function) in self._seen:
            return
        self._seen.add((kind, function))
        self.read(kind, getattr(function, "__wrapped__", None))
        if package_of(function) in _PURE_PACKAGES:
            return
        names = {name for code in _codes(function.__code__) for name in code.co_names}
        self.read_members(kind, names)
        if not self.is_known(function):
            return self._read_foreign(kind, function)
        for each in map(function.__globals__.get, names):
            if inspect.isfunction(each) and (
                each.__globals__ is function.__globals__ or not self.is_known(each)
            ):
                self.read(kind, each)

    def _read_foreign(self, kind: type, function: FunctionType) -> None:
        title, scope = function.__qualname__, function.__globals__
        self.guards.note_function(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._admit(kind, self.guards.read_attribute(cell, "cell_contents"), f"{title} uses {name}")
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._admit(kind, default, f"{title} has a {type(default).__name__} as a default")
        for each in (each for code in _codes(function.__code__) for each in dis.get_instructions(code)):
            name = each.argval
            if each.opname in _STORES:
                raise _skipped(f"{title} stores {name}")
            if each.opname == "LOAD_GLOBAL" and name in scope:
                self._admit(kind, self.guards.read_global(scope, name), f"{title} uses {name}")
            elif (
                each.opname == "LOAD_GLOBAL"
                and hasattr(builtins, name)
                and name not in _PURE_BUILTINS.split()
            ):
                raise _skipped(f"{title} uses {name}")

    def _admit(self, kind: type, value: object, otherwise: str) -> None:
        if type(value) is tuple:
            for each in value:
                self._admit(kind, each, otherwise)
        elif inspect.isfunction(value):
            self.read(kind, value)
        elif type(value) not in _CONSTANTS and not self._is_code(value):
            raise _skipped(otherwise)

    def _is_code(self, value: object) -> bool:
        return (
            (callable(value) or inspect.ismodule(value))
            and self.is_known(value)
            and not isinstance(value, Module)
        )


def _skipped(effect: str) -> UnsafeError:
    return UnsafeError(f"{effect}, which a replay would skip")


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _codes(inner)
