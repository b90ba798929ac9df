"""The gated activations in CuTe DSL."""

from typing import TYPE_CHECKING

from cutekernels.engines.cute.row.kernel import row_kernel
from cutekernels.engines.cute.row.plan import Operand
from cutekernels.engines.cute.row.tilings import ELEMENTWISE
from cutekernels.ops.glu.operands import BACKWARD, FORWARD, GELU_CUBIC, GELU_LINEAR, GluOptions

if TYPE_CHECKING:
    from cutekernels.engines.cute.fragment import Fragment
    from cutekernels.engines.cute.row.rows import Rows


def _gate(options: GluOptions, a: "Fragment") -> tuple["Fragment", ...]:
    """The gate, its sigmoid and the complement of that."""
    if options.gelu:
        return a, *(a * (a * a * GELU_CUBIC + GELU_LINEAR)).sigmoid()
    gate = a * options.gate_multiplier
    return gate, *gate.sigmoid()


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
            bend = activation * closing
            if options.gelu:
                bend *= gate * gate * (3 * GELU_CUBIC) + GELU_LINEAR
            row.store(DA, dy * row.load(B) * ((bend + opening) * options.gate_multiplier))
