"""Tells the passes of a trainer's step from other calls. Its `is_in_train` stays set after an interrupt."""

from collections.abc import Sequence
from typing import Any

from cutekernels.integrations.rewrite import Function

FETCH = "get_batch_samples"  # The trainer's method that begins a step.


class Follower:
    """For work that is done once in each step."""

    def __init__(self) -> None:
        self._batches: list[object] = []  # Those of the step that are still to come.
        self._has_begun = False

    def expect(self, batches: Sequence[object]) -> None:
        self._batches, self._has_begun = [*batches], False

    def _advance(self, batch: object) -> bool:
        """Whether it is the step's next. Only the trainer's own loop brings a step's batches in turn."""
        if self._batches and self._batches.pop(0) is batch:
            return True
        self._batches = []
        return False


def fetch(get: Function, followers: Sequence[Follower], *args: object, **kwargs: object) -> object:
    found: Any = get(*args, **kwargs)
    for each in followers:
        each.expect(found[0])
    return found
