"""The tensors and options that `attention` passes to its backends."""

import math
from typing import NamedTuple

from torch import Tensor

from cutekernels.core.operands import ABSENT, ColumnSum, Lookup, Operands, Read, RowInput, RowResult, T, Write
from cutekernels.replay.specs import dense_strides


class AttentionOptions(NamedTuple):
    """Each number but the scale is 0 where the call has none."""

    is_causal: bool
    scale: float
    window: int
    softcap: float
    max_queries: int  # This and the next are at least those of the longest sample.
    max_keys: int
    deterministic: bool


class Forward(Operands[T]):
    """Heads are [batch, heads, tokens, size]. The boundaries are both present or both absent.

    `lse` is [batch, heads, queries]: the logarithm of each softmax's denominator, its sink included. It is
    -inf where that has no terms.
    """

    shown = "query", "key", "value", "sinks", "cu_queries"

    query: Read[T]
    key: Read[T]
    value: Read[T]
    sinks: RowInput[T] = ABSENT
    cu_queries: Lookup[T] = ABSENT
    cu_keys: Lookup[T] = ABSENT
    y: Write[T]
    lse: RowResult[T]


class Backward(Operands[T]):
    shown = Forward.shown

    query: Read[T]
    key: Read[T]
    value: Read[T]
    sinks: RowInput[T] = ABSENT
    cu_queries: Lookup[T] = ABSENT
    cu_keys: Lookup[T] = ABSENT
    y: Read[T]
    lse: RowInput[T]
    dy: Read[T]
    dquery: Write[T] = ABSENT
    dkey: Write[T] = ABSENT
    dvalue: Write[T] = ABSENT
    dsinks: ColumnSum[T] = ABSENT


def finite(logits: Tensor) -> Tensor:
    """With 0 for -inf, so that it can be subtracted from -inf."""
    return logits.where(logits != -math.inf, 0.0)


def shares_of(logits: Tensor, lse: Tensor) -> Tensor:
    """Their weights in a softmax with this `lse`."""
    return (logits - finite(lse)).exp()


def empty_heads(like: Tensor, size: int | None = None) -> Tensor:
    """Token-major, as the projections on either side of attention are. It may have another head size."""
    batch, heads, tokens, width = *like.shape[:3], like.shape[3] if size is None else size
    by_batch, by_token, by_head, _ = dense_strides((batch, tokens, heads, width))
    return like.new_empty_strided((batch, heads, tokens, width), (by_batch, by_head, by_token, 1))
