"""Whether only the libraries' own code runs among the passes of a trainer's step."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import partialmethod
from types import FunctionType
from typing import TYPE_CHECKING

from torch.nn import Module

from cutekernels._compat import has_global_hooks, has_gradient_hooks, own_parameters
from cutekernels.integrations.hf.looks import LIBRARIES, has_only
from cutekernels.integrations.hf.optimizers import listens_to
from cutekernels.integrations.hf.steps import PASS
from cutekernels.integrations.hf.wrappers import without_ours
from cutekernels.integrations.rewrite.guards import home_of
from cutekernels.integrations.rewrite.hooks import layers
from cutekernels.integrations.rewrite.subclasses import stock_class

if TYPE_CHECKING:
    from transformers import Trainer

# The homes of trainers whose passes change nothing in the model; and of those that change no weight in it.
# The others generate in a pass, and may merge adapters for that.
KEEP_MODEL = frozenset({"transformers.trainer", "trl.trainer.sft_trainer"})
KEEP_WEIGHTS = KEEP_MODEL | {"trl.trainer.dpo_trainer", "trl.trainer.kto_trainer"}
_IN_A_PASS = {PASS, "compute_loss", "_prepare_inputs"}
_APART = {"train", "evaluate", "log", "save_model", "floating_point_ops"}  # The last only counts.
_LIBRARIES = tuple(f"{each}." for each in (*LIBRARIES, "torch", "accelerate", "trl"))


def is_plain(trainer: Trainer, homes: Collection[str], modules: Iterable[Module]) -> bool:
    """Of its model, only these modules are looked at."""
    methods = (without_ours(getattr(trainer, name)) for name in _IN_A_PASS)
    if {type(trainer).__module__, *map(home_of, methods)}.difference(homes):
        return False
    if trainer.compute_loss_func or listens_to(trainer, "on_substep_end") or has_global_hooks():
        return False
    return all(map(_has_own_methods, (trainer, trainer.accelerator))) and all(map(_is_plain, modules))


def has_a_librarys_forward(module: Module) -> bool:
    """Of its class."""
    stock = stock_class(module)
    return stock.__module__.startswith(_LIBRARIES) and _is_a_librarys(stock.forward)


def _has_own_methods(holder: object) -> bool:
    """A script may replace one on the instance, or on any of its classes."""
    members = [each for kind in type(holder).__mro__ for each in vars(kind).items()]
    methods = [(name, each) for name, each in members if isinstance(each, (FunctionType, partialmethod))]
    methods += [(name, vars(holder)[name]) for name in vars(holder).keys() & dict(methods).keys()]
    return all(_is_a_librarys(each) for name, each in methods if name not in _APART)


def _is_plain(module: Module) -> bool:
    own = (vars(module).get(name) for name in ("forward", "_loss_function", "train"))
    if not (
        has_a_librarys_forward(module) and all(map(_is_a_librarys, own)) and has_only(_LIBRARIES, module)
    ):
        return False
    return not any(has_gradient_hooks(each) for each in own_parameters(module).values() if each is not None)


def _is_a_librarys(function: object) -> bool:
    """With all its decorators."""
    return all(f"{home_of(each)}.".startswith((*_LIBRARIES, "contextlib.")) for each in layers(function))
