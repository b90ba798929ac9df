"""The gated activations in CuTe DSL."""

from typing import TYPE_CHECKING

from cutekernels.engines.cute.row.kernel import row_kernel
from cutekernels.engines.cute.row.plan import Operand
from cutekernels.engines.cute.row.tilings import ELEMENTWISE
from cutekernels.ops.glu.operands import GELU_CUBIC, GELU_LINEAR, Backward, Forward, GluOptions

if TYPE_CHECKING:
    from cutekernels.engines.cute.fragment import Fragment
    from cutekernels.engines.cute.row.row import Row
    from cutekernels.engines.cute.row.rows import Rows


class Gated:
    """The activation is `opened * up`. Its derivatives are `gate_slope * up` and `up_slope`."""

    def __init__(self, options: GluOptions, gate: "Fragment", up: "Fragment") -> None:
        self._options, self._given_gate, self._given_up, self._argument = options, gate, up, gate
        if options.has_constants:
            gate, up = gate.min(options.limit), up.min(options.limit).max(-options.limit) + options.up_offset
            self._argument = (gate * options.alpha).settled()
        x = self._argument
        opening, self._closing = (x * (x * x * GELU_CUBIC + GELU_LINEAR) if options.gelu else x).sigmoid()
        self._opening, self.opened, self.up = opening, opening if options.sigmoid else gate * opening, up

    @property
    def gate_slope(self) -> "Fragment":
        if self._options.sigmoid:
            return self._opening * self._closing
        x, bend = self._argument, self._argument * self._opening * self._closing
        bend = bend * (x * x * (3 * GELU_CUBIC) + GELU_LINEAR) if self._options.gelu else bend
        slope = bend + self._opening
        return self._unless_clamped(self._given_gate, slope)

    @property
    def up_slope(self) -> "Fragment":
        return self._unless_clamped(abs(self._given_up), self.opened)

    def _unless_clamped(self, value: "Fragment", slope: "Fragment") -> "Fragment":
        return (value > self._options.limit).choose(0.0, slope) if self._options.has_constants else slope


def _gated(row: "Row", options: GluOptions, A: Operand, B: Operand) -> Gated:
    return Gated(options, row.load(A) if options.gelu else row.load(A) * options.gate_multiplier, row.load(B))


@row_kernel(Forward, ELEMENTWISE)
def forward(rows: "Rows", options: GluOptions, t: Forward[Operand]) -> None:
    for row in rows:
        gated = _gated(row, options, t.a, t.b)
        row.store(t.y, gated.opened * (gated.up * options.down_multiplier))


@row_kernel(Backward, ELEMENTWISE)
def backward(rows: "Rows", options: GluOptions, t: Backward[Operand]) -> None:
    for row in rows:
        gated, dy = _gated(row, options, t.a, t.b), row.load(t.dy) * options.down_multiplier
        if t.db:
            row.store(t.db, dy * gated.up_slope)
        if t.y:
            row.store(t.y, gated.opened * (gated.up * options.down_multiplier))
        if t.da:
            row.store(t.da, dy * gated.up * (gated.gate_slope * options.gate_multiplier))
