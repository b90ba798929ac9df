"""Lets a checkpoint's recomputation take a costly op's outputs from the forward pass."""

from contextvars import ContextVar
from typing import Any, NamedTuple

from cutekernels._compat import version_of
from cutekernels.core.tensors import Tensors


class _Call(NamedTuple):
    description: object
    outputs: Tensors  # The results come first.
    versions: list[int]
    state: tuple[Any, ...]


class Memo:
    """The calls of one checkpointed function, in their order."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._place: int | None = None  # Within a recomputation.

    def __bool__(self) -> bool:
        return bool(self._calls)

    def note(self, description: object, outputs: Tensors, state: tuple[Any, ...]) -> None:
        if self._place is None:
            self._calls.append(_Call(description, _aliases(outputs), _versions(outputs), state))

    def rewind(self) -> None:
        self._place = 0

    def recall(self, description: object) -> tuple[Tensors, tuple[Any, ...]] | None:
        """The next call's outputs and state, unless it was another, or they have been overwritten."""
        if self._place is None or self._place >= len(self._calls):
            return None
        call, self._place = self._calls[self._place], self._place + 1
        is_intact = call.description == description and call.versions == _versions(call.outputs)
        return (_aliases(call.outputs), call.state) if is_intact else None

    def clear(self) -> None:
        self._calls.clear()


memo: ContextVar[Memo | None] = ContextVar("memo", default=None)


def _aliases(tensors: Tensors) -> Tensors:
    return tuple(None if each is None else each.detach() for each in tensors)


def _versions(tensors: Tensors) -> list[int]:
    return [version_of(each) for each in tensors if each is not None]
