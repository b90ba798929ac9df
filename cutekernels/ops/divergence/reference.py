"""The divergences in PyTorch: the `torch` backend, and the specification of the kernels."""

import torch
from torch import Tensor

from cutekernels.core.tensors import working_dtype
from cutekernels.engines.reference import Formula, weighted, widen, write_rows
from cutekernels.ops.divergence.operands import JsdOptions, KlOptions


def _target(options: KlOptions, target: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The probabilities and their logarithms."""
    target = widen(target, dtype)
    return (target.exp(), target) if options.log_target else (target, target.log())


def _kl_terms(options: KlOptions, x: Tensor, target: Tensor, dtype: torch.dtype) -> Tensor:
    probability, logarithm = _target(options, target, dtype)
    return weighted(probability, logarithm - widen(x, dtype))


@Formula
def kl_terms(options: KlOptions, x: Tensor, target: Tensor, terms: Tensor) -> None:
    terms.copy_(_kl_terms(options, x, target, terms.dtype))


@Formula
def kl_sums(options: KlOptions, x: Tensor, target: Tensor, loss: Tensor) -> None:
    loss.copy_(_kl_terms(options, x, target, loss.dtype).sum(-1) * options.scale)


@Formula
def kl_backward(
    options: KlOptions,
    target: Tensor,
    x: Tensor,
    dterms: Tensor | None,
    dloss: Tensor,
    dx: Tensor | None,
    dtarget: Tensor | None,
) -> None:
    upstream = (dloss if dterms is None else dterms) * options.scale
    probability, logarithm = _target(options, target, upstream.dtype)
    if dx is not None:
        dx.copy_(-probability * upstream)
    if dtarget is not None:
        slope = (logarithm - x + 1) * (probability if options.log_target else 1.0)
        dtarget.copy_(torch.where(probability == 0, 0.0, slope * upstream))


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
    log_mixture = excess.log1p().clamp(min=-1e30)
    loss = -larger * ((1 + excess) * log_mixture + weight * drop.exp() * -drop)
    return loss, (1 - options.beta) * q.exp() * (drop.where(lead <= 0, 0.0) - log_mixture)


def _multiplier(options: JsdOptions, live_rows: Tensor | None, dloss: Tensor | None = None) -> Tensor | float:
    multiplier = (
        options.scale if live_rows is None else torch.where(live_rows > 0, options.scale / live_rows, 0.0)
    )
    return multiplier if dloss is None else multiplier * dloss


def _live(options: JsdOptions, labels: Tensor | None) -> Tensor | None:
    return None if labels is None else labels != options.ignore_index


def _of_log_probabilities(options: JsdOptions, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    q, p = (widen(each, working_dtype(student, teacher)) for each in (student, teacher))
    return _jsd_terms(options, q, p)


@Formula
def jsd_forward(
    options: JsdOptions,
    student: Tensor,
    teacher: Tensor,
    labels: Tensor | None,
    live_rows: Tensor | None,
    loss: Tensor,
    dstudent: Tensor | None,
) -> None:
    (terms, slope), multiplier = (
        _of_log_probabilities(options, student, teacher),
        _multiplier(options, live_rows),
    )
    write_rows(_live(options, labels), (loss, terms.sum(-1) * multiplier), (dstudent, slope * multiplier))


@Formula
def jsd_backward(
    options: JsdOptions,
    student: Tensor,
    teacher: Tensor,
    labels: Tensor | None,
    live_rows: Tensor | None,
    dloss: Tensor,
    dstudent: Tensor,
) -> None:
    _, slope = _of_log_probabilities(options, student, teacher)
    write_rows(_live(options, labels), (dstudent, slope * _multiplier(options, live_rows, dloss)))


def _of_logits(options: JsdOptions, student: Tensor, teacher: Tensor, *numbers: Tensor) -> tuple[Tensor, ...]:
    """The loss, its gradient for log Q, and Q."""
    q = (student - numbers[0]) * options.sharpness - numbers[1]
    return *_jsd_terms(options, q, (teacher - numbers[2]) * options.sharpness - numbers[3]), q.exp()


@Formula
def logits_forward(
    options: JsdOptions,
    student: Tensor,
    teacher: Tensor,
    labels: Tensor | None,
    live_rows: Tensor | None,
    dloss: Tensor | None,
    loss: Tensor,
    statistics: Tensor,
    dstudent: Tensor | None,
) -> None:
    def measure(logits: Tensor) -> tuple[Tensor, Tensor]:
        peak = logits.amax(-1, keepdim=True)
        return peak, ((logits - peak) * options.sharpness).exp().sum(-1, keepdim=True).log()

    numbers = *measure(student), *measure(teacher)
    terms, slope, probability = _of_logits(options, student, teacher, *numbers)
    pull = slope.sum(-1, keepdim=True)
    write_rows(
        _live(options, labels),
        (loss, terms.sum(-1) * _multiplier(options, live_rows)),
        (statistics, torch.cat([*numbers, pull], -1)),
        (
            dstudent,
            (slope - probability * pull) * (options.sharpness * _multiplier(options, live_rows, dloss)),
        ),
    )


@Formula
def logits_backward(
    options: JsdOptions,
    student: Tensor,
    teacher: Tensor,
    labels: Tensor | None,
    live_rows: Tensor | None,
    statistics: Tensor,
    dloss: Tensor,
    dstudent: Tensor,
) -> None:
    *numbers, pull = statistics.split(1, -1)
    _, slope, probability = _of_logits(options, student, teacher, *numbers)
    multiplier = options.sharpness * _multiplier(options, live_rows, dloss)
    write_rows(_live(options, labels), (dstudent, (slope - probability * pull) * multiplier))
