"""Tells the passes of a trainer's step from other calls. Its `is_in_train` stays set after an interrupt."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.nn import Module

from cutekernels.integrations.rewrite import Function

if TYPE_CHECKING:
    from transformers import Trainer

FETCH, PASS = "get_batch_samples", "training_step"  # The trainer's methods that begin a step and take a pass.

Around = Callable[["Trainer", object], contextlib.AbstractContextManager[object]]  # Takes the pass's batch.


class Stances(NamedTuple):
    """Those of decoders, in one pass of a trainer."""

    vouched: dict[
        Module, Any
    ]  # Nothing can have changed the model since the last pass was replayed in these.
    replayed: dict[Module, Any]


stances: ContextVar[Stances | None] = ContextVar("stances", default=None)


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


def take_pass(
    step: Function,
    trainer: Trainer,
    arounds: Sequence[Around],
    model: object,
    inputs: object,
    *args: Any,
    **kwargs: Any,
) -> object:
    with contextlib.ExitStack() as stack:
        for each in arounds:
            stack.enter_context(each(trainer, inputs))
        return step(model, inputs, *args, **kwargs)
