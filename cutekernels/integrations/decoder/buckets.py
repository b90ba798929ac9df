"""A packed row in the fixed shape that a graph takes, with all that varies in one table on the device.

The spare tokens are copies of the first, in a sample of their own, and get no gradient. So they are finite,
add nothing to any weight's gradient, and raise no FP8 scale.
"""

from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from cutekernels.core.sizes import ceil_div, next_power_of_two, round_up
from cutekernels.integrations.decoder.packing import Copier, Indices, Packing
from cutekernels.integrations.rewrite import UnsafeError

_SMALLEST_STEP, _STEPS_TO_DOUBLE = 64, 8
_FEWEST_SAMPLES = 16


class Bucket(NamedTuple):
    tokens: int
    samples: int  # With one for the spare tokens, and one for the spare keys.
    spread: int  # The keys for each token. It is above 1 where samples share a prefix.
    rows: int = 0  # For layers with a state, with one for the spare tokens. Each costs them a chunk's memory.

    @classmethod
    def of(cls, packing: Packing) -> "Bucket":
        """The smallest that takes it."""
        (queries, keys), tokens = packing.lengths, _rounded(packing.tokens)
        spread = ceil_div(int(keys.sum()), packing.tokens)
        samples = max(next_power_of_two(len(queries) + 2), _FEWEST_SAMPLES)
        return cls(tokens, samples, next_power_of_two(spread), (packing.batch + 1) * packing.has_state)

    def joined(self, other: "Bucket") -> "Bucket":
        return Bucket(*map(max, self, other))

    def widened(self, tokens: float) -> "Bucket":
        return self._replace(tokens=max(_rounded(max(int(tokens), 1)), self.tokens))

    @property
    def sizes(self) -> list[int]:
        """Of the table's parts: each token's source, the three boundaries, and a Copier's for the keys."""
        keys = self.tokens * self.spread
        boundaries = self.samples + 1, self.samples + 1, self.rows + 1
        return [self.tokens, *boundaries] + [keys, keys, self.tokens] * (self.spread > 1)

    def table_for(self, packing: Packing) -> Tensor:
        """On the host. Each part begins at a multiple of 16 bytes."""
        (queries, keys), spare = packing.lengths, self.tokens - packing.tokens
        unused = self.tokens * self.spread - int(keys.sum()) - spare
        parts = [np.pad(np.arange(packing.tokens), (0, spare))]
        parts += _boundaries(self.samples, queries, spare), _boundaries(self.samples, keys, spare, unused)
        parts += [_boundaries(self.rows, packing.row_lengths, spare) if self.rows else np.zeros(1, int)]
        if self.spread > 1:
            fillers = np.arange(packing.tokens, self.tokens), np.arange(unused) % self.tokens
            parts += Copier.tables_for(np.concatenate([packing.key_sources, *fillers]))
        return torch.from_numpy(
            np.concatenate([np.pad(each, (0, -len(each) % 4)) for each in parts], dtype=np.int32)
        )


class FixedPacking:
    """Stands for a Packing in a graph, and reads whichever table has been put in its place."""

    def __init__(self, bucket: Bucket, table: Tensor) -> None:
        starts = np.cumsum([0, *(round_up(size, 4) for size in bucket.sizes)]).tolist()
        self.sources, queries, keys, self._rows, *rest = (
            table[at : at + size] for at, size in zip(starts, bucket.sizes, strict=False)
        )
        self._cu_seqlens, self._to_samples = (queries, keys), Copier(*rest) if rest else None
        self.max_seqlen = bucket.tokens, bucket.tokens * bucket.spread

    def with_prefixes(self, heads: Tensor) -> Tensor:
        return self._to_samples.on_heads(heads) if self._to_samples else heads

    def cu_seqlens_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return self._cu_seqlens

    def rows_on(self, device: torch.device) -> Tensor:
        return self._rows

    def unpack(self, *args: object) -> NoReturn:
        raise UnsafeError("its attention runs as stock")


def _boundaries(count: int, lengths: Indices, *more: int) -> Indices:
    """Of so many samples, of which the last are empty."""
    ends = np.concatenate([[0], lengths, more]).cumsum()
    return np.pad(ends, (0, count + 1 - len(ends)), "edge")


def _rounded(tokens: int) -> int:
    return round_up(tokens, max(next_power_of_two(tokens) // (2 * _STEPS_TO_DOUBLE), _SMALLEST_STEP))
