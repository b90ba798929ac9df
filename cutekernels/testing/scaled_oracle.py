"""A projection with 8-bit factors, in plain PyTorch and by other means than the casts use."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def quantised(lines: Tensor, precision: str) -> Tensor:
    """What 8 bits keep of each line, with the least power of two that brings it into e4m3's range."""
    if not lines.numel():
        return lines
    length = lines.shape[1]
    runs = F.pad(lines, (0, -length % 32)).unflatten(1, (-1, 32)) if precision == "mxfp8" else lines[:, None]
    least = -127 if precision == "mxfp8" else -126
    exponents = (runs.abs().amax(2, keepdim=True).double() / 448).log2().ceil().clamp(min=least)
    scales = torch.ldexp(torch.ones_like(exponents), exponents.int())
    return ((runs / scales).to(torch.float8_e4m3fn).double() * scales).flatten(1)[:, :length].to(lines.dtype)


class ScaledProjection(torch.autograd.Function):
    """`x @ weight.T`. Each of its three products quantises both factors along its own sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, precision: str) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.precision = precision
        return quantised(x, precision) @ quantised(weight, precision).T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight), precision = ctx.saved_tensors, ctx.precision
        dx = quantised(dy, precision) @ quantised(weight.T, precision).T
        return dx, quantised(dy.T, precision) @ quantised(x.T, precision).T, None
