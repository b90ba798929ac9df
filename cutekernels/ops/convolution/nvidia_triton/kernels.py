"""All tokens lie in one line, in which each row of a batch is a sample.

Each row of a tile walks along its own run of tokens. Taps and windows go by how many tokens they look back.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cutekernels.core.sizes import ceil_div
from cutekernels.engines.triton.functions import sample_of
from cutekernels.engines.triton.kernel import Grid
from cutekernels.engines.triton.rows import (
    INTERPRETED,
    add_partials,
    load,
    locate_block,
    new_partials,
    row_kernel,
    store,
)
from cutekernels.ops.convolution.operands import Backward, Forward
from cutekernels.ops.glu.nvidia_triton.kernels import activation

_RUN = tl.constexpr(4 if INTERPRETED else 32)  # Tokens. The interpreter's time goes by a run's steps.
_STAGES = tl.constexpr(4)  # The steps whose loads are under way at once.
_PLACED = tl.constexpr(512)  # The tokens whose positions one program finds.


def forward(grid: Grid, t: Forward[Tensor]) -> None:
    grid.launch(_forward, (ceil_div(grid.tiles, _RUN.value) * grid.blocks,), **_settings(grid, t, t.x))


def backward(grid: Grid, t: Backward[Tensor]) -> None:
    tiles = ceil_div(grid.tiles, _RUN.value)
    weights, biases = new_partials(tiles, t.dweight), new_partials(tiles, t.dbias)
    grid.launch(_backward, (tiles * grid.blocks,), weights=weights, biases=biases, **_settings(grid, t, t.dy))
    add_partials(grid, weights, t.dweight)
    add_partials(grid, biases, t.dbias)


def _settings(grid: Grid, t: Forward[Tensor] | Backward[Tensor], rows: Tensor) -> dict[str, object]:
    """The positions are found beforehand, since a search would hold up each step of a run."""
    positions = rows.new_empty(grid.arguments["count"], dtype=torch.int32)
    settings = {"positions": positions, "TAPS": grid.arguments["width"]}
    spacing = rows.shape[1] if t.cu_seqlens is None else len(t.cu_seqlens)
    programs = ceil_div(len(positions), _PLACED.value)
    grid.launch(_find_positions, (programs,), spacing_count=spacing, **settings)
    return settings


@row_kernel
def _find_positions(
    cu_seqlens: tl.tensor, positions: tl.tensor, count: tl.int64, spacing_count: tl.int64, TAPS: tl.constexpr
) -> None:
    """Of each token in its sample, up to the width.

    `spacing_count` is the number of boundaries; or without any, the tokens in each sample.
    """
    token = tl.program_id(0).to(tl.int64) * _PLACED + tl.arange(0, _PLACED)
    if cu_seqlens is None:
        position = token % spacing_count
    else:
        position = token - tl.load(cu_seqlens + sample_of(token, cu_seqlens, spacing_count))
    tl.store(positions + token, tl.minimum(position, TAPS), token < count)


@triton.jit
def _parameters(
    weight: tl.tensor, bias: tl.tensor, columns: tl.tensor, wanted: tl.tensor, TAPS: tl.constexpr
) -> tuple:
    """The taps, and the bias or zeros."""
    taps = []
    for lag in tl.static_range(TAPS):
        taps += [load(weight, TAPS - 1 - lag, columns * TAPS, wanted)]
    return taps, tl.zeros(wanted.shape, tl.float32) if bias is None else load(bias, 0, columns, wanted)


@triton.jit
def _window_before(
    x: tl.tensor, stride: tl.tensor, token: tl.tensor, columns: tl.tensor, wanted: tl.tensor,
    TAPS: tl.constexpr,
) -> list:  # fmt: skip
    window = []
    for lag in tl.static_range(1, TAPS + 1):
        window += [load(x, (token - lag) * stride, columns, wanted & (token >= lag))]
    return window


@triton.jit
def _slide(window: tl.tuple, latest: tl.tensor, position: tl.tensor) -> list:
    """The next window, with zeros before its sample's start."""
    slid = [latest]
    for lag in tl.static_range(1, len(window)):
        slid += [tl.where(position >= lag, window[lag - 1], 0.0)]
    return slid


@triton.jit
def _before_activation(window: tl.tuple, taps: tl.tuple, total: tl.tensor) -> tl.tensor:
    for lag in tl.static_range(len(taps)):
        total = tl.fma(window[lag], taps[lag], total)
    return total


@row_kernel
def _forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, positions: tl.tensor, y: tl.tensor,
    x_stride: tl.int64, y_stride: tl.int64, count: tl.int64, silu: tl.constexpr, TAPS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    run, columns, wanted = locate_block(tl.cdiv(count, _RUN), WIDTH, BLOCK, ROWS)
    taps, offset = _parameters(weight, bias, columns, wanted, TAPS)
    window = _window_before(x, UNIT * x_stride, run * _RUN, columns, wanted, TAPS)
    for step in tl.range(_RUN, num_stages=_STAGES):
        token = run * _RUN + step
        position, exists = tl.load(positions + token, token < count, other=0), wanted & (token < count)
        window = _slide(window, load(x, token * UNIT * x_stride, columns, exists), position)
        z = _before_activation(window, taps, offset)
        store(y, token * UNIT * y_stride, columns, activation(z)[0] if silu else z, exists)


@row_kernel
def _backward(
    dy: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, positions: tl.tensor,
    dx: tl.tensor, weights: tl.tensor, biases: tl.tensor,
    dy_stride: tl.int64, x_stride: tl.int64, dx_stride: tl.int64, count: tl.int64,
    silu: tl.constexpr, TAPS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """A token's `dx` is finished with the last window that holds it, so a run walks on into the next."""
    run, columns, wanted = locate_block(tl.cdiv(count, _RUN), WIDTH, BLOCK, ROWS)
    taps, offset = _parameters(weight, bias, columns, wanted, TAPS)
    zeros = tl.zeros((ROWS, BLOCK), tl.float32)
    dwindow = []
    for _ in tl.static_range(TAPS):
        dwindow += [zeros]
    dtaps, dbias = dwindow, zeros
    if x is not None:
        window = _window_before(x, UNIT * x_stride, run * _RUN, columns, wanted, TAPS)
    for step in tl.range(_RUN + TAPS - 1, num_stages=_STAGES):
        token = run * _RUN + step
        position, exists = tl.load(positions + token, token < count, other=0), wanted & (token < count)
        dz = load(dy, token * UNIT * dy_stride, columns, exists)
        if x is not None:
            window = _slide(window, load(x, token * UNIT * x_stride, columns, exists), position)
        if silu:
            dz *= activation(_before_activation(window, taps, offset))[1]
        if dx is not None:
            sums = [dz * taps[0]]
            for lag in tl.static_range(1, TAPS):
                sums += [tl.where(position >= lag, tl.fma(dz, taps[lag], dwindow[lag - 1]), dwindow[lag - 1])]
            dwindow, oldest = sums, token - (TAPS - 1)
            is_finished = wanted & (step >= TAPS - 1) & (oldest < count)
            store(dx, oldest * UNIT * dx_stride, columns, dwindow[TAPS - 1], is_finished)
        is_own = exists & (step < _RUN)
        dbias = tl.where(is_own, dbias + dz, dbias)
        if weights is not None:
            sums = []
            for lag in tl.static_range(TAPS):
                sums += [tl.where(is_own, tl.fma(dz, window[lag], dtaps[lag]), dtaps[lag])]
            dtaps = sums
    channels = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64) * WIDTH + columns
    if weights is not None:
        for lag in tl.static_range(TAPS):
            total = tl.sum(dtaps[lag], 0, keep_dims=True)
            store(weights, TAPS - 1 - lag, channels * TAPS, total, columns < WIDTH)
    if biases is not None:
        store(biases, 0, channels, tl.sum(dbias, 0, keep_dims=True), columns < WIDTH)
