"""The gated activations in PyTorch: the `torch` backend, and the specification of the kernels."""

from torch import Tensor

from cutekernels.core.tensors import working_dtype
from cutekernels.engines.reference import Formula, widen
from cutekernels.ops.glu.operands import GELU_CUBIC, GELU_LINEAR, GluOptions


def _gate(options: GluOptions, a: Tensor) -> tuple[Tensor, Tensor]:
    gate = widen(a, working_dtype(a)) * options.gate_multiplier
    return gate, gate * (GELU_LINEAR + GELU_CUBIC * gate * gate) if options.gelu else gate


@Formula
def forward(options: GluOptions, a: Tensor, b: Tensor, y: Tensor) -> None:
    gate, z = _gate(options, a)
    y.copy_(gate * z.sigmoid() * b * options.down_multiplier)


@Formula
def backward(
    options: GluOptions,
    a: Tensor,
    b: Tensor,
    dy: Tensor,
    da: Tensor | None,
    db: Tensor | None,
    y: Tensor | None,
) -> None:
    gate, z = _gate(options, a)
    opening = z.sigmoid()
    upstream = dy.to(gate.dtype) * options.down_multiplier
    if db is not None:
        db.copy_(upstream * gate * opening)
    if y is not None:
        y.copy_(gate * opening * b * options.down_multiplier)
    if da is not None:
        bend = gate * opening * (-z).sigmoid()
        if options.gelu:
            bend *= GELU_LINEAR + 3 * GELU_CUBIC * gate * gate
        da.copy_(upstream * b * (opening + bend) * options.gate_multiplier)
