"""TRL's head on `fused_linear_logprob`. TRL keeps its losses, and we give them their log-probabilities.

A TRL trainer binds a forward on its model, which takes `fused_lm_head=True` and then calls a global
autograd function. That forward is a closure made for the one model, but Accelerate may have wrapped it since.
So it stays where it is, and its code is rerouted.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels.core.tensors import autocast_dtype
from cutekernels.dispatch.context import set_to
from cutekernels.integrations.hf import trl_routes
from cutekernels.integrations.hf.trl_heads import LOGPROB, OUTPUTS, Arguments, TrlHead
from cutekernels.integrations.lm_head.loss import LossOptions
from cutekernels.integrations.lm_head.mirrors import mirrored
from cutekernels.integrations.rewrite.guards import home_of
from cutekernels.integrations.rewrite.hooks import layers
from cutekernels.ops.cross_entropy.criterion import LogprobOutputs
from cutekernels.ops.linear_loss import fused_linear_logprob
from cutekernels.ops.linear_loss.cross_entropy import USUAL_CHUNK_SIZE, logprob_for_a_sum

KEYWORD = "fused_lm_head"  # With which a trainer asks its model for log-probabilities.
_PASS_LABELS_ON = "cutekernels.", "accelerate.", "torch.amp."
_TRLS_TILE = 4096, 32768  # The most tokens, and the classes, whose logits TRL's own head holds.
_CHUNK_STEP, _SMALLEST_CHUNK = 128, 256  # With fewer tokens, a matmul waits for the weight.


class TrlOptions(LossOptions, total=False):
    """A model's options, once its trainer is patched."""

    policy_trains_head: bool  # Whether the trainer's policy trains its own head.
    head_is_demanded: bool  # Whether `patch` was given `loss=True`.
    why_head_is_skipped: str


_is_summed: ContextVar[bool] = ContextVar("is_summed", default=False)


def is_trls(function: object) -> bool:
    return home_of(function).startswith("trl.")


def forward_of(model: Module) -> FunctionType | None:
    """The function that TRL has bound on this model, or None."""
    return next(filter(is_trls, layers(vars(model).get("forward"))), None)


def has_head(model: Module) -> bool:
    """Whether a TRL trainer asks this model for log-probabilities, in place of its loss."""
    return (forward := forward_of(model)) is not None and KEYWORD in forward.__code__.co_varnames


def install(model: Module, options: TrlOptions, head: TrlHead | str, trains: bool, is_demanded: bool) -> None:
    """Reroute the model's head, or note why it is skipped."""
    if isinstance(head, str):
        options["why_head_is_skipped"] = head
    elif (forward := forward_of(model)) is not None:
        forward.__code__ = trl_routes.rerouted(forward, head)
        options["policy_trains_head"], options["head_is_demanded"] = trains, is_demanded


def restore_head(model: Module) -> None:
    if (forward := forward_of(model)) is not None:
        forward.__code__ = trl_routes.unrouted(forward)


@contextlib.contextmanager
def heads_kept(models: Iterable[Module]) -> Iterator[None]:
    """Each is rerouted afterwards if it is now."""
    kept = [(forward, forward.__code__) for forward in map(forward_of, models) if forward is not None]
    try:
        yield
    finally:
        for forward, code in kept:
            forward.__code__ = code


def summing(is_summed: bool) -> contextlib.AbstractContextManager[None]:
    """Whether the trainer's loss is a plain sum of the log-probabilities. Only time depends on it."""
    return set_to(_is_summed, is_summed)


def is_summed() -> bool:
    return _is_summed.get()


def run_with_head(head: Module, options: TrlOptions, forward: Callable[[], object]) -> object:
    """A forward pass of a patched model with `fused_lm_head=True`."""
    if "policy_trains_head" not in options:
        advice = "only the model was patched. Call cutekernels.patch(trainer)"
        return trl_routes.pass_by(LOGPROB, head, forward, options.get("why_head_is_skipped", advice))
    results = functools.partial(_results, options)
    route = trl_routes.Route(LOGPROB, head, options["head_is_demanded"], _problem, results)
    return trl_routes.follow(route, forward, "TRL's forward is new. Call cutekernels.patch(trainer) again")


def ahead(
    model: Module, forward: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """TRL picks the labelled tokens with a mask, for which the host would wait until the layers have run."""
    name = "labels" if kwargs.get("shift_labels") is None else "shift_labels"
    if torch.compiler.is_compiling() or name not in kwargs or not _leads_straight_to_trl(model):
        return forward(*args, **kwargs)
    with mirrored(kwargs[name]) as labels:
        return forward(*args, **kwargs | {name: labels})


def _leads_straight_to_trl(model: Module) -> bool:
    """Whether nobody else would get the labels on their way."""
    homes = map(home_of, layers(vars(model).get("forward")))
    return next((each for each in homes if not each.startswith(_PASS_LABELS_ON)), "").startswith("trl.")


def _problem(given: Arguments) -> str | None:
    if not set(given["outputs"]) <= {"log_probs", *OUTPUTS}:
        return f"it lacks one of the outputs {given['outputs']}"
    return trl_routes.problem_with([given["weight"]], [given["logit_scale"]])


def _results(
    options: TrlOptions,
    /,
    *,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    vocab_size: int | None = None,
    **unused: object,
) -> tuple[Tensor | None, ...]:
    if vocab_size is not None:
        weight, bias = weight[:vocab_size], None if bias is None else bias[:vocab_size]
    if not torch.is_grad_enabled():
        # A frozen head has another schedule, which rounds differently. A reference must round as its policy.
        weight = weight.detach().requires_grad_(options["policy_trains_head"])
    if autocast_dtype(hidden) is None and weight.dtype != hidden.dtype:  # As under `cast_lm_head_to_fp32`.
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    found = log_probabilities(
        hidden,
        weight,
        targets,
        bias,
        is_summed=is_summed(),
        temperature=temperature,
        softcap=final_logit_softcapping,
        logit_scale=logit_scale,
        chunk_size=options["chunk_size"],
        outputs=tuple(name for name in OUTPUTS if name in outputs),
    )
    return found.logprob, *(getattr(found, name) for name in OUTPUTS)


def log_probabilities(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    *,
    is_summed: bool,
    chunk_size: int | None,
    **keywords: Any,
) -> LogprobOutputs:
    """`fused_linear_logprob`, on the schedule that suits a trainer."""
    if chunk_size is None and not (weight.requires_grad or (bias is not None and bias.requires_grad)):
        chunk_size = chunk_size_in_trls_memory(len(hidden), *weight.shape)
    function = logprob_for_a_sum if is_summed else fused_linear_logprob
    return function(hidden, weight, targets, bias, chunk_size=chunk_size, **keywords)


def chunk_size_in_trls_memory(tokens: int, classes: int, hidden: int) -> int:
    """For a frozen head. TRL holds its tile and the input's gradient at once, and we hold them in turn."""
    room = min(tokens, _TRLS_TILE[0]) * _TRLS_TILE[1] + tokens * hidden
    room -= room // 32  # For our smaller tensors.
    each = classes + classes // 16 + hidden  # A token's logits, their partial sums and a copy of its input.
    return min(max(room // each // _CHUNK_STEP * _CHUNK_STEP, _SMALLEST_CHUNK), USUAL_CHUNK_SIZE)
