"""The gated norm in CuTe DSL: a gated activation whose `up` is the norm's result."""

from typing import TYPE_CHECKING

from cutekernels.engines.cute.row.kernel import row_kernel
from cutekernels.engines.cute.row.plan import Operand
from cutekernels.engines.cute.row.tilings import ACCUMULATING_GATED, STREAMING
from cutekernels.ops.gated_norm.operands import (
    Backward,
    Forward,
    GatedNormOptions,
    gate_options,
    norm_options,
)
from cutekernels.ops.glu.nvidia_cutedsl import Gated
from cutekernels.ops.norm.nvidia_cutedsl import rms_gradient, rms_normed

if TYPE_CHECKING:
    from cutekernels.engines.cute.row.rows import Rows


@row_kernel(Forward, STREAMING, sums=1, backwards=True)
def forward(rows: "Rows", options: GatedNormOptions, t: Forward[Operand]) -> None:
    for row in rows:
        normed = rms_normed(row, row.load(t.x), options.eps)
        gated = Gated(gate_options(options), row.load(t.gate), normed * rows.parameter(t.weight))
        row.store(t.y, gated.opened * gated.up)


@row_kernel(Backward, ACCUMULATING_GATED, sums=2)
def backward(rows: "Rows", options: GatedNormOptions, t: Backward[Operand]) -> None:
    weight = rows.parameter(t.weight)
    for row in rows:
        normed, dy = rms_normed(row, row.load(t.x), options.eps), row.load(t.dy)
        gated = Gated(gate_options(options), row.load(t.gate), normed * weight)
        if t.dgate:
            row.store(t.dgate, dy * gated.up * gated.gate_slope)
        dx = rms_gradient(row, norm_options(options), t.x, dy * gated.opened, weight, t.dweight)
        if t.dx:
            row.store(t.dx, dx)
