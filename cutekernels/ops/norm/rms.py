"""RMSNorm, alone and fused with the residual addition before it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutekernels.core.checks import (
    check_beside,
    check_casting_mode,
    check_flag,
    check_number,
    check_out,
    check_parameters,
    check_rows,
)
from cutekernels.core.definition import Cut
from cutekernels.core.op import Op
from cutekernels.core.sharded import refuse_sharded
from cutekernels.core.tensors import Tensors, empty_like, reusable
from cutekernels.ops.norm.operands import RMS_BACKWARD, RMS_FORWARD, RmsOptions


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting_mode: str = "fp32",
    in_place: bool = False,
    row_mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * (offset + weight)` over the last dimension, in `x`'s dtype.

    Args:
        weight: Of shape `[x.shape[-1]]`. Without one the scale is 1, whatever `offset` is.
        casting_mode: "fp32" (or "gemma") rounds once, at the end. "llama" also rounds the normalised value
            to `x`'s dtype before scaling it.
        in_place: Lets the backward pass overwrite the incoming gradient. The caller vouches that nothing
            else receives that gradient, which is false when the output feeds an addition.
        row_mask: Bool, of shape `x.shape[:-1]`. False rows give zero output and gradient.
        out: Receives the result, with any strides. For use without gradients.
    """
    inputs, settings = (x, None, weight, row_mask), (eps, offset, casting_mode)
    if out is None:
        return _RMS_NORM(inputs, settings, in_place)[0]
    options = _RMS_NORM.check(inputs, settings)
    check_flag("in_place", in_place)
    check_out(out, x, weight)
    refuse_sharded("out", out, *inputs)
    return _RMS_NORM.into(out, inputs, options)


def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting_mode: str = "fp32",
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(y, s)`, where `s` is bitwise `x + residual` and `y` is `rms_norm(s)` in `x`'s dtype.

    Either result may go unused. The options are those of `rms_norm`; `in_place` concerns `y`'s gradient.
    """
    y, s = _FUSED_ADD_RMS_NORM((x, residual, weight, None), (eps, offset, casting_mode), in_place)
    return y, s


class _RmsNorm(Op):
    family = "cutekernels.ops.norm"
    options_type = RmsOptions
    forward_operands = RMS_FORWARD
    backward_operands = RMS_BACKWARD
    fills_gradients = False

    def check(self, inputs: Tensors, settings: tuple[Any, ...]) -> RmsOptions:
        (x, residual, weight, row_mask), (eps, offset, casting_mode) = inputs, settings
        check_rows("x", x)
        if self.name == "fused_add_rms_norm":
            check_beside("residual", residual, x, x.shape)
        check_parameters(x, x.shape[-1], weight=weight)
        if row_mask is not None:
            check_beside("row_mask", row_mask, x, x.shape[:-1], (torch.bool,))
        return RmsOptions(
            check_number("eps", eps, 0.0), check_number("offset", offset), check_casting_mode(casting_mode)
        )

    def cuts(self, inputs: Tensors, options: Any) -> list[Cut]:
        return [Cut((dim, dim, None, dim), dim) for dim in range(inputs[0].ndim - 1)]

    def allocate(self, inputs: Tensors, options: Any) -> Tensors:
        x, residual, _, _ = inputs
        if residual is None:
            return empty_like(x), None
        return empty_like(x), empty_like(x, dtype=torch.promote_types(x.dtype, residual.dtype))

    def save(self, inputs: Tensors, outputs: Tensors, options: Any) -> Tensors:
        # No statistics are kept: the backward pass holds the row anyway, and summing it again costs less.
        x, residual, weight, row_mask = inputs
        return x if residual is None else outputs[1], weight, row_mask

    def backward_inputs(self, needs: Sequence[bool], saved: Tensors, grads: Tensors) -> Tensors:
        x, (dy, ds) = saved[0], grads
        if dy is None:
            dy = x.new_zeros(x.shape[-1]).expand(x.shape)
        return *saved, dy, ds if needs[0] or needs[1] else None

    def allocate_gradients(self, needs: Sequence[bool], inputs: Tensors, in_place: bool) -> Tensors:
        x, weight, _, dy, _ = inputs
        needs_x, needs_residual, needs_weight, _ = needs
        dx = dresidual = None
        if needs_x:
            dx = dy.detach() if in_place and reusable(dy) else empty_like(dy)
        if needs_residual and not (needs_x and dy.dtype == x.dtype):
            dresidual = empty_like(x)
        return dx, dresidual, empty_like(weight) if needs_weight else None

    def input_gradients(self, needs: Sequence[bool], outputs: Tensors) -> Tensors:
        dx, dresidual, dweight = outputs
        return dx, dx if needs[1] and dresidual is None else dresidual, dweight, None


_RMS_NORM = _RmsNorm("rms_norm")
_FUSED_ADD_RMS_NORM = _RmsNorm("fused_add_rms_norm")
