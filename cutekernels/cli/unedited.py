"""What becomes of `Trainer.train` under `cutekernels run`."""

import contextlib
import functools
import os
import sys
import weakref
from typing import Any

import cutekernels as ck
from cutekernels._terminal import is_rank_zero
from cutekernels.integrations.hf import trainers, wrappers
from cutekernels.integrations.rewrite import Function
from cutekernels.integrations.rewrite.subclasses import change_of

_ours: weakref.WeakSet[Any] = weakref.WeakSet()  # The trainers that were patched here, and their modules.


def train(
    settings: dict[str, Any], stock: Function, trainer: Any, /, *args: object, **kwargs: object
) -> object:
    """A script that has called `patch` itself keeps its choices."""
    run, models = functools.partial(stock, trainer), trainers.models_of(trainer).values()
    modules = [each for model in models for each in model.modules()]
    is_the_scripts = wrappers.has_any(trainer) and trainer not in _ours
    is_the_scripts |= any(change_of(each) and each not in _ours for each in modules)
    if not is_the_scripts and not all(each in _ours for each in (trainer, *models)):
        _show(ck.patch(trainer, **settings["patch"]))
        _ours.update([trainer, *modules])
        run = functools.partial(trainers.train, run, trainer)  # This call has passed the patch's wrapper by.
    if not any(map(change_of, modules)):
        return run(*args, **kwargs)
    with contextlib.suppress(OSError):  # It is gone already, or on another machine.
        os.remove(settings["unpatched"])
    outcome = run(*args, **kwargs)
    _show(ck.summary())
    return outcome


def _show(table: object) -> None:
    """Standard output is the script's."""
    if is_rank_zero():
        print(table, file=sys.stderr)
