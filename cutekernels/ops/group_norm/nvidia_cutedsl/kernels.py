"""GroupNorm's row kernels. What a row is depends on the kernel and on the layout."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from cutekernels.core.operands import COLUMN_SUM, READ, ROW_RESULT, TABLE, WRITE, operands
from cutekernels.engines.cute.row.kernel import row_kernel
from cutekernels.engines.cute.row.plan import Operand
from cutekernels.engines.cute.row.tilings import (
    ACCUMULATING,
    ACCUMULATING_TWICE,
    ACCUMULATING_WITH_TABLES,
    ELEMENTWISE,
    POOLING,
    POOLING_PAIRS,
    REREADING,
    STREAMING,
)

if TYPE_CHECKING:
    from cutekernels.engines.cute.fragment import Fragment
    from cutekernels.engines.cute.row.row import Row
    from cutekernels.engines.cute.row.rows import Rows


class Scalars(NamedTuple):
    eps: float
    per_position: float  # 1 / the number of positions in a channel.


def _pivot(total: "Fragment", scalars: Scalars) -> "Fragment":
    """A channel's rounded mean. Its sums are taken about this, so that they survive a large mean."""
    return (total * scalars.per_position).settled()


def _normed(row: "Row", X: Operand, CENTRE: Operand, RSTD: Operand) -> "Fragment":
    return (row.load(X) - row.load(CENTRE)) * row.load(RSTD)


# A whole pass at once, where a cluster can hold a group. A row is a channel, and a pool is a group.


@row_kernel(
    operands(x=READ, weight=TABLE, bias=TABLE, y=WRITE, centre=ROW_RESULT, rstd=ROW_RESULT),
    POOLING,
    sums=2,
    backwards=True,
)
def group_forward(
    rows: "Rows",
    scalars: Scalars,
    X: Operand,
    W: Operand | None,
    B: Operand | None,
    Y: Operand,
    CENTRE: Operand,
    RSTD: Operand,
) -> None:
    for row in rows:
        x, weight, bias = row.load(X), row.load(W) if W else 1.0, row.load(B) if B else 0.0
        [pivot] = row.pool_mean(x)
        centred = row.inside(x - pivot)
        drift, squares = row.pool_mean(centred, centred * centred)
        rstd = (squares - drift * drift + scalars.eps).rsqrt()
        scale = (rstd * weight).settled()
        row.store(Y, centred * scale + (-drift * scale + bias))
        row.record(CENTRE, pivot + drift)
        row.record(RSTD, rstd)


@row_kernel(
    operands(
        x=READ, centre=TABLE, rstd=TABLE, weight=TABLE, dy=READ, dx=WRITE, lift=ROW_RESULT, overlap=ROW_RESULT
    ),
    POOLING_PAIRS,
    sums=2,
)
def group_backward(
    rows: "Rows",
    scalars: Scalars,
    X: Operand,
    CENTRE: Operand,
    RSTD: Operand,
    W: Operand | None,
    DY: Operand,
    DX: Operand,
    LIFT: Operand | None,
    OVERLAP: Operand | None,
) -> None:
    for row in rows:
        centred, dy = row.load(X) - row.load(CENTRE), row.load(DY)
        rstd, weight = row.load(RSTD), row.load(W) if W else 1.0
        lift, overlap = dy.thread_sum(), ((dy * centred).thread_sum() * rstd).settled()
        shift, slope = row.pool_mean(lift * weight, overlap * weight)
        row.store(DX, ((dy * weight).settled() - (centred * (slope * rstd) + shift)) * rstd)
        if LIFT and OVERLAP:
            for output, total in zip((LIFT, OVERLAP), row.sum(lift, overlap), strict=True):
                row.record(output, total)


# Sums over each channel of each sample: a row's if the layout is contiguous, a column's if channels-last.


@row_kernel(operands(x=READ, total=ROW_RESULT, drift=ROW_RESULT, squares=ROW_RESULT), REREADING, sums=2)
def row_moments(
    rows: "Rows", scalars: Scalars, X: Operand, TOTAL: Operand, DRIFT: Operand, SQUARES: Operand
) -> None:
    def moments(part: "Row") -> Sequence["Fragment"]:
        centred = part.inside(part.load(X) - _pivot(total, scalars))
        return centred.thread_sum(), (centred * centred).thread_sum()

    for row in rows:
        [total] = row.reduce(lambda part: [part.load(X).thread_sum()], [0.0])
        for output, result in zip(
            (TOTAL, DRIFT, SQUARES), (total, *row.reduce(moments, [0.0, 0.0])), strict=True
        ):
            row.record(output, result)


@row_kernel(operands(x=READ, total=COLUMN_SUM), ACCUMULATING)
def column_totals(rows: "Rows", scalars: Scalars, X: Operand, TOTAL: Operand) -> None:
    for row in rows:
        row.accumulate(TOTAL, row.load(X))


@row_kernel(operands(x=READ, total=TABLE, drift=COLUMN_SUM, squares=COLUMN_SUM), ACCUMULATING_WITH_TABLES)
def column_moments(
    rows: "Rows", scalars: Scalars, X: Operand, TOTAL: Operand, DRIFT: Operand, SQUARES: Operand
) -> None:
    for row in rows:
        centred = row.load(X) - _pivot(row.load(TOTAL), scalars)
        row.accumulate(DRIFT, centred)
        row.accumulate(SQUARES, centred * centred)


@row_kernel(
    operands(x=READ, centre=TABLE, rstd=TABLE, dy=READ, lift=ROW_RESULT, overlap=ROW_RESULT),
    REREADING,
    sums=2,
)
def row_overlaps(
    rows: "Rows",
    scalars: Scalars,
    X: Operand,
    CENTRE: Operand,
    RSTD: Operand,
    DY: Operand,
    LIFT: Operand,
    OVERLAP: Operand,
) -> None:
    def overlaps(part: "Row") -> Sequence["Fragment"]:
        dy = part.load(DY)
        return dy.thread_sum(), (dy * _normed(part, X, CENTRE, RSTD)).thread_sum()

    for row in rows:
        lift, overlap = row.reduce(overlaps, [0.0, 0.0])
        row.record(LIFT, lift)
        row.record(OVERLAP, overlap)


@row_kernel(
    operands(x=READ, centre=TABLE, rstd=TABLE, dy=READ, lift=COLUMN_SUM, overlap=COLUMN_SUM),
    ACCUMULATING_WITH_TABLES,
)
def column_overlaps(
    rows: "Rows",
    scalars: Scalars,
    X: Operand,
    CENTRE: Operand,
    RSTD: Operand,
    DY: Operand,
    LIFT: Operand,
    OVERLAP: Operand,
) -> None:
    for row in rows:
        dy = row.load(DY)
        row.accumulate(LIFT, dy)
        row.accumulate(OVERLAP, dy * _normed(row, X, CENTRE, RSTD))


# From channels to groups, and to the parameters. These read [N, C] sums, and take microseconds.


@row_kernel(operands(total=READ, drift=READ, squares=READ, centre=WRITE, rstd=WRITE), STREAMING, sums=2)
def group_statistics(
    rows: "Rows",
    scalars: Scalars,
    TOTAL: Operand,
    DRIFT: Operand,
    SQUARES: Operand,
    CENTRE: Operand,
    RSTD: Operand,
) -> None:
    for row in rows:
        pivot, drift = _pivot(row.load(TOTAL), scalars), row.load(DRIFT) * scalars.per_position
        [mean] = row.mean(pivot)
        gap = row.inside(pivot - mean)
        rest, squares = row.mean(
            drift + gap, gap * (drift * 2.0 + gap) + row.load(SQUARES) * scalars.per_position
        )
        row.store(CENTRE, mean + rest)
        row.store(RSTD, (squares - rest * rest + scalars.eps).rsqrt())


@row_kernel(operands(lift=READ, overlap=READ, weight=TABLE, shift=WRITE, slope=WRITE), STREAMING, sums=2)
def group_slopes(
    rows: "Rows",
    scalars: Scalars,
    LIFT: Operand,
    OVERLAP: Operand,
    W: Operand | None,
    SHIFT: Operand,
    SLOPE: Operand,
) -> None:
    for row in rows:
        sums = (row.load(SUM) * row.load(W) if W else row.load(SUM) for SUM in (LIFT, OVERLAP))
        for output, mean in zip((SHIFT, SLOPE), row.mean(*sums), strict=True):
            row.store(output, mean * -scalars.per_position)


@row_kernel(operands(lift=READ, overlap=READ, dweight=COLUMN_SUM, dbias=COLUMN_SUM), ACCUMULATING_TWICE)
def sum_samples(
    rows: "Rows", scalars: Scalars, LIFT: Operand, OVERLAP: Operand, DW: Operand | None, DB: Operand | None
) -> None:
    for row in rows:
        if DW:
            row.accumulate(DW, row.load(OVERLAP))
        if DB:
            row.accumulate(DB, row.load(LIFT))


# The results. Each table holds one value for a row if the layout is contiguous, and a row if channels-last.


@row_kernel(
    operands(x=READ, centre=TABLE, rstd=TABLE, weight=TABLE, bias=TABLE, y=WRITE), ELEMENTWISE, backwards=True
)
def normalise(
    rows: "Rows",
    scalars: Scalars,
    X: Operand,
    CENTRE: Operand,
    RSTD: Operand,
    W: Operand | None,
    B: Operand | None,
    Y: Operand,
) -> None:
    for row in rows:
        y = _normed(row, X, CENTRE, RSTD)
        if W:
            y *= row.load(W)
        row.store(Y, y + row.load(B) if B else y)


@row_kernel(
    operands(x=READ, centre=TABLE, rstd=TABLE, weight=TABLE, shift=TABLE, slope=TABLE, dy=READ, dx=WRITE),
    ELEMENTWISE,
    backwards=True,
)
def input_gradient(
    rows: "Rows",
    scalars: Scalars,
    X: Operand,
    CENTRE: Operand,
    RSTD: Operand,
    W: Operand | None,
    SHIFT: Operand,
    SLOPE: Operand,
    DY: Operand,
    DX: Operand,
) -> None:
    for row in rows:
        dnormed = (row.load(DY) * row.load(W)).settled() if W else row.load(DY)
        correction = _normed(row, X, CENTRE, RSTD) * row.load(SLOPE) + row.load(SHIFT)
        row.store(DX, (dnormed + correction) * row.load(RSTD))
