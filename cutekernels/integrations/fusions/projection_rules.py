"""The rules that rewrite the calls of a module's projections."""

import ast
import dataclasses
import re
from collections.abc import Callable, Iterator

from cutekernels.core.precision import UNFIT
from cutekernels.integrations.fusions.children import Child, Children, Omission
from cutekernels.integrations.fusions.projections import Site
from cutekernels.integrations.hf import adapters
from cutekernels.integrations.probes.activations import OVERWRITES, Activation, find_activation
from cutekernels.integrations.rewrite import effects
from cutekernels.integrations.rewrite.drafts import Draft, Match
from cutekernels.integrations.rewrite.subclasses import Promise

_MLPS = {
    "DOWN(ACT(GATE(X)) * UP(X))": "fusions.gated_mlp(PROOF, ACT, (GATE, UP, DOWN), X, SITE)",
    """
    H = ACT(GATE(X)) * UP(X)
    return DOWN(H)
    """: "return fusions.gated_mlp(PROOF, ACT, (GATE, UP, DOWN), X, SITE)",
    """
    H = GATE(X)
    A, H = H.chunk(2, dim=-1)
    H = H * ACT(A)
    return DOWN(H)
    """: "return fusions.gated_mlp(PROOF, ACT, (GATE, DOWN), X, SITE)",
}
_ATTENDS = re.compile(r"w?(q|k|v|kv|query|key|value)(_.*)?")  # The names of attention's projections.
_FUSIONS = ("gated_mlp", "project_one", "alone")  # Each projection that is fused is named in one of these.


def activation_of(draft: Draft, children: Children, node: ast.AST) -> Activation | None:
    return children.of(node).activation or find_activation(draft.global_value(node))


def gated_mlps(draft: Draft, children: Children) -> Iterator[Promise | Omission]:
    for before, after in _MLPS.items():
        for match in draft.find(before):
            members = [children.of(match[name]) for name in ("GATE", "UP", "DOWN") if name in match]
            dropped = (match[name] for name in ("H", "A") if name in match)
            if not (draft.are_private(match["X"]) and draft.are_private(*dropped) and members[0].projects):
                continue
            if (proof := activation_of(draft, children, match["ACT"])) is None:
                continue
            yield from (Omission("mlp", each.name, each.problem) for each in members if each.problem)
            if not all(each.gives_weight for each in members):
                continue
            match["PROOF"], match["SITE"] = draft.constant(proof), _site(draft, children, members)
            match.replace(after)
            if obstacle := (activation := children.of(match["ACT"])).problem:
                yield Omission("mlp", activation.name, obstacle)
            if fuses := not any(each.problem for each in members):
                yield Promise("mlp", "gated_mlp", match.always, obstacle)
            else:
                yield Promise("mlp", proof.op, False, obstacle or (OVERWRITES if proof.overwrites else None))
            yield from lora_promise(members, "gated_mlp" if fuses and not obstacle else "linear")


def attention_inputs(draft: Draft, children: Children) -> Iterator[Promise | Omission]:
    def attends(child: Child) -> bool:
        return child.projects and bool(_ATTENDS.fullmatch(child.name))

    for group in _groups(draft, children, attends):
        for child in group.members:
            if child.problem or not (child.gives_weight or child.is_adapted):
                yield Omission("projections", child.name, child.problem or adapters.OWN_MATMUL)
    for group in _groups(draft, children, lambda child: attends(child) and child.gives_weight):
        _join(draft, children, group, joins_plain=True)
        yield Promise("projections", "linears", group.always, group.obstacle)
        yield from lora_promise(group.members, "linear" if group.obstacle else "linears")


def other_scaled(draft: Draft, children: Children) -> Iterator[Promise | Omission]:
    """Each projection that has a precision, and that no earlier rule took."""
    for match in draft.find("PROJECTION(X)"):
        if (child := children.of(match["PROJECTION"])).precision and child.gives_weight:
            yield from _project_one(draft, children, match, joins_plain=True)
    fused = fused_children(draft, children)
    for child in (each for each in children.all if each.precision):
        if child.name in fused:  # It may be called as a module for now, and be scaled later.
            yield Promise("precision", str(child.precision), False, child.problem)
        if reason := why_unscaled(child, fused):
            yield Omission("precision", child.name, reason)


def why_unscaled(child: Child, fused: frozenset[str]) -> str | None:
    if child.problem or not child.gives_weight:
        return child.problem or adapters.OWN_MATMUL
    if child.has_dora:
        return adapters.DORA_UNSCALED
    if child.name not in fused:
        return "it is not called in a way that this release knows"
    return None if child.fits else UNFIT


def other_adapters(draft: Draft, children: Children) -> Iterator[Promise]:
    """Projections with no adapter are rewritten too, since PEFT may wrap them later."""
    for group in _groups(draft, children, lambda child: child.projects):
        _join(draft, children, group, joins_plain=False)
        is_shared = sum(each.is_adapted for each in group.members) > 1 and not group.obstacle
        yield from lora_promise(group.members, "linears" if is_shared else "linear")
    for match in draft.find("PROJECTION(X)"):
        if children.of(match["PROJECTION"]).projects:
            yield from _project_one(draft, children, match, joins_plain=False)


def _project_one(draft: Draft, children: Children, match: Match, joins_plain: bool) -> list[Promise]:
    members = [children.of(match["PROJECTION"])]
    match["SITE"] = _site(draft, children, members, joins_plain)
    match.replace("fusions.project_one(PROJECTION, X, SITE)")
    return lora_promise(members, "linear")


def fused_children(draft: Draft, children: Children) -> frozenset[str]:
    """The names of the projections that the rules have handed to a fusion."""
    calls = (node for match in draft.find("CALL") if isinstance(node := match["CALL"], ast.Call))
    arguments = [each for call in calls if getattr(call.func, "attr", "") in _FUSIONS for each in call.args]
    found = (children.of(node) for each in arguments for node in getattr(each, "elts", [each]))
    return frozenset(child.name for child in found if child.projects)


def _site(draft: Draft, children: Children, members: list[Child], joins_plain: bool = True) -> ast.expr:
    reported = frozenset(each.problem for each in members if each.problem)
    precision = members[0].precision if joins_plain and all(each.precision for each in members) else None
    return draft.constant(Site(children.lora, joins_plain, reported, precision))


def lora_promise(members: list[Child], op: str) -> list[Promise]:
    """Not for every call, since the adapters may be off."""
    adapted = [each for each in members if each.is_adapted and not each.problem]
    return [Promise("lora", op, always=False)] if adapted else []


@dataclasses.dataclass
class _Group:
    """Calls of projections on one variable, with only pure steps and other projections between them."""

    always: bool
    calls: list[ast.Call] = dataclasses.field(default_factory=list)
    members: list[Child] = dataclasses.field(default_factory=list)
    between: list[Child] = dataclasses.field(default_factory=list)  # That other calls name.
    since_last: list[Child] = dataclasses.field(default_factory=list)

    @property
    def obstacle(self) -> str | None:
        return next((each.problem for each in (*self.members, *self.between) if each.problem), None)

    def add(self, call: ast.Call, child: Child) -> None:
        self.calls.append(call)
        self.members.append(child)
        self.between, self.since_last = self.between + self.since_last, []


def _groups(draft: Draft, children: Children, wanted: Callable[[Child], bool]) -> list[_Group]:
    found: list[_Group] = []
    for statements, reached in draft.blocks():
        running: dict[str, _Group] = {}  # By their variable.
        for index, step in ((at, step) for at, each in enumerate(statements) for step in effects.steps(each)):
            if not children.is_pure_or_projects(draft, step):
                running.clear()
            elif isinstance(step, ast.Name) and isinstance(step.ctx, ast.Store):
                running.pop(step.id, None)
            elif isinstance(step, ast.Call):
                child, name = children.of(step.func), _sole_variable(draft, step)
                if name and wanted(child) and name not in running:
                    found.append(running.setdefault(name, _Group(index < reached)))
                for variable, group in running.items():
                    if variable == name and wanted(child):
                        group.add(step, child)
                    else:
                        group.since_last += map(children.of, (step.func, *step.args))
    return [group for group in found if len(group.calls) > 1]


def _sole_variable(draft: Draft, call: ast.Call) -> str | None:
    is_sole = len(call.args) == 1 and not call.keywords and draft.are_private(*call.args)
    return ast.unparse(call.args[0]) if is_sole else None


def _join(draft: Draft, children: Children, group: _Group, joins_plain: bool) -> None:
    """The first call makes all the results. Each is popped where it is used, and so freed as early as before.

    Where they cannot be made together, each projection is called in its own place.
    """
    results, x = draft.new_variable(), ast.unparse(group.calls[0].args[0])
    site = ast.unparse(_site(draft, children, group.members, joins_plain))
    between = {
        "norm": [each for each in group.between if each.is_norm],
        "activation": [each for each in group.between if each.activation],
        "others": [each for each in group.between if each.projects],
    }
    keywords = "".join(f", {kind}={_tuple_of(found)}" for kind, found in between.items() if found)
    made = f"({results} := fusions.project({_tuple_of(group.members)}, {x}, {site}{keywords}))"
    for call, child in zip(group.calls, group.members, strict=True):
        test = made if call is group.calls[0] else results
        draft.swap(call, f"{results}.pop(0) if {test} else fusions.alone(self.{child.name}, {x}, {site})")


def _tuple_of(children: list[Child]) -> str:
    return f"({''.join(f'self.{each.name}, ' for each in children)})"
