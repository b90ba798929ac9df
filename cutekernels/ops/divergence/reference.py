"""The divergences in PyTorch: the `torch` backend, and the specification of the kernels."""

import math

import torch
from torch import Tensor

from cutekernels.core.tensors import working_dtype
from cutekernels.engines.reference import Formula, weighted, widen, write_rows
from cutekernels.ops.divergence.operands import (
    JsdBackward,
    JsdForward,
    JsdOptions,
    KlBackward,
    KlOptions,
    KlSums,
    KlTerms,
    LogitsBackward,
    LogitsForward,
)


def _target(options: KlOptions, target: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The probabilities and their logarithms."""
    target = widen(target, dtype)
    return (target.exp(), target) if options.log_target else (target, target.log())


def _kl_terms(options: KlOptions, x: Tensor, target: Tensor, dtype: torch.dtype) -> Tensor:
    probability, logarithm = _target(options, target, dtype)
    return weighted(probability, logarithm - widen(x, dtype))


@Formula
def kl_terms(options: KlOptions, t: KlTerms[Tensor]) -> None:
    t.terms.copy_(_kl_terms(options, t.x, t.target, t.terms.dtype))


@Formula
def kl_sums(options: KlOptions, t: KlSums[Tensor]) -> None:
    t.loss.copy_(_kl_terms(options, t.x, t.target, t.loss.dtype).sum(-1) * options.scale)


@Formula
def kl_backward(options: KlOptions, t: KlBackward[Tensor]) -> None:
    upstream = (t.dloss if t.dterms is None else t.dterms) * options.scale
    probability, logarithm = _target(options, t.target, upstream.dtype)
    if t.dx is not None:
        t.dx.copy_(-probability * upstream)
    if t.dtarget is not None:
        slope = (logarithm - t.x + 1) * (probability if options.log_target else 1.0)
        t.dtarget.copy_(torch.where(probability == 0, 0.0, slope * upstream))


def _jsd_terms(options: JsdOptions, q: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and its gradient for `q`, from log-probabilities."""
    lead = q - p
    if options.kind == "forward":
        return weighted(p.exp(), -lead), -p.exp()
    if options.kind == "reverse":
        return weighted(q.exp(), lead), weighted(q.exp(), lead + 1)
    # Relative to the larger probability, the smaller is exp(drop) and the mixture is 1 + excess.
    larger, drop = torch.maximum(q, p).exp(), (-lead.abs()).nan_to_num(-1e30, neginf=-1e30)
    weight = torch.where(lead > 0, lead.new_full((), options.beta), 1 - options.beta)
    excess = weight * drop.expm1()
    log_mixture = excess.log1p().clamp(min=math.log(torch.finfo(excess.dtype).eps / 4))  # As LEAST_MIXTURE.
    loss = -larger * ((1 + excess) * log_mixture + weight * drop.exp() * -drop)
    return loss, (1 - options.beta) * q.exp() * (drop.where(lead <= 0, 0.0) - log_mixture)


def _multiplier(options: JsdOptions, live_rows: Tensor | None, dloss: Tensor | None = None) -> Tensor | float:
    scale = options.scale
    multiplier = scale if live_rows is None else torch.where(live_rows > 0, scale / live_rows, 0.0)
    return multiplier if dloss is None else multiplier * dloss


def _live(options: JsdOptions, labels: Tensor | None) -> Tensor | None:
    return None if labels is None else labels != options.ignore_index


def _of_log_probabilities(options: JsdOptions, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    q, p = (widen(each, working_dtype(student, teacher)) for each in (student, teacher))
    return _jsd_terms(options, q, p)


@Formula
def jsd_forward(options: JsdOptions, t: JsdForward[Tensor]) -> None:
    terms, slope = _of_log_probabilities(options, t.student, t.teacher)
    multiplier, live = _multiplier(options, t.live_rows), _live(options, t.labels)
    write_rows(live, (t.loss, terms.sum(-1) * multiplier), (t.dstudent, slope * multiplier))


@Formula
def jsd_backward(options: JsdOptions, t: JsdBackward[Tensor]) -> None:
    _, slope = _of_log_probabilities(options, t.student, t.teacher)
    write_rows(_live(options, t.labels), (t.dstudent, slope * _multiplier(options, t.live_rows, t.dloss)))


def _of_logits(options: JsdOptions, student: Tensor, teacher: Tensor, *numbers: Tensor) -> tuple[Tensor, ...]:
    """The loss, its gradient for log Q, and Q."""
    q = (student - numbers[0]) * options.sharpness - numbers[1]
    return *_jsd_terms(options, q, (teacher - numbers[2]) * options.sharpness - numbers[3]), q.exp()


@Formula
def logits_forward(options: JsdOptions, t: LogitsForward[Tensor]) -> None:
    def measure(logits: Tensor) -> tuple[Tensor, Tensor]:
        peak = logits.amax(-1, keepdim=True)
        return peak, ((logits - peak) * options.sharpness).exp().sum(-1, keepdim=True).log()

    numbers = *measure(t.student), *measure(t.teacher)
    terms, slope, probability = _of_logits(options, t.student, t.teacher, *numbers)
    pull = slope.sum(-1, keepdim=True)
    write_rows(
        _live(options, t.labels),
        (t.loss, terms.sum(-1) * _multiplier(options, t.live_rows)),
        (t.statistics, torch.cat([*numbers, pull], -1)),
        (
            t.dstudent,
            (slope - probability * pull) * (options.sharpness * _multiplier(options, t.live_rows, t.dloss)),
        ),
    )


@Formula
def logits_backward(options: JsdOptions, t: LogitsBackward[Tensor]) -> None:
    *numbers, pull = t.statistics.split(1, -1)
    _, slope, probability = _of_logits(options, t.student, t.teacher, *numbers)
    multiplier = options.sharpness * _multiplier(options, t.live_rows, t.dloss)
    write_rows(_live(options, t.labels), (t.dstudent, (slope - probability * pull) * multiplier))
