"""Whether only the libraries' own code runs among the passes of a trainer's step."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from torch.nn import Module

from cutekernels._compat import has_global_hooks, has_gradient_hooks, own_parameters
from cutekernels.integrations.hf.looks import LIBRARIES, has_only
from cutekernels.integrations.hf.optimizers import listens_to, without_ours
from cutekernels.integrations.hf.steps import PASS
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
    own = {name for name in vars(trainer) if inspect.isfunction(getattr(type(trainer), name, None))}
    methods = (without_ours(getattr(trainer, name)) for name in own - _APART | _IN_A_PASS)
    if {type(trainer).__module__, *map(home_of, methods)}.difference(homes):
        return False
    if trainer.compute_loss_func or listens_to(trainer, "on_substep_end"):
        return False
    return not has_global_hooks() and all(map(_is_a_librarys, modules))


def _is_a_librarys(module: Module) -> bool:
    stock, own = (
        stock_class(module),
        (vars(module).get(name) for name in ("forward", "_loss_function", "train")),
    )
    functions = (each for outer in (stock.forward, *own) for each in layers(outer))
    if not all(each.startswith(_LIBRARIES) for each in (stock.__module__, *map(home_of, functions))):
        return False
    weights = (each for each in own_parameters(module).values() if each is not None)
    return has_only(_LIBRARIES, module) and not any(map(has_gradient_hooks, weights))
