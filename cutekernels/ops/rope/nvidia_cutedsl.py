"""The ops on queries and keys in CuTe DSL. One launch serves both, and a warp holds whole heads."""

from typing import TYPE_CHECKING

from cutekernels.engines.cute.row.kernel import row_kernel
from cutekernels.engines.cute.row.plan import Operand
from cutekernels.engines.cute.row.tilings import ACCUMULATING_HEADS, HEADS
from cutekernels.ops.norm.nvidia_cutedsl import rms_gradient, rms_normed
from cutekernels.ops.rope import operands
from cutekernels.ops.rope.operands import QkNormOptions, RopeOptions, for_q_and_k

if TYPE_CHECKING:
    from cutekernels.engines.cute.fragment import Fragment
    from cutekernels.engines.cute.row.row import Row
    from cutekernels.engines.cute.row.rows import Rows


def _turned(row: "Row", x: "Fragment", width: int, interleaved: bool) -> "Fragment":
    """Each pair (a, b) in the first `width` columns as (-b, a)."""
    if interleaved:
        return x.turned_pairs()
    return row.before(width // 2, -row.shifted(x, width // 2), row.shifted(x, -width // 2))


def _rotated(row: "Row", x: "Fragment", COS: Operand, SIN: Operand, interleaved: bool = False) -> "Fragment":
    result = x * row.load(COS) + _turned(row, x, COS.width, interleaved) * row.load(SIN)
    return result if COS.width == row.width else row.before(COS.width, result, x)


def _rotated_back(
    row: "Row", dy: "Fragment", COS: Operand, SIN: Operand, interleaved: bool = False
) -> "Fragment":
    result = dy * row.load(COS) - _turned(row, dy * row.load(SIN), COS.width, interleaved)
    return row.before(COS.width, result, dy)


@row_kernel(operands.ROTATE, HEADS)
def rotate(rows: "Rows", options: RopeOptions, X: Operand, COS: Operand, SIN: Operand, Y: Operand) -> None:
    for row in rows:
        row.store(Y, _rotated(row, row.load(X), COS, SIN, options.interleaved))


@row_kernel(operands.ROTATE_BACK, HEADS)
def rotate_back(
    rows: "Rows", options: RopeOptions, DY: Operand, COS: Operand, SIN: Operand, DX: Operand
) -> None:
    for row in rows:
        row.store(DX, _rotated_back(row, row.load(DY), COS, SIN, options.interleaved))


@row_kernel(operands.NORM_HEADS, HEADS, sums=1)
def norm_heads(
    rows: "Rows",
    options: QkNormOptions,
    X: Operand,
    W: Operand | None,
    COS: Operand | None,
    SIN: Operand,
    Y: Operand,
) -> None:
    for row in rows:
        y = rms_normed(row, row.load(X), options.eps)
        if options.round_first:
            y = y.rounded(X.dtype)
        if W:
            y *= rows.parameter(W) + options.offset
        row.store(Y, _rotated(row, y, COS, SIN) if COS else y)


@row_kernel(operands.NORM_HEADS_BACK, ACCUMULATING_HEADS, sums=2)
def norm_heads_back(
    rows: "Rows",
    options: QkNormOptions,
    X: Operand,
    W: Operand | None,
    COS: Operand | None,
    SIN: Operand,
    DY: Operand,
    DX: Operand | None,
    DW: Operand | None,
) -> None:
    scale = rows.parameter(W) + options.offset if W else None
    for row in rows:
        dy = _rotated_back(row, row.load(DY), COS, SIN) if COS else row.load(DY)
        dx = rms_gradient(row, options, X, dy, scale, DW)
        if DX:
            row.store(DX, dx)


rope_forward = for_q_and_k(rotate, operands.ROPE_FORWARD, one_launch=True)
rope_backward = for_q_and_k(rotate_back, operands.ROPE_BACKWARD, one_launch=True)
qk_norm_forward = for_q_and_k(norm_heads, operands.QK_NORM_FORWARD, one_launch=True)
qk_norm_backward = for_q_and_k(norm_heads_back, operands.QK_NORM_BACKWARD, one_launch=True)
