"""What rewritten forward passes call.

A fusion looks at its modules and tensors on every call. If a module has a hook or has changed, or the op does
not take the tensors, it steps aside: it says so, and calls them as the stock model does, in the same order.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels.core.tensors import autocast_dtype, in_order_of
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.fusions.projections import Site, alone, project, project_one, together
from cutekernels.integrations.hf.adapters import read
from cutekernels.integrations.probes.activations import OVERWRITES, Activation
from cutekernels.integrations.probes.norms import NormProof
from cutekernels.integrations.probes.rotations import Rotated, Rotation, RotationStyle, can_rotate
from cutekernels.integrations.rewrite import rejection
from cutekernels.integrations.rewrite.overwrites import Watch
from cutekernels.ops.glu import geglu, sigmoid_gate, swiglu
from cutekernels.ops.linear import GATED_MLP
from cutekernels.ops.norm import fused_add_rms_norm
from cutekernels.ops.rope import qk_norm

__all__ = ["alone", "project", "project_one"]  # Beside those that are defined here.
_Unary = Callable[[Tensor], Tensor]
_Rotary = Callable[..., Rotated]
_GATED = {"swiglu": swiglu, "geglu": geglu}


class _Unactivated(NamedTuple):
    op: str
    activation: _Unary
    x: Tensor


def activate(proof: Activation, activation: _Unary, x: Tensor) -> Tensor | _Unactivated:
    """The activation of `x`, or all that `multiply` needs to apply it."""
    if problem := proof.problem_of(activation) or (OVERWRITES if proof.overwrites else None):
        lose_fusion(proof.op, problem)
        return activation(x)
    return _Unactivated(proof.op, activation, x)


def multiply(left: Any, right: Any) -> Tensor:
    gate, up = (left, right) if isinstance(left, _Unactivated) else (right, left)
    if not isinstance(gate, _Unactivated):
        return left * right
    problem = "the two factors differ in shape or kind"
    are_tensors = isinstance(gate.x, Tensor) and isinstance(up, Tensor)
    if are_tensors and up.is_floating_point() and gate.x.shape == up.shape:
        wider = torch.promote_types(gate.x.dtype, up.dtype)
        operands = (gate.x, up) if gate.x.dtype == up.dtype else (gate.x.to(wider), up.to(wider))
        try:
            return in_order_of(gate.x if gate is left else up, _GATED[gate.op](*operands))
        except (TypeError, ValueError) as error:
            problem = rejection(error)
    lose_fusion(gate.op, problem)
    return gate.activation(gate.x) * up if gate is left else up * gate.activation(gate.x)


def gate_output(x: Any, gate: Any, shape: Sequence[int] | None = None) -> Tensor:
    """`x * sigmoid(gate.reshape(shape))`. Where the shape only joins the gate's heads, that takes no copy."""
    if shape is not None and (*gate.shape[:-2], -1) != (*shape,):
        gate, shape = gate.reshape(shape), None
    joined = gate.shape if shape is None else (*gate.shape[:-2], gate.shape[-2:].numel())
    problem = "the two factors differ in shape"
    if x.shape == joined:
        try:
            return sigmoid_gate(gate, x.reshape(gate.shape)).view(joined)
        except (TypeError, ValueError) as error:
            problem = rejection(error)
    lose_fusion("sigmoid_gate", problem)
    return x * torch.sigmoid(gate.reshape(joined))


def gated_mlp(
    proof: Activation, activation: _Unary, modules: Sequence[Module], x: Tensor, site: Site
) -> Tensor:
    """The modules are gate, up and down. The first two may be one."""
    readings, problem = read(modules, x, site.lora), proof.problem_of(activation)
    for reading in readings:
        if reading.weight is None:
            problem = problem or reading.problem or reading.why_own
    if problem is None:
        try:
            return site.run(GATED_MLP, readings, x, "silu" if proof.op == "swiglu" else "gelu_tanh")[0]
        except (TypeError, ValueError) as error:
            problem = rejection(error)
    site.step_aside("gated_mlp", problem)
    if len(modules) == 2:
        gate, up = alone(modules[0], x, site).chunk(2, dim=-1)
        return alone(modules[1], multiply(up, activate(proof, activation, gate)), site)
    both = [] if proof.problem_of(activation) else together(readings[:2], x, site)
    opened = activate(proof, activation, both.pop(0) if both else alone(modules[0], x, site))
    return alone(modules[2], multiply(opened, both.pop() if both else alone(modules[1], x, site)), site)


@dataclasses.dataclass(frozen=True)
class NormSite:
    proof: NormProof
    watch: Watch = dataclasses.field(default_factory=Watch)

    @property
    def style(self) -> Any:
        return self.proof.style

    @property
    def keywords(self) -> dict[str, Any]:
        return {"offset": self.style.offset, "casting_mode": self.style.casting_mode}


def add_norm(*, branch: Tensor, residual: Tensor, norm: Module, site: NormSite) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum. Both have the wider term's dtype."""
    if (problem := _terms_problem(branch, residual) or site.proof.problem_of(norm)) is None:
        wide, other = (residual, branch) if residual.itemsize > branch.itemsize else (branch, residual)
        try:
            if site.style.keeps_dtype(weight := site.style.weight_of(norm), wide):
                y, total = fused_add_rms_norm(wide, other, weight, site.style.eps_of(norm), **site.keywords)
                y = in_order_of(residual, y) if site.style.keeps_order else y
                return y, site.watch.safe(in_order_of(residual, total), is_result=True)
            problem = "the norm's weight has another dtype than its input"
        except (TypeError, ValueError) as error:
            problem = rejection(error)
    lose_fusion("fused_add_rms_norm", problem)
    total = residual + branch
    return norm(total), total


def _terms_problem(branch: Tensor, residual: Tensor) -> str | None:
    if not (isinstance(branch, Tensor) and isinstance(residual, Tensor) and branch.shape == residual.shape):
        return "the two terms differ in shape"
    is_mixed = branch.dtype != residual.dtype and (
        autocast_dtype(branch) is None or branch.itemsize == residual.itemsize
    )
    return "the two terms differ in dtype" if is_mixed else None


def rotate(site: Rotation, function: _Rotary, /, *tensors: Tensor, **keywords: object) -> Rotated:
    if site.style is None:
        return function(*tensors, **keywords)
    if (problem := site.problem_of(function)) is None:
        try:
            if (rotated := site.style.run(*tensors)) is not None:
                return rotated
            problem = "its tables need a gradient, or its tensors differ in dtype or shape"
        except (TypeError, ValueError) as error:
            problem = rejection(error)
    lose_fusion("rope", problem)
    return function(*tensors, **keywords)


class _Unnormalised(NamedTuple):
    site: NormSite
    norm: Module
    x: Tensor
    heads: int  # The dimension that counts them.


def normalise(
    site: NormSite, norm: Module, x: Tensor, heads: int, first: object = ...
) -> Tensor | _Unnormalised:
    """The norm of `x` with its heads first, or all that `norm_rotate` needs to apply it.

    The keys' call is given the queries' result as `first`.
    """
    pending = _Unnormalised(site, norm, x, heads)
    if first is not ... and not isinstance(first, _Unnormalised):
        return _normalised(pending)
    if problem := site.proof.problem_of(norm):
        lose_fusion("qk_norm", problem)
        return _normalised(pending)
    return pending


def norm_rotate(site: Rotation, function: _Rotary, q: Any, k: Any, cos: Tensor, sin: Tensor) -> Rotated:
    """`q` and `k` are what `normalise` gave."""
    if isinstance(k, _Unnormalised):
        if (problem := site.problem_of(function)) is None:
            try:
                if results := _in_one_pass(site.style, q, k, cos, sin):
                    return results
                problem = "the two norms differ, or one pass cannot take these tensors"
            except (TypeError, ValueError) as error:
                problem = rejection(error)
        lose_fusion("qk_norm", problem)
    return rotate(site, function, _normalised(q), _normalised(k), cos, sin)


def _in_one_pass(
    rotation: RotationStyle | None, q: _Unnormalised, k: _Unnormalised, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor] | None:
    style, heads = q.site.style, q.heads
    are_tensors = all(isinstance(each, Tensor) for each in (q.x, k.x, cos, sin))
    if rotation is None or not are_tensors or (q.x.ndim, k.x.ndim, cos.ndim) != (4, 4, 3):
        return None
    weights, eps = (style.weight_of(q.norm), style.weight_of(k.norm)), style.eps_of(q.norm)
    keeps_dtypes = style.keeps_dtype(weights[0], q.x) and style.keeps_dtype(weights[1], k.x)
    rotates = rotation.keeps_dtype(q.x, cos) and can_rotate(q.x, k.x, cos, sin, heads)
    if not (keeps_dtypes and rotates and eps == style.eps_of(k.norm)):
        return None
    inputs = q.site.watch.safe(q.x, weights[0]), k.site.watch.safe(k.x, weights[1])
    results = qk_norm(*inputs, *weights, eps, **q.site.keywords, cos=cos, sin=sin, unsqueeze_dim=heads)
    return _heads_first(results[0], heads), _heads_first(results[1], heads)


def _normalised(value: Tensor | _Unnormalised) -> Tensor:
    return _heads_first(value.norm(value.x), value.heads) if isinstance(value, _Unnormalised) else value


def _heads_first(x: Tensor, heads: int) -> Tensor:
    return x if heads == 1 else x.transpose(1, 2)
