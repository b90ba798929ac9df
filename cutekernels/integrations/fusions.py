"""What rewritten forward passes call.

A fusion looks at its modules and tensors on every call. If a module has a hook, or they are not what the op
takes, it steps aside: it says so, and calls them as the stock model does.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from cutekernels.core.tensors import autocast_dtype
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations import adapters
from cutekernels.integrations.adapters import Reading, is_lora, read, read_unadapted
from cutekernels.integrations.forwards import is_hooked
from cutekernels.integrations.norms import style_of
from cutekernels.integrations.rotations import RotationStyle, can_rotate
from cutekernels.ops import linear as ops
from cutekernels.ops.glu import geglu, swiglu
from cutekernels.ops.norm import fused_add_rms_norm
from cutekernels.ops.rope import qk_norm

_GATES = {
    ("torch.nn.modules.activation", "SiLU"): "swiglu",
    ("transformers.activations", "SiLUActivation"): "swiglu",
    ("transformers.activations", "GELUTanh"): "geglu",
    ("transformers.activations", "NewGELUActivation"): "geglu",
}


class Site(NamedTuple):
    """What `patch` knew of some projections when it handed them to a fusion."""

    lora: bool  # Whether their adapters may be fused.
    reported: frozenset[str]  # Their problems, which need no warning and may go away.
    precision: str | None = None

    def step_aside(self, op: str, problem: str | None) -> None:
        if problem is not None and problem not in self.reported:
            lose_fusion(op, problem)


def gate_op(activation: Any) -> str | None:
    """The op that multiplies this activation by another tensor, if there is one."""
    if activation is F.silu:
        return "swiglu"
    kind = type(activation).__module__, type(activation).__name__
    if kind == ("torch.nn.modules.activation", "GELU"):
        return "geglu" if activation.approximate == "tanh" else None
    return _GATES.get(kind)


def gate(op: str, activation: Any, a: Tensor, b: Any) -> Tensor:
    problem = activation_problem(op, activation)
    if problem is None and not (isinstance(b, Tensor) and b.is_floating_point() and a.shape == b.shape):
        problem = "the two factors differ in shape or kind"
    if problem is None:
        if a.dtype != b.dtype:
            wider = torch.promote_types(a.dtype, b.dtype)
            a, b = a.to(wider), b.to(wider)
        return swiglu(a, b) if op == "swiglu" else geglu(a, b)
    lose_fusion(op, problem)
    return activation(a) * b


def gated_mlp(op: str, activation: Any, modules: Sequence[Any], x: Any, site: Site) -> Tensor:
    """The modules are gate, up and down. The first two may be one."""
    kind, problem = "silu" if op == "swiglu" else "gelu_tanh", activation_problem(op, activation)
    if not problem and (tensors := read_unadapted(modules, x)):
        return ops.GATED_MLP.run_unadapted(x, tensors, kind, site.precision)[0]
    readings = read(modules, x, site.lora)
    if problem := problem or _projections_problem(readings):
        site.step_aside("gated_mlp", problem)
        halves = _results(readings[:-1], x, site)
        hidden = gate(op, activation, *(halves if len(halves) == 2 else halves[0].chunk(2, dim=-1)))
        return _results(read(modules[-1:], hidden, site.lora), hidden, site)[0]
    return ops.GATED_MLP.run(x, _projections(readings), kind, precision=site.precision)[0]


def project(modules: Sequence[Any], x: Any, site: Site) -> list[Tensor]:
    """The results of projections that share an input."""
    if tensors := read_unadapted(modules, x):
        return list(_op_for(modules).run_unadapted(x, tensors, precision=site.precision)[: len(modules)])
    readings = read(modules, x, site.lora)
    if problem := _projections_problem(readings):
        site.step_aside(_op_for(modules).name, problem)
        return _results(readings, x, site)
    return _products(readings, x, site)


def adapt(modules: Sequence[Any], x: Any, site: Site) -> list[Tensor]:
    """As `project`, for the projections that have adapters. The others are called."""
    readings = [read((module,), x, True)[0] if is_lora(module) else Reading(module) for module in modules]
    if not _projections_problem(readings):
        return _products(readings, x, site)
    for reading in readings:
        site.step_aside(_op_for(modules).name, reading.problem)
    return _results(readings, x, site)


def adapt_one(module: Any, x: Any, site: Site) -> Tensor:
    return adapt((module,), x, site)[0] if is_lora(module) else module(x)


def add_norm(norm: Any, branch: Any, residual: Any) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum."""
    problem = _terms_problem(branch, residual) or _norm_problem(norm, branch)
    if problem is None and (style := style_of(norm)) is not None:
        weight, eps = style.weight_of(norm), style.eps_of(norm)
        keywords: dict[str, Any] = {"offset": style.offset, "casting_mode": style.casting_mode}
        return fused_add_rms_norm(branch, residual, weight, eps, **keywords)
    lose_fusion("fused_add_rms_norm", str(problem))
    total = residual + branch
    return norm(total), total


def rotate(style: RotationStyle, stock: Callable[..., Any], *tensors: Any, **keywords: Any) -> Any:
    if (rotated := style.run(*tensors)) is not None:
        return rotated
    lose_fusion("rope", "its tables need a gradient, or its tensors differ in dtype or shape")
    return stock(*tensors, **keywords)


def norm_rotate(
    rotation: RotationStyle,
    stock: Callable[..., Any],
    norms: tuple[Any, Any],
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    heads: int,
) -> tuple[Tensor, Tensor]:
    """`heads` is the dimension of `q` and `k` that counts them. In the results it is 1."""
    (q_norm, k_norm), style = norms, style_of(norms[0])
    problem = _norm_problem(q_norm, q) or _norm_problem(k_norm, k)
    if problem is None and style is not None:
        fits = (q.ndim, k.ndim, cos.ndim) == (4, 4, 3) and can_rotate(q, k, cos, sin, heads)
        eps = style.eps_of(q_norm)
        if (
            fits
            and rotation.keeps_dtype(q, cos)
            and style == style_of(k_norm)
            and eps == style.eps_of(k_norm)
        ):
            keywords: dict[str, Any] = {"offset": style.offset, "casting_mode": style.casting_mode}
            weights = style.weight_of(q_norm), style.weight_of(k_norm)
            q, k = qk_norm(q, k, *weights, eps, **keywords, cos=cos, sin=sin, unsqueeze_dim=heads)
            return _heads_first(q, heads), _heads_first(k, heads)
    lose_fusion("qk_norm", problem or "the two norms differ, or one pass cannot take these tensors")
    return rotate(rotation, stock, _heads_first(q_norm(q), heads), _heads_first(k_norm(k), heads), cos, sin)


def _results(readings: Sequence[Reading], x: Any, site: Site) -> list[Tensor]:
    """One op for those with a weight, and one for the adapters of those that make their own product."""
    whole = [each for each in readings if each.weight is not None]
    partial = [each for each in readings if each.weight is None and each.adapters]
    products = _products(whole, x, site) if whole else []
    terms = list(ops.LINEARS.run(x, _projections(partial), has_weights=False)) if partial else []
    results = [each.module(x) if each.weight is None else products.pop(0) for each in readings]
    return [
        (result + terms.pop(0)).to(result.dtype) if each.weight is None and each.adapters else result
        for each, result in zip(readings, results, strict=True)
    ]


def _products(readings: Sequence[Reading], x: Any, site: Site) -> list[Tensor]:
    return list(_op_for(readings).run(x, _projections(readings), precision=site.precision)[: len(readings)])


def _op_for(projections: Sequence[Any]) -> Any:
    return ops.LINEARS if len(projections) > 1 else ops.LINEAR


def _projections(readings: Sequence[Reading]) -> list[Any]:
    return [(each.weight, each.bias, each.adapters) for each in readings]


def _projections_problem(readings: Sequence[Reading]) -> str | None:
    for reading in readings:
        if reading.weight is None:
            return reading.problem or adapters.OWN_PRODUCT
    return None


def _heads_first(x: Tensor, heads: int) -> Tensor:
    return x if heads == 1 else x.transpose(1, 2)


def activation_problem(op: str, activation: Any) -> str | None:
    if gate_op(activation) != op:
        return "the activation was replaced after cutekernels.patch"
    return "the activation has a hook" if isinstance(activation, Module) and is_hooked(activation) else None


def _terms_problem(branch: Any, residual: Any) -> str | None:
    if not (isinstance(branch, Tensor) and isinstance(residual, Tensor) and branch.shape == residual.shape):
        return "the two terms differ in shape"
    is_mixed = branch.dtype != residual.dtype and autocast_dtype(branch) is None
    return "the two terms differ in dtype" if is_mixed else None


def _norm_problem(norm: Any, x: Tensor) -> str | None:
    if (style := style_of(norm)) is None or style.op != "rms_norm":
        return "the norm was replaced after cutekernels.patch"
    if is_hooked(norm):
        return "the norm has a hook"
    return None if style.keeps_dtype(norm, x) else "the norm's weight has another dtype than its input"
