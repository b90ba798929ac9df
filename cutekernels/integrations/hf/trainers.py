"""transformers' `Trainer`, and so TRL's trainers: the models that one holds, and its ways of calling them."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor
from torch.nn import Module

from cutekernels.dispatch.context import set_to
from cutekernels.integrations.decoder import pacing
from cutekernels.integrations.hf import (
    casting,
    memos,
    optimizers,
    steps,
    trl,
    trl_distillation,
    trl_losses,
    walks,
)
from cutekernels.integrations.hf.causal_lm import lazy_in_any_mode
from cutekernels.integrations.hf.trl_heads import DIVERGENCE, HeadKind, TrlHead
from cutekernels.integrations.hf.wrappers import follow_copies, wrap
from cutekernels.integrations.memory import budget
from cutekernels.integrations.rewrite import Function

if TYPE_CHECKING:
    from transformers import Trainer

_OTHER_MODELS = ("ref_model", "teacher_model", "teacher_models")
LIGER = "use_liger_kernel=True is ignored while the trainer is patched, or it would override the patch."


def is_trainer(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def models_of(trainer: Trainer) -> dict[str, Module]:
    """The policy, and any reference or teacher, by the prefix that its modules have in a report."""
    found = {"": trainer.model}
    for name in _OTHER_MODELS:
        found[name] = held = getattr(trainer, name, None)
        if isinstance(held, (list, tuple, dict)):
            keyed = held.items() if isinstance(held, dict) else enumerate(held)
            found |= {f"{name}.{key}": model for key, model in keyed}
    distinct = {model: prefix for prefix, model in reversed(found.items()) if isinstance(model, Module)}
    return {prefix: model for model, prefix in reversed(distinct.items())}


def autocasts(trainer: Trainer) -> bool:
    return trainer.accelerator.mixed_precision != "no"


def checkpoints(trainer: Trainer | None) -> bool:
    """Whether it will turn gradient checkpointing on."""
    return trainer is not None and bool(trainer.args.gradient_checkpointing)


def install(trainer: Trainer, patch: Callable[[Module], object], optimizes: bool, casts: bool) -> None:
    """For a trainer whose models are patched. `patch` serves any model that it makes later."""
    follow_copies(trainer)
    wrap(trainer, "prediction_step", _predict)
    wrap(trainer, "call_model_init", _make_model, patch)
    wrap(trainer, "train", train, trainer)
    followers: list[steps.Follower] = [memo := memos.Memo()]
    arounds: list[steps.Around] = [memo.around, walks.disabling_quickly]
    followers.append(counter := walks.Counter())
    wrap(trainer, "floating_point_ops", walks.count_operations, trainer, counter)
    if optimizes:
        wrap(trainer, optimizers.CREATE, optimizers.create, trainer)
        wrap(trainer, optimizers.CLIP, optimizers.clip, trainer)
    else:
        optimizers.restore(trainer)
    if optimizes and casts and autocasts(trainer):
        followers.append(caster := casting.Caster())
        arounds.append(caster.around)
    wrap(trainer, steps.FETCH, steps.fetch, followers)
    wrap(trainer, steps.PASS, steps.take_pass, trainer, arounds)
    if _has_trls_sft_loss(trainer):
        wrap(trainer, "compute_loss", _compute_sft_loss, trainer)


def install_divergence(trainer: Trainer, head: TrlHead | str, is_demanded: bool) -> None:
    """Reroute a distillation trainer's head, or note why it is skipped."""
    why_skipped = head if isinstance(head, str) else None
    wrap(trainer, "compute_loss", trl_distillation.compute_loss, trainer, why_skipped, is_demanded)
    if not isinstance(head, str):
        trl_distillation.reroute(trainer, head)


def notes_on(trainer: Trainer, wants_loss: bool, has_our_loss: bool, has_trls_head: bool) -> Iterator[str]:
    if trainer.args.use_liger_kernel:
        yield LIGER
    kind = type(trainer).__name__
    if wants_loss and trl_losses.head_kind(trainer) is None:
        yield f"{kind} keeps its own loss, which is not fused with the head."
        return
    if not (has_our_loss or has_trls_head):
        return
    if not has_trls_head and is_trls(trainer):
        yield f"{kind} keeps its own head. The loss is fused only where it gives the model its labels."
    if getattr(trainer.args, "precompute_ref_log_probs", False):
        yield "Reference log-probabilities that the stock code precomputed round differently."
    if _keeps_labels(trainer):
        yield f"With label smoothing or a compute_loss_func, {kind} builds the full logits for its loss."


def is_trls(trainer: Trainer) -> bool:
    return any(map(trl_losses.is_trls, type(trainer).__mro__))


def _has_trls_sft_loss(trainer: Trainer) -> bool:
    """A subclass's own loss may weigh the tokens."""
    loss = trainer.compute_loss
    return trl.is_trls(loss) and getattr(loss, "__qualname__", None) == "SFTTrainer.compute_loss"


def _keeps_labels(trainer: Trainer) -> bool:
    return trainer.label_smoother is not None or callable(trainer.compute_loss_func)


class Objective(NamedTuple):
    loss: Callable[[], object]  # Runs the forward pass.
    has_labels: bool  # Whether the model is given them.
    trls_head: HeadKind | None  # That which it asks for. The model may lack one for log-probabilities.


@contextlib.contextmanager
def rehearsal(trainer: Trainer, batch: object) -> Iterator[Objective]:
    """The loss as a training step computes it, by default of the first batch.

    The trainer's counters, buffered completions and metrics are put back afterwards.
    """
    with _attributes_kept(trainer), _attributes_kept(trainer.state), _attributes_kept(trainer.accelerator):
        passes = trainer.args.gradient_accumulation_steps
        vars(trainer).setdefault("current_gradient_accumulation_steps", passes)
        if batch is None:
            if trainer.train_dataset is None:
                raise ValueError("batch must be given, since the trainer has no train_dataset")
            batch = next(iter(trainer.get_train_dataloader()))
        trainer.model.train()
        with trainer.accelerator.autocast():
            inputs = trainer._prepare_inputs(batch)  # GRPO generates here.

        kind = trl_losses.head_kind(trainer)
        # In training, autocast comes with the model's forward. Distillation does not call that.
        autocast = contextlib.nullcontext if kind is DIVERGENCE else trainer.accelerator.autocast

        def loss() -> Tensor:
            with autocast(), trainer.compute_loss_context_manager():
                return trainer.compute_loss(trainer.model, dict(inputs))

        has_labels = "labels" in inputs and not _keeps_labels(trainer) and not is_trls(trainer)
        yield Objective(loss, has_labels, kind)


@contextlib.contextmanager
def _attributes_kept(holder: object) -> Iterator[None]:
    """It works on copies of its lists and dicts meanwhile."""
    before = dict(vars(holder))
    vars(holder).update({name: _copied(value) for name, value in before.items()})
    try:
        yield
    finally:
        vars(holder).clear()
        vars(holder).update(before)


def _copied(value: object) -> object:
    if not isinstance(value, (list, dict, set, deque)):
        return value
    copied = copy.copy(value)
    if isinstance(copied, dict):
        for name in copied:
            copied[name] = _copied(copied[name])
    return copied


def _predict(
    step: Function, model: Module, inputs: object, prediction_loss_only: bool, *args: object, **kwargs: object
) -> object:
    """An evaluation that wants only the loss builds no logits."""
    with lazy_in_any_mode() if prediction_loss_only else contextlib.nullcontext():
        return step(model, inputs, prediction_loss_only, *args, **kwargs)


def _compute_sft_loss(compute: Function, trainer: Trainer, *args: object, **kwargs: object) -> object:
    with trl.summing(trainer.args.loss_type != "dft"):
        return compute(*args, **kwargs)


def _make_model(
    make: Callable[..., Module], patch: Callable[[Module], object], *args: object, **kwargs: object
) -> Module:
    """A trainer with a `model_init` starts each run with a new model."""
    patch(model := make(*args, **kwargs))
    return model


def train(stock: Function, trainer: Trainer, *args: object, **kwargs: object) -> object:
    """Without Liger-Kernel. What follows it may need the memory of the graphs."""
    asked, trainer.args.use_liger_kernel = trainer.args.use_liger_kernel, False
    try:
        with set_to(pacing.passes_left, lambda: _passes_left(trainer)):
            return stock(*args, **kwargs)
    finally:
        trainer.args.use_liger_kernel = asked
        budget.drop_pools()


def _passes_left(trainer: Trainer) -> float:
    return (trainer.state.max_steps - trainer.state.global_step) * trainer.args.gradient_accumulation_steps
