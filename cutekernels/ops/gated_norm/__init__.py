"""RMSNorm with an output gate. The backward pass recomputes both, so only the inputs are saved."""

from typing import NamedTuple

from torch import Tensor

from cutekernels.core.checks import check_beside, check_choice, check_number, check_rows
from cutekernels.core.definition import Context, Cut, Result
from cutekernels.core.op import Op
from cutekernels.core.passes import Pass
from cutekernels.ops.gated_norm.operands import Backward, Forward, GatedNormOptions


def gated_rms_norm(
    input: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, *, activation: str = "silu"
) -> Tensor:
    """`rms_norm(input, weight, eps) * activation(gate)`, rounded once, to `input`'s dtype.

    Args:
        gate: Of `input`'s shape. It may be a view of a wider tensor.
        weight: Of shape `[input.shape[-1]]`.
        activation: "silu" or "sigmoid".
    """
    return _GATED_RMS_NORM(_Inputs(input, gate, weight), (eps, activation))[0]


class _Inputs(NamedTuple):
    input: Tensor
    gate: Tensor
    weight: Tensor


class _GatedRmsNorm(Op[_Inputs, Result, GatedNormOptions]):
    def check(self, inputs: _Inputs, eps: float, activation: str) -> GatedNormOptions:
        x, gate, weight = inputs
        check_rows("input", x)
        check_beside("gate", gate, x, x.shape)
        check_beside("weight", weight, x, x.shape[-1:])
        check_choice("activation", activation, ("silu", "sigmoid"))
        return GatedNormOptions(check_number("eps", eps, 0.0), sigmoid=activation == "sigmoid")

    def forward(self, run: Pass, options: GatedNormOptions, inputs: _Inputs, outputs: Result) -> None:
        run.launch(Forward(x=inputs.input, gate=inputs.gate, weight=inputs.weight, y=outputs.y), options)

    def backward(
        self, run: Pass, options: GatedNormOptions, ctx: Context[_Inputs, Result], grad: _Inputs
    ) -> None:
        x, gate, weight = ctx.inputs
        gradients = {"dx": grad.input, "dgate": grad.gate, "dweight": grad.weight}
        run.launch(Backward(x=x, gate=gate, weight=weight, dy=ctx.upstream.y, **gradients), options)

    def cuts(self, inputs: _Inputs, options: GatedNormOptions) -> list[Cut]:
        return [Cut((dim, dim, None), dim) for dim in range(inputs.input.ndim - 1)]


_GATED_RMS_NORM = _GatedRmsNorm("gated_rms_norm")
