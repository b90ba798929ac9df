"""The statements that `patch` replaces in a forward pass, in whatever module they stand."""

import ast
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch.nn import Module

from cutekernels.core.precision import PRECISIONS
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.fusions import calls, projection_rules
from cutekernels.integrations.fusions.children import Children, Omission, children_of
from cutekernels.integrations.hf import attention, bindings
from cutekernels.integrations.probes.activations import OVERWRITES
from cutekernels.integrations.probes.norms import Norm
from cutekernels.integrations.probes.rotations import Rotation, find_rotation, unusual
from cutekernels.integrations.rewrite import Function, UnsafeError, changed_since, effects
from cutekernels.integrations.rewrite.drafts import Draft, Match, expression
from cutekernels.integrations.rewrite.guards import Guards
from cutekernels.integrations.rewrite.source import remembered
from cutekernels.integrations.rewrite.subclasses import Change, NewForward, Promise, change_of

_GATES = {
    "ACT(A) * B": "fusions.multiply(fusions.activate(PROOF, ACT, A), B)",
    "B * ACT(A)": "fusions.multiply(B, fusions.activate(PROOF, ACT, A))",
}


def _gates(draft: Draft, children: Children) -> Iterator[Promise | Omission]:
    """The activation waits for the other operand, so that must be unable to change its input."""
    strangers = []
    for before, after in _GATES.items():
        for match in draft.find(before):
            child = children.of(match["ACT"])
            if (proof := projection_rules.activation_of(draft, children, match["ACT"])) is None:
                strangers += [child.kind] * ("act" in child.name)
            elif proof.overwrites:
                yield Omission("mlp", child.name, OVERWRITES)
            elif not isinstance(match["B"], (ast.Constant, ast.Attribute)) and (
                before.startswith("B") or _may_wait(draft, children, match["A"], match["B"])
            ):
                match["PROOF"] = draft.constant(proof)
                match.replace(after)
                yield from [Omission("mlp", child.name, child.problem)] if child.problem else []
                yield Promise("mlp", proof.op, match.always, child.problem)
    if strangers:
        raise UnsafeError(f"its activation, {strangers[0]}, is neither SiLU nor the tanh GELU")


def _may_wait(draft: Draft, children: Children, value: ast.AST, meanwhile: ast.AST) -> bool:
    """Whether the value stays as it is. A hook on a projection can reach its input, but not a new tensor."""
    is_projected = isinstance(value, ast.Call) and children.of(value.func).projects
    is_new = is_projected or isinstance(value, ast.BinOp)
    is_pure = all(children.is_pure(draft, step) or effects.is_cast(step) for step in effects.steps(meanwhile))
    return is_pure or (is_new and children.only_project(draft, meanwhile))


def _residual_norms(draft: Draft, children: Children) -> Iterator[Promise]:
    for terms in ("RESIDUAL + BRANCH", "BRANCH + RESIDUAL"):
        for match in draft.find(f"X = {terms}\nRESIDUAL = X\nX = NORM(X)"):
            norm = children.of(match["NORM"])
            if norm.rms_norm and draft.are_private(match["X"], match["RESIDUAL"]):
                match["SITE"] = draft.constant(calls.NormSite(norm.rms_norm))
                keywords = (f"{term.lower()}={term}" for term in terms.split(" + "))
                match.replace(f"X, RESIDUAL = fusions.add_norm({', '.join(keywords)}, norm=NORM, site=SITE)")
                yield Promise("norm", "fused_add_rms_norm", match.always, norm.problem)


_NORMS_THEN_ROTATION = {
    """
    Q = Q_NORM(Q_HEADS).transpose(1, 2)
    K = K_NORM(K_HEADS).transpose(1, 2)
    V = V_HEADS
    COS, SIN = TABLES
    Q, K = ROTATE(Q, K, COS, SIN)
    """: """
    Q = fusions.normalise(Q_SITE, Q_NORM, Q_HEADS, heads=2)
    K = fusions.normalise(K_SITE, K_NORM, K_HEADS, heads=2, first=Q)
    V = V_HEADS
    COS, SIN = TABLES
    Q, K = fusions.norm_rotate(SITE, ROTATE, Q, K, COS, SIN)
    """,
    """
    Q = Q_NORM(Q)
    K = K_NORM(K)
    COS, SIN = TABLES
    Q, K = ROTATE(Q, K, COS, SIN)
    """: """
    Q = fusions.normalise(Q_SITE, Q_NORM, Q, heads=1)
    K = fusions.normalise(K_SITE, K_NORM, K, heads=1, first=Q)
    COS, SIN = TABLES
    Q, K = fusions.norm_rotate(SITE, ROTATE, Q, K, COS, SIN)
    """,
}


def _rotations(draft: Draft, children: Children) -> Iterator[Promise | Omission]:
    for before, after in _NORMS_THEN_ROTATION.items():
        for match in draft.find(before):
            q, k = children.of(match["Q_NORM"]), children.of(match["K_NORM"])
            if not (q.rms_norm and k.rms_norm and q.rms_norm.style == k.rms_norm.style):
                continue
            if not (_is_rotation(draft, match["ROTATE"]) and _may_norms_wait(draft, children, match)):
                continue
            if (site := _rotation_site(draft, match["ROTATE"], 4, [])).style and site.style.is_usual:
                sites = site, calls.NormSite(q.rms_norm), calls.NormSite(k.rms_norm)
                match["SITE"], match["Q_SITE"], match["K_SITE"] = map(draft.constant, sites)
                match.replace(after)
                yield Promise("rope", "qk_norm", match.always, obstacle := q.problem or k.problem)
                yield from [Promise("rope", "rope", always=False)] if obstacle else []
    for match in draft.find("CALL"):
        if isinstance(call := match["CALL"], ast.Call) and _is_rotation(draft, call.func):
            site = _rotation_site(draft, call.func, len(call.args), call.keywords)
            arguments = [draft.constant(site), call.func, *call.args]
            match.replace(ast.Call(expression("fusions.rotate"), arguments, call.keywords))
            name = ast.unparse(call.func)
            yield Promise("rope", "rope", match.always) if site.style else Omission("rope", "", unusual(name))


def _is_rotation(draft: Draft, callee: ast.AST) -> bool:
    """Only a hint of which functions are worth a probe."""
    return bool(callable(draft.global_value(callee)) and re.search("apply.*(rot|rope)", ast.unparse(callee)))


def _rotation_site(draft: Draft, callee: ast.AST, count: int, keywords: list[ast.keyword]) -> Rotation:
    name, function = ast.unparse(callee), draft.global_value(callee)
    constants = tuple((str(k.arg), k.value.value) for k in keywords if isinstance(k.value, ast.Constant))
    if len(constants) < len(keywords):
        raise UnsafeError(f"it calls {name} with keywords that a probe cannot give")
    rotation = find_rotation(bindings.stock_function(function), name, count, constants)
    return rotation._replace(function=function)


def _may_norms_wait(draft: Draft, children: Children, match: Match) -> bool:
    """Whether nothing between the norms and the rotation has an effect, or touches their results."""
    later = [match[name] for name in ("V_HEADS", "TABLES") if name in match]
    between = [match["K_HEADS"], *later] if "K_HEADS" in match else later
    q, k = ast.unparse(match["Q"]), ast.unparse(match["K"])
    return (
        draft.are_private(*(match[name] for name in ("Q", "K", "V", "COS", "SIN") if name in match))
        and children.only_project(draft, *between)
        and q not in _names_in(between)
        and k not in _names_in(later)
    )


def _names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _attention_calls(part: str, draft: Draft, children: Children) -> Iterator[Promise]:
    """A pass with a cache, or with a mask that is only a tensor, keeps the stock function."""
    if attention.reroute(draft):
        yield Promise(part, part, always=False)


def _output_gates(draft: Draft, children: Children) -> Iterator[Promise]:
    """Of attention. A gate that nothing else reads keeps its heads apart, and so stays a view."""
    for match in draft.find("X = X.reshape(*ROWS, -1).contiguous()\nX = X * TORCH.sigmoid(GATE)"):
        if draft.global_value(match["TORCH"]) is not torch or not draft.are_private(
            match["X"], match["GATE"]
        ):
            continue
        gate, shape = ast.unparse(match["GATE"]), ""
        joins = [*draft.find(f"{gate} = {gate}.reshape(*ROWS, -1)")]
        if len(joins) == 1 and joins[0].always and _count_uses(draft, gate) == (2, 2):
            joins[0].replace(f"{(shape := draft.new_variable())} = *ROWS, -1")
        match.replace(f"X = fusions.gate_output(X.reshape(*ROWS, -1).contiguous(), GATE, {shape})")
        yield Promise("linear_attention", "sigmoid_gate", match.always)


def _count_uses(draft: Draft, name: str) -> tuple[int, int]:
    """How often a variable is assigned, and how often it is read."""
    nodes = (node for each in draft.blocks()[0].statements for node in ast.walk(each))
    stores = [
        isinstance(each.ctx, ast.Store) for each in nodes if isinstance(each, ast.Name) and each.id == name
    ]
    return sum(stores), len(stores) - sum(stores)


class _Rule(NamedTuple):
    part: str
    apply: Callable[[Draft, Children], Iterator[Promise | Omission]]


# In the order in which they are applied. Each takes what the earlier ones have left.
_RULES = {
    "gated_mlp": _Rule("mlp", projection_rules.gated_mlps),
    "mlp": _Rule("mlp", _gates),
    "attention": _Rule("rope", _rotations),
    "layer": _Rule("norm", _residual_norms),
    "projections": _Rule("projections", projection_rules.attention_inputs),
    **dict.fromkeys(PRECISIONS, _Rule("precision", projection_rules.other_scaled)),
    "lora": _Rule("lora", projection_rules.other_adapters),
    "output_gate": _Rule("linear_attention", _output_gates),
    "boundaries": _Rule("attention", functools.partial(_attention_calls, "attention")),
    "unpad": _Rule("unpad", functools.partial(_attention_calls, "unpad")),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Rewrite(NewForward):
    names = tuple(_RULES)

    forward: Function = dataclasses.field(kw_only=True)
    guards: Guards = dataclasses.field(default_factory=Guards)
    fused: frozenset[str] = frozenset()  # The projections that it hands to a fusion.

    @classmethod
    def revived(cls, module: Module, stock: type[Module], name: str) -> Change:
        rules = set(name.split("+"))
        if "gated_mlp" in name:
            rules.add("mlp")  # For a layer that was quantised since.
        children = children_of(module, lambda child: isinstance(change_of(child), Norm), rules)
        change, _ = _rewrite(stock, stock.forward, frozenset(rules), children)
        if change is None:
            raise UnsafeError("no rule fits")
        return change

    def run(
        self, module: Module, stock: type[Module], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        if not self.guards.changed():
            return self.forward(module, *args, **kwargs)
        for promise in self.promises:
            lose_fusion(promise.op, changed_since("its class's forward"))
        return stock.forward(module, *args, **kwargs)


class Kept(Change):
    """It keeps its forward. Being patched only keeps a Hub kernel from being bound to it."""

    names = ("activation",)


def find_rewrite(
    module: Module, stock: type[Module], parts: Collection[str], is_patched_norm: Callable[[Module], bool]
) -> tuple[Rewrite | None, list[Omission]]:
    """The rewrite for these parts, if any rule fits, and what they leave alone. "" names the module itself.

    Raises UnsafeError if the forward pass cannot be rewritten at all.
    """
    rules = frozenset(n for n, rule in _RULES.items() if (n if n in PRECISIONS else rule.part) in parts)
    return _rewrite(stock, stock.forward, rules, children_of(module, is_patched_norm, parts))


@remembered
def _rewrite(
    stock: type[Module], forward: Function, rules: frozenset[str], children: Children
) -> tuple[Rewrite | None, list[Omission]]:
    """A rule that fails halfway spoils its draft, so the others start again without it."""
    draft, omissions = Draft(forward), list[Omission]()
    promises: dict[str, list[Promise]] = {}
    for name, rule in _RULES.items():
        try:
            found = list(rule.apply(draft, children)) if name in rules else []
        except UnsafeError as error:
            change, omissions = _rewrite(stock, forward, rules - {name}, children)
            return change, [*omissions, Omission(rule.part, "", str(error))]
        omissions += [each for each in found if isinstance(each, Omission)]
        promises[name] = [each for each in found if isinstance(each, Promise)]
    if not (distinct := tuple(dict.fromkeys(promise for found in promises.values() for promise in found))):
        return None, omissions
    fused, guards = projection_rules.fused_children(draft, children), Guards()
    awaits_adapters = children.lora and fused
    names = [name for name, found in promises.items() if found or (name == "lora" and awaits_adapters)]
    guards.read_attribute(stock, "forward")
    new = draft.compiled(calls, guards, bindings.is_needless_wrapper)
    return Rewrite("+".join(names), distinct, guards, fused, forward=new), omissions
