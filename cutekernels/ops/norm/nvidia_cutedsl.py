"""The norms in CuTe DSL. An absent operand is None, so each `if` here is settled at compile time."""

from typing import TYPE_CHECKING, Any

from cutekernels.engines.cute.row.kernel import row_kernel
from cutekernels.engines.cute.row.plan import Operand
from cutekernels.engines.cute.row.tilings import ACCUMULATING, ACCUMULATING_TWICE, STREAMING, STREAMING_TWICE
from cutekernels.ops.norm.operands import (
    LAYER_BACKWARD,
    LAYER_FORWARD,
    RMS_BACKWARD,
    RMS_FORWARD,
    LayerOptions,
    RmsOptions,
)

if TYPE_CHECKING:
    from cutekernels.engines.cute.fragment import Fragment
    from cutekernels.engines.cute.row.row import Row
    from cutekernels.engines.cute.row.rows import Rows


def rms_normed(row: "Row", x: "Fragment", eps: float) -> "Fragment":
    [squares] = row.sum(x * x)
    return x * (squares * (1 / row.width) + eps).rsqrt()


def rms_gradient(
    row: "Row", options: Any, X: Operand, dy: "Fragment", scale: "Fragment | None", DW: Operand | None
) -> "Fragment":
    """The gradient of X. The row's term of DW comes first, which frees `dy`'s registers."""
    x, dnormed = row.load(X), dy * scale if scale else dy
    squares, overlap = row.sum(x * x, x * dnormed)
    rstd = (squares * (1 / row.width) + options.eps).rsqrt()
    normed = x * rstd
    if DW:
        row.accumulate(DW, dy * (normed.rounded(X.dtype) if options.round_first else normed))
    if row.width == 1:
        return dnormed * (rstd * options.eps * rstd) * rstd
    return (dnormed + normed * (overlap * rstd * (-1 / row.width))) * rstd


@row_kernel(RMS_FORWARD, STREAMING, sums=1, backwards=True)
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
        y = rms_normed(row, x, options.eps)
        if options.round_first:
            y = y.rounded((S or X).dtype)
        row.store(Y, y * (rows.parameter(W) + options.offset) if W else y)


@row_kernel(RMS_BACKWARD, ACCUMULATING, sums=2)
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
        dx = rms_gradient(row, options, X, row.load(DY), scale, DW)
        if DS:
            dx += row.load(DS)
        for output in filter(None, (DX, DR)):
            row.store(output, dx)


# A large mean is rounded at a coarse place. `drift`, the mean of what is left, recovers the rest of it.


@row_kernel(LAYER_FORWARD, STREAMING_TWICE, sums=2, backwards=True)
def layer_forward(
    rows: "Rows", options: LayerOptions, X: Operand, W: Operand | None, B: Operand | None, Y: Operand
) -> None:
    for row in rows:
        x = row.load(X)
        centred = row.inside(x - row.mean(x)[0])
        drift, squares = row.mean(centred, centred * centred)
        rstd = (squares - drift * drift + options.eps).rsqrt()
        y = centred * rstd - drift * rstd
        if W:
            y *= rows.parameter(W)
        row.store(Y, y + rows.parameter(B) if B else y)


@row_kernel(LAYER_BACKWARD, ACCUMULATING_TWICE, sums=3)
def layer_backward(
    rows: "Rows",
    options: LayerOptions,
    X: Operand,
    W: Operand | None,
    B: Operand | None,
    DY: Operand,
    DX: Operand | None,
    DW: Operand | None,
    DB: Operand | None,
) -> None:
    weight = rows.parameter(W) if W else None
    for row in rows:
        x, dy = row.load(X), row.load(DY)
        dnormed = dy * weight if weight else dy
        mean, lift = row.mean(x, dnormed)
        centred = row.inside(x - mean)
        drift, squares, overlap = row.mean(centred, centred * centred, centred * dnormed)
        rstd = (squares - drift * drift + options.eps).rsqrt()
        normed = centred * rstd - drift * rstd
        if DW:
            row.accumulate(DW, dy * normed)
        if DB:
            row.accumulate(DB, dy)
        if DX:
            dx = (dnormed + (normed * ((drift * lift - overlap) * rstd) - lift)) * rstd
            # A row of one has no gradient, but the fused subtraction would leave a rounding error.
            row.store(DX, dx * 0.0 if rows.width == 1 else dx)
