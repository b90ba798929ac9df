"""The statements that `patch` replaces in a forward pass, in whatever module they stand."""

import ast
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from torch.nn import Module

from cutekernels.core.precision import PRECISIONS
from cutekernels.integrations import drafts, linears, rotations
from cutekernels.integrations.children import Children, Omission, children_of
from cutekernels.integrations.classes import Change, Promise, UnsafeError, while_patched
from cutekernels.integrations.drafts import Draft, Match
from cutekernels.integrations.fusions import gate_op
from cutekernels.integrations.norms import NormStyle, style_of
from cutekernels.integrations.probes import remembered


def _gates(draft: Draft, children: Children) -> Iterator[Promise]:
    """The factors stay in their order, since an adapter's dropout may draw random numbers in each."""
    strangers = []
    for before, factors in (("ACT(A) * B", "A, B"), ("B * ACT(A)", "b=B, a=A")):
        for match in draft.find(before):
            child = children.of(match["ACT"])
            op = child.gate or gate_op(draft.global_value(match["ACT"]))
            is_scalar = isinstance(match["B"], (ast.Constant, ast.Attribute))
            if op and not is_scalar and (isinstance(match["A"], ast.Call) or not child.overwrites):
                match.replace(f"fusions.gate({op!r}, ACT, {factors})")
                yield Promise("mlp", op, match.always)
            elif not op and re.search("act", ast.unparse(match["ACT"])) and child.kind:
                strangers.append(child.kind)
    if strangers:
        raise UnsafeError(f"its activation, {strangers[0]}, is neither SiLU nor the tanh GELU")


def _residual_norms(draft: Draft, children: Children) -> Iterator[Promise]:
    for total in ("RESIDUAL + BRANCH", "BRANCH + RESIDUAL"):
        for match in draft.find(f"X = {total}\nRESIDUAL = X\nX = NORM(X)"):
            if children.of(match["NORM"]).norm and _are_variables(match, "X", "RESIDUAL"):
                match.replace("X, RESIDUAL = fusions.add_norm(NORM, BRANCH, RESIDUAL)")
                yield Promise("norm", "fused_add_rms_norm", match.always)


_NORMS_THEN_ROTATION = {
    """
    Q = Q_NORM(Q_HEADS).transpose(1, 2)
    K = K_NORM(K_HEADS).transpose(1, 2)
    V = V_HEADS
    COS, SIN = TABLES
    Q, K = ROTATE(Q, K, COS, SIN)
    """: """
    Q = Q_HEADS
    K = K_HEADS
    V = V_HEADS
    COS, SIN = TABLES
    Q, K = fusions.norm_rotate(STYLE, ROTATE, (Q_NORM, K_NORM), Q, K, COS, SIN, heads=2)
    """,
    """
    Q = Q_NORM(Q)
    K = K_NORM(K)
    COS, SIN = TABLES
    Q, K = ROTATE(Q, K, COS, SIN)
    """: """
    COS, SIN = TABLES
    Q, K = fusions.norm_rotate(STYLE, ROTATE, (Q_NORM, K_NORM), Q, K, COS, SIN, heads=1)
    """,
}


def _rotations(draft: Draft, children: Children) -> Iterator[Promise]:
    for before, after in _NORMS_THEN_ROTATION.items():
        for match in draft.find(before):
            norms = children.of(match["Q_NORM"]).norm, children.of(match["K_NORM"]).norm
            if (
                norms[0]
                and norms[0] == norms[1]
                and _is_rotation(draft, match["ROTATE"])
                and _may_wait(match)
            ):
                style = _style(draft, match["ROTATE"], 4, [])
                if style.is_usual:
                    match["STYLE"] = draft.constant(style)
                    match.replace(after)
                    yield Promise("rope", "qk_norm", match.always)
    for match in draft.find("CALL"):
        if isinstance(call := match["CALL"], ast.Call) and _is_rotation(draft, call.func):
            style = _style(draft, call.func, len(call.args), call.keywords)
            ours = ast.parse("fusions.rotate", mode="eval").body
            match.replace(ast.Call(ours, [draft.constant(style), call.func, *call.args], call.keywords))
            yield Promise("rope", "rope", match.always)


def _is_rotation(draft: Draft, callee: ast.AST) -> bool:
    """Only a hint of which functions are worth a probe."""
    return bool(re.search("apply.*(rot|rope)", ast.unparse(callee)) and callable(draft.global_value(callee)))


def _style(draft: Draft, callee: ast.AST, count: int, keywords: list[ast.keyword]) -> rotations.RotationStyle:
    constants = tuple((str(k.arg), k.value.value) for k in keywords if isinstance(k.value, ast.Constant))
    if len(constants) < len(keywords):
        raise UnsafeError(f"it calls {ast.unparse(callee)} with keywords that a probe cannot give")
    return rotations.find_style(draft.global_value(callee), ast.unparse(callee), count, constants)


def _may_wait(match: Match) -> bool:
    """Whether nothing between the norms and the rotation reads or replaces their results."""
    between = [match[name] for name in ("K_HEADS", "V", "V_HEADS", "COS", "SIN", "TABLES") if name in match]
    names = [{node.id for node in ast.walk(each) if isinstance(node, ast.Name)} for each in between]
    q, k = ast.unparse(match["Q"]), ast.unparse(match["K"])
    early = "K_HEADS" in match  # It may read K, which it replaces.
    return _are_variables(match, "Q", "K") and all(
        q not in read and (k not in read or (early and index == 0)) for index, read in enumerate(names)
    )


def _are_variables(match: Match, *names: str) -> bool:
    return len({match[name].id for name in names if isinstance(match[name], ast.Name)}) == len(names)


class _Rule(NamedTuple):
    part: str
    apply: Callable[[Draft, Children], Iterator[Promise | Omission]]


# In the order in which they are applied. Each takes what the earlier ones have left.
_RULES = {
    "gated_mlp": _Rule("mlp", linears.gated_mlps),
    "mlp": _Rule("mlp", _gates),
    "attention": _Rule("rope", _rotations),
    "layer": _Rule("norm", _residual_norms),
    "projections": _Rule("projections", linears.attention_inputs),
    **dict.fromkeys(PRECISIONS, _Rule("precision", linears.other_scaled)),
    "lora": _Rule("lora", linears.other_adapters),
}


@dataclasses.dataclass(frozen=True)
class Rewrite(Change):
    names = tuple(_RULES)

    source: str = ""
    constants: tuple[Any, ...] = ()
    fused: tuple[str, ...] = ()  # The projections that it hands to a fusion.

    @classmethod
    def revived(cls, module: Module, stock: Any, name: str) -> Change:
        rules = set(name.split("+"))
        if "gated_mlp" in name:
            rules.add("mlp")  # For a layer that was quantised since.
        change, _ = _rewrite(stock.forward, frozenset(rules), children_of(module, style_of, rules))
        if change is None:
            raise UnsafeError("no rule fits")
        return change

    def attributes(self, stock: Any) -> dict[str, Any]:
        return {"forward": while_patched(stock, drafts.compiled(stock.forward, self.source, self.constants))}


@dataclasses.dataclass(frozen=True)
class Kept(Change):
    """It keeps its forward. Being patched only keeps a Hub kernel from being bound to it."""

    names = ("activation",)


def find_rewrite(
    module: Module, stock: Any, parts: Collection[str], norm_style: Callable[[Module], NormStyle | None]
) -> tuple[Rewrite | None, list[Omission]]:
    """The rewrite for these parts, if any rule fits, and what they leave alone. "" names the module itself.

    Raises UnsafeError if the forward pass cannot be rewritten at all.
    """
    rules = frozenset(
        name for name, rule in _RULES.items() if (name if name in PRECISIONS else rule.part) in parts
    )
    return _rewrite(stock.forward, rules, children_of(module, norm_style, parts))


@remembered
def _rewrite(
    forward: Any, rules: frozenset[str], children: Children
) -> tuple[Rewrite | None, list[Omission]]:
    """A rule that fails halfway spoils its draft, so the others start again without it."""
    draft, omissions = Draft(forward), list[Omission]()
    promises: dict[str, list[Promise]] = {}
    for name, rule in _RULES.items():
        try:
            found = list(rule.apply(draft, children)) if name in rules else []
        except UnsafeError as error:
            change, omissions = _rewrite(forward, rules - {name}, children)
            return change, [*omissions, Omission(rule.part, "", str(error))]
        omissions += [each for each in found if isinstance(each, Omission)]
        promises[name] = [each for each in found if isinstance(each, Promise)]
    if not (distinct := tuple(dict.fromkeys(promise for found in promises.values() for promise in found))):
        return None, omissions
    fused = linears.fused_children(draft, children)
    names = [
        name for name, found in promises.items() if found or (name == "lora" and children.lora and fused)
    ]
    return Rewrite("+".join(names), distinct, draft.source, tuple(draft.constants), fused), omissions
