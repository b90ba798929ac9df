"""One program for each block of each tile of rows."""

from typing import Any

import triton
import triton.language as tl

from cutekernels.engines.triton.kernel import Grid
from cutekernels.engines.triton.rows import load, locate_block, row_kernel, store
from cutekernels.ops.glu.operands import GELU_CUBIC, GELU_LINEAR

_LINEAR, _CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)


def forward(grid: Grid, **tensors: Any) -> None:
    grid.launch(_forward, (grid.tiles * grid.blocks,), **tensors)


def backward(grid: Grid, **tensors: Any) -> None:
    grid.launch(_backward, (grid.tiles * grid.blocks,), **tensors)


@triton.jit
def _z(gate: tl.tensor, gelu: tl.constexpr) -> tl.tensor:
    return gate * (gate * gate * _CUBIC + _LINEAR) if gelu else gate


@row_kernel
def _forward(
    a: tl.tensor, b: tl.tensor, y: tl.tensor,
    a_stride: tl.int64, b_stride: tl.int64, y_stride: tl.int64, count: tl.int64,
    gate_multiplier: tl.float32, down_multiplier: tl.float32, gelu: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    row, columns, wanted = locate_block(count, WIDTH, BLOCK, ROWS)
    gate = load(a, row * UNIT * a_stride, columns, wanted) * gate_multiplier
    result = (
        gate * tl.sigmoid(_z(gate, gelu)) * load(b, row * UNIT * b_stride, columns, wanted) * down_multiplier
    )
    store(y, row * UNIT * y_stride, columns, result, wanted)


@row_kernel
def _backward(
    a: tl.tensor, b: tl.tensor, dy: tl.tensor, da: tl.tensor, db: tl.tensor, y: tl.tensor,
    a_stride: tl.int64, b_stride: tl.int64, dy_stride: tl.int64, da_stride: tl.int64, db_stride: tl.int64,
    y_stride: tl.int64, count: tl.int64,
    gate_multiplier: tl.float32, down_multiplier: tl.float32, gelu: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    row, columns, wanted = locate_block(count, WIDTH, BLOCK, ROWS)
    row *= UNIT
    gate = load(a, row * a_stride, columns, wanted) * gate_multiplier
    upstream = load(dy, row * dy_stride, columns, wanted) * down_multiplier
    opening = tl.sigmoid(_z(gate, gelu))
    if da is not None:
        bend = gate * opening * tl.sigmoid(-_z(gate, gelu))
        if gelu:
            bend *= gate * gate * (3 * _CUBIC) + _LINEAR
        result = upstream * load(b, row * b_stride, columns, wanted) * (opening + bend) * gate_multiplier
        store(da, row * da_stride, columns, result, wanted)
    if db is not None:
        store(db, row * db_stride, columns, upstream * gate * opening, wanted)
    if y is not None:
        result = gate * opening * load(b, row * b_stride, columns, wanted) * down_multiplier
        store(y, row * y_stride, columns, result, wanted)
