"""What becomes of `Trainer.train` under `cutekernels run`."""

import contextlib
import functools
import sys
import weakref
from pathlib import Path
from typing import Any

import cutekernels as ck
from cutekernels._terminal import is_rank_zero
from cutekernels.cli.startup.sitecustomize import PATCHED
from cutekernels.integrations.hf import trainers
from cutekernels.integrations.rewrite import Function
from cutekernels.integrations.rewrite.subclasses import change_of

_seen: weakref.WeakSet[Any] = weakref.WeakSet()


def train(
    settings: dict[str, Any], stock: Function, trainer: Any, /, *args: object, **kwargs: object
) -> object:
    """A script that has called `patch` itself keeps its choices."""
    run = functools.partial(stock, trainer)
    if trainer not in _seen and not _is_patched(trainer):
        _show(ck.patch(trainer, **settings["patch"]))
        run = functools.partial(
            trainers.train, run, trainer
        )  # This call has passed the patch's own wrapper by.
    _seen.add(trainer)
    if not _is_patched(trainer):
        return run(*args, **kwargs)
    with contextlib.suppress(OSError):  # The first process may have ended, or be on another machine.
        Path(settings["folder"], PATCHED).touch()
    outcome = run(*args, **kwargs)
    _show(ck.summary())
    return outcome


def _is_patched(trainer: Any) -> bool:
    return any(change_of(each) for model in trainers.models_of(trainer).values() for each in model.modules())


def _show(table: object) -> None:
    """Standard output is the script's."""
    if is_rank_zero():
        print(table, file=sys.stderr)
