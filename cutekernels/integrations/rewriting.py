"""Derives a forward pass from the installed source, by replacing one run of its statements."""

import ast
import inspect
import linecache
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cutekernels.integrations import fusions
from cutekernels.integrations.classes import UnsafeError

Bindings = dict[str, ast.AST]


class Rewrite(NamedTuple):
    """A name in capitals stands for any expression. `fusions` is the module of that name."""

    before: str
    after: str


def rewritten_source(function: Any, rewrites: Sequence[Rewrite]) -> str:
    """The function's source after the first rewrite that fits it."""
    original = inspect.unwrap(function)
    try:
        [definition] = _statements(inspect.getsource(original))
    except OSError:
        raise UnsafeError("the source of its forward is not installed") from None
    code = original.__code__
    if isinstance(definition, ast.FunctionDef) and not (code.co_freevars or "fusions" in code.co_names):
        for rewrite in rewrites:
            if _apply(rewrite, definition.body):
                return ast.unparse(definition)
    raise UnsafeError("its forward is not written in a way that this release knows")


def rewritten(function: Any, rewrites: Sequence[Rewrite]) -> Callable[..., Any]:
    original = inspect.unwrap(function)
    body = textwrap.indent(rewritten_source(function, rewrites), "    ")
    source = f"def define(fusions):\n{body}\n    return {original.__name__}\n"
    filename = f"<cutekernels.patch of {original.__module__}.{original.__qualname__}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    # The globals are the stock module's own: Dynamo's guards would not find their way to a copy.
    scope: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), original.__globals__, scope)
    return scope["define"](fusions)


def _statements(source: str) -> list[ast.stmt]:
    return ast.parse(textwrap.dedent(source)).body


def _apply(rewrite: Rewrite, body: list[ast.stmt]) -> bool:
    pattern = _statements(rewrite.before)
    for start in range(len(body)):
        bindings: Bindings = {}
        if _matches(pattern, body[start : start + len(pattern)], bindings):
            body[start : start + len(pattern)] = map(_Filler(bindings).visit, _statements(rewrite.after))
            return True
    return False


def _matches(pattern: Any, node: Any, bindings: Bindings) -> bool:
    if isinstance(pattern, ast.Name) and pattern.id.isupper():
        return ast.unparse(bindings.setdefault(pattern.id, node)) == ast.unparse(node)
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, ast.AST):
        return all(_matches(value, getattr(node, name), bindings) for name, value in ast.iter_fields(pattern))
    if isinstance(pattern, list):
        pairs = zip(pattern, node, strict=True)
        return len(pattern) == len(node) and all(_matches(*pair, bindings) for pair in pairs)
    return pattern == node


class _Filler(ast.NodeTransformer):
    def __init__(self, bindings: Bindings) -> None:
        self.bindings = bindings

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self.bindings.get(node.id, node)
