"""The norms in PyTorch: the `torch` backend, and the specification of the kernels."""

import torch
from torch import Tensor

from cutekernels.core.tensors import working_dtype
from cutekernels.engines.reference import Formula, standardised, standardised_gradient, sum_rows, widen
from cutekernels.ops.norm.operands import LayerOptions, RmsOptions


def _masked(rows: Tensor, row_mask: Tensor | None) -> Tensor:
    return rows if row_mask is None else torch.where(row_mask.unsqueeze(-1), rows, 0.0)


def _rstd(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)


@Formula
def rms_forward(
    options: RmsOptions,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    row_mask: Tensor | None,
    y: Tensor,
    s: Tensor,
) -> None:
    if residual is not None:
        x = torch.add(x, residual, out=s)
    dtype = working_dtype(x, weight)
    values = widen(x, dtype)
    result = values * _rstd(values, options.eps)
    if options.round_first:
        result = result.to(x.dtype).to(dtype)
    if weight is not None:
        result *= options.offset + weight.to(dtype)
    y.copy_(_masked(result, row_mask))


@Formula
def rms_backward(
    options: RmsOptions,
    x: Tensor,
    weight: Tensor | None,
    row_mask: Tensor | None,
    dy: Tensor,
    ds: Tensor | None,
    dx: Tensor | None,
    dresidual: Tensor | None,
    dweight: Tensor | None,
) -> None:
    dtype = working_dtype(x, weight)
    values, upstream = widen(x, dtype), widen(dy, dtype)
    rstd = _rstd(values, options.eps)
    normed = values * rstd
    if dweight is not None:
        scaled = normed.to(x.dtype) if options.round_first else normed
        dweight.copy_(sum_rows(_masked(upstream * scaled, row_mask)))
    if dx is None and dresidual is None:
        return
    dnormed = upstream if weight is None else upstream * (options.offset + weight.to(dtype))
    if x.shape[-1] == 1:
        # The general form would find this as the difference of two almost equal numbers.
        result = dnormed * (options.eps * rstd * rstd * rstd)
    else:
        result = (dnormed - normed * (dnormed * normed).mean(-1, keepdim=True)) * rstd
    if ds is not None:
        result += ds
    for gradient in (dx, dresidual):
        if gradient is not None:
            gradient.copy_(_masked(result, row_mask))


@Formula
def layer_forward(
    options: LayerOptions, x: Tensor, weight: Tensor | None, bias: Tensor | None, y: Tensor
) -> None:
    result, _ = standardised(widen(x, working_dtype(x, weight, bias)), options.eps)
    if weight is not None:
        result *= weight
    y.copy_(result if bias is None else result + bias)


@Formula
def layer_backward(
    options: LayerOptions,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dy: Tensor,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
) -> None:
    dtype = working_dtype(x, weight, bias)
    (normed, rstd), upstream = standardised(widen(x, dtype), options.eps), widen(dy, dtype)
    if dweight is not None:
        dweight.copy_(sum_rows(upstream * normed))
    if dbias is not None:
        dbias.copy_(sum_rows(upstream))
    if dx is not None:
        dx.copy_(standardised_gradient(normed, rstd, upstream if weight is None else upstream * weight))
