"""Which head a trainer's loss reads, going by the names in its methods."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import TYPE_CHECKING

from cutekernels.integrations.hf import trl
from cutekernels.integrations.hf.trl_heads import DIVERGENCE, LOGPROB, HeadKind

if TYPE_CHECKING:
    from transformers import Trainer

_DISTILLING = "DistillationTrainer.compute_loss", "DistillationTrainer._compute_loss"


def is_trls(kind: type) -> bool:
    return kind.__module__.startswith("trl.")


def head_kind(trainer: Trainer) -> HeadKind | None:
    """None if it keeps a loss of TRL's that reads neither head. Any other loss may read log-probabilities."""
    methods = methods_of(type(trainer))
    if any(trl.is_trls(each) and each.__qualname__ in _DISTILLING for each in methods):
        return DIVERGENCE
    losses = [each for each in methods if each.__name__ == "compute_loss"]
    if not (losses and trl.is_trls(losses[-1])):  # Also transformers', which gives the model its labels.
        return LOGPROB
    constants = (each for method in methods for code in _codes(method.__code__) for each in code.co_consts)
    keywords = (name for each in constants for name in (each if isinstance(each, tuple) else [each]))
    return LOGPROB if trl.KEYWORD in keywords else None


def methods_of(kind: type) -> list[FunctionType]:
    """A trainer's `compute_loss` and all that it may call, without their decorators."""
    reached = _definitions(kind, "compute_loss")[:1]
    for method in reached:
        for name in (each for code in _codes(method.__code__) for each in code.co_names):
            found = _definitions(kind, name)
            start = found.index(method) + 1 if method in found else 0  # Its own name stands for a base's.
            reached += [each for each in found[start : start + 1] if each not in reached]
    return reached


def _definitions(kind: type, name: str) -> list[FunctionType]:
    members = (vars(base).get(name) for base in kind.__mro__)
    unwrapped = (inspect.unwrap(each) for each in members if inspect.isfunction(each))
    return [each for each in unwrapped if inspect.isfunction(each)]


def _codes(code: CodeType) -> Iterator[CodeType]:
    """With that of its inner functions and comprehensions."""
    yield code
    for inner in code.co_consts:
        yield from _codes(inner) if isinstance(inner, CodeType) else ()
