"""Has a trainer's fp32 weights cast once for each step, if only the libraries' code runs among its passes."""

from __future__ import annotations

import contextlib
import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cutekernels._compat import has_global_hooks, has_gradient_hooks
from cutekernels.core.casts import Casts
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.hf.looks import LIBRARIES, has_only
from cutekernels.integrations.hf.optimizers import listens_to, without_ours
from cutekernels.integrations.hf.steps import Follower
from cutekernels.integrations.memory.budget import UNSEEN_STATE, Budget, budget_of
from cutekernels.integrations.rewrite import Function
from cutekernels.integrations.rewrite.guards import home_of
from cutekernels.integrations.rewrite.hooks import layers
from cutekernels.integrations.rewrite.subclasses import stock_class

if TYPE_CHECKING:
    from transformers import Trainer

STEP = "training_step"  # The trainer's method for a pass.
_IN_A_PASS = {STEP, "compute_loss", "_prepare_inputs"}
_APART = {
    "train",
    "evaluate",
    "log",
    "save_model",
    "floating_point_ops",
}  # Outside a step, or it only counts.
# The others generate in a pass, and may merge adapters for that.
_PLAIN_TRAINERS = {"transformers.trainer", *(f"trl.trainer.{each}_trainer" for each in ("sft", "dpo", "kto"))}
_LIBRARIES = tuple(f"{each}." for each in (*LIBRARIES, "torch", "accelerate", "trl"))


class Caster(Follower):
    """For one trainer. Its copies give way when the card's memory is needed."""

    size = 0  # The allocator counts them.

    def __init__(self) -> None:
        super().__init__()
        self._casts, self._has_use = Casts(), True
        self._budget: Budget | None = None  # While it keeps copies.

    def drop(self) -> None:
        self._casts.vouch_for(())
        if self._budget:
            self._budget.pools.discard(self)
        self._budget = None

    def begin_pass(self, trainer: Trainer, batch: object) -> Casts | None:
        if not self._advance(batch):
            return None
        if self._has_use and not self._has_begun:
            self._has_begun = True
            self._begin_step(trainer)
        return self._casts if self._budget else None

    def _begin_step(self, trainer: Trainer) -> None:
        parameters, device = [*trainer.model.parameters()], trainer.args.device
        weights = [each for each in parameters if _is_cast(each, device)]
        self._has_use = 2 * (count := _count(weights)) > _count(parameters)  # Adapters are not worth a walk.
        if not self._has_use or (budget := budget_of(device)) is None:
            return self.drop()
        budget.renew(None)
        if not (_is_plain(trainer) and not any(map(has_gradient_hooks, parameters))):
            return self._give_up("code of your own runs among a step's passes")
        trained = 0 if trainer.optimizer.state else sum(t.nbytes for t in parameters if t.requires_grad)
        if not (self._budget or budget.can_hold(2 * count + UNSEEN_STATE * trained)):
            return self._give_up("the card has no room for their copies")
        self._casts.vouch_for(weights)
        self._budget = budget
        budget.pools.add(self)

    def _give_up(self, problem: str) -> None:
        self.drop()
        lose_fusion("optimizer", f"fp32 weights are cast in each pass, because {problem}", warns=False)


def take_pass(
    step: Function, trainer: Trainer, caster: Caster, model: Module, inputs: object, *args: Any, **kwargs: Any
) -> object:
    casts = caster.begin_pass(trainer, inputs)
    try:
        with casts.in_use(trainer.args.device) if casts else contextlib.nullcontext():
            return step(model, inputs, *args, **kwargs)
    except BaseException:  # The trainer may try again with a smaller batch.
        caster.drop()
        raise


def _is_cast(weight: Tensor, device: torch.device) -> bool:
    is_matrix = type(weight) is Parameter and weight.ndim > 1 and weight.is_contiguous()
    return is_matrix and weight.dtype == torch.float32 and weight.device.type == device.type


def _count(tensors: list[Tensor]) -> int:
    return sum(each.numel() for each in tensors)


def _is_plain(trainer: Trainer) -> bool:
    own = {name for name in vars(trainer) if inspect.isfunction(getattr(type(trainer), name, None))}
    methods = (without_ours(getattr(trainer, name)) for name in own - _APART | _IN_A_PASS)
    if {type(trainer).__module__, *map(home_of, methods)} - _PLAIN_TRAINERS:
        return False
    if trainer.compute_loss_func or listens_to(trainer, "on_substep_end"):
        return False
    return not has_global_hooks() and all(map(_is_a_librarys, trainer.model.modules()))


def _is_a_librarys(module: Module) -> bool:
    functions = (each for name in ("forward", "_loss_function") for each in layers(vars(module).get(name)))
    homes = stock_class(module).__module__, *map(home_of, functions)
    return all(each.startswith(_LIBRARIES) for each in homes) and has_only(_LIBRARIES, module)
