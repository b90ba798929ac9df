"""Gated activations. The backward pass recomputes the activation, so only the inputs are saved."""

from typing import NamedTuple

from torch import Tensor

from cutekernels.core.checks import check_beside, check_number, check_rows
from cutekernels.core.definition import Context, Cut, Result
from cutekernels.core.op import Op
from cutekernels.core.passes import Pass
from cutekernels.ops.glu.operands import Backward, Forward, GluOptions


def swiglu(a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    """`silu(a * gate_multiplier) * b * down_multiplier`, for `a` and `b` of one shape and dtype."""
    return _SWIGLU(_Inputs(a, b), (gate_multiplier, down_multiplier))[0]


def geglu(a: Tensor, b: Tensor) -> Tensor:
    """`gelu(a, approximate="tanh") * b`, for `a` and `b` of one shape and dtype."""
    return _GEGLU(_Inputs(a, b), (1.0, 1.0))[0]


def sigmoid_gate(gate: Tensor, x: Tensor) -> Tensor:
    """`x * sigmoid(gate)`, for `gate` and `x` of one shape and dtype: the output gate of gated attention."""
    return _SIGMOID_GATE(_Inputs(gate, x), (1.0, 1.0))[0]


class _Inputs(NamedTuple):
    a: Tensor
    b: Tensor


class _Glu(Op[_Inputs, Result, GluOptions]):
    def check(self, inputs: _Inputs, gate: float, down: float) -> GluOptions:
        (a, b), (a_name, b_name) = inputs, self.argument_names
        check_rows(a_name, a)
        check_beside(b_name, b, a, a.shape, (a.dtype,))
        multipliers = check_number("gate_multiplier", gate), check_number("down_multiplier", down)
        return GluOptions(*multipliers, gelu=self.name == "geglu", sigmoid=self.name == "sigmoid_gate")

    def forward(self, run: Pass, options: GluOptions, inputs: _Inputs, outputs: Result) -> None:
        run.launch(Forward(a=inputs.a, b=inputs.b, y=outputs.y), options)

    def backward(self, run: Pass, options: GluOptions, ctx: Context[_Inputs, Result], grad: _Inputs) -> None:
        run.launch(Backward(a=ctx.inputs.a, b=ctx.inputs.b, dy=ctx.upstream.y, da=grad.a, db=grad.b), options)

    def cuts(self, inputs: _Inputs, options: GluOptions) -> list[Cut]:
        return [Cut((dim, dim), dim) for dim in range(inputs.a.ndim)]


_SWIGLU = _Glu("swiglu")
_GEGLU = _Glu("geglu")
_SIGMOID_GATE = _Glu("sigmoid_gate", ("gate", "x"))
