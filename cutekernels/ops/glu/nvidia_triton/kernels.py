"""One program for each block of each tile of rows."""

import triton
import triton.language as tl

from cutekernels.engines.triton.rows import by_blocks, load, locate_block, store
from cutekernels.ops.glu.operands import GELU_CUBIC, GELU_LINEAR

_LINEAR, _CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, constants: tl.tuple, gelu: tl.constexpr, has_constants: tl.constexpr,
    sigmoid: tl.constexpr = False,
) -> tuple:  # fmt: skip
    """`opened`, `up`, `gate_slope` and `up_slope`, as in the reference. The compiler drops any unused."""
    alpha, limit, up_offset = constants
    x = gate
    if has_constants:
        gate_is_clamped, up_is_clamped = gate > limit, tl.abs(up) > limit
        gate = tl.where(gate_is_clamped, limit, gate)
        up = tl.where(up_is_clamped, tl.where(up > 0, limit, -limit), up) + up_offset
        x = gate * alpha
    z = x * (x * x * _CUBIC + _LINEAR) if gelu else x
    opening = tl.sigmoid(z)
    bend = x * opening * tl.sigmoid(-z)
    if gelu:
        bend *= x * x * (3 * _CUBIC) + _LINEAR
    opened = opening if sigmoid else gate * opening
    gate_slope, up_slope = opening * tl.sigmoid(-z) if sigmoid else opening + bend, opened
    if has_constants:
        gate_slope = tl.where(gate_is_clamped, 0.0, gate_slope)
        up_slope = tl.where(up_is_clamped, 0.0, opened)
    return opened, up, gate_slope, up_slope


@triton.jit
def activation(gate: tl.tensor, sigmoid: tl.constexpr = False) -> tuple:
    """The value and the slope of SiLU, or of the sigmoid."""
    opened, _, slope, _ = gated(gate, gate, (1.0, 0.0, 0.0), False, False, sigmoid)
    return opened, slope


@by_blocks
def forward(
    a: tl.tensor, b: tl.tensor, y: tl.tensor,
    a_stride: tl.int64, b_stride: tl.int64, y_stride: tl.int64, count: tl.int64,
    gate_multiplier: tl.float32, down_multiplier: tl.float32, gelu: tl.constexpr, sigmoid: tl.constexpr,
    has_constants: tl.constexpr, alpha: tl.float32, limit: tl.float32, up_offset: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    row, columns, wanted = locate_block(count, WIDTH, BLOCK, ROWS)
    row *= UNIT
    gate = load(a, row * a_stride, columns, wanted) * gate_multiplier
    up = load(b, row * b_stride, columns, wanted)
    opened, up, _, _ = gated(gate, up, (alpha, limit, up_offset), gelu, has_constants, sigmoid)
    store(y, row * y_stride, columns, opened * up * down_multiplier, wanted)


@by_blocks
def backward(
    a: tl.tensor, b: tl.tensor, dy: tl.tensor, da: tl.tensor, db: tl.tensor, y: tl.tensor,
    a_stride: tl.int64, b_stride: tl.int64, dy_stride: tl.int64, da_stride: tl.int64, db_stride: tl.int64,
    y_stride: tl.int64, count: tl.int64,
    gate_multiplier: tl.float32, down_multiplier: tl.float32, gelu: tl.constexpr, sigmoid: tl.constexpr,
    has_constants: tl.constexpr, alpha: tl.float32, limit: tl.float32, up_offset: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    row, columns, wanted = locate_block(count, WIDTH, BLOCK, ROWS)
    row *= UNIT
    gate = load(a, row * a_stride, columns, wanted) * gate_multiplier
    up = load(b, row * b_stride, columns, wanted)
    opened, up, gate_slope, up_slope = gated(
        gate, up, (alpha, limit, up_offset), gelu, has_constants, sigmoid
    )
    upstream = load(dy, row * dy_stride, columns, wanted) * down_multiplier
    if da is not None:
        store(da, row * da_stride, columns, upstream * up * gate_slope * gate_multiplier, wanted)
    if db is not None:
        store(db, row * db_stride, columns, upstream * up_slope, wanted)
    if y is not None:
        store(y, row * y_stride, columns, opened * up * down_multiplier, wanted)
