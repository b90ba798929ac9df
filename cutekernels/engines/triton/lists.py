"""Kernels over lists of tensors: a program takes one chunk."""

import triton
import triton.language as tl

from cutekernels.core import lists

_SIZE, _FIRST_CHUNK, _ADDRESSES = map(tl.constexpr, (lists.SIZE, lists.FIRST_CHUNK, lists.ADDRESSES))


@triton.jit
def find_chunk(table: tl.tensor, places: tl.tensor, LISTS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """Its place, its row of the table, its first index, and whether it is whole and aligned."""
    place = tl.load(places + tl.program_id(0))
    row = table + place * (_ADDRESSES + LISTS)
    start = (tl.program_id(0) - tl.load(row + _FIRST_CHUNK)) * BLOCK
    is_usual = tl.load(row + _SIZE) - start >= BLOCK
    for column in tl.static_range(LISTS):
        is_usual &= tl.load(row + _ADDRESSES + column) % 16 == 0
    return place, row, start, is_usual


@triton.jit
def chunk_of(
    column: tl.constexpr,
    elements: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    BLOCK: tl.constexpr,
    IS_USUAL: tl.constexpr,
) -> tuple:
    """One list's pointers, and which of them exist."""
    first = tl.load(row + _ADDRESSES + column).to(elements.dtype) + start
    if IS_USUAL:
        first, exists = tl.multiple_of(first, 16), tl.full([BLOCK], True, tl.int1)
    else:
        exists = tl.arange(0, BLOCK) < tl.load(row + _SIZE) - start
    return first + tl.arange(0, BLOCK), exists
