"""The losses' definitions in plain PyTorch. See `oracles` for how they are used."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels.testing.oracles import Dtypes, Output, rounded, with_rounded_gradient

_NEVER = -1e4  # A log-probability that stands for -inf: its exponential is zero, and zero times it is no NaN.
SCALES = {"": 0.7, "2": -1.5}  # Of a head's adapters, by the ending of their tensors' names.


def _loss(per_row: Tensor, reduction: str = "none") -> Output:
    return Output(per_row if reduction == "none" else per_row.sum(), torch.float32, per_row=per_row)


def _live(labels: Tensor | None, ignore_index: int, rows: Tensor) -> Tensor:
    return rows.new_ones(rows.shape[:-1], dtype=torch.bool) if labels is None else labels != ignore_index


def _blanked(rows: Tensor, live: Tensor) -> Tensor:
    return rows.masked_fill(~live[..., None], 0.0)


def _logits(x: Tensor, live: Tensor, softcap: float | None) -> Tensor:
    return _blanked(x, live) if softcap is None else softcap * torch.tanh(_blanked(x, live) / softcap)


def _entropy(logits: Tensor) -> Tensor:
    log_p = logits.log_softmax(-1).clamp(min=_NEVER)
    return -(log_p.exp() * log_p).sum(-1)


def cross_entropy(
    dtypes: Dtypes,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    return_metrics: bool = False,
    **unused: object,
) -> dict[str, Output]:
    live, target = target != ignore_index, target.long()
    logits = _logits(input, live, softcap)
    losses = F.cross_entropy(
        logits.reshape(-1, logits.shape[-1]),
        target.flatten(),
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).view(target.shape)
    lse = logits.logsumexp(-1) * live
    z_losses = lse_square_scale * lse.square()
    if reduction == "mean" and live.any():
        losses = losses / (live.sum() if weight is None else weight[target[live]].sum())
        z_losses = z_losses / live.sum()
    outputs = {"loss": _loss(losses + z_losses, reduction)}
    if return_metrics:
        outputs |= {"lse": _loss(lse.detach()), "entropy": _loss(_entropy(logits.detach()) * live)}
        outputs["prediction"] = Output(logits.argmax(-1).where(live, -1), torch.int64, exact=True)
    return outputs


def logprob(
    dtypes: Dtypes,
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    outputs: Sequence[str] = (),
    **unused: object,
) -> dict[str, Output]:
    live = target != ignore_index
    logits = _logits(logits, live, softcap) / temperature
    picked = logits.log_softmax(-1).gather(-1, target.long().where(live, 0)[..., None])[..., 0]
    fixed = logits.detach()
    extras = {
        "entropy": lambda: _loss(_entropy(logits) * live),
        "is_top1": lambda: Output((fixed.argmax(-1) == target) & live, torch.bool, exact=True),
        "mean_logits": lambda: _loss(fixed.mean(-1)),
        "log_sum_sq_probs": lambda: _loss((2 * fixed.log_softmax(-1)).logsumexp(-1) * live),
    }
    wanted = ["entropy"] if return_entropy else outputs
    return {"logprob": _loss(picked * live)} | {name: extras[name]() for name in extras if name in wanted}


def kl_div(
    dtypes: Dtypes, input: Tensor, target: Tensor, reduction: str = "batchmean", log_target: bool = False
) -> dict[str, Output]:
    impossible = target == (-math.inf if log_target else 0)
    filled = input.masked_fill(impossible, 0.0), target.masked_fill(impossible, 1.0)
    terms = F.kl_div(*filled, reduction="none", log_target=log_target).masked_fill(impossible, 0.0)
    if reduction == "none":
        return {"loss": Output(terms, torch.float32)}
    divisor = {"batchmean": len(input), "mean": input.numel(), "sum": 1}[reduction]
    return {"loss": _loss(terms.sum(-1) / max(divisor, 1), reduction)}


def _jsd_rows(q: Tensor, p: Tensor, live: Tensor, beta: float, count: float | None = None) -> Tensor:
    q, p = (_blanked(each, live).clamp(min=_NEVER) for each in (q, p))
    if beta in (0, 1):
        terms = q.exp() * (q - p) if beta else p.exp() * (p - q)
    else:
        m = torch.logaddexp(p + math.log(beta), q + math.log(1 - beta))
        terms = beta * p.exp() * (p - m) + (1 - beta) * q.exp() * (q - m)
    return terms.sum(-1) * live / (live.sum().clamp(min=1) if count is None else count)


def jsd(
    dtypes: Dtypes,
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    beta: float = 0.5,
    ignore_index: int = -100,
) -> dict[str, Output]:
    return {"loss": _loss(_jsd_rows(input, target, _live(shift_labels, ignore_index, input), beta), "sum")}


def jsd_loss_and_grad(
    dtypes: Dtypes,
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    beta: float = 0.5,
    ignore_index: int = -100,
    n_non_ignore: float | None = None,
) -> dict[str, Output]:
    q = input.detach().requires_grad_()
    losses = _jsd_rows(q, target, _live(shift_labels, ignore_index, q), beta, n_non_ignore)
    [gradient] = torch.autograd.grad(losses.sum(), q)
    dtype = torch.float32 if dtypes["input"] == torch.float16 else dtypes["input"]
    return {"loss": _loss(losses), "grad": Output(gradient, dtype)}


def _linear(
    dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None, rounds: bool = True
) -> Tensor:
    """The formula rounds the operands, the logits and their gradient to the matmuls' dtype."""
    if x.dtype == torch.float64:
        return F.linear(x, weight, bias)
    x, weight = rounded(x, dtype), rounded(weight, dtype)
    bias = None if bias is None else rounded(bias, dtype)
    logits = with_rounded_gradient(F.linear(x, weight, bias), dtype)
    return rounded(logits, dtype) if rounds else logits


def _adapted(
    dtype: torch.dtype,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tensors: Mapping[str, Any],
    rounds: bool = True,
) -> Tensor:
    """With the terms of any adapters among `tensors`. The formula rounds each matmul and each sum."""

    def stored(tensor: Tensor, rounds: bool = True) -> Tensor:
        if x.dtype == torch.float64:
            return tensor
        return with_rounded_gradient(rounded(tensor, dtype) if rounds else tensor, dtype)

    adapters = [(tensors[f"a{e}"], tensors[f"b{e}"], s) for e, s in SCALES.items() if f"a{e}" in tensors]
    logits = _linear(dtype, stored(x) if adapters else x, weight, bias, rounds)
    for a, b, scale in adapters:
        low = stored(scale * _linear(dtype, stored(x), a, None))
        logits = stored(logits + _linear(dtype, low, b, None, rounds), rounds)
    return logits


def _of_head(
    loss: Callable[..., dict[str, Output]],
    dtypes: Dtypes,
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    logit_scale: float = 1.0,
    ignore_index: int = -100,
    **options: object,
) -> dict[str, Output]:
    logits = _adapted(dtypes["input"], _blanked(input, target != ignore_index), weight, bias, options)
    return loss(dtypes, logits * logit_scale, target, weight=ce_weight, ignore_index=ignore_index, **options)


fused_linear_cross_entropy = partial(_of_head, cross_entropy)
fused_linear_logprob = partial(_of_head, logprob)


def fused_linear_jsd(
    dtypes: Dtypes,
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    teacher_logit_scale: float | None = None,
    return_entropy: bool = False,
    **options: object,
) -> dict[str, Output]:
    live, dtype = _live(shift_labels, ignore_index, student_input), dtypes["student_input"]
    student = _adapted(dtype, _blanked(student_input, live), student_weight, None, options, rounds=False)
    teacher_input = _blanked(teacher_input, live)
    teacher = _linear(dtypes["teacher_input"], teacher_input, teacher_weight, None, rounds=False)
    q = (student / (temperature / logit_scale)).log_softmax(-1)
    p = (teacher / (temperature / (teacher_logit_scale or logit_scale))).log_softmax(-1)
    outputs = {"loss": _loss(_jsd_rows(q, p, live, jsd_beta), "sum")}
    return outputs | ({"entropy": _loss(_entropy(q.detach()) * live)} if return_entropy else {})
