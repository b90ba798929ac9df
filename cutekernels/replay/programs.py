"""Recorded passes, remembered. At small sizes host time is the whole cost, so a call only looks one up."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from cutekernels._compat import count_dispatch_modes, is_transforming
from cutekernels.replay.recording import Ending, Program, Recording
from cutekernels.replay.specs import MAX_ALIGNMENT

# The least recently used leave first. A key has a program for each range of sizes that is planned alike.
MAX_KEYS, MAX_PROGRAMS = 4096, 64

Description = tuple[Hashable, list[tuple[int, ...]]]  # A call's key, and its tensors' shapes and strides.

PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)


class _Programs(list[Program]):
    """Those of one key, the last used first."""

    __slots__ = ("used",)
    used: int


_remembered: dict[Hashable, _Programs] = {}
_clock = itertools.count()
forget_programs = _remembered.clear  # For whoever changes what plans depend on.


class _Provisional:
    count = 0


def mark_provisional() -> None:
    """No pass that is now being recorded will be remembered, so the next such call plans again."""
    _Provisional.count += 1


def describe(
    tensors: Sequence[torch.Tensor | None], *settings: object, any_class: bool = False
) -> Description | None:
    """All that a call's checks and plans depend on. The key holds no size but the first tensor's width.

    None unless these are plain tensors in plain eager execution: anything else has to see a custom op.
    Inside that op, `any_class` of tensor will do.
    """
    if is_dynamo_compiling() or count_dispatch_modes() or is_transforming():
        return None
    key = list(settings)
    sizes: list[tuple[int, ...]] = []
    try:
        for t in tensors:
            if t is None:
                key.append(None)
            elif type(t) in PLAIN_CLASSES or any_class:
                sizes += t.shape, t.stride()
                key += t.ndim, t.dtype, t.device, t.requires_grad, t.data_ptr() % MAX_ALIGNMENT
            else:
                return None
    except RuntimeError:  # A sparse or nested tensor, which the checks will name.
        return None
    if sizes and sizes[1] and sizes[1][-1] == 1:
        key.append(sizes[0][-1])
    return tuple(key), sizes


def replay(
    call: Description | None,
    tensors: Sequence[torch.Tensor | None],
    record: Callable[..., object],
    args: Sequence[object] = (),
) -> tuple[Any, Ending | None]:
    """Run the program for such calls. If there is none, `record(recording, *args)` gives its outcome."""
    try:
        programs = call and _remembered.get(call[0])
    except TypeError:  # An unhashable argument, which the checks will name.
        programs = call = None
    sizes = call[1] if call else [each for t in tensors if t is not None for each in (t.shape, t.stride())]
    if programs:
        programs.used = next(_clock)
        for program in programs:
            if done := program(sizes, tensors):
                if program is not programs[0]:
                    programs[:] = program, *[other for other in programs if other is not program]
                return done
    marks, recording = _Provisional.count, Recording(tensors)
    program = recording.program(record(recording, *args))
    # `explain` plans meta tensors for any architecture.
    if call and marks == _Provisional.count and not any(t is not None and t.is_meta for t in tensors):
        _remember(call[0], program)
    done = program(sizes, tensors)
    assert done is not None
    return done


def _remember(key: Hashable, program: Program) -> None:
    programs = _Programs([program, *_remembered.get(key, [])[: MAX_PROGRAMS - 1]])
    programs.used, _remembered[key] = next(_clock), programs
    if len(_remembered) > MAX_KEYS:  # Many leave at once, so that few calls have to sort.
        for old, _ in sorted(_remembered.copy().items(), key=lambda item: item[1].used)[: MAX_KEYS // 16]:
            _remembered.pop(old, None)
