"""What the rules that rewrite a forward pass know of the module's children."""

import ast
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from torch.nn import Linear, Module

from cutekernels.core.precision import PRECISIONS, fits
from cutekernels.integrations import adapters
from cutekernels.integrations.fusions import gate_op
from cutekernels.integrations.norms import NormStyle

# The projections that a precision applies to, by their owner's class and their name.
_SCALED = re.compile(
    r"""
    (?!\w*(Router|Indexer))
    ( \w*(Attention|Attn|MLA)\w*\.([wW]?(q|k|v|o|kv|qkv|query|key|value|out)(_\w*)?|dense|c_attn|c_proj|proj)
    | \w*(MLP|Mlp|FeedForward|FFN)\w*\.(\w*(proj|fc|linear|lin|dense)\w*|[wW][123io])
    | \w*Layer\.fc[12]
    )
    """,
    re.VERBOSE,
)


class Child(NamedTuple):
    name: str = ""
    kind: str = ""  # The name of its class.
    gate: str | None = None  # For an activation, the op that multiplies it by another tensor.
    overwrites: bool = False  # Whether it works in place.
    norm: NormStyle | None = None  # For an RMSNorm that is patched.
    projects: bool = False  # Whether it is a linear layer, with or without adapters. The rest is for those.
    is_plain: bool = False  # Whether its main product is that of a plain torch.nn.Linear.
    is_adapted: bool = False
    problem: str | None = None  # Why it has to be called as a module.
    precision: str | None = None  # That was asked for, if it is one of attention's or of a dense MLP's.
    fits: bool = False  # Whether a scaled product takes its weight's sizes.


class Children(NamedTuple):
    all: tuple[Child, ...]
    lora: bool  # Whether their adapters may be fused, even those that come later.

    def of(self, node: ast.AST) -> Child:
        """The child that an expression names, or else one of which nothing holds."""
        is_child = isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
        name = ast.unparse(node).removeprefix("self.") if is_child else None
        return next((child for child in self.all if child.name == name), Child())


class Omission(NamedTuple):
    """A child that a part leaves as it is."""

    part: str
    child: str
    reason: str


def children_of(
    module: Module, norm_style: Callable[[Module], NormStyle | None], asked: Collection[str]
) -> Children:
    """`asked` holds "lora" if adapters may be fused, and any precision."""
    lora, precision = "lora" in asked, next((each for each in PRECISIONS if each in asked), None)

    def described(name: str, child: Module) -> Child:
        style, base = norm_style(child), getattr(child, "base_layer", child)
        rms = style if style is not None and style.op == "rms_norm" else None
        found = Child(name, type(child).__name__, gate_op(child), vars(child).get("inplace") is True, rms)
        if not (isinstance(base, Linear) or adapters.is_lora(child)):
            return found
        return found._replace(
            projects=True,
            is_plain=adapters.is_plain(base),
            is_adapted=adapters.is_lora(child),
            problem=adapters.problem_of(child, lora),
            precision=precision if _SCALED.fullmatch(f"{type(module).__name__}.{name}") else None,
            fits=bool(precision) and adapters.is_plain(base) and fits(base.weight),
        )

    return Children(tuple(described(*each) for each in module.named_children()), lora)
