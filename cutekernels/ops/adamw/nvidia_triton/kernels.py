"""The kernels. Each has two copies of its maths, so that the usual chunk's loads are vectors."""

import triton
import triton.language as tl

from cutekernels.core.lists import SUMS_FOR_A_CHUNK
from cutekernels.engines.triton.lists import chunk_of, find_chunk
from cutekernels.engines.triton.rows import by_tiles, rounded
from cutekernels.ops.adamw import operands

_SUMS, _COLUMNS = tl.constexpr(SUMS_FOR_A_CHUNK), tl.constexpr(len(operands.COLUMNS))
_STEP_SIZE, _ROOT_OF_BIAS, _DECAY, _CLIP, _DITHER = map(tl.constexpr, operands.COLUMNS)
_GRADIENT, _WEIGHT, _MEAN, _SQUARE, _REST = map(tl.constexpr, range(len(operands.LISTS)))


@triton.jit
def _load(column: tl.constexpr, chunk: tl.tuple, BLOCK: tl.constexpr, IS_USUAL: tl.constexpr) -> tl.tensor:
    pointers, exists = chunk_of(column, chunk[0], chunk[1], chunk[2], BLOCK, IS_USUAL)
    return tl.load(pointers, exists, other=0.0).to(tl.float32)


@triton.jit
def _store(
    column: tl.constexpr, values: tl.tensor, chunk: tl.tuple, BLOCK: tl.constexpr, IS_USUAL: tl.constexpr
) -> None:
    pointers, exists = chunk_of(column, chunk[0], chunk[1], chunk[2], BLOCK, IS_USUAL)
    tl.store(pointers, rounded(values, chunk[0].dtype.element_ty), exists)


@triton.jit
def _sum_squares(chunk: tl.tuple, sums: tl.tensor, BLOCK: tl.constexpr, IS_USUAL: tl.constexpr) -> None:
    gradient, parts = _load(_GRADIENT, chunk, BLOCK, IS_USUAL), tl.arange(0, _SUMS)
    total = tl.where(parts == 0, tl.sum(gradient * gradient), 0.0)
    tl.store(sums + tl.program_id(0).to(tl.int64) * _SUMS + parts, total)


@by_tiles
def sum_squares(
    elements: tl.tensor,
    table: tl.tensor,
    places: tl.tensor,
    sums: tl.tensor,
    LISTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    _, row, start, is_usual = find_chunk(table, places, LISTS, BLOCK)
    if is_usual:
        _sum_squares((elements, row, start), sums, BLOCK, True)
    else:
        _sum_squares((elements, row, start), sums, BLOCK, False)


@triton.jit
def _dithered(values: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True) + tl.load(numbers + _DITHER).to(tl.int32)
    return (bits >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _step(
    chunk: tl.tuple,
    numbers: tl.tensor,
    options: tl.tuple,
    DITHERS: tl.constexpr,
    LISTS: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_USUAL: tl.constexpr,
) -> None:
    beta1, beta2, rate1, rate2, eps = options
    gradient = _load(_GRADIENT, chunk, BLOCK, IS_USUAL) * tl.load(numbers + _CLIP)
    weight = _load(_WEIGHT, chunk, BLOCK, IS_USUAL)
    mean, square = _load(_MEAN, chunk, BLOCK, IS_USUAL), _load(_SQUARE, chunk, BLOCK, IS_USUAL)
    if LISTS > _REST:
        weight += _load(_REST, chunk, BLOCK, IS_USUAL)
    mean = beta1 * mean + rate1 * gradient
    square = beta2 * square + rate2 * gradient * gradient
    change = (
        tl.load(numbers + _STEP_SIZE) * mean / (tl.sqrt_rn(square) / tl.load(numbers + _ROOT_OF_BIAS) + eps)
    )
    weight = weight * tl.load(numbers + _DECAY) - change
    if DITHERS:
        mean, square = _dithered(mean, numbers), _dithered(square, numbers)
    _store(_WEIGHT, weight, chunk, BLOCK, IS_USUAL)
    _store(_MEAN, mean, chunk, BLOCK, IS_USUAL)
    _store(_SQUARE, square, chunk, BLOCK, IS_USUAL)
    if LISTS > _REST:
        _store(_REST, weight - rounded(weight, chunk[0].dtype.element_ty), chunk, BLOCK, IS_USUAL)


@by_tiles
def step(
    elements: tl.tensor,
    table: tl.tensor,
    places: tl.tensor,
    numbers: tl.tensor,
    beta1: float,
    beta2: float,
    rate1: float,
    rate2: float,
    eps: float,
    dithers: tl.constexpr,
    LISTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place, row, start, is_usual = find_chunk(table, places, LISTS, BLOCK)
    chunk, options = (elements, row, start), (beta1, beta2, rate1, rate2, eps)
    if is_usual:
        _step(chunk, numbers + place * _COLUMNS, options, dithers, LISTS, BLOCK, True)
    else:
        _step(chunk, numbers + place * _COLUMNS, options, dithers, LISTS, BLOCK, False)
