"""What the four kernels have in common: the heads that they take, and where a sample's chunks lie."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from cutekernels.dispatch.records import Reason, dtype_name
from cutekernels.dispatch.signature import Refusal
from cutekernels.engines.cute.chunk.plan import DTYPE, Tile
from cutekernels.ops.delta_rule.operands import CHUNK

if TYPE_CHECKING:
    from cutlass import Boolean, Int32

    from cutekernels.engines.cute.chunk.block import Block

LOG2_E = 1 / math.log(2)
SIZE_UNIT = 32  # Head sizes are multiples of this.
_CHUNK_BITS = CHUNK.bit_length() - 1
_WIDEST_KEY = 128  # A warp holds 16 columns of the state in its registers.


class Tokens(NamedTuple):
    """From the start of a chunk to the end of its sample."""

    row: "Int32"  # Of the batch.
    start: "Int32"
    stop: "Int32"
    slot: "Int32"

    @property
    def chunks(self) -> "Int32":
        return (self.stop - self.start + (CHUNK - 1)) >> _CHUNK_BITS

    def after(self, chunks: "Int32") -> "Tokens":
        return Tokens(self.row, self.start + chunks * CHUNK, self.stop, self.slot + chunks)

    def of(self, tensor: Any, head: "Int32") -> Any:
        """In a tensor with a row for each token."""
        return tensor[self.row, self.start : self.stop, head]

    def slot_of(self, tensor: Any, head: "Int32") -> Any:
        return tensor[self.row, self.slot, head]


def refusal(dtype: torch.dtype, key_size: int, value_size: int = SIZE_UNIT) -> Refusal | None:
    """fp16 lacks the range: the factors of a normalisation are applied to operands that are then rounded."""
    if dtype != DTYPE:
        return Refusal(Reason.DTYPE, f"the rule's kernels take {dtype_name(DTYPE)}; got {dtype_name(dtype)}")
    if key_size % SIZE_UNIT or key_size > _WIDEST_KEY:
        detail = f"key size {int(key_size)} is not a multiple of {SIZE_UNIT} up to {_WIDEST_KEY}"
        return Refusal(Reason.SHAPE, detail)
    if value_size % SIZE_UNIT:
        return Refusal(Reason.SHAPE, f"value size {int(value_size)} is not a multiple of {SIZE_UNIT}")
    return None


def group_of(t: Any) -> int:
    """The value heads that each key head serves."""
    return int(t.factors.shape[2]) // int(t.key.shape[2])


def members_of(block: "Block", group: int) -> list[tuple["Int32", "Boolean"]]:
    """Shares a group's heads out among the warps: each of this warp's, and whether there is such a one."""
    indices = [block.warp.index + first for first in range(0, group, block.tile.workers)]
    return [(block.choose(each < group, each, 0), each < group) for each in indices]


def count_key_chunks(t: Any, tile: Tile) -> int:
    """The blocks of a kernel that has one for each slot and key head."""
    return math.prod(t.factors.shape[:2]) * t.key.shape[2]


def key_chunk(block: "Block", t: Any) -> tuple[Tokens, "Int32"]:
    """Such a block's tokens, of which there may be none, and its key head."""
    (slot, head), slots = block.divmod(block.index, t.key.shape[2]), t.factors.shape[1]
    if not t.cu_seqlens:
        row, slot = block.divmod(slot, slots)
        return sample_at(block, t, row).after(slot), head
    index = block.last_where(
        t.cu_seqlens.shape[0] - 1, lambda at: (t.cu_seqlens[at].load() >> _CHUNK_BITS) + at <= slot
    )
    sample = sample_at(block, t, block.warp.uniform(index))
    return sample.after(_clamped(block, slot - sample.slot, 0, slots)), head


def sample_at(block: "Block", t: Any, index: "Int32") -> Tokens:
    """Whatever the boundaries hold, it lies within the tensors."""
    tokens = t.key.shape[1]
    if not t.cu_seqlens:
        return Tokens(index, 0, tokens, 0)
    start = _clamped(block, t.cu_seqlens[index].load(), 0, tokens)
    stop = _clamped(block, t.cu_seqlens[index + 1].load(), start, tokens)
    start, stop = block.warp.uniform(start), block.warp.uniform(stop)
    return Tokens(0, start, stop, (start >> _CHUNK_BITS) + index)


def _clamped(block: "Block", value: "Int32", least: "Int32", most: "Int32") -> "Int32":
    value = block.choose(value > least, value, least)
    return block.choose(value < most, value, most)
