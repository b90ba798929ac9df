"""The gradients that each chunk gives apart, in two kernels.

The first has a program for each slot and head. It writes the gates' gradients, and for each pair of tokens
those of `query @ key.T` and `key @ key.T`. The second sums over a key head's heads, for the queries and keys.
"""

import triton
import triton.language as tl
from torch import Tensor

from cutekernels.engines.triton.kernel import Grid
from cutekernels.engines.triton.rows import row_kernel
from cutekernels.ops.delta_rule import operands
from cutekernels.ops.delta_rule.nvidia_triton import chunks
from cutekernels.ops.delta_rule.nvidia_triton.chunks import (
    CHUNK,
    factor,
    load_head,
    product,
    square,
    store,
    store_head,
)


def gradients(grid: Grid, t: operands.Gradients[Tensor]) -> None:
    heads, key_heads = t.dy.shape[2], t.key.shape[2]
    dpairs = t.key.new_empty(grid.tiles, heads, 2, operands.CHUNK, operands.CHUNK)
    grid.launch(_gate_gradients, (grid.tiles * heads,), dpairs=dpairs)
    grid.launch(_head_gradients, (grid.tiles * key_heads,), dpairs=dpairs)


@triton.jit
def _load_state(
    states: tl.tensor,
    values: tl.tensor,
    keys: tl.tensor,
    at: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
) -> tl.tensor:
    places, exists = chunks.locate_state(values[:, None], keys, at, VALUE_SIZE, KEY_SIZE)
    return tl.load(states + places, exists, other=0.0).to(tl.float32)


@row_kernel
def _gate_gradients(
    query: tl.tensor,
    key: tl.tensor,
    dy: tl.tensor,
    dvalue: tl.tensor,
    errors: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    dstates: tl.tensor,
    cu_seqlens: tl.tensor,
    dlog_decay: tl.tensor,
    dbeta: tl.tensor,
    dpairs: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    dy_stride: tl.tensor,
    dvalue_stride: tl.tensor,
    errors_stride: tl.tensor,
    token_count: tl.tensor,
    slot_count: tl.tensor,
    sample_count: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = key.dtype.element_ty
    PART: tl.constexpr = 64  # Of a key.
    at = tl.program_id(0).to(tl.int64)
    start, end = chunks.locate_slot(at // HEADS, cu_seqlens, token_count, slot_count, sample_count)
    if start >= end:
        return
    own, head = tl.arange(0, CHUNK), at % HEADS
    rows, columns, key_head = own[:, None], own[None, :], head // (HEADS // KEY_HEADS)
    tokens = start + rows

    # Through the states at the chunk's two ends.
    read, written = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    kept = tl.zeros((STEP, PART), tl.float32)
    for first_key in range(0, KEY_SIZE, PART):
        keys = first_key + tl.arange(0, PART)[None, :]
        dasking = tl.zeros((CHUNK, PART), tl.float32)
        dreading, dwriting = dasking, dasking
        for first in range(0, VALUE_SIZE, STEP):
            values = first + tl.arange(0, STEP)
            state = _load_state(states, values, keys, at, VALUE_SIZE, KEY_SIZE)
            dstate = _load_state(dstates, values, keys, at, VALUE_SIZE, KEY_SIZE)
            danswer = load_head(dy, dy_stride, tokens, end, head, values[None, :], VALUE_SIZE)
            dwanted = load_head(dvalue, dvalue_stride, tokens, end, head, values[None, :], VALUE_SIZE)
            error = load_head(errors, errors_stride, tokens, end, head, values[None, :], VALUE_SIZE)
            dasking = product(danswer, state, dasking, DTYPE)
            dreading = product(dwanted, state, dreading, DTYPE)
            dwriting = product(error, dstate, dwriting, DTYPE)
            kept += state * dstate
        asking = load_head(query, query_stride, tokens, end, key_head, keys, KEY_SIZE)
        asking *= tl.load(factor(factors, at, chunks.QUERY_READ, rows))
        own_keys = load_head(key, key_stride, tokens, end, key_head, keys, KEY_SIZE)
        reading = own_keys * tl.load(factor(factors, at, chunks.KEY_READ, rows))
        read += tl.sum(asking * dasking - reading * dreading, 1)
        written += tl.sum(own_keys * dwriting, 1)
    logs = tl.load(factor(factors, at, chunks.LOG_DECAY, own))
    key_norm = tl.load(factor(factors, at, chunks.KEY_NORM, own))
    written *= key_norm * chunks.decay_after(logs)

    # Through each pair of its tokens.
    asked, recalled = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for first in range(0, VALUE_SIZE, STEP):
        values = first + tl.arange(0, STEP)
        danswer = load_head(dy, dy_stride, tokens, end, head, values[None, :], VALUE_SIZE)
        dwanted = load_head(dvalue, dvalue_stride, tokens, end, head, values[None, :], VALUE_SIZE)
        error = load_head(errors, errors_stride, start + columns, end, head, values[:, None], VALUE_SIZE)
        asked, recalled = product(danswer, error, asked, DTYPE), product(dwanted, error, recalled, DTYPE)
    decays, betas = chunks.decays_between(logs), tl.load(factor(factors, at, chunks.BETA, own))
    asked, recalled = asked * decays, tl.where(rows > columns, -recalled * decays, 0.0)
    store(square(dpairs, 2 * at, rows, columns), asked * betas[None, :], None)
    store(square(dpairs, 2 * at + 1, rows, columns), recalled * betas[None, :], None)
    query_key, key_key, _, _ = chunks.overlaps(
        query, query_stride, key, key_stride, tokens, end, key_head, KEY_SIZE, STEP
    )
    query_key *= tl.load(factor(factors, at, chunks.QUERY_NORM, rows))
    pairs = (asked * query_key + recalled * (key_key * key_norm[:, None])) * key_norm[None, :]

    # A log-decay acts on all that is written before its token, and read at it or later.
    before = chunks.fp32_product(pairs * betas[None, :], tl.where(rows < columns, 1.0, 0.0))
    dlogs = tl.sum(tl.where(rows >= columns, before + read[:, None], (betas * written)[:, None]), 0)
    dlogs += tl.sum(tl.sum(kept, 1)) * tl.load(factor(factors, at, chunks.DECAY, CHUNK - 1))
    store(dlog_decay + (start + own) * HEADS + head, dlogs, start + own < end)
    store(dbeta + (start + own) * HEADS + head, written + tl.sum(pairs, 0), start + own < end)


@triton.jit
def _add_from_state(
    total: tl.tensor,
    weights: tl.tensor,
    source: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    end: tl.tensor,
    states: tl.tensor,
    at: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """`total + (weights * source) @ state`, for a source that has a value's shape."""
    keys = tl.arange(0, total.shape[1])[None, :]
    for first in tl.range(0, VALUE_SIZE, STEP, num_stages=2):
        values = first + tl.arange(0, STEP)
        left = weights * load_head(source, stride, tokens, end, at % HEADS, values[None, :], VALUE_SIZE)
        state = _load_state(states, values, keys, at, VALUE_SIZE, KEY_SIZE)
        total = product(left, state, total, states.dtype.element_ty)
    return total


@triton.jit
def _unnormalized(dunit: tl.tensor, x: tl.tensor, norm: tl.tensor, normalizes: tl.constexpr) -> tl.tensor:
    """The gradient of `x`, from that of `x * norm`."""
    if normalizes:
        unit = x * chunks.inverse_length(tl.sum(x * x, 1))[:, None]
        dunit -= unit * tl.sum(unit * dunit, 1)[:, None]
    return dunit * norm


@row_kernel
def _head_gradients(
    query: tl.tensor,
    key: tl.tensor,
    dy: tl.tensor,
    dvalue: tl.tensor,
    errors: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    dstates: tl.tensor,
    dpairs: tl.tensor,
    cu_seqlens: tl.tensor,
    dquery: tl.tensor,
    dkey: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    dy_stride: tl.tensor,
    dvalue_stride: tl.tensor,
    errors_stride: tl.tensor,
    dquery_stride: tl.tensor,
    dkey_stride: tl.tensor,
    token_count: tl.tensor,
    slot_count: tl.tensor,
    sample_count: tl.tensor,
    normalizes: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = key.dtype.element_ty
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    program = tl.program_id(0).to(tl.int64)
    start, end = chunks.locate_slot(program // KEY_HEADS, cu_seqlens, token_count, slot_count, sample_count)
    if start >= end:
        return
    own, key_head, leader = tl.arange(0, CHUNK), program % KEY_HEADS, program * GROUP
    rows, keys = own[:, None], tl.arange(0, KEY_BLOCK)[None, :]
    tokens = start + rows

    total = tl.zeros((CHUNK, KEY_BLOCK), tl.float32)
    for member in range(GROUP):
        at = leader + member
        decay = tl.load(factor(factors, at, chunks.DECAY, rows))
        total = _add_from_state(
            total, decay, dy, dy_stride, tokens, end, states, at, HEADS, VALUE_SIZE, KEY_SIZE, STEP
        )
        for first in tl.range(0, CHUNK, STEP, num_stages=1):
            others = first + tl.arange(0, STEP)
            unit_keys = load_head(key, key_stride, start + others[:, None], end, key_head, keys, KEY_SIZE)
            unit_keys *= tl.load(factor(factors, at, chunks.KEY_NORM, others[:, None]))
            asked = tl.load(square(dpairs, 2 * at, rows, others[None, :])).to(tl.float32)
            total = product(asked, unit_keys, total, DTYPE)
    queries = load_head(query, query_stride, tokens, end, key_head, keys, KEY_SIZE)
    norm = tl.load(factor(factors, leader, chunks.QUERY_NORM, rows))
    total = _unnormalized(total, queries, norm, normalizes)
    store_head(dquery, dquery_stride, tokens, end, key_head, keys, KEY_SIZE, total)

    total = tl.zeros((CHUNK, KEY_BLOCK), tl.float32)
    for member in range(GROUP):
        at = leader + member
        decay = tl.load(factor(factors, at, chunks.DECAY, rows))
        total = _add_from_state(
            total, -decay, dvalue, dvalue_stride, tokens, end, states, at, HEADS, VALUE_SIZE, KEY_SIZE, STEP
        )
        after = chunks.decay_after(tl.load(factor(factors, at, chunks.LOG_DECAY, own)))
        share = after[:, None] * tl.load(factor(factors, at, chunks.BETA, rows))
        total = _add_from_state(
            total, share, errors, errors_stride, tokens, end, dstates, at, HEADS, VALUE_SIZE, KEY_SIZE, STEP
        )
        for first in tl.range(0, CHUNK, STEP, num_stages=1):
            others = first + tl.arange(0, STEP)
            down, across = others[:, None], others[None, :]
            unit_queries = load_head(query, query_stride, start + down, end, key_head, keys, KEY_SIZE)
            unit_queries *= tl.load(factor(factors, at, chunks.QUERY_NORM, down))
            asked = tl.load(square(dpairs, 2 * at, across, rows)).to(tl.float32)
            total = product(asked, unit_queries, total, DTYPE)
            unit_keys = load_head(key, key_stride, start + down, end, key_head, keys, KEY_SIZE)
            unit_keys *= tl.load(factor(factors, at, chunks.KEY_NORM, down))
            recalled = tl.load(square(dpairs, 2 * at + 1, rows, across)).to(tl.float32)
            recalled += tl.load(square(dpairs, 2 * at + 1, across, rows)).to(tl.float32)
            total = product(recalled, unit_keys, total, DTYPE)
    own_keys = load_head(key, key_stride, tokens, end, key_head, keys, KEY_SIZE)
    norm = tl.load(factor(factors, leader, chunks.KEY_NORM, rows))
    total = _unnormalized(total, own_keys, norm, normalizes)
    store_head(dkey, dkey_stride, tokens, end, key_head, keys, KEY_SIZE, total)
