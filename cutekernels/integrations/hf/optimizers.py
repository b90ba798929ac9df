"""Puts a trainer's default AdamW, and its clipping, on our kernels."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module, Parameter

from cutekernels._compat import has_step_hooks
from cutekernels.core.checks import AUTOCAST_FLOATS
from cutekernels.dispatch.choice import TORCH, current
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.hf import walks
from cutekernels.integrations.hf.wrappers import is_transformers_own
from cutekernels.integrations.rewrite import Function
from cutekernels.integrations.rewrite.guards import home_of
from cutekernels.optim import UNSERVED, AdamW

if TYPE_CHECKING:
    from transformers import Trainer

CREATE, CLIP, _NORM = "create_optimizer", "_clip_grad_norm", "_get_grad_norm"  # The trainer's methods.
_EVENTS = "on_pre_optimizer_step", "on_optimizer_step"  # A callback can read clipped gradients in these.


class _TrainersAdamW(AdamW):
    """The one that `unpatch` may turn back."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A scheduler keeps hold of this function, also when the optimiser is PyTorch's again."""
        step: Any = (AdamW if isinstance(self, AdamW) else torch.optim.AdamW).step
        step = step.__wrapped__ if getattr(step, "hooked", False) else step  # The hooks have been run.
        return step(self, closure)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return object.__new__, (torch.optim.AdamW,), torch.optim.AdamW.__getstate__(self)


_TrainersAdamW.__name__ = AdamW.__name__  # A trainer logs it.


def problem_of(trainer: Trainer) -> str | None:
    """Why its optimiser is left alone."""
    if trainer.args.optim not in ("adamw_torch", "adamw_torch_fused") or trainer.optimizer_cls_and_kwargs:
        return "it is not the default AdamW"
    if trainer.optimizer is not None and not isinstance(_inner(trainer), _TrainersAdamW):
        return "it has been made already"
    if not _are_stock(trainer, CREATE, CLIP, _NORM):
        return "this trainer makes it, or clips, in a way of its own"
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return "DeepSpeed or FSDP has a hand in it"
    return "its gradients are scaled for fp16" if trainer.accelerator.scaler else None


def create(make: Function, trainer: Trainer, *args: object, **kwargs: object) -> object:
    is_ours_to_make = trainer.optimizer is None and not problem_of(trainer)
    stock: Any = make(*args, **kwargs)
    if not is_ours_to_make or type(stock) is not torch.optim.AdamW:
        return stock
    weights = [each for group in stock.param_groups for each in group["params"]]
    is_unserved = any(group.get(name) for group in stock.param_groups for name in UNSERVED)
    if is_unserved or not all(type(each) is Parameter and each.dtype in AUTOCAST_FLOATS for each in weights):
        lose_fusion("optimizer", "it has an option or a parameter that our AdamW does not take", warns=False)
    elif current.request.backend == TORCH or all(each.is_cuda for each in weights):
        trainer.optimizer = _TrainersAdamW(stock.param_groups, compensated=False)
        trainer.optimizer.defaults |= stock.defaults
    return trainer.optimizer


def clip(stock: Function, trainer: Trainer, model: Module) -> object:
    """The gradients stay as they are, and the step scales them, unless anything could tell."""
    if not isinstance(optimizer := _inner(trainer), _TrainersAdamW):
        return stock(model)
    groups = optimizer.param_groups
    stepped = {id(each) for group in groups for each in group["params"] if each.grad is not None}
    if stepped != {id(each) for each in walks.parameters_of(model) if each.grad is not None}:
        lose_fusion("optimizer", "the trainer clips other gradients than its optimiser has", warns=False)
    elif not _are_stock(trainer, CLIP, _NORM):
        lose_fusion("optimizer", "the trainer clips in a way of its own", warns=False)
    elif _is_watched(optimizer) or listens_to(trainer, *_EVENTS):
        lose_fusion("optimizer", "a callback or a hook may read the clipped gradients", warns=False)
    else:
        return optimizer.clip_next_step(trainer.args.max_grad_norm)
    return stock(model)


def restore(trainer: Trainer) -> None:
    """The state is PyTorch's already, but that its unfused step counts on the host."""
    if not isinstance(optimizer := _inner(trainer), _TrainersAdamW):
        return
    ours = vars(AdamW([{"params": []}])).keys() - vars(torch.optim.AdamW([{"params": []}])).keys()
    for name in ours:
        vars(optimizer).pop(name, None)
    optimizer.__class__ = torch.optim.AdamW  # type: ignore[assignment]
    for state in optimizer.state.values() if not optimizer.defaults["fused"] else ():
        state["step"] = state["step"].cpu()


def listens_to(trainer: Trainer, *events: str) -> bool:
    """Whether any of its callbacks does."""
    base = sys.modules["transformers.trainer_callback"].TrainerCallback
    return any(
        getattr(getattr(callback, event), "__func__", None) is not getattr(base, event)
        for callback in trainer.callback_handler.callbacks
        for event in events
    )


def _are_stock(trainer: Trainer, *methods: str) -> bool:
    """A script may have wrapped ours, or replaced those of the class, since the patch."""
    return all(is_transformers_own(getattr(trainer, each, id)) for each in methods)


def _is_watched(optimizer: AdamW) -> bool:
    """By anyone but a scheduler."""
    is_wrapped = "step" in vars(optimizer) and not home_of(optimizer.step).startswith("torch.optim.")
    return is_wrapped or has_step_hooks(optimizer)


def _inner(trainer: Trainer) -> object:
    """Within Accelerate's wrappers."""
    optimizer: Any = trainer.optimizer
    while "optimizer" in getattr(optimizer, "__dict__", ()):
        optimizer = optimizer.optimizer
    return optimizer
