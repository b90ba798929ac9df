"""The rules that rewrite the calls of a module's projections."""

import ast
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cutekernels.core.precision import UNFIT
from cutekernels.integrations import adapters
from cutekernels.integrations.children import Child, Children, Omission
from cutekernels.integrations.classes import Promise
from cutekernels.integrations.drafts import Draft
from cutekernels.integrations.fusions import Site, gate_op

_MLPS = {
    "DOWN(ACT(GATE(X)) * UP(X))": "fusions.gated_mlp({op!r}, ACT, (GATE, UP, DOWN), X, {site})",
    """
    H = ACT(GATE(X)) * UP(X)
    return DOWN(H)
    """: "return fusions.gated_mlp({op!r}, ACT, (GATE, UP, DOWN), X, {site})",
    """
    H = GATE(X)
    A, H = H.chunk(2, dim=-1)
    H = H * ACT(A)
    return DOWN(H)
    """: "return fusions.gated_mlp({op!r}, ACT, (GATE, DOWN), X, {site})",
}
_ATTENDS = re.compile(r"w?(q|k|v|kv|query|key|value)(_.*)?")  # The names of attention's projections.
_FUSIONS = re.compile(r"fusions\.(gated_mlp|project|adapt|adapt_one)")
_UNCERTAIN = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def gated_mlps(draft: Draft, children: Children) -> Iterator[Promise | Omission]:
    for before, after in _MLPS.items():
        for match in draft.find(before):
            members = [children.of(match[name]) for name in ("GATE", "UP", "DOWN") if name in match]
            op = children.of(match["ACT"]).gate or gate_op(draft.global_value(match["ACT"]))
            variables = [match[name] for name in ("X", "H", "A") if name in match]
            if not op or not all(isinstance(each, ast.Name) for each in variables):
                continue
            yield from (Omission("mlp", each.name, each.problem) for each in members if each.problem)
            if all(each.is_plain for each in members):
                match.replace(after.format(op=op, site=_site(draft, children, members)))
                fuses = not any(each.problem for each in members)
                yield Promise("mlp", "gated_mlp" if fuses else op, match.always and fuses)
                yield from _lora_promise(members, "gated_mlp" if fuses else "linear")


def attention_inputs(draft: Draft, children: Children) -> Iterator[Promise | Omission]:
    def attends(child: Child) -> bool:
        return child.projects and bool(_ATTENDS.fullmatch(child.name))

    for group in _groups(draft, children, attends):
        for child in group.members:
            if child.problem or not (child.is_plain or child.is_adapted):
                yield Omission("projections", child.name, child.problem or adapters.OWN_PRODUCT)
    for group in _groups(draft, children, lambda child: attends(child) and child.is_plain):
        _hoist(draft, children, group, "project")
        if sum(child.problem is None for child in group.members) > 1:
            yield Promise("projections", "linears", group.always)
        yield from _lora_promise(group.members, "linears")


def other_scaled(draft: Draft, children: Children) -> Iterator[Promise | Omission]:
    """Each projection that has a precision, and that no earlier rule took."""
    for match in draft.find("PROJECTION(X)"):
        child = children.of(match["PROJECTION"])
        if child.precision and child.is_plain and not isinstance(match["X"], ast.Starred):
            match.replace(f"fusions.project((PROJECTION,), X, {_site(draft, children, [child])})[0]")
            yield from _lora_promise([child], "linear")
    fused = fused_children(draft, children)
    for child in (each for each in children.all if each.precision):
        if child.name in fused:  # It may be called as a module for now, and be scaled later.
            yield Promise("precision", str(child.precision), always=False)
        if reason := _why_unscaled(child, fused):
            yield Omission("precision", child.name, reason)


def _why_unscaled(child: Child, fused: tuple[str, ...]) -> str | None:
    if child.problem or not child.is_plain:
        return child.problem or adapters.OWN_PRODUCT
    if child.name not in fused:
        return "it is not called in a way that this release knows"
    return None if child.fits else UNFIT


def other_adapters(draft: Draft, children: Children) -> Iterator[Promise]:
    """Projections with no adapter are rewritten too, since PEFT may wrap them later."""
    for group in _groups(draft, children, lambda child: child.projects):
        _hoist(draft, children, group, "adapt")
        yield from _lora_promise(group.members, "linears")
    for match in draft.find("PROJECTION(X)"):
        if (child := children.of(match["PROJECTION"])).projects and not isinstance(match["X"], ast.Starred):
            match.replace(f"fusions.adapt_one(PROJECTION, X, {_site(draft, children, [child])})")
            yield from _lora_promise([child], "linear")


def fused_children(draft: Draft, children: Children) -> tuple[str, ...]:
    """The names of the projections that the rules have handed to a fusion."""
    calls = (node for node in ast.walk(draft.definition) if isinstance(node, ast.Call))
    arguments = [each for call in calls if _FUSIONS.fullmatch(ast.unparse(call.func)) for each in call.args]
    found = (children.of(node) for each in arguments for node in getattr(each, "elts", [each]))
    return tuple(child.name for child in found if child.projects)


def _site(draft: Draft, children: Children, members: list[Child]) -> str:
    reported = frozenset(each.problem for each in members if each.problem)
    precision = members[0].precision if all(each.precision for each in members) else None
    return ast.unparse(draft.constant(Site(children.lora, reported, precision)))


def _lora_promise(members: list[Child], op: str) -> list[Promise]:
    """Not for every call, since the adapters may be off."""
    return [Promise("lora", op, always=False)] if any(m.is_adapted and not m.problem for m in members) else []


class _Group(NamedTuple):
    """Calls of projections on one variable, which nothing else touches between the first and the last."""

    block: list[ast.stmt]
    first: ast.stmt
    always: bool
    calls: list[ast.Call]
    members: list[Child]


def _groups(draft: Draft, children: Children, wanted: Callable[[Child], bool]) -> list[_Group]:
    found = []
    for block in _blocks(draft.definition):
        running: dict[str, _Group] = {}
        for index, statement in enumerate(block):
            is_simple = isinstance(statement, (ast.Assign, ast.Return))
            calls = [c for c in _sure_calls(statement) if wanted(children.of(c.func))] if is_simple else []
            read, written = _other_uses(statement, calls)
            running = {name: group for name, group in running.items() if is_simple and name not in read}
            for call in calls:
                if (name := ast.unparse(call.args[0])) in read:
                    continue
                if name not in running:
                    leaves = any(isinstance(n, ast.Return) for each in block[:index] for n in ast.walk(each))
                    running[name] = _Group(
                        block, statement, block is draft.definition.body and not leaves, [], []
                    )
                    found.append(running[name])
                running[name].calls.append(call)
                running[name].members.append(children.of(call.func))
            running = {name: group for name, group in running.items() if name not in written}
    return [group for group in found if len(group.calls) > 1]


def _blocks(definition: ast.AST) -> list[list[ast.stmt]]:
    fields = (value for node in ast.walk(definition) for _, value in ast.iter_fields(node))
    return [each for each in fields if isinstance(each, list) and each and isinstance(each[0], ast.stmt)]


def _sure_calls(node: ast.AST) -> Iterator[ast.Call]:
    """The calls on one variable that are made whenever the node is evaluated, in their order."""
    for child in () if isinstance(node, _UNCERTAIN) else ast.iter_child_nodes(node):
        yield from _sure_calls(child)
    if isinstance(node, ast.Call) and not node.keywords and [type(each) for each in node.args] == [ast.Name]:
        yield node


def _other_uses(statement: ast.stmt, calls: list[ast.Call]) -> tuple[set[str], set[str]]:
    """The variables whose values it may change or pass on but to those calls, and those that it assigns."""
    nodes = list(ast.walk(statement))
    harmless = [call.args[0] for call in calls]
    harmless += [node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr == "shape"]
    assigned = [target for target in getattr(statement, "targets", ()) if isinstance(target, ast.Name)]
    others = {node.id for node in nodes if isinstance(node, ast.Name) and node not in harmless + assigned}
    return others, {target.id for target in assigned}


def _hoist(draft: Draft, children: Children, group: _Group, fusion: str) -> None:
    """One call makes all the results. Each is popped where it is used, and so is freed as early as before."""
    names = (f"_projected_{count}" for count in itertools.count())
    results = next(name for name in names if name not in draft.source)
    modules = ", ".join(ast.unparse(call.func) for call in group.calls)
    x, site = ast.unparse(group.calls[0].args[0]), _site(draft, children, group.members)
    statement = ast.parse(f"{results} = fusions.{fusion}(({modules}), {x}, {site})").body[0]
    group.block.insert(group.block.index(group.first), statement)
    for call in group.calls:
        call.func, call.args = ast.parse(f"{results}.pop", mode="eval").body, [ast.Constant(0)]
