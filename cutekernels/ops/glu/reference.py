"""The gated activations in PyTorch: the `torch` backend, and the specification of the kernels."""

from torch import Tensor

from cutekernels.core.tensors import working_dtype
from cutekernels.engines.reference import Formula, widen
from cutekernels.ops.glu.operands import GELU_CUBIC, GELU_LINEAR, Backward, Forward, GluOptions


class Gated:
    """The activation is `opened * up`. Its derivatives are `gate_slope * up` and `up_slope`."""

    def __init__(self, options: GluOptions, a: Tensor, b: Tensor) -> None:
        gate, up = widen(a, working_dtype(a)) * options.gate_multiplier, b.to(working_dtype(a))
        self._options, self._given_gate, self._given_up, self._argument = options, gate, up, gate
        if options.has_constants:
            gate = gate.clamp(max=options.limit)
            up = up.clamp(-options.limit, options.limit) + options.up_offset
            self._argument = gate * options.alpha
        x = self._argument
        self._z = x * (GELU_LINEAR + GELU_CUBIC * x * x) if options.gelu else x
        self._opening = self._z.sigmoid()
        self.opened, self.up = self._opening if options.sigmoid else gate * self._opening, up

    @property
    def gate_slope(self) -> Tensor:
        if self._options.sigmoid:
            return self._opening * (-self._z).sigmoid()
        x = self._argument
        bend = x * self._opening * (-self._z).sigmoid()
        if self._options.gelu:
            bend *= GELU_LINEAR + 3 * GELU_CUBIC * x * x
        slope = self._opening + bend
        if not self._options.has_constants:
            return slope
        return slope.masked_fill(self._given_gate > self._options.limit, 0.0)

    @property
    def up_slope(self) -> Tensor:
        if not self._options.has_constants:
            return self.opened
        return self.opened.masked_fill(self._given_up.abs() > self._options.limit, 0.0)


@Formula
def forward(options: GluOptions, t: Forward[Tensor]) -> None:
    gated = Gated(options, t.a, t.b)
    t.y.copy_(gated.opened * gated.up * options.down_multiplier)


@Formula
def backward(options: GluOptions, t: Backward[Tensor]) -> None:
    gated = Gated(options, t.a, t.b)
    upstream = t.dy.to(gated.up.dtype) * options.down_multiplier
    if t.db is not None:
        t.db.copy_(upstream * gated.up_slope)
    if t.y is not None:
        t.y.copy_(gated.opened * gated.up * options.down_multiplier)
    if t.da is not None:
        t.da.copy_(upstream * gated.up * gated.gate_slope * options.gate_multiplier)
