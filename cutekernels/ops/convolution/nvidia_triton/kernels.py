"""A row is a token. All tokens lie in one line, in which each row of a batch is a sample."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cutekernels.engines.triton.kernel import Grid
from cutekernels.engines.triton.rows import (
    add_partials,
    load,
    locate,
    locate_block,
    new_partials,
    row_kernel,
    store,
)
from cutekernels.ops.convolution.operands import Backward, Forward


def forward(grid: Grid, t: Forward[Tensor]) -> None:
    grid.launch(_forward, (grid.tiles * grid.blocks,), **_settings(grid, t, t.x))


def backward(grid: Grid, t: Backward[Tensor]) -> None:
    settings = _settings(grid, t, t.dy)
    if t.dx is not None:
        grid.launch(_input_gradient, (grid.tiles * grid.blocks,), **settings)
    if t.dweight is not None or t.dbias is not None:
        weights, biases = new_partials(grid.residents, t.dweight), new_partials(grid.residents, t.dbias)
        grid.launch(_partial_sums, (grid.blocks, grid.residents), weights=weights, biases=biases, **settings)
        add_partials(grid, weights, t.dweight)
        add_partials(grid, biases, t.dbias)


def _settings(grid: Grid, t: Forward[Tensor] | Backward[Tensor], rows: Tensor) -> dict[str, object]:
    """`spacing_count` is the number of boundaries; or without any, the tokens in each sample.

    `taps` has a row for each tap, which loads in vectors as a token's does.
    """
    taps = t.weight.view(rows.shape[2], -1).T.clone(memory_format=torch.contiguous_format)
    spacing = rows.shape[1] if t.cu_seqlens is None else len(t.cu_seqlens)
    return {"taps": taps, "spacing_count": spacing, "TAPS": len(taps), "SILU": grid.arguments["silu"]}


@triton.jit
def _neighbours(row: tl.tensor, count: tl.tensor, cu_seqlens: tl.tensor, spacing: tl.tensor) -> tuple:
    """How many tokens of its sample precede each row, and how many follow. All of those exist."""
    if cu_seqlens is None:
        start = row - row % spacing
        end = start + spacing
    else:
        start, end, passed = row * 0, row * 0 + count, row * 0
        span = spacing.to(tl.int64)
        while span > 0:  # A bisection, which ends having tried the boundaries on both sides.
            tried = passed + (span + 1) // 2
            boundary = tl.load(cu_seqlens + tried - 1).to(tl.int64)
            is_passed = boundary <= row
            start = tl.where(is_passed, tl.maximum(boundary, 0), start)
            end = tl.where(is_passed, end, tl.minimum(boundary, count))
            passed = tl.where(is_passed, tried, passed)
            span = span // 2
    return row - start, end - 1 - row


@triton.jit
def _before_activation(
    x: tl.tensor, taps: tl.tensor, bias: tl.tensor, stride: tl.tensor,
    row: tl.tensor, before: tl.tensor, columns: tl.tensor, wanted: tl.tensor,
    TAPS: tl.constexpr, WIDTH: tl.constexpr, UNIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The parameters are loaded for every row. One row alone would be spread through shared memory."""
    total = tl.zeros(wanted.shape, tl.float32)
    if bias is not None:
        total += load(bias, 0, columns, wanted)
    for lag in tl.static_range(TAPS):
        earlier = load(x, (row - lag) * UNIT * stride, columns, wanted & (before >= lag))
        total = tl.fma(earlier, load(taps, (TAPS - 1 - lag) * WIDTH, columns, wanted), total)
    return total


@triton.jit
def _silu_slope(z: tl.tensor) -> tl.tensor:
    return tl.sigmoid(z) * (1 + z * tl.sigmoid(-z))


@row_kernel
def _forward(
    x: tl.tensor, taps: tl.tensor, bias: tl.tensor, cu_seqlens: tl.tensor, y: tl.tensor,
    x_stride: tl.int64, y_stride: tl.int64, count: tl.int64, spacing_count: tl.int64,
    TAPS: tl.constexpr, SILU: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    row, columns, wanted = locate_block(count, WIDTH, BLOCK, ROWS)
    before, _ = _neighbours(row, count, cu_seqlens, spacing_count)
    z = _before_activation(x, taps, bias, x_stride, row, before, columns, wanted, TAPS, WIDTH, UNIT)
    store(y, row * UNIT * y_stride, columns, z * tl.sigmoid(z) if SILU else z, wanted)


@row_kernel
def _input_gradient(
    dy: tl.tensor, x: tl.tensor, taps: tl.tensor, bias: tl.tensor, cu_seqlens: tl.tensor, dx: tl.tensor,
    dy_stride: tl.int64, x_stride: tl.int64, dx_stride: tl.int64, count: tl.int64, spacing_count: tl.int64,
    TAPS: tl.constexpr, SILU: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    row, columns, wanted = locate_block(count, WIDTH, BLOCK, ROWS)
    before, after = _neighbours(row, count, cu_seqlens, spacing_count)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for lag in range(TAPS):
        later, counts = row + lag, wanted & (after >= lag)
        dz = load(dy, later * UNIT * dy_stride, columns, counts)
        if SILU:
            dz *= _silu_slope(
                _before_activation(
                    x, taps, bias, x_stride, later, before + lag, columns, counts, TAPS, WIDTH, UNIT
                )
            )
        total = tl.fma(dz, load(taps, (TAPS - 1 - lag) * WIDTH, columns, wanted), total)
    store(dx, row * UNIT * dx_stride, columns, total, wanted)


@row_kernel
def _partial_sums(
    dy: tl.tensor, x: tl.tensor, taps: tl.tensor, bias: tl.tensor, cu_seqlens: tl.tensor,
    weights: tl.tensor, biases: tl.tensor,
    dy_stride: tl.int64, x_stride: tl.int64, count: tl.int64, spacing_count: tl.int64,
    TAPS: tl.constexpr, SILU: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    dbias = tl.zeros((ROWS, BLOCK), tl.float32)
    dtaps = []
    for _ in tl.static_range(TAPS):
        dtaps += [dbias]
    for tile in range(tl.program_id(1), tl.cdiv(count, ROWS), tl.num_programs(1)):
        row = locate(tl.full((), 0, tl.int64) + tile, count, None, ROWS)[0]
        before = _neighbours(row, count, cu_seqlens, spacing_count)[0]
        wanted = (row < count) & (columns < WIDTH)
        dz = load(dy, row * UNIT * dy_stride, columns, wanted)
        if SILU:
            z = _before_activation(x, taps, bias, x_stride, row, before, columns, wanted, TAPS, WIDTH, UNIT)
            dz *= _silu_slope(z)
        dbias += dz
        if weights is not None:
            sums = []
            for lag in tl.static_range(TAPS):
                earlier = load(x, (row - lag) * UNIT * x_stride, columns, wanted & (before >= lag))
                sums += [dtaps[lag] + dz * earlier]
            dtaps = sums
    channels = tl.program_id(1).to(tl.int64) * WIDTH + columns
    if weights is not None:
        for lag in tl.static_range(TAPS):
            total = tl.sum(dtaps[lag], 0, keep_dims=True)
            store(weights, TAPS - 1 - lag, channels * TAPS, total, columns < WIDTH)
    if biases is not None:
        store(biases, 0, channels, tl.sum(dbias, 0, keep_dims=True), columns < WIDTH)
