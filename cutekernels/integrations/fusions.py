"""What patched forward passes call.

A fusion looks at its modules on every call. If one has a hook or is not what the kernel computes, the modules
are called as in the stock model.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels.core.tensors import autocast_dtype
from cutekernels.integrations.families import NormStyle
from cutekernels.integrations.forwards import hooks_of
from cutekernels.ops.glu import geglu, swiglu
from cutekernels.ops.norm import fused_add_rms_norm, rms_norm
from cutekernels.ops.rope import qk_norm, rope

STYLE = "_cutekernels_norm_style"  # The attribute of a patched norm's class that holds its NormStyle.

Rotation = Callable[..., tuple[Tensor, Tensor]]

_GATES: dict[tuple[str, str], Callable[[Tensor, Tensor], Tensor]] = {
    ("torch.nn.modules.activation", "SiLU"): swiglu,
    ("transformers.activations", "SiLUActivation"): swiglu,
    ("transformers.activations", "GELUTanh"): geglu,
    ("transformers.activations", "NewGELUActivation"): geglu,
}


def gate_for(activation: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    return _GATES.get((type(activation).__module__, type(activation).__name__))


def gate(activation: Module, a: Tensor, b: Tensor) -> Tensor:
    op = gate_for(activation)
    if op is None or hooks_of(activation) or a.dtype != b.dtype:
        return activation(a) * b
    return op(a, b)


def norm(module: Any, style: NormStyle, x: Tensor) -> Tensor:
    y = rms_norm(x, module.weight, getattr(module, style.eps), **_keywords(style))
    return y if _may_keep(x, style, module.weight) else y.to(torch.result_type(y, module.weight))


def add_norm(module: Any, branch: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum."""
    style = _style_to_fuse(module, branch)
    if style is None or not (branch.dtype == residual.dtype or autocast_dtype(branch) is not None):
        total = residual + branch
        return module(total), total
    return fused_add_rms_norm(branch, residual, module.weight, getattr(module, style.eps), **_keywords(style))


def rotate(
    stock: Rotation, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads: int = 1
) -> tuple[Tensor, Tensor]:
    """`heads` is the dimension of `q` and `k` that counts them."""
    if q.dtype != k.dtype or cos.requires_grad:
        return stock(q, k, cos, sin, unsqueeze_dim=heads)
    return rope(q, k, cos, sin, unsqueeze_dim=heads)


def norm_rotate(
    stock: Rotation, q_norm: Any, k_norm: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads: int
) -> tuple[Tensor, Tensor]:
    style = _style_to_fuse(q_norm, q)
    if style is not None and style == _style_to_fuse(k_norm, k) and q.dtype == k.dtype:
        eps = getattr(q_norm, style.eps)
        if eps == getattr(k_norm, style.eps) and not cos.requires_grad:
            weights = q_norm.weight, k_norm.weight
            return qk_norm(q, k, *weights, eps, **_keywords(style), cos=cos, sin=sin, unsqueeze_dim=heads)
    return rotate(stock, q_norm(q), k_norm(k), cos, sin, heads)


def _style_to_fuse(module: Any, x: Tensor) -> NormStyle | None:
    style = getattr(type(module), STYLE, None)  # Not the instance's: an adapter would pass on its base's.
    return (
        style if style is not None and not hooks_of(module) and _may_keep(x, style, module.weight) else None
    )


def _may_keep(x: Tensor, style: NormStyle, weight: Tensor) -> bool:
    """Llama's norm widens to its weight's dtype. Under autocast, the next product would only narrow that."""
    return x.dtype == weight.dtype or style.casting_mode != "llama" or autocast_dtype(x) is not None


def _keywords(style: NormStyle) -> dict[str, Any]:
    return {"offset": style.offset, "casting_mode": style.casting_mode}
