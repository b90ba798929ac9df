"""The inputs may be views, and the results are dense. A row wider than one block is read twice or more."""

import triton.language as tl
from torch import Tensor

from cutekernels.engines.triton.kernel import Grid
from cutekernels.engines.triton.rows import (
    add_partials,
    by_tiles,
    load,
    locate,
    new_partials,
    row_kernel,
    split_index,
    start_of,
    store,
    sum_columns,
)
from cutekernels.ops.gated_norm.operands import Backward
from cutekernels.ops.glu.nvidia_triton.kernels import activation


def backward(grid: Grid, t: Backward[Tensor]) -> None:
    programs = grid.tiles if t.dweight is None else grid.residents
    partials = new_partials(programs, t.dweight)
    grid.launch(_backward, (programs, grid.blocks), partials=partials)
    add_partials(grid, partials, t.dweight)


@by_tiles
def forward(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, y: tl.tensor,
    x_outer_stride: tl.int64, x_middle_stride: tl.int64, x_stride: tl.int64,
    gate_outer_stride: tl.int64, gate_middle_stride: tl.int64, gate_stride: tl.int64,
    count: tl.int64, middle_count: tl.int64, inner_count: tl.int64, eps: tl.float32, sigmoid: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    row, present, _ = locate(tl.program_id(0), count, None, ROWS)
    index = split_index(row, middle_count, inner_count, UNIT)
    x_start = start_of(index, x_outer_stride, x_middle_stride, x_stride)
    gate_start = start_of(index, gate_outer_stride, gate_middle_stride, gate_stride)
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        values = load(x, x_start, columns, present & (columns < WIDTH))
        squares += values * values
    rstd = tl.rsqrt(sum_columns(squares) / WIDTH + eps)

    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        wanted = present & (columns < WIDTH)
        up = load(x, x_start, columns, wanted) * rstd * load(weight, 0, columns, columns < WIDTH)
        opened = activation(load(gate, gate_start, columns, wanted), sigmoid)[0]
        store(y, row * WIDTH, columns, opened * up, wanted)


@row_kernel
def _backward(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, dy: tl.tensor,
    dx: tl.tensor, dgate: tl.tensor, partials: tl.tensor,
    x_outer_stride: tl.int64, x_middle_stride: tl.int64, x_stride: tl.int64,
    gate_outer_stride: tl.int64, gate_middle_stride: tl.int64, gate_stride: tl.int64,
    dy_outer_stride: tl.int64, dy_middle_stride: tl.int64, dy_stride: tl.int64,
    count: tl.int64, middle_count: tl.int64, inner_count: tl.int64, eps: tl.float32, sigmoid: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    scale = load(weight, 0, columns, columns < WIDTH)
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        row, present, _ = locate(tl.cast(tile, tl.int64), count, None, ROWS)
        index, wanted = split_index(row, middle_count, inner_count, UNIT), present & (columns < WIDTH)
        x_start = start_of(index, x_outer_stride, x_middle_stride, x_stride)
        gate_start = start_of(index, gate_outer_stride, gate_middle_stride, gate_stride)
        dy_start = start_of(index, dy_outer_stride, dy_middle_stride, dy_stride)
        values, upstream = load(x, x_start, columns, wanted), load(dy, dy_start, columns, wanted)
        opened, slope = activation(load(gate, gate_start, columns, wanted), sigmoid)
        dnormed = upstream * opened * scale
        if WIDTH <= BLOCK:
            squares, overlap = values * values, values * dnormed
        else:
            squares, overlap = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
            for first in range(0, WIDTH, BLOCK):
                summed = first + tl.arange(0, BLOCK)[None, :]
                inside = present & (summed < WIDTH)
                part, dpart = load(x, x_start, summed, inside), load(dy, dy_start, summed, inside)
                dpart *= activation(load(gate, gate_start, summed, inside), sigmoid)[0]
                squares += part * part
                overlap += part * (dpart * load(weight, 0, summed, summed < WIDTH))
        rstd = tl.where(present, tl.rsqrt(sum_columns(squares) / WIDTH + eps), 0.0)
        normed = values * rstd
        dweight += upstream * opened * normed
        if dgate is not None:
            store(dgate, row * WIDTH, columns, upstream * (normed * scale) * slope, wanted)
        if dx is not None:
            if WIDTH == 1:
                result = dnormed * (rstd * eps * rstd) * rstd
            else:
                result = tl.fma(normed, sum_columns(overlap) * rstd / -WIDTH, dnormed) * rstd
            store(dx, row * WIDTH, columns, result, wanted)
    if partials is not None:
        total = tl.sum(dweight, 0, keep_dims=True)
        store(partials, tl.program_id(0).to(tl.int64) * WIDTH, columns, total, columns < WIDTH)
