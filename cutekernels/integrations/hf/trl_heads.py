"""Finds the functions that TRL computes its heads with. They are private, so they are probed."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels.integrations.probes.trials import are_close, isolated, numbers
from cutekernels.integrations.rewrite import UnsafeError
from cutekernels.integrations.rewrite.guards import Guards
from cutekernels.integrations.rewrite.subclasses import PREFIX

OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # They follow the log-probabilities.
UNKNOWN = "this version of TRL computes its head in a way that this release does not know"
_CAPS = 3.0, 60.0  # Under the second, log-probabilities go low enough to meet any clamp.

Arguments = dict[str, Any]  # Those of one of TRL's functions, by name.


class _Trial(NamedTuple):
    """A call, and what our op would make of it."""

    given: Arguments
    wanted: list[Tensor]


class HeadKind(NamedTuple):
    """The names are those of the arguments of TRL's function."""

    op: str  # Ours, which does its work.
    needed: tuple[str, ...]
    optional: tuple[str, ...]  # Served, in the releases that have them.
    unserved: tuple[str, ...]  # TRL's function runs unless these are None.
    trials: Callable[[torch.device, int], Iterator[_Trial]]  # Takes the number of classes to score, of 7.


class TrlHead(NamedTuple):
    kind: HeadKind
    caller: str  # Only its name, since the function may hold a model.
    name: str  # Among the globals of its caller.
    signature: inspect.Signature
    results: int  # How many it returns. Those that we lack are None while its new arguments are.
    guards: Guards

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments


def find_head(kind: HeadKind, caller: FunctionType, device: torch.device) -> TrlHead:
    """Among the globals that `caller` names. TRL 1.15's heads run only on a GPU."""
    devices = [torch.device("cpu"), *[device] * (device.type == "cuda")]
    for name in (each.removeprefix(PREFIX) for each in caller.__code__.co_names):
        signature = _signature_of(function := caller.__globals__.get(name))
        if signature is not None and signature.parameters.keys() >= set(kind.needed):
            counts = (_count_results(kind, entry_of(function), signature, each) for each in devices)
            if results := next(filter(None, counts), 0):
                return TrlHead(
                    kind, caller.__name__, name, signature, results, _guards_of(caller.__globals__, name)
                )
    raise UnsafeError(UNKNOWN)


def entry_of(function: Any) -> Callable[..., Any]:
    return function.apply if _is_autograds(function) else function


def _is_autograds(function: object) -> bool:
    return hasattr(function, "apply") and hasattr(function, "forward")


def _signature_of(function: Any) -> inspect.Signature | None:
    if _is_autograds(function):
        _, *parameters = inspect.signature(function.forward).parameters.values()
        return inspect.Signature(parameters)
    return inspect.signature(function) if inspect.isfunction(function) else None


def _guards_of(scope: dict[str, Any], name: str) -> Guards:
    """On the function, and on the passes of any autograd function that it is or names."""
    guards = Guards()
    reached: list[Any] = [guards.read_global(scope, name)]
    if inspect.isfunction(function := reached[0]):
        guards.note_function(function)
        reached = [value for _, value in guards.named_by(function.__code__, function.__globals__)]
    for each in filter(_is_autograds, reached):
        for method in ("forward", "backward"):
            guards.note_function(guards.read_attribute(each, method))
    return guards


@isolated
def _count_results(
    kind: HeadKind, function: Callable[..., Any], signature: inspect.Signature, device: torch.device
) -> int:
    """0 unless its results and their gradients are those of our op."""
    counts = set()
    for given, wanted in kind.trials(device, 6 if "vocab_size" in signature.parameters else 7):
        try:
            bound = signature.bind(**{name: given[name] for name in given if name in signature.parameters})
            bound.apply_defaults()
            found = list(function(*bound.args, **bound.kwargs))
            pairs = zip(
                *(_with_gradients(each[: len(wanted)], given) for each in (found, wanted)), strict=True
            )
            agrees = all(are_close(each, truth, 1e-4) for each, truth in pairs)
        except Exception:  # Code that we do not know can raise anything.
            return 0
        counts.add(len(found) if agrees and all(each is None for each in found[len(wanted) :]) else 0)
    return min(counts)


def _with_gradients(results: list[Tensor], given: Arguments) -> list[Tensor]:
    """Of the first result and the entropy, which is the second."""
    leaves = [each for each in given.values() if isinstance(each, Tensor) and each.requires_grad]
    gradients = torch.autograd.grad((results[0] + 0.5 * results[1]).sum(), leaves, materialize_grads=True)
    return [each.float() for each in (*results, *gradients)]


def _leaf(device: torch.device, *shape: int, seed: int = 0) -> Tensor:
    return numbers(*shape, seed=seed).to(device).requires_grad_()


def _logprob_trials(device: torch.device, classes: int) -> Iterator[_Trial]:
    for cap in _CAPS:
        tensors = _leaf(device, 4, 8), _leaf(device, 7, 8, seed=1), _leaf(device, 7)
        temperature, scale = 2.0, cap / 6
        logits = cap * (scale * F.linear(*tensors)[:, :classes] / cap).tanh() / temperature
        logprobs = logits.log_softmax(-1)
        targets = (logits.argmax(-1) + torch.arange(4, device=device) % 2) % classes
        wanted = [
            logprobs[range(4), targets],
            -(logprobs.exp() * logprobs).sum(-1),
            (2 * logprobs).logsumexp(-1),
            logits.mean(-1),
            logits.argmax(-1) == targets,
        ]
        values = *tensors, targets, temperature, cap, scale, OUTPUTS, 4, classes
        yield _Trial(dict(zip(LOGPROB.needed + LOGPROB.optional, values, strict=True)), wanted)


def _divergence_trials(device: torch.device, classes: int) -> Iterator[_Trial]:
    """A scale of 10 takes log-probabilities low enough to meet any clamp."""
    mask, leaf = torch.tensor([[1, 0, 1], [1, 1, 0]], device=device), functools.partial(_leaf, device)
    for beta, scale, divisor in ((0.0, 10.0, None), (0.3, 0.5, 7), (1.0, 10.0, torch.tensor(9.0))):
        tensors = leaf(2, 3, 8), leaf(2, 3, 4, seed=1), leaf(7, 8, seed=2), leaf(7, 4, seed=3)
        temperature, scales = 2.0, (scale, 0.6 * scale)
        q, p = (
            (F.linear(x[mask != 0], weight[:classes]) * (each / temperature)).log_softmax(-1)
            for x, weight, each in zip(tensors[:2], tensors[2:], scales, strict=True)
        )
        p = p.detach()
        if beta in (0, 1):
            total = _relative_entropy(q, p) if beta else _relative_entropy(p, q)
        else:
            mixture = torch.lerp(q.exp(), p.exp(), beta).log()
            total = beta * _relative_entropy(p, mixture) + (1 - beta) * _relative_entropy(q, mixture)
        wanted = [total / (divisor or len(q)), -(q.exp() * q).sum().detach(), mask.sum()]
        values = *tensors, mask, beta, divisor, *scales, temperature, classes
        yield _Trial(dict(zip(DIVERGENCE.needed + DIVERGENCE.optional, values, strict=True)), wanted)


def _relative_entropy(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum()


def _of_both(*names: str) -> tuple[str, ...]:
    return tuple(f"{model}_{name}" for name in names for model in ("student", "teacher"))


LOGPROB = HeadKind(
    "fused_linear_logprob",
    needed=(
        *("hidden", "weight", "bias", "targets"),
        *("temperature", "final_logit_softcapping", "logit_scale", "outputs"),
    ),
    optional=("chunk_size", "vocab_size"),
    unserved=("support_ids", "score_ids"),
    trials=_logprob_trials,
)
DIVERGENCE = HeadKind(
    "fused_linear_jsd",
    needed=(
        *_of_both("hidden_states", "lm_head_weight"),
        *("completion_mask", "beta", "num_items_in_batch"),
        *_of_both("logit_scale"),
        "temperature",
    ),
    optional=("vocab_size",),
    unserved=_of_both("lm_head_bias", "final_logit_softcapping"),
    trials=_divergence_trials,
)
