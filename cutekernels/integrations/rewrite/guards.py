"""What a proof read, in a form that each call can check in about a microsecond."""

import contextlib
import copy
import dis
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, TypeVar

ABSENT = type("Absent", (), {})  # A class, since torch.compile can compare those.
_DATA = (int, float, str, tuple, list, dict, set)  # Compared by value.
_Holder = TypeVar("_Holder")
_consulted: "list[set[Guards]]" = []


class Guards:
    """Code is noted by identity. Settings and methods are a module's, and may be checked on any like it."""

    def __init__(self) -> None:
        self._attributes: list[tuple[object, str, object]] = []
        self._globals: list[tuple[dict[str, object], str, object]] = []
        self._settings: list[tuple[tuple[str, ...], object]] = []
        self._methods: list[tuple[str, object]] = []

    def changed(self, module: object = None) -> str | None:
        """The name of something that is no longer as it was read."""
        for each in _consulted:
            each.add(self)
        for holder, name, value in self._attributes:
            if (found := getattr(holder, name, ABSENT)) is not value and not _is_equal(found, value):
                return name
        for scope, name, value in self._globals:
            if (found := scope.get(name, ABSENT)) is not value and not _is_equal(found, value):
                return name
        for path, value in self._settings:
            found = module
            for name in path:
                found = type(found) if name == "__class__" else getattr(found, name, ABSENT)
            if found is not value and not _is_equal(found, value):
                return ".".join(path)
        for name, function in self._methods:
            if getattr(type(module), name, None) is not function or name in module.__dict__:
                return name
        return None

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """Take over what all guards that are checked in the block have noted of code."""
        _consulted.append(others := set[Guards]())
        try:
            yield
        finally:
            _consulted.remove(others)
        attributes, scopes = zip(*(each.of_code for each in (self, *others)), strict=True)
        self._attributes, self._globals = _distinct(attributes), _distinct(scopes)

    @property
    def of_code(self) -> tuple[list[Any], list[Any]]:
        return self._attributes, self._globals

    def read_attribute(self, holder: object, name: str) -> Any:
        return _noted(self._attributes, holder, name, getattr(holder, name, ABSENT))

    def read_global(self, scope: dict[str, object], name: str) -> object:
        return _noted(self._globals, scope, name, scope.get(name, ABSENT))

    def note_setting(self, path: tuple[str, ...], value: object) -> None:
        if all(path != other for other, _ in self._settings):
            self._settings.append((path, copy.deepcopy(value) if isinstance(value, _DATA) else value))

    def drop_setting(self, path: tuple[str, ...]) -> None:
        self._settings = [each for each in self._settings if each[0] != path]

    def note_method(self, name: str, function: object) -> None:
        if (name, function) not in self._methods:
            self._methods.append((name, function))

    def note_function(self, function: object) -> None:
        """A reloader changes a function in place."""
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name, None) is not None:
                self.read_attribute(function, name)

    def read_library(self, function: object, library: str) -> list[FunctionType] | None:
        """Note a library's function and all that it names. Returns those that are in the same file.

        Returns None if anyone has put other code in place of any of it.
        """
        if not isinstance(function, FunctionType) or not _is_from(function, library):
            return None
        reached = [function]
        for each in reached:
            self.note_function(each)
            for name, value in self.named_by(each.__code__, each.__globals__):
                is_code = callable(value) and not inspect.isclass(value)
                if is_code and not (_is_from(value, library) and name == getattr(value, "__name__", None)):
                    return None
                if getattr(value, "__globals__", None) is each.__globals__ and value not in reached:
                    reached.append(value)
        return reached

    def read_methods(self, kind: type) -> None:
        """Note what calling such a module runs: its methods, and the functions of their files."""
        reached = [self.read_attribute(kind, name) for name in ("forward", "__call__")]
        for function in map(inspect.unwrap, reached):
            if isinstance(function, FunctionType) and not home_of(function).startswith("torch."):
                self.note_function(function)
                names = function.__code__.co_names
                methods = (name for name in names if inspect.isfunction(getattr(kind, name, None)))
                named = (value for _, value in self.named_by(function.__code__, function.__globals__))
                found = [self.read_attribute(kind, name) for name in methods]
                found += [
                    each for each in named if getattr(each, "__globals__", None) is function.__globals__
                ]
                reached += [each for each in dict.fromkeys(found) if each not in reached]

    def named_by(self, code: CodeType, scope: dict[str, object]) -> Iterator[tuple[str, Any]]:
        """Its globals, and their attributes where they are Python modules."""
        holder = None
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL" and name in scope:
                yield name, (holder := self.read_global(scope, name))
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and inspect.ismodule(holder):
                yield name, (holder := self.read_attribute(holder, name))
            elif instruction.opname != "EXTENDED_ARG":
                holder = None
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from self.named_by(inner, scope)


def home_of(function: Any) -> str:
    """The module that holds its code. `functools.wraps` gives a wrapper another's `__module__`."""
    is_cached = type(function).__module__ == "functools" and hasattr(function, "cache_info")
    function = function.__wrapped__ if is_cached else getattr(function, "func", function)
    if (scope := getattr(function, "__globals__", None)) is not None:
        return scope.get("__name__", "")
    return (function if inspect.isbuiltin(function) else type(function)).__module__ or ""


def _is_from(function: object, library: str) -> bool:
    return inspect.isbuiltin(function) or home_of(function).partition(".")[0] in (library, "torch")


def _is_equal(found: object, value: object) -> bool:
    return isinstance(found, _DATA) and isinstance(value, _DATA) and found == value


def _distinct(lists: Iterable[list[Any]]) -> list[Any]:
    return [*{(id(each[0]), each[1], id(each[2])): each for entries in lists for each in entries}.values()]


def _noted(entries: list[tuple[_Holder, str, object]], holder: _Holder, name: str, value: object) -> object:
    if not any(holder is other and name == known for other, known, _ in entries):
        is_empty = type(value) in (list, dict, set) and not value  # It may be filled in place.
        entries.append((holder, name, copy.copy(value) if is_empty else value))
    return value
