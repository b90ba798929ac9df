"""The tensors and options of the gated delta rule's four kernels. docs/linear-attention.md has their maths.

A sample is cut into chunks of `CHUNK` tokens, from its own first token. Each chunk has a *slot* in the
tensors that the kernels hand on. With boundaries, sample `s` has the slots from `cu_seqlens[s] // CHUNK + s`.
A slot that has no tokens holds anything, and so does all above a diagonal block of 16×16.

| Operand | Shape | Dtype |
|---|---|---|
| `query`, `key` | `[batch, tokens, key heads, key size]` | the rule's |
| `value`, `errors`, `y` | `[batch, tokens, heads, value size]` | the rule's |
| `log_decay`, `beta` | `[batch, tokens, heads]` | any |
| `initial_state`, `final_state` | `[samples, heads, key size, value size]` | at least fp32 |
| `factors` | `[batch, slots, heads, len(Factor), CHUNK]` | at least fp32 |
| `inverse` | `[batch, slots, heads, 2, CHUNK, CHUNK]` | the rule's |
| `scores` | `[batch, slots, heads, CHUNK, CHUNK]` | the rule's |
| `states` | `[batch, slots, heads, value size, key size]` | the rule's |

A gradient has its tensor's shape and dtype.
"""

import enum
from typing import NamedTuple

from torch import Tensor

from cutekernels.core.operands import ABSENT, Lookup, Operands, Read, RowInput, RowResult, T, Write
from cutekernels.core.sizes import ceil_div

CHUNK = 64
NORM_EPS = 1e-6  # It is added to the sum of a query's or a key's squares.
LEAST_LOG_DECAY = -128.0  # Any lower one counts as this, whose exponential is already zero in fp32.


class RuleOptions(NamedTuple):
    scale: float
    normalizes: bool


class Factor(enum.IntEnum):
    """The rows of `factors`. Past a sample's end lie tokens of zeros, with a log-decay and a beta of zero."""

    DECAY = 0  # From the chunk's start to the token, inclusive. The last is the whole chunk's.
    QUERY_READ = 1  # DECAY * QUERY_NORM
    KEY_READ = 2  # DECAY * KEY_NORM
    KEY_WRITE = 3  # BETA * KEY_NORM * the decay over the chunk's later tokens
    QUERY_NORM = 4  # The scale, over the query's length if that is normalised.
    KEY_NORM = 5  # 1, or that over the key's length.
    BETA = 6
    LOG_DECAY = 7  # The token's own.


def count_samples(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def count_slots(tokens: int, cu_seqlens: Tensor | None) -> int:
    """In each row of the batch."""
    return ceil_div(tokens, CHUNK) if cu_seqlens is None else tokens // CHUNK + cu_seqlens.shape[0] - 1


class Solve(Operands[T]):
    """What each chunk needs of its own tokens alone.

    With `weights[i, j] = beta[j] * (the decay over tokens j + 1 to i)`, and normalised queries and keys:

    - `scores` is `tril(weights * (query @ key.T))`;
    - `inverse` is that of `I + tril(weights * (key @ key.T), -1)`, as a rounded term and what that left.
    """

    shown = "query", "key"

    query: Read[T]
    key: Read[T]
    log_decay: RowInput[T]
    beta: RowInput[T]
    cu_seqlens: Lookup[T] = ABSENT
    factors: RowResult[T]
    inverse: Write[T]
    scores: Write[T]


class Scan(Operands[T]):
    """Carries the state through a sample's chunks. `states` are those before each chunk, transposed.

    A token's error is its value, less what the state recalls for its key.
    """

    shown = "query", "key", "value"

    query: Read[T]
    key: Read[T]
    value: Read[T]
    factors: RowInput[T]
    inverse: Read[T]
    scores: Read[T]
    cu_seqlens: Lookup[T] = ABSENT
    initial_state: RowInput[T] = ABSENT
    y: Write[T]
    final_state: RowResult[T] = ABSENT
    errors: Write[T]
    states: Write[T]


class ScanBack(Operands[T]):
    """The same for the state's gradient, from the last chunk. `dstates` are those after each chunk."""

    shown = "query", "key", "dy"

    query: Read[T]
    key: Read[T]
    dy: Read[T]
    factors: RowInput[T]
    inverse: Read[T]
    scores: Read[T]
    cu_seqlens: Lookup[T] = ABSENT
    dfinal_state: RowInput[T] = ABSENT
    dvalue: Write[T]
    dinitial_state: RowResult[T] = ABSENT
    dstates: Write[T]


class Gradients(Operands[T]):
    """The other gradients, for each chunk apart. A key head's are summed over the heads that it serves."""

    shown = ScanBack.shown

    query: Read[T]
    key: Read[T]
    dy: Read[T]
    dvalue: Read[T]
    errors: Read[T]
    factors: RowInput[T]
    states: Read[T]
    dstates: Read[T]
    cu_seqlens: Lookup[T] = ABSENT
    dquery: Write[T]
    dkey: Write[T]
    dlog_decay: RowResult[T]
    dbeta: RowResult[T]
