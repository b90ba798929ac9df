"""What one decoder's passes on one card have shown of the memory that they need."""

import math
from typing import NamedTuple

from cutekernels.integrations.memory.card import Usage


class _Sample(NamedTuple):
    tokens: int
    size: int
    is_exact: bool  # Otherwise it is an upper bound.

    def size_for(self, tokens: int) -> int:
        """At most, whichever part of it is fixed."""
        return self.size * max(tokens, self.tokens) // self.tokens


class Costs:
    """The *head* is all that runs between the last layer's two passes: the loss, and any reference model."""

    def __init__(self) -> None:
        self.per_token = 0.0  # The most that a layer's forward pass allocated in the last pass, freed or not.
        self.gradients = 0  # Of the largest layer.
        self.obstacle: str | None = None  # Why a recomputation cannot be left out.
        self._heads: dict[int, _Sample] = {}  # For each power of two of tokens.

    @property
    def are_known(self) -> bool:
        return bool(self._heads)

    def backward(self, forward: int, recomputes: bool) -> int:
        """What a layer's backward pass needs, if its forward pass allocated so much."""
        return forward * (1 + recomputes) + 2 * self.gradients

    def head(self, tokens: int) -> int:
        nearest = min(self._heads.values(), key=lambda each: abs(math.log(each.tokens / tokens)))
        return nearest.size_for(tokens)

    def note_head(self, tokens: int, before: Usage, after: Usage) -> None:
        """The process's peak is the user's to reset, so it shows the head's only where that has raised it.

        A mere bound never raises the estimate: it grows with what is dropped, and would have more dropped.
        """
        size = min(after.turnover - before.turnover, max(after.peak, after.allocated) - before.allocated)
        sample, known = (
            _Sample(tokens, max(size, 0), after.peak > before.peak),
            self._heads.get(tokens.bit_length()),
        )
        if known is not None:
            is_larger = size > known.size_for(tokens)
            if not (sample.is_exact and is_larger if known.is_exact else sample.is_exact or not is_larger):
                return
        self._heads[tokens.bit_length()] = sample
