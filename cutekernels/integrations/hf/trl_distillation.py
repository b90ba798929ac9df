"""The loss of TRL's `DistillationTrainer` on `fused_linear_jsd`.

A method of the trainer calls a global function with both models' hidden states and heads. The class stays as
it is, and the one trainer gets a copy of that method, which is rerouted.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels.core.sharded import is_sharded
from cutekernels.integrations.hf import causal_lm, trl, trl_losses, trl_routes
from cutekernels.integrations.hf.adapters import copies_of
from cutekernels.integrations.hf.trl_heads import DIVERGENCE, UNKNOWN, Arguments, TrlHead, find_head
from cutekernels.integrations.hf.wrappers import without_ours, wrap
from cutekernels.integrations.lm_head.loss import LossOptions
from cutekernels.integrations.rewrite import Function, UnsafeError
from cutekernels.integrations.rewrite.source import with_closure
from cutekernels.ops.linear_loss import fused_linear_jsd

if TYPE_CHECKING:
    from transformers import Trainer

_UNREACHED = "the trainer's loss goes round the method that cutekernels.patch rerouted"
# Of either model in the mixture. Our op's error does not shrink with it, as the loss does.
_LEAST_WEIGHT = 1e-4

# By the stock method and its code. A trainer that held one could not be copied or pickled.
_rerouted: dict[tuple[FunctionType, CodeType], FunctionType] = {}


def find_divergence(trainer: Trainer, models: Iterable[Module], device: torch.device) -> TrlHead:
    """`models` are the student and then its teachers."""
    student, *teachers = (_obstacle_of(trainer.accelerator.unwrap_model(each)) for each in models)
    if student:
        raise UnsafeError(f"the student's head has a {student}")
    if teachers and all(teachers):
        raise UnsafeError(f"the teacher's head has a {teachers[0]}")
    for caller in trl_losses.methods_of(next(filter(trl_losses.is_trls, type(trainer).__mro__))):
        try:
            head = find_head(DIVERGENCE, caller, device)
        except UnsafeError:
            continue
        if getattr(without_ours(getattr(trainer, head.caller)), "__func__", None) is not caller:
            raise UnsafeError(f"the trainer's {head.caller} is overridden or wrapped")
        return head
    raise UnsafeError(UNKNOWN)


def _obstacle_of(model: Any) -> str | None:
    if getattr(model.get_output_embeddings(), "bias", None) is not None:
        return "bias"
    softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return None if softcap is None else "softcap"


def reroute(trainer: Trainer, head: TrlHead) -> None:
    stock = getattr(type(trainer), head.caller)
    copy = _rerouted[stock, stock.__code__] = with_closure(stock, stock.__closure__ or ())
    copy.__code__ = trl_routes.rerouted(stock, head)
    wrap(trainer, head.caller, _call_rerouted, trainer)


def _call_rerouted(method: Function, trainer: Trainer, /, *args: object, **kwargs: object) -> object:
    """It steps aside once the class has another method."""
    stock: Any = getattr(without_ours(method), "__func__", None)
    copy = _rerouted.get((stock, stock.__code__)) if isinstance(stock, FunctionType) else None
    return copy(trainer, *args, **kwargs) if copy else method(*args, **kwargs)


def compute_loss(
    compute: Function,
    trainer: Trainer,
    why_skipped: str | None,
    is_demanded: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> object:
    call = functools.partial(compute, *args, **kwargs)
    student = next((each for each in trainer.model.modules() if causal_lm.OPTIONS in vars(each)), None)
    # `verify` unpatches the student. A wrapper of the script's may hold an earlier patch's.
    if student is None or trl_routes.is_open(linear := copies_of(causal_lm.head_of(student))[0]):
        return call()
    if why_skipped:
        return trl_routes.pass_by(DIVERGENCE, linear, call, why_skipped)
    results = functools.partial(_results, vars(student)[causal_lm.OPTIONS])
    route = trl_routes.Route(DIVERGENCE, linear, is_demanded, _problem, results)
    return trl_routes.follow(route, call, _UNREACHED)


def _problem(given: Arguments) -> str | None:
    if not (given["beta"] in (0, 1) or _LEAST_WEIGHT <= given["beta"] <= 1 - _LEAST_WEIGHT):
        return f"beta is not 0, 1, or from {_LEAST_WEIGHT} to {1 - _LEAST_WEIGHT}"
    weights = given["student_lm_head_weight"], given["teacher_lm_head_weight"]
    scales = given["student_logit_scale"], given["teacher_logit_scale"]
    return trl_routes.problem_with(weights, scales, "DTensor")


def _results(
    options: LossOptions,
    /,
    *,
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None,
    student_logit_scale: float,
    teacher_logit_scale: float,
    temperature: float,
    vocab_size: int | None = None,
    **unused: object,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the sum of the student's entropies, and the number of tokens that were scored."""
    is_scored = completion_mask.flatten() != 0
    tokens = is_scored.nonzero()[:, 0]
    classes = len(student_lm_head_weight) if vocab_size is None else vocab_size
    hidden, weight = _layer(student_hidden_states, student_lm_head_weight, tokens, classes)
    chunk_size = options["chunk_size"]
    if chunk_size is None and not weight.requires_grad:
        chunk_size = trl.chunk_size_in_trls_memory(len(tokens), *weight.shape)
    loss, entropy = fused_linear_jsd(
        hidden,
        weight,
        *_layer(teacher_hidden_states, teacher_lm_head_weight, tokens, classes),
        jsd_beta=float(beta),
        temperature=float(temperature),
        chunk_size=chunk_size,
        logit_scale=float(student_logit_scale),
        teacher_logit_scale=float(teacher_logit_scale),
        return_entropy=True,
    )
    if num_items_in_batch is not None:  # Ours is a mean over these tokens.
        divisor = (
            num_items_in_batch.to(loss) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
        )
        loss = loss * len(tokens) / divisor
    return loss, entropy.sum(), is_scored.sum()


def _layer(hidden: Tensor, weight: Any, tokens: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """These tokens, and the first classes. FSDP2 leaves a head sharded if nothing calls it."""
    if is_sharded(weight):
        weight = weight.full_tensor().to(hidden.dtype)
    scored = hidden.flatten(0, -2).index_select(0, tokens)
    return scored, weight[:classes] if classes < len(weight) else weight
