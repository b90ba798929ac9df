"""Finds a program's chunks, moves their tiles, and multiplies them.

No kernel hands `tl.dot` the transpose of another product, which Triton 3.4 to 3.7.0 miscompile on Hopper.
"""

import triton
import triton.language as tl

from cutekernels.engines.triton import kernel
from cutekernels.engines.triton.functions import sample_of
from cutekernels.engines.triton.rows import INTERPRETED, rounded
from cutekernels.ops.delta_rule import operands
from cutekernels.ops.delta_rule.operands import Factor

CHUNK, _FACTORS, _VECTOR = map(tl.constexpr, (operands.CHUNK, len(Factor), kernel.VECTOR))
_NORM_EPS = tl.constexpr(operands.NORM_EPS)
DECAY, QUERY_READ, KEY_READ, KEY_WRITE, QUERY_NORM, KEY_NORM, BETA, LOG_DECAY = (
    tl.constexpr(int(each)) for each in Factor
)


@triton.jit
def locate_sample(
    sample: tl.tensor, cu_seqlens: tl.tensor, token_count: tl.tensor, slot_count: tl.tensor
) -> tuple:
    """Its first token, its end and its first slot, counted over the whole batch."""
    sample = sample.to(tl.int64)
    if cu_seqlens is None:
        start, end, slot = sample * token_count, (sample + 1) * token_count, sample * slot_count
    else:  # Wrong boundaries must not lead outside the tensors.
        start = tl.minimum(tl.maximum(tl.load(cu_seqlens + sample).to(tl.int64), 0), token_count)
        end = tl.minimum(tl.maximum(tl.load(cu_seqlens + sample + 1).to(tl.int64), start), token_count)
        slot = start // CHUNK + sample
    return start, end, slot


@triton.jit
def locate_slot(
    slot: tl.tensor,
    cu_seqlens: tl.tensor,
    token_count: tl.tensor,
    slot_count: tl.tensor,
    sample_count: tl.tensor,
) -> tuple:
    """Its first token, and its sample's end. It has tokens if the first lies before that."""
    if cu_seqlens is None:
        sample = slot // slot_count
    else:
        sample = sample_of(slot, cu_seqlens, sample_count, UNIT=CHUNK, GAP=1)
    start, end, first = locate_sample(sample, cu_seqlens, token_count, slot_count)
    return tl.where(slot < first, end, start + (slot - first) * CHUNK), end


@triton.jit
def _places(
    stride: tl.tensor, tokens: tl.tensor, head: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """`tokens` and `columns` lie along a tile's two axes, in either order."""
    UNIT: tl.constexpr = 1 if SIZE % _VECTOR.value else _VECTOR
    return tokens * stride * UNIT + head * SIZE + columns


@triton.jit
def load_head(
    pointer: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """In fp32, with zeros past the sample's end and the head's."""
    places = _places(stride, tokens, head, columns, SIZE)
    return tl.load(pointer + places, (tokens < end) & (columns < SIZE), other=0.0).to(tl.float32)


@triton.jit
def store_head(
    pointer: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    SIZE: tl.constexpr,
    values: tl.tensor,
) -> None:
    places = _places(stride, tokens, head, columns, SIZE)
    store(pointer + places, values, (tokens < end) & (columns < SIZE))


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> None:
    tl.store(pointers, rounded(values, pointers.dtype.element_ty), wanted)


@triton.jit
def factor(factors: tl.tensor, at: tl.tensor, ROW: tl.constexpr, tokens: tl.tensor) -> tl.tensor:
    """The address of those tokens' factors. Here and below, `at` is `slot * heads + head`."""
    return factors + (at * _FACTORS + ROW) * CHUNK + tokens


@triton.jit
def square(squares: tl.tensor, at: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The addresses in a matrix over the pairs of a chunk's tokens."""
    return squares + (at * CHUNK + rows) * CHUNK + columns


@triton.jit
def load_triangle(squares: tl.tensor, at: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    is_written = columns < (rows // 16 + 1) * 16
    return tl.load(square(squares, at, rows, columns), is_written, other=0.0).to(tl.float32)


@triton.jit
def locate_state(
    values: tl.tensor, keys: tl.tensor, at: tl.tensor, VALUE_SIZE: tl.constexpr, KEY_SIZE: tl.constexpr
) -> tuple:
    """A tile's places in `states` or `dstates`, and which of them exist."""
    return (at * VALUE_SIZE + values) * KEY_SIZE + keys, (values < VALUE_SIZE) & (keys < KEY_SIZE)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`total + left @ right`, with both factors rounded to DTYPE. `total` may be None."""
    if INTERPRETED or DTYPE.is_fp32():  # The interpreter cannot multiply bf16.
        result = tl.dot(rounded(left, DTYPE), rounded(right, DTYPE), total, input_precision="ieee")
    else:
        result = tl.dot(left.to(DTYPE), right.to(DTYPE), total)
    return result


@triton.jit
def fp32_product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def decays_between(log_decay: tl.tensor) -> tl.tensor:
    """At `[i, j]`, that over tokens j + 1 to i; and zeros above the diagonal."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    sums = tl.cumsum(tl.where(rows > columns, log_decay[:, None], 0.0), 0)
    return tl.where(rows >= columns, tl.exp(sums), 0.0)


@triton.jit
def decay_after(log_decay: tl.tensor) -> tl.tensor:
    """Over the tokens that follow each one in its chunk."""
    own = tl.arange(0, CHUNK)
    return tl.exp(tl.sum(tl.where(own[None, :] > own[:, None], log_decay[None, :], 0.0), 1))


@triton.jit
def inverse_length(squares: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(squares.shape, 1, tl.float32), tl.sqrt_rn(squares + _NORM_EPS))


@triton.jit
def overlaps(
    query: tl.tensor,
    query_stride: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    tokens: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    SIZE: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple:
    """A chunk's `query @ key.T` and `key @ key.T`, and the sums of its queries' and its keys' squares."""
    DTYPE: tl.constexpr = key.dtype.element_ty
    query_key, key_key = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    query_squares, key_squares = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for first in range(0, SIZE, STEP):
        columns = first + tl.arange(0, STEP)[None, :]
        queries = load_head(query, query_stride, tokens, end, head, columns, SIZE)
        keys = load_head(key, key_stride, tokens, end, head, columns, SIZE)
        query_key = product(queries, tl.trans(keys), query_key, DTYPE)
        key_key = product(keys, tl.trans(keys), key_key, DTYPE)
        query_squares += tl.sum(queries * queries, 1)
        key_squares += tl.sum(keys * keys, 1)
    return query_key, key_key, query_squares, key_squares
