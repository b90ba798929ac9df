"""The gated norm in PyTorch: the `torch` backend, and the specification of the kernels."""

from torch import Tensor

from cutekernels.core.tensors import empty_like, working_dtype
from cutekernels.engines.reference import Formula
from cutekernels.ops.gated_norm.operands import (
    Backward,
    Forward,
    GatedNormOptions,
    gate_options,
    norm_options,
)
from cutekernels.ops.glu.reference import Gated
from cutekernels.ops.norm.operands import RmsBackward, RmsForward
from cutekernels.ops.norm.reference import rms_backward, rms_forward


def _gated(options: GatedNormOptions, t: Forward[Tensor] | Backward[Tensor]) -> Gated:
    """Its `up` is the norm's result, not yet rounded."""
    normed = empty_like(t.x, working_dtype(t.x, t.gate, t.weight))
    rms_forward.function(norm_options(options), RmsForward(x=t.x, weight=t.weight, y=normed))
    return Gated(gate_options(options), t.gate.to(normed.dtype), normed)


@Formula
def forward(options: GatedNormOptions, t: Forward[Tensor]) -> None:
    gated = _gated(options, t)
    t.y.copy_(gated.opened * gated.up)


@Formula
def backward(options: GatedNormOptions, t: Backward[Tensor]) -> None:
    gated = _gated(options, t)
    if t.dgate is not None:
        t.dgate.copy_(t.dy * gated.up * gated.gate_slope)
    norm = RmsBackward(x=t.x, weight=t.weight, dy=t.dy * gated.opened, dx=t.dx, dweight=t.dweight)
    rms_backward.function(norm_options(options), norm)
