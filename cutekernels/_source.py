"""The package's source as it was at import, for caches that must notice an edit or an upgrade."""

import ast
import functools
import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parent


class _File(NamedTuple):
    path: Path
    stamp: tuple[int, int] | None
    text: bytes


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _name_of(path: Path) -> str:
    return ".".join(path.relative_to(_ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


_MODULES = {_name_of(path): _File(path, _stamp(path), path.read_bytes()) for path in _ROOT.rglob("*.py")}


def modules_in(*packages: str) -> list[str]:
    return [name for name in _MODULES if f"{name}.".startswith(tuple(f"{each}." for each in packages))]


@functools.cache
def modules_used_by(*roots: str, without: Collection[str] = ()) -> frozenset[str]:
    """These modules and all that they import from the package, short of the modules in `without`."""
    found, pending = set(), [root for root in roots if root in _MODULES]
    while pending:
        if (name := pending.pop()) not in found and name not in without:
            found.add(name)
            pending += _imports(name)
    return frozenset(found)


def fingerprint(modules: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for name in sorted(modules):
        digest.update(name.encode() + b"\0" + _MODULES[name].text + b"\0")
    return digest.hexdigest()[:16]


@functools.cache
def fingerprint_of_code(modules: frozenset[str]) -> str:
    """The same for any comments, docstrings and formatting."""
    code = "\0".join(ast.unparse(_NoDocstrings().visit(ast.parse(_MODULES[n].text))) for n in sorted(modules))
    return hashlib.sha256(code.encode()).hexdigest()[:16]


class _NoDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def changed_file(modules: Iterable[str]) -> Path | None:
    """A file that has been written or removed since the import, even if it has its old text again."""
    files = map(_MODULES.__getitem__, modules)
    return next((file.path for file in files if _stamp(file.path) != file.stamp), None)


@functools.cache
def _imports(name: str) -> list[str]:
    """The package imports from itself only as `from cutekernels... import`, which a test holds it to."""
    nodes = ast.walk(ast.parse(_MODULES[name].text))
    statements = (node for node in nodes if isinstance(node, ast.ImportFrom))
    return [
        submodule if (submodule := f"{each.module}.{alias.name}") in _MODULES else each.module
        for each in statements
        if each.module in _MODULES
        for alias in each.names
    ]


SOURCE_HASH = fingerprint(_MODULES)
