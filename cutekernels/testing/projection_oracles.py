"""The projections and the experts in plain PyTorch. See `oracles` for how they are used.

The formula rounds each product and each sum to the input's dtype, in both passes. With a precision it also
quantises the main products' factors.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels.testing.oracles import Dtypes, Output, rounded

SCALES = {"": 0.7, "2": -1.5}  # Of a projection's adapters, by the ending of their tensors' names.


def _stored(tensor: Any, dtype: torch.dtype) -> Any:
    """A tensor that the formula keeps in `dtype`, as it does its gradient."""
    if tensor is None or tensor.dtype == torch.float64:
        return tensor
    tensor = rounded(tensor, dtype)
    if tensor.requires_grad:
        tensor.register_hook(lambda gradient: rounded(gradient, dtype))
    return tensor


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


def _projected(dtype: torch.dtype, x: Tensor, tensors: Mapping[str, Any], prefix: str) -> Tensor:
    def product(*factors: Any) -> Tensor:
        return _stored(F.linear(*(_stored(each, dtype) for each in factors)), dtype)

    weight, bias, precision = (
        tensors[f"{prefix}weight"],
        tensors.get(f"{prefix}bias"),
        tensors.get("precision"),
    )
    if precision and not any(size % 16 for size in weight.shape) and x.dtype != torch.float64:
        rows = _stored(x, dtype).reshape(x.shape[:-1].numel(), x.shape[-1])
        y = ScaledProjection.apply(rows, weight, precision).view(*x.shape[:-1], len(weight))
        y = _stored(y if bias is None else y + bias, dtype)
    else:
        y = product(x, weight, bias)
    for ending, scale in SCALES.items():
        if (a := tensors.get(f"{prefix}a{ending}")) is not None:
            y = _stored(
                y + _stored(scale * product(product(x, a), tensors[f"{prefix}b{ending}"]), dtype), dtype
            )
    return y


def _activated(activation: Any, gate: Tensor, up: Tensor) -> Tensor:
    kind, alpha, limit, up_offset = (
        (activation, 1.0, None, 0.0) if isinstance(activation, str) else activation
    )
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    opened = F.silu(alpha * gate) if kind == "silu" else F.gelu(alpha * gate, approximate="tanh")
    return opened / alpha * (up + up_offset)


def linear(dtypes: Dtypes, input: Tensor, **tensors: Any) -> dict[str, Output]:
    return {"y": Output(_projected(dtypes["input"], input, tensors, ""), dtypes["input"])}


def linears(dtypes: Dtypes, input: Tensor, **tensors: Any) -> dict[str, Output]:
    dtype = dtypes["input"]
    return {name: Output(_projected(dtype, input, tensors, f"{name}_"), dtype) for name in "qkv"}


def gated_mlp(
    dtypes: Dtypes, input: Tensor, activation: Any = "silu", joined: bool = False, **tensors: Any
) -> dict[str, Output]:
    dtype = dtypes["input"]
    if joined:
        gate, up = _projected(dtype, input, tensors, "gate_up_").tensor_split(2, -1)
    else:
        gate, up = (_projected(dtype, input, tensors, prefix) for prefix in ("gate_", "up_"))
    return {"y": Output(_projected(dtype, _activated(activation, gate, up), tensors, "down_"), dtype)}


def moe_mlp(
    dtypes: Dtypes, input: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **tensors: Any
) -> dict[str, Output]:
    """As transformers has it, each bias is added to a product that has been rounded."""
    dtype, x = dtypes["input"], input.reshape(top_k_index.shape[:-1].numel(), input.shape[-1])
    index, weights = (each.reshape(len(x), each.shape[-1]) for each in (top_k_index, top_k_weights))

    def projections(prefix: str) -> list[Any]:
        matrices, biases = (_stored(tensors.get(prefix + name), dtype) for name in ("weight", "bias"))
        return list(zip(matrices, [0.0] * len(matrices) if biases is None else biases, strict=True))

    def projected(x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        return _stored(_stored(F.linear(_stored(x, dtype), weight), dtype) + bias, dtype)

    y = torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(zip(projections("gate_up_"), projections("down_"), strict=True)):
        token, slot = torch.where(index == expert)
        pre = projected(x[token], *gate_up)
        gate, up = (pre[:, 0::2], pre[:, 1::2]) if tensors.get("interleaved") else pre.tensor_split(2, -1)
        result = projected(_activated(tensors.get("activation", "silu"), gate, up), *down)
        y = y.index_add(0, token, _stored(result * weights[token, slot, None], dtype))
    return {"y": Output(y.view(input.shape), dtype)}
