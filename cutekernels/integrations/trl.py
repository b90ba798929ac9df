"""TRL's head on `fused_linear_logprob`. TRL keeps its losses, and we give them their log-probabilities.

A TRL trainer binds a forward on its model, which takes `fused_lm_head=True` and then calls a global
autograd function. That forward is a closure made for the one model, but Accelerate may have wrapped it since.
So it stays where it is, and gets a copy of its code in which that global has another name.
"""

import dataclasses
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.classes import UnsafeError, as_caller
from cutekernels.integrations.forwards import layers
from cutekernels.integrations.head import linears_in
from cutekernels.integrations.probes import are_close, numbers, probing
from cutekernels.ops.linear_loss import fused_linear_logprob

OP = "fused_linear_logprob"
# A key of the model's options, once its head is rerouted: whether the trainer's policy trains its own head.
POLICY_TRAINS = "policy_trains_head"

_THEIRS, _OURS = "_ChunkedLogProbFunction", "_cutekernels_head"
_ARGUMENTS = "hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale outputs"
_UNSERVED = ("support_ids", "score_ids")
_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # In the order of TRL's results.


@dataclasses.dataclass
class _Pass:
    head: Module
    options: dict[str, Any]
    reached: bool = False


_running: ContextVar[_Pass | None] = ContextVar("running", default=None)


def is_trls(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")


def forward_of(model: Module) -> Any:
    """The function that TRL has bound on this model, or None."""
    return next(filter(is_trls, layers(vars(model).get("forward"))), None)


def check_head(forward: Any) -> None:
    """TRL's function is private, so its place, its arguments and its results are all checked."""
    theirs = forward.__globals__.get(_THEIRS)
    is_called = {_THEIRS, _OURS} & set(forward.__code__.co_names)
    arguments = list(inspect.signature(theirs.forward).parameters)[1:] if hasattr(theirs, "forward") else []
    if not (is_called and arguments == [*_ARGUMENTS.split(), *_UNSERVED] and _computes_as_known(theirs)):
        raise UnsafeError("this version of TRL computes its head in a way that this release does not know")


def reroute_head(forward: Any) -> None:
    forward.__globals__.setdefault(_OURS, _Head(forward.__globals__))
    _rename(forward, _THEIRS, _OURS)


def is_rerouted(forward: Any) -> bool:
    return forward is not None and _OURS in forward.__code__.co_names


def restore_head(model: Module) -> None:
    if (forward := forward_of(model)) is not None:
        _rename(forward, _OURS, _THEIRS)


def _rename(function: Any, old: str, new: str) -> None:
    if old in (names := function.__code__.co_names):
        function.__code__ = function.__code__.replace(co_names=tuple(new if n == old else n for n in names))


def run_with_head(head: Module, options: dict[str, Any], forward: Callable[[], Any]) -> Any:
    """A forward pass of a patched model with `fused_lm_head=True`."""
    if POLICY_TRAINS not in options:
        reason = "TRL computes the head itself. Call cutekernels.patch(trainer), and see its report"
        as_caller(linears_in(head)[0], lose_fusion, OP, reason)
        return forward()
    token = _running.set(running := _Pass(linears_in(head)[0], options))
    try:
        outputs = forward()
    finally:
        _running.reset(token)
    if not running.reached:
        as_caller(
            running.head, lose_fusion, OP, "TRL's forward is new. Call cutekernels.patch(trainer) again"
        )
    return outputs


class _Head:
    """Stands where TRL's autograd function did."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self._scope = scope

    def apply(self, *args: Any) -> Any:
        if (running := _running.get()) is not None:  # A copy of the model may share the forward, unpatched.
            running.reached = True
            given = dict(zip((*_ARGUMENTS.split(), *_UNSERVED), args, strict=False))
            if (problem := _problem(given)) is None:
                return as_caller(running.head, _results, running.options, **given)
            as_caller(running.head, lose_fusion, OP, problem)
        return self._scope[_THEIRS].apply(*args)


def _problem(given: dict[str, Any]) -> str | None:
    if unserved := [name for name in _UNSERVED if given.get(name) is not None]:
        return f"it takes no {unserved[0]}, so TRL's own head runs"
    if hasattr(given["weight"], "ds_id"):
        return "ZeRO-3 must gather the weight again in the backward pass, so TRL's own head runs"
    if (kind := type(given["weight"]).__name__) not in ("Parameter", "Tensor"):
        return f"the head's weight is a {kind}, so TRL's own head runs"
    if not set(given["outputs"]) <= {"log_probs", *_OUTPUTS}:
        return f"it lacks one of the outputs {given['outputs']}, so TRL's own head runs"
    return None if given["logit_scale"] > 0 else "the logit scale is not positive, so TRL's own head runs"


def _results(
    options: dict[str, Any],
    *,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    **unused: Any,
) -> tuple[Tensor | None, ...]:
    if not torch.is_grad_enabled():
        # A frozen head has another schedule, which rounds differently. A reference must round as its policy.
        weight = weight.detach().requires_grad_(options[POLICY_TRAINS])
    found = fused_linear_logprob(
        hidden,
        weight,
        targets,
        bias,
        temperature=temperature,
        softcap=final_logit_softcapping,
        logit_scale=logit_scale,
        chunk_size=options["chunk_size"],
        outputs=tuple(name for name in _OUTPUTS if name in outputs),
    )
    return found.logprob, *(getattr(found, name) for name in _OUTPUTS), None


def _computes_as_known(theirs: Any) -> bool:
    with probing():
        hidden, weight, bias, temperature, cap, scale = (
            numbers(4, 8),
            numbers(6, 8, seed=1),
            numbers(6),
            2,
            3,
            0.5,
        )
        logits = cap * (scale * F.linear(hidden, weight, bias) / cap).tanh() / temperature
        logprobs, targets = logits.log_softmax(-1), (logits.argmax(-1) + torch.arange(4) % 2) % 6
        wanted = (
            logprobs[range(4), targets],
            -(logprobs.exp() * logprobs).sum(-1),
            (2 * logprobs).logsumexp(-1),
            logits.mean(-1),
            (logits.argmax(-1) == targets).float(),
        )
        try:
            *found, scores = theirs.apply(hidden, weight, bias, targets, temperature, 4, cap, scale, _OUTPUTS)
            pairs = zip(found, wanted, strict=True)
            return scores is None and all(are_close(each.float(), truth, 1e-4) for each, truth in pairs)
        except Exception:  # Code that we do not know can raise anything.
            return False
