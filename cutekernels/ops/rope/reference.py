"""The ops on queries and keys in PyTorch: the `torch` backend, and the specification of the kernels."""

from typing import Any

import torch
from torch import Tensor

from cutekernels.core.tensors import working_dtype
from cutekernels.engines.reference import Formula
from cutekernels.ops.norm import reference as norm
from cutekernels.ops.norm.operands import RmsOptions
from cutekernels.ops.rope.operands import QkNormOptions, RopeOptions


def _turned(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair (a, b) as (-b, a)."""
    dim = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(dim)
    return torch.stack([-second, first], dim).flatten(-2)


def _rotated(options: RopeOptions, heads: Tensor, cos: Tensor, sin: Tensor, back: bool = False) -> Tensor:
    """The rotation or, going `back`, its transpose."""
    x, rest = heads.to(working_dtype(heads, cos)).tensor_split([cos.shape[-1]], -1)
    cos, sin = (table.unsqueeze(options.unsqueeze_dim - 4) for table in (cos, sin))
    turned = -_turned(x * sin, options.interleaved) if back else _turned(x, options.interleaved) * sin
    return torch.cat([x * cos + turned, rest], -1)


@Formula
def rope_forward(
    options: RopeOptions, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *outputs: Tensor
) -> None:
    for x, y in zip((q, k), outputs, strict=True):
        y.copy_(_rotated(options, x, cos, sin))


@Formula
def rope_backward(
    options: RopeOptions, q_dy: Tensor, k_dy: Tensor, cos: Tensor, sin: Tensor, *outputs: Tensor | None
) -> None:
    for dy, dx in zip((q_dy, k_dy), outputs, strict=True):
        if dx is not None:
            dx.copy_(_rotated(options, dy, cos, sin, back=True))


def _split(options: QkNormOptions) -> tuple[RmsOptions, RopeOptions]:
    return RmsOptions(options.eps, options.offset, options.round_first), RopeOptions(
        options.unsqueeze_dim, False
    )


@Formula
def qk_norm_forward(options: QkNormOptions, *tensors: Any) -> None:
    (rms, rotation), (q, k, q_weight, k_weight, cos, sin, q_y, k_y) = _split(options), tensors
    for x, weight, y in ((q, q_weight, q_y), (k, k_weight, k_y)):
        normed = torch.empty_like(x, dtype=working_dtype(x, weight))
        norm.rms_forward.function(rms, x, None, weight, None, normed, None)
        y.copy_(normed if cos is None else _rotated(rotation, normed, cos, sin))


@Formula
def qk_norm_backward(options: QkNormOptions, *tensors: Any) -> None:
    (rms, rotation), (q, k, q_weight, k_weight, cos, sin, *gradients) = _split(options), tensors
    for x, weight, dy, dx, dweight in ((q, q_weight, *gradients[0::2]), (k, k_weight, *gradients[1::2])):
        if dx is not None or dweight is not None:
            upstream = dy if cos is None else _rotated(rotation, dy, cos, sin, back=True)
            norm.rms_backward.function(rms, x, weight, None, upstream, None, dx, None, dweight)
