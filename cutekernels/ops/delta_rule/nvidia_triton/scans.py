"""Carries the state, or its gradient, through a sample. A program has STEP of one head's values.

Every tile has a row for each of those values, so that each product is the left factor of the next.
"""

import triton
import triton.language as tl
from torch import Tensor

from cutekernels.core.sizes import ceil_div
from cutekernels.engines.triton.kernel import Grid
from cutekernels.engines.triton.rows import row_kernel
from cutekernels.ops.delta_rule.nvidia_triton import chunks
from cutekernels.ops.delta_rule.nvidia_triton.chunks import (
    CHUNK,
    factor,
    load_head,
    load_triangle,
    product,
    store,
    store_head,
)
from cutekernels.ops.delta_rule.operands import Scan, ScanBack


def scan(grid: Grid, t: Scan[Tensor]) -> None:
    grid.launch(_scan, _programs(grid, t.value))


def scan_back(grid: Grid, t: ScanBack[Tensor]) -> None:
    grid.launch(_scan_back, _programs(grid, t.dy))


def _programs(grid: Grid, value: Tensor) -> tuple[int]:
    return (grid.blocks * value.shape[2] * ceil_div(value.shape[3], grid.arguments["STEP"]),)


@triton.jit
def _locate_part(
    cu_seqlens: tl.tensor,
    token_count: tl.tensor,
    slot_count: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple:
    """A program's tokens, first slot, head, values and keys; and its part of a first or last state."""
    PARTS: tl.constexpr = (VALUE_SIZE + STEP - 1) // STEP
    at = tl.program_id(0).to(tl.int64) // PARTS
    start, end, slot = chunks.locate_sample(at // HEADS, cu_seqlens, token_count, slot_count)
    values = tl.program_id(0) % PARTS * STEP + tl.arange(0, STEP)[:, None]
    keys = tl.arange(0, KEY_BLOCK)[None, :]
    places, exists = chunks.locate_state(keys, values, at, KEY_SIZE, VALUE_SIZE)
    return start, end, slot, at % HEADS, values, keys, places, exists


@triton.jit
def _first_state(states: tl.tensor, places: tl.tensor, exists: tl.tensor) -> tl.tensor:
    state = tl.zeros(places.shape, tl.float32)
    if states is not None:
        state = tl.load(states + places, exists, other=0.0)
    return state


@triton.jit
def _add_outer_products(
    total: tl.tensor, left: tl.tensor, factors: tl.tensor, right: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Each token's, times its factor. `right` holds queries or keys, which in bf16 stay as they came.

    Otherwise they take the factor: in fp16, the one that normalises a zero key would overflow `left`.
    """
    if DTYPE.is_bf16():
        left *= tl.load(factors + tl.arange(0, CHUNK)[None, :])
    else:
        right *= tl.load(factors + tl.arange(0, CHUNK)[:, None])
    return product(left, right, total, DTYPE)


@triton.jit
def _times_inverse(
    left: tl.tensor, inverse: tl.tensor, at: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    DTYPE: tl.constexpr = inverse.dtype.element_ty
    result = product(left, load_triangle(inverse, 2 * at, rows, columns), None, DTYPE)
    if not DTYPE.is_fp32():  # There, rounding has left nothing.
        result = product(left, load_triangle(inverse, 2 * at + 1, rows, columns), result, DTYPE)
    return result


@row_kernel
def _scan(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    factors: tl.tensor,
    inverse: tl.tensor,
    scores: tl.tensor,
    cu_seqlens: tl.tensor,
    initial_state: tl.tensor,
    y: tl.tensor,
    final_state: tl.tensor,
    errors: tl.tensor,
    states: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    y_stride: tl.tensor,
    errors_stride: tl.tensor,
    token_count: tl.tensor,
    slot_count: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = key.dtype.element_ty
    start, end, slot, head, values, keys, places, exists = _locate_part(
        cu_seqlens, token_count, slot_count, HEADS, VALUE_SIZE, KEY_SIZE, KEY_BLOCK, STEP
    )
    key_head = head // (HEADS // KEY_HEADS)
    down, across = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    state = _first_state(initial_state, places, exists)

    for chunk in tl.range(tl.cdiv(end - start, CHUNK), num_stages=STAGES):
        at, first = (slot + chunk) * HEADS + head, start + chunk * CHUNK
        queries = load_head(query, query_stride, first + down, end, key_head, keys, KEY_SIZE)
        answer = product(state, tl.trans(queries), None, DTYPE)
        answer *= tl.load(factor(factors, at, chunks.QUERY_READ, across))

        own_keys = load_head(key, key_stride, first + down, end, key_head, keys, KEY_SIZE)
        recalled = product(state, tl.trans(own_keys), None, DTYPE)
        recalled *= tl.load(factor(factors, at, chunks.KEY_READ, across))
        wanted = load_head(value, value_stride, first + across, end, head, values, VALUE_SIZE)
        error = _times_inverse(wanted - recalled, inverse, at, across, down)

        answer = product(error, load_triangle(scores, at, across, down), answer, DTYPE)
        store_head(y, y_stride, first + across, end, head, values, VALUE_SIZE, answer)
        store_head(errors, errors_stride, first + across, end, head, values, VALUE_SIZE, error)
        store(states + chunks.locate_state(values, keys, at, VALUE_SIZE, KEY_SIZE)[0], state, exists)

        state *= tl.load(factor(factors, at, chunks.DECAY, CHUNK - 1))
        state = _add_outer_products(state, error, factor(factors, at, chunks.KEY_WRITE, 0), own_keys, DTYPE)

    if final_state is not None:
        tl.store(final_state + places, state, exists)


@row_kernel
def _scan_back(
    query: tl.tensor,
    key: tl.tensor,
    dy: tl.tensor,
    factors: tl.tensor,
    inverse: tl.tensor,
    scores: tl.tensor,
    cu_seqlens: tl.tensor,
    dfinal_state: tl.tensor,
    dvalue: tl.tensor,
    dinitial_state: tl.tensor,
    dstates: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    dy_stride: tl.tensor,
    dvalue_stride: tl.tensor,
    token_count: tl.tensor,
    slot_count: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = key.dtype.element_ty
    start, end, slot, head, values, keys, places, exists = _locate_part(
        cu_seqlens, token_count, slot_count, HEADS, VALUE_SIZE, KEY_SIZE, KEY_BLOCK, STEP
    )
    key_head, count = head // (HEADS // KEY_HEADS), tl.cdiv(end - start, CHUNK)
    down, across = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    dstate = _first_state(dfinal_state, places, exists)

    for done in tl.range(count, num_stages=STAGES):
        chunk = count - 1 - done
        at, first = (slot + chunk) * HEADS + head, start + chunk * CHUNK
        store(dstates + chunks.locate_state(values, keys, at, VALUE_SIZE, KEY_SIZE)[0], dstate, exists)

        own_keys = load_head(key, key_stride, first + down, end, key_head, keys, KEY_SIZE)
        derror = product(dstate, tl.trans(own_keys), None, DTYPE)
        derror *= tl.load(factor(factors, at, chunks.KEY_WRITE, across))
        danswer = load_head(dy, dy_stride, first + across, end, head, values, VALUE_SIZE)
        derror = product(danswer, load_triangle(scores, at, down, across), derror, DTYPE)
        dwanted = _times_inverse(derror, inverse, at, down, across)
        store_head(dvalue, dvalue_stride, first + across, end, head, values, VALUE_SIZE, dwanted)

        dstate *= tl.load(factor(factors, at, chunks.DECAY, CHUNK - 1))
        reading, asking = factor(factors, at, chunks.KEY_READ, 0), factor(factors, at, chunks.QUERY_READ, 0)
        dstate = _add_outer_products(dstate, -dwanted, reading, own_keys, DTYPE)
        queries = load_head(query, query_stride, first + down, end, key_head, keys, KEY_SIZE)
        dstate = _add_outer_products(dstate, danswer, asking, queries, DTYPE)

    if dinitial_state is not None:
        tl.store(dinitial_state + places, dstate, exists)
