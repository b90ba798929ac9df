"""Going forward, a program for each block of each tile. Going back, programs that also sum their columns."""

import triton
import triton.language as tl
from torch import Tensor

from cutekernels.engines.triton.functions import exact_exp, log1p
from cutekernels.engines.triton.kernel import Grid
from cutekernels.engines.triton.rows import (
    add_partials,
    by_blocks,
    load,
    locate,
    locate_block,
    new_partials,
    row_kernel,
    store,
)
from cutekernels.ops.delta_gates.operands import Backward


def backward(grid: Grid, t: Backward[Tensor]) -> None:
    log_partials, bias_partials = (new_partials(grid.residents, each) for each in (t.da_log, t.ddt_bias))
    grid.launch(
        _backward, (grid.blocks, grid.residents), log_partials=log_partials, bias_partials=bias_partials
    )
    add_partials(grid, log_partials, t.da_log)
    add_partials(grid, bias_partials, t.ddt_bias)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + log1p(exact_exp(-tl.abs(x)))


@triton.jit
def _sigmoid(x: tl.tensor) -> tuple:
    """Its value and its slope. `tl.sigmoid` is faster, but loses a bit for each doubling of `x`."""
    small = exact_exp(-tl.abs(x))
    upper = 1 / (small + 1)
    lower = small * upper
    return tl.where(x > 0, upper, lower), upper * lower


@by_blocks
def forward(
    a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, log_decay: tl.tensor, beta: tl.tensor,
    a_stride: tl.int64, b_stride: tl.int64, log_decay_stride: tl.int64, beta_stride: tl.int64,
    count: tl.int64,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    row, columns, wanted = locate_block(count, WIDTH, BLOCK, ROWS)
    row *= UNIT
    rate = -exact_exp(load(a_log, 0, columns, columns < WIDTH))
    argument = load(a, row * a_stride, columns, wanted) + load(dt_bias, 0, columns, columns < WIDTH)
    store(log_decay, row * log_decay_stride, columns, rate * _softplus(argument), wanted)
    store(beta, row * beta_stride, columns, _sigmoid(load(b, row * b_stride, columns, wanted))[0], wanted)


@row_kernel
def _backward(
    a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, dlog_decay: tl.tensor, dbeta: tl.tensor,
    da: tl.tensor, db: tl.tensor, log_partials: tl.tensor, bias_partials: tl.tensor,
    a_stride: tl.int64, b_stride: tl.int64, dlog_decay_stride: tl.int64, dbeta_stride: tl.int64,
    da_stride: tl.int64, db_stride: tl.int64, count: tl.int64,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = columns < WIDTH
    rate, bias = -exact_exp(load(a_log, 0, columns, inside)), load(dt_bias, 0, columns, inside)
    da_log, ddt_bias = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(count, ROWS), tl.num_programs(1)):
        row, present, _ = locate(tl.cast(tile, tl.int64), count, None, ROWS)
        start, wanted = row * UNIT, present & inside
        if db is not None:
            slope = _sigmoid(load(b, start * b_stride, columns, wanted))[1]
            upstream = load(dbeta, start * dbeta_stride, columns, wanted)
            store(db, start * db_stride, columns, upstream * slope, wanted)
        if dlog_decay is not None:
            argument = load(a, start * a_stride, columns, wanted) + bias
            dsoftplus = load(dlog_decay, start * dlog_decay_stride, columns, wanted) * rate
            dargument = dsoftplus * _sigmoid(argument)[0]
            da_log += dsoftplus * _softplus(argument)
            ddt_bias += dargument
            if da is not None:
                store(da, start * da_stride, columns, dargument, wanted)
    start_of_partials = tl.program_id(1).to(tl.int64) * WIDTH
    if log_partials is not None:
        store(log_partials, start_of_partials, columns, tl.sum(da_log, 0, keep_dims=True), inside)
    if bias_partials is not None:
        store(bias_partials, start_of_partials, columns, tl.sum(ddt_bias, 0, keep_dims=True), inside)
