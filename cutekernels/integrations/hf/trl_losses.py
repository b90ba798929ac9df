"""Which head a trainer's loss reads, going by the names in its methods."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from cutekernels.integrations.hf import trl
from cutekernels.integrations.hf.trl_heads import DIVERGENCE, LOGPROB, HeadKind
from cutekernels.integrations.rewrite.guards import home_of
from cutekernels.integrations.rewrite.hooks import layers

if TYPE_CHECKING:
    from transformers import Trainer

_DISTILLING = "DistillationTrainer.compute_loss", "DistillationTrainer._compute_loss"
_LIBRARIES = "trl.", "transformers.", "torch.", "cutekernels."  # Their helpers call no method of a trainer.


def is_trls(kind: type) -> bool:
    return kind.__module__.startswith("trl.")


def head_kind(trainer: Trainer) -> HeadKind | None:
    """None if it keeps a loss of TRL's that reads neither head. Any other loss may read log-probabilities."""
    methods = methods_of(type(trainer), trainer)
    if any(trl.is_trls(each) and each.__qualname__ in _DISTILLING for each in methods):
        return DIVERGENCE
    homes = {home_of(each).partition(".")[0] for each in methods if each.__name__ == "compute_loss"}
    if "trl" not in homes or "transformers" in homes:  # The second gives the model its labels.
        return LOGPROB
    constants = (each for method in methods for code in _codes(method.__code__) for each in code.co_consts)
    keywords = (name for each in constants for name in (each if isinstance(each, tuple) else [each]))
    return LOGPROB if trl.KEYWORD in keywords else None


def methods_of(kind: type, *instance: object) -> list[FunctionType]:
    """A trainer's `compute_loss` and all that it may call, without the decorators that say what they wrap."""
    holders = *instance, *kind.__mro__

    def look_up(name: str, start: int) -> list[tuple[FunctionType, str, int]]:
        found = ((_function_in(vars(each).get(name)), depth) for depth, each in enumerate(holders))
        return [(function, name, depth) for function, depth in found if function and depth >= start][:1]

    reached: list[FunctionType] = []
    for function, own_name, depth in (pending := look_up("compute_loss", 0)):
        if function in reached:
            continue
        reached.append(function)
        names = [name for code in _codes(function.__code__) for name in code.co_names]
        bases = [place for place, each in enumerate(holders) if getattr(each, "__name__", None) in names]
        for name in names:
            for start in (depth + 1 if name == own_name else 0, *bases):  # Its own name stands for a base's.
                pending += look_up(name, start)
        pending += [(each, own_name, depth) for each in map(_function_in, _held_by(function, names)) if each]
    return reached


def _held_by(function: FunctionType, names: list[str]) -> Iterator[object]:
    """A script's helpers, and what its decorators and replacements wrap."""
    if not home_of(function).startswith(_LIBRARIES):
        yield from map(function.__globals__.get, names)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                yield cell.cell_contents


def _function_in(value: Any) -> FunctionType | None:
    if not issubclass(type(value), (FunctionType, MethodType, functools.partial)):
        return None
    *_, inner = layers(value)
    if isinstance(inner, functools.partial):
        return _function_in(inner.func)
    return inner if isinstance(inner, FunctionType) else None


def _codes(code: CodeType) -> Iterator[CodeType]:
    """With that of its inner functions and comprehensions."""
    yield code
    for inner in code.co_consts:
        yield from _codes(inner) if isinstance(inner, CodeType) else ()
