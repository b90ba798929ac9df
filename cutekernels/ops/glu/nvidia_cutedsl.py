"""The gated activations in CuTe DSL."""

from typing import TYPE_CHECKING

from cutekernels.engines.cute.row.kernel import row_kernel
from cutekernels.engines.cute.row.plan import Operand
from cutekernels.engines.cute.row.tilings import ELEMENTWISE
from cutekernels.ops.glu.operands import BACKWARD, FORWARD, GELU_CUBIC, GELU_LINEAR, GluOptions

if TYPE_CHECKING:
    from cutekernels.engines.cute.fragment import Fragment
    from cutekernels.engines.cute.row.rows import Rows


def gate_of(options: GluOptions, gate: "Fragment") -> tuple["Fragment", "Fragment"]:
    """The sigmoid that multiplies the gate, and the complement of that."""
    return (gate * (gate * gate * GELU_CUBIC + GELU_LINEAR) if options.gelu else gate).sigmoid()


def slope_of(options: GluOptions, gate: "Fragment", opening: "Fragment", closing: "Fragment") -> "Fragment":
    """The derivative of `gate * opening`."""
    bend = gate * opening * closing
    return (bend * (gate * gate * (3 * GELU_CUBIC) + GELU_LINEAR) if options.gelu else bend) + opening


def _gate(options: GluOptions, a: "Fragment") -> tuple["Fragment", ...]:
    gate = a if options.gelu else a * options.gate_multiplier
    return gate, *gate_of(options, gate)


@row_kernel(FORWARD, ELEMENTWISE)
def forward(rows: "Rows", options: GluOptions, A: Operand, B: Operand, Y: Operand) -> None:
    for row in rows:
        gate, opening, _ = _gate(options, row.load(A))
        row.store(Y, gate * opening * (row.load(B) * options.down_multiplier))


@row_kernel(BACKWARD, ELEMENTWISE)
def backward(
    rows: "Rows",
    options: GluOptions,
    A: Operand,
    B: Operand,
    DY: Operand,
    DA: Operand | None,
    DB: Operand | None,
    Y: Operand | None,
) -> None:
    for row in rows:
        gate, opening, closing = _gate(options, row.load(A))
        activation, dy = gate * opening, row.load(DY) * options.down_multiplier
        if DB:
            row.store(DB, dy * activation)
        if Y:
            row.store(Y, activation * (row.load(B) * options.down_multiplier))
        if DA:
            slope = slope_of(options, gate, opening, closing)
            row.store(DA, dy * row.load(B) * (slope * options.gate_multiplier))
