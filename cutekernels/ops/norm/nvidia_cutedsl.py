"""The norms in CuTe DSL. An absent operand is None, so each `if` here is settled at compile time."""

from typing import TYPE_CHECKING

from cutekernels.ops._cute.backend import row_kernel
from cutekernels.ops._cute.plan import Operand
from cutekernels.ops._plan import accumulating, streaming
from cutekernels.ops.norm.operands import RMS_BACKWARD, RMS_FORWARD, RmsOptions

if TYPE_CHECKING:
    from cutekernels.ops._cute.rows import Rows


@row_kernel(RMS_FORWARD, streaming)
def rms_forward(
    rows: "Rows",
    options: RmsOptions,
    X: Operand,
    R: Operand | None,
    W: Operand | None,
    Y: Operand,
    S: Operand,
) -> None:
    for row in rows:
        x = row.load(X)
        if R:
            x = (x + row.load(R)).rounded(S.dtype)
            row.store(S, x)
        [squares] = row.sum(x * x)
        y = x * (squares * (1 / rows.width) + options.eps).rsqrt()
        if options.round_first:
            y = y.rounded((S or X).dtype)
        row.store(Y, y * (rows.parameter(W) + options.offset) if W else y)


@row_kernel(RMS_BACKWARD, accumulating)
def rms_backward(
    rows: "Rows",
    options: RmsOptions,
    X: Operand,
    W: Operand | None,
    DY: Operand,
    DS: Operand | None,
    DX: Operand | None,
    DR: Operand | None,
    DW: Operand | None,
) -> None:
    scale = rows.parameter(W) + options.offset if W else None
    for row in rows:
        x, dy = row.load(X), row.load(DY)
        dnormed = dy * scale if scale else dy
        squares, overlap = row.sum(x * x, x * dnormed)
        rstd = (squares * (1 / rows.width) + options.eps).rsqrt()
        normed = x * rstd
        if DW:
            row.accumulate(DW, dy * (normed.rounded(X.dtype) if options.round_first else normed))
        if rows.width == 1:
            dx = dnormed * (rstd * options.eps * rstd) * rstd
        else:
            dx = (dnormed + normed * (overlap * rstd * (-1 / rows.width))) * rstd
        if DS:
            dx += row.load(DS)
        for output in filter(None, (DX, DR)):
            row.store(output, dx)
