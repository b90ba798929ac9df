"""Warp-level matmuls, which Hopper and every Blackwell card share.

A *square* is 8×8 16-bit values. Each thread holds one word of it: two adjacent columns of row `lane // 4`.
"""

from collections.abc import Sequence

import torch
from cutlass import Float32, Int32, Uint32

from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.ptx import Words


def zeros() -> list[Float32]:
    return [Float32(0)] * 4


def multiply(dtype: torch.dtype, left: Words, right: Words, total: Sequence[Float32]) -> list[Float32]:
    """`total + left @ right.T`, of 16 rows and 8 columns, with a sum of 16 terms.

    `left` has the squares of rows 0-7 and 8-15 for the first half of the sum, and then for the second.
    """
    kind, groups = ptx.HALVES[dtype], ((0, 4), (4, 4), (8, 2), (10, 4))
    operands = ", ".join(ptx.registers(*each) for each in groups)
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"
    return ptx.asm(text, *left, *right, *total, outputs=[Float32] * 4, pure=True)


def transposed(square: Uint32) -> Uint32:
    return ptx.asm("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", square, outputs=[Uint32], pure=True)[0]


def load_left(address: Int32, transposes: bool = False) -> Words:
    """A left operand of `multiply`. Each thread gives the address of one row of a square, in their order."""
    a, b, c, d = ptx.load(f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposes}.shared.b16", address, 4)
    return [a, c, b, d] if transposes else [a, b, c, d]
