"""Gated activations. The backward pass recomputes the activation, so only the inputs are saved."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cutekernels.core.checks import check_beside, check_number, check_rows
from cutekernels.core.definition import Cut
from cutekernels.core.op import Op
from cutekernels.core.tensors import Tensors, empty_gradients
from cutekernels.ops.glu.operands import BACKWARD, FORWARD, GluOptions


def swiglu(a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    """`silu(a * gate_multiplier) * b * down_multiplier`, for `a` and `b` of one shape and dtype."""
    return _SWIGLU((a, b), (gate_multiplier, down_multiplier))[0]


def geglu(a: Tensor, b: Tensor) -> Tensor:
    """`gelu(a, approximate="tanh") * b`, for `a` and `b` of one shape and dtype."""
    return _GEGLU((a, b), (1.0, 1.0))[0]


class _Glu(Op):
    family = __name__
    options_type = GluOptions
    forward_operands = FORWARD
    backward_operands = BACKWARD

    def check(self, inputs: Tensors, settings: tuple[Any, ...]) -> GluOptions:
        (a, b), (gate, down) = inputs, settings
        check_rows("a", a)
        check_beside("b", b, a, a.shape, (a.dtype,))
        return GluOptions(
            check_number("gate_multiplier", gate), check_number("down_multiplier", down), self.name == "geglu"
        )

    def allocate_gradients(self, needs: Sequence[bool], inputs: Tensors, in_place: bool) -> Tensors:
        return *empty_gradients(needs, inputs), None

    def input_gradients(self, needs: Sequence[bool], outputs: Tensors) -> Tensors:
        return outputs[:2]

    def cuts(self, inputs: Tensors, options: Any) -> list[Cut]:
        return [Cut((dim, dim), dim) for dim in range(inputs[0].ndim)]


_SWIGLU = _Glu("swiglu")
_GEGLU = _Glu("geglu")
