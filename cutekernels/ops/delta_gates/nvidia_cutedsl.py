"""The delta rule's gates in CuTe DSL."""

from typing import TYPE_CHECKING

from cutekernels.engines.cute.row.kernel import row_kernel
from cutekernels.engines.cute.row.plan import Operand
from cutekernels.engines.cute.row.tilings import ACCUMULATING_NARROW, NARROW
from cutekernels.ops.delta_gates.operands import Backward, Forward

if TYPE_CHECKING:
    from cutekernels.engines.cute.fragment import Fragment
    from cutekernels.engines.cute.row.rows import Rows


def _softplus(x: "Fragment") -> "Fragment":
    """What rounding drops from `1 + small` is added back, since for a very negative `x` it is everything."""
    small = (-abs(x)).exact_exp()
    total = small + 1.0
    return x.max(0.0) + (total.log() + (small - (total - 1.0)) * total.reciprocal())


def _sigmoid(x: "Fragment") -> tuple["Fragment", "Fragment"]:
    """Its value and its slope. `Fragment.sigmoid` is faster, but loses a bit for each doubling of `x`."""
    small = (-abs(x)).exact_exp()
    upper = (small + 1.0).reciprocal()
    lower = small * upper
    return (x > 0.0).choose(upper, lower), upper * lower


@row_kernel(Forward, NARROW)
def forward(rows: "Rows", options: object, t: Forward[Operand]) -> None:
    rate, bias = -rows.parameter(t.a_log).exact_exp(), rows.parameter(t.dt_bias)
    for row in rows:
        row.store(t.log_decay, rate * _softplus(row.load(t.a) + bias))
        row.store(t.beta, _sigmoid(row.load(t.b))[0])


@row_kernel(Backward, ACCUMULATING_NARROW)
def backward(rows: "Rows", options: object, t: Backward[Operand]) -> None:
    rate, bias = -rows.parameter(t.a_log).exact_exp(), rows.parameter(t.dt_bias)
    for row in rows:
        if t.db:
            row.store(t.db, row.load(t.dbeta) * _sigmoid(row.load(t.b))[1])
        if t.dlog_decay:
            argument, dsoftplus = row.load(t.a) + bias, row.load(t.dlog_decay) * rate
            da = dsoftplus * _sigmoid(argument)[0]
            if t.da:
                row.store(t.da, da)
            if t.da_log:
                row.accumulate(t.da_log, dsoftplus * _softplus(argument))
            if t.ddt_bias:
                row.accumulate(t.ddt_bias, da)
