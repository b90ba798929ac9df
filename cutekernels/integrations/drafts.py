"""Derives a new forward pass from the installed source, by replacing the pieces that match a pattern.

A pattern is an expression or a run of statements, in which a name in capitals stands for any expression.
"""

import ast
import copy
import functools
import inspect
import linecache
import textwrap
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from cutekernels.integrations import fusions
from cutekernels.integrations.classes import UnsafeError
from cutekernels.integrations.forwards import layers
from cutekernels.integrations.probes import definition_of

_OURS = ("fusions", "constants")  # The names that a replacement may use beside the stock code's.
_BRANCHES = (ast.If, ast.IfExp, ast.For, ast.While, ast.Try, ast.BoolOp, ast.FunctionDef, ast.Lambda)


class Match(dict[str, Any]):
    """What each name in the pattern stands for."""

    def __init__(self, holder: ast.AST, field: str, place: slice | int | None, always: bool) -> None:
        self._holder, self._field, self._place = holder, field, place
        self.always = always  # Whether every call of the forward pass gets there.

    def replace(self, pattern: str | ast.expr) -> None:
        new: Any = pattern
        if isinstance(pattern, str):
            new = [_Filler(self).visit(each) for each in copy.deepcopy(_parsed(pattern))]
            new = new if isinstance(self._place, slice) else new[0].value
        if self._place is None:
            setattr(self._holder, self._field, new)
        else:
            getattr(self._holder, self._field)[self._place] = new


class Draft:
    """A forward pass that is being rewritten."""

    def __init__(self, forward: Any) -> None:
        function = inspect.unwrap(forward)
        if not inspect.isfunction(function):
            raise UnsafeError("its forward is not a plain function")
        _check_wrappers(forward)
        code, self.globals = function.__code__, function.__globals__
        self.definition, self.constants = _bare(definition_of(code)), list[Any]()
        if code.co_freevars or not set(_OURS).isdisjoint(code.co_names + code.co_varnames):
            raise UnsafeError("its forward is not written in a way that this release knows")
        self._locals = code.co_varnames + code.co_cellvars
        if _define(self.source, self.globals, (), "<cutekernels.patch>").__code__.co_names != code.co_names:
            raise UnsafeError("its forward is not written in a way that its source shows")

    @property
    def source(self) -> str:
        return ast.unparse(ast.fix_missing_locations(self.definition))

    def constant(self, value: Any) -> ast.expr:
        """An expression for the value."""
        self.constants.append(value)
        return ast.parse(f"constants[{len(self.constants) - 1}]", mode="eval").body

    def global_value(self, node: ast.AST) -> Any:
        """What a dotted name means in the forward pass's file, or None."""
        if isinstance(node, ast.Attribute):
            holder = self.global_value(node.value)
            return getattr(holder, node.attr, None) if inspect.ismodule(holder) else None
        is_global = isinstance(node, ast.Name) and node.id not in self._locals
        return self.globals.get(ast.unparse(node)) if is_global else None

    def find(self, pattern: str) -> Iterator[Match]:
        """Inner and later matches come first, so each may be replaced as it is found."""
        return _search(_parsed(pattern), self.definition, always=True)


def compiled(forward: Any, source: str, constants: tuple[Any, ...]) -> Callable[..., Any]:
    """The function of a draft, inside copies of the stock function's wrappers."""
    *wrappers, function = layers(forward)
    filename = (
        f"<{function.__qualname__} as rewritten by cutekernels.patch, {zlib.crc32(source.encode()):08x}>"
    )
    new = _define(source, function.__globals__, constants, filename)
    new.__defaults__, new.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    for wrapper in reversed(wrappers):
        # That of `kernels` only picks functions from the Hub, which costs time where none is left to call.
        if not wrapper.__globals__["__name__"].startswith("kernels.") or _calls_hub_function(source, new):
            new = _rewrapped(wrapper, new)
    return new


def _check_wrappers(forward: Any) -> None:
    """Each must hold what it wraps in its closure, where `compiled` can replace it."""
    for wrapper in list(layers(forward))[:-1]:
        if not any(
            cell.cell_contents is wrapper.__wrapped__ for cell in getattr(wrapper, "__closure__", None) or ()
        ):
            raise UnsafeError(f"its forward is wrapped by {type(wrapper).__name__}, which cannot be copied")


def _rewrapped(wrapper: Any, inner: Any) -> Any:
    cells = (
        types.CellType(inner) if c.cell_contents is wrapper.__wrapped__ else c for c in wrapper.__closure__
    )
    new = types.FunctionType(wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, tuple(cells))
    new.__kwdefaults__ = wrapper.__kwdefaults__
    return functools.update_wrapper(new, inner)


def _calls_hub_function(source: str, function: Any) -> bool:
    callees = (ast.unparse(node.func) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return any(
        hasattr(inspect.unwrap(function).__globals__.get(name), "kernel_layer_name") for name in callees
    )


def _define(source: str, scope: dict[str, Any], constants: tuple[Any, ...], filename: str) -> Any:
    """`scope` is the stock function's own globals: Dynamo's guards would not find their way to a copy."""
    text = f"def define({', '.join(_OURS)}):\n{textwrap.indent(source, '    ')}\n    return forward\n"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    defined: dict[str, Any] = {}
    exec(compile(text, filename, "exec"), scope, defined)
    return defined["define"](fusions, constants)


def _bare(definition: ast.FunctionDef) -> ast.FunctionDef:
    """With nothing that defining it again would evaluate."""
    definition.name, definition.decorator_list, definition.returns = "forward", [], None
    arguments = definition.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return definition


@functools.cache
def _parsed(pattern: str) -> list[ast.stmt]:
    return ast.parse(textwrap.dedent(pattern)).body


def _search(pattern: list[ast.stmt], holder: ast.AST, always: bool) -> Iterator[Match]:
    expression = pattern[0].value if isinstance(pattern[0], ast.Expr) else None
    for field, value in ast.iter_fields(holder):
        nodes = value if isinstance(value, list) else [value]
        for index in reversed(range(len(nodes))):
            if not isinstance(node := nodes[index], ast.AST):
                continue
            is_reached = always and not any(map(_may_leave, nodes[:index]))
            yield from _search(pattern, node, is_reached and not isinstance(node, _BRANCHES))
            if expression is None:
                run = slice(index, index + len(pattern))
                if _matches(pattern, nodes[run], match := Match(holder, field, run, is_reached)):
                    yield match
            elif isinstance(node, ast.expr):
                place = index if nodes is value else None
                if _matches(expression, node, match := Match(holder, field, place, is_reached)):
                    yield match


def _may_leave(node: Any) -> bool:
    return isinstance(node, _BRANCHES) and any(isinstance(each, ast.Return) for each in ast.walk(node))


def _matches(pattern: Any, node: Any, match: Match) -> bool:
    if isinstance(pattern, ast.Name) and pattern.id.isupper():
        first = match.setdefault(pattern.id, node)
        return first is node or ast.unparse(first) == ast.unparse(node)
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, ast.AST):
        return all(
            _matches(value, getattr(node, name, None), match) for name, value in ast.iter_fields(pattern)
        )
    if isinstance(pattern, list):
        pairs = zip(pattern, node, strict=True)
        return len(pattern) == len(node) and all(_matches(*pair, match) for pair in pairs)
    return pattern == node


class _Filler(ast.NodeTransformer):
    def __init__(self, match: Match) -> None:
        self.match = match

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self.match.get(node.id, node)
