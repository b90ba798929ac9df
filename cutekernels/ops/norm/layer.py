"""LayerNorm."""

from typing import Any

from torch import Tensor

from cutekernels.core.checks import check_number, check_parameters, check_rows
from cutekernels.core.definition import Cut
from cutekernels.core.op import Op
from cutekernels.core.tensors import Tensors
from cutekernels.ops.norm.operands import LAYER_BACKWARD, LAYER_FORWARD, LayerOptions


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over the last dimension, in `x`'s dtype."""
    return _LAYER_NORM((x, weight, bias), (eps,))[0]


class _LayerNorm(Op):
    family = "cutekernels.ops.norm"
    options_type = LayerOptions
    forward_operands = LAYER_FORWARD
    backward_operands = LAYER_BACKWARD

    def check(self, inputs: Tensors, settings: tuple[Any, ...]) -> LayerOptions:
        x, weight, bias = inputs
        check_rows("x", x)
        check_parameters(x, x.shape[-1], weight=weight, bias=bias)
        return LayerOptions(check_number("eps", settings[0], 0.0))

    def cuts(self, inputs: Tensors, options: Any) -> list[Cut]:
        return [Cut((dim, None, None), dim) for dim in range(inputs[0].ndim - 1)]


_LAYER_NORM = _LayerNorm("layer_norm")
