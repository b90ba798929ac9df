"""Forms and inverts each chunk's triangular system, with a program for each slot and head."""

import triton
import triton.language as tl
from torch import Tensor

from cutekernels.engines.triton.kernel import Grid
from cutekernels.engines.triton.rows import rounded, row_kernel
from cutekernels.ops.delta_rule.nvidia_triton import chunks
from cutekernels.ops.delta_rule.nvidia_triton.chunks import CHUNK, factor, fp32_product, square, store
from cutekernels.ops.delta_rule.operands import LEAST_LOG_DECAY, Solve

_LEAST_LOG_DECAY = tl.constexpr(LEAST_LOG_DECAY)
_LEVELS = tl.constexpr(CHUNK.value.bit_length() - 1)


def solve(grid: Grid, t: Solve[Tensor]) -> None:
    grid.launch(_solve, (grid.tiles * t.factors.shape[2],))


@row_kernel
def _solve(
    query: tl.tensor,
    key: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    cu_seqlens: tl.tensor,
    factors: tl.tensor,
    inverse: tl.tensor,
    scores: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    token_count: tl.tensor,
    slot_count: tl.tensor,
    sample_count: tl.tensor,
    scale: tl.tensor,
    normalizes: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64)
    start, end = chunks.locate_slot(at // HEADS, cu_seqlens, token_count, slot_count, sample_count)
    if start >= end:
        return
    own, head = tl.arange(0, CHUNK), at % HEADS
    tokens, rows, columns = start + own, own[:, None], own[None, :]
    key_head = head // (HEADS // KEY_HEADS)
    query_key, key_key, query_squares, key_squares = chunks.overlaps(
        query, query_stride, key, key_stride, tokens[:, None], end, key_head, KEY_SIZE, STEP
    )
    query_norm, key_norm = tl.full((CHUNK,), scale, tl.float32), tl.full((CHUNK,), 1, tl.float32)
    if normalizes:
        query_norm *= chunks.inverse_length(query_squares)
        key_norm = chunks.inverse_length(key_squares)

    betas = tl.load(beta + tokens * HEADS + head, tokens < end, other=0.0).to(tl.float32)
    logs = tl.load(log_decay + tokens * HEADS + head, tokens < end, other=0.0).to(tl.float32)
    logs = tl.where(logs < _LEAST_LOG_DECAY, _LEAST_LOG_DECAY, logs)
    decay = tl.exp(tl.sum(tl.where(columns <= rows, logs[None, :], 0.0), 1))
    tl.store(factor(factors, at, chunks.DECAY, own), decay)
    tl.store(factor(factors, at, chunks.QUERY_READ, own), decay * query_norm)
    tl.store(factor(factors, at, chunks.KEY_READ, own), decay * key_norm)
    tl.store(factor(factors, at, chunks.KEY_WRITE, own), betas * key_norm * chunks.decay_after(logs))
    tl.store(factor(factors, at, chunks.QUERY_NORM, own), query_norm)
    tl.store(factor(factors, at, chunks.KEY_NORM, own), key_norm)
    tl.store(factor(factors, at, chunks.BETA, own), betas)
    tl.store(factor(factors, at, chunks.LOG_DECAY, own), logs)

    weights = chunks.decays_between(logs) * (betas * key_norm)[None, :]
    store(square(scores, at, rows, columns), query_key * weights * query_norm[:, None], None)
    found = _inverted(key_key * weights * key_norm[:, None])
    store(square(inverse, 2 * at, rows, columns), found, None)
    store(square(inverse, 2 * at + 1, rows, columns), found - rounded(found, inverse.dtype.element_ty), None)


@triton.jit
def _inverted(system: tl.tensor) -> tl.tensor:
    """The inverse of `I + tril(system, -1)`. Each turn joins the inverses of two blocks on the diagonal.

    A series in the system's powers would cancel badly where keys repeat.
    """
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = tl.where(rows > columns, rows ^ columns, 0)  # Its highest bit is the size of the blocks it joins.
    inverse = tl.where(rows == columns, 1.0, tl.where(apart == 1, -system, 0.0))
    for level in range(1, _LEVELS):
        corners = tl.where(apart >> level == 1, system, 0.0)
        inverse -= fp32_product(fp32_product(inverse, corners), inverse)
    return inverse
