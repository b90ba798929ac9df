"""The divergences in CuTe DSL. Past a row's end both inputs read as zeros, which gives a term of zero."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cutekernels.engines.cute.row import tilings
from cutekernels.engines.cute.row.kernel import row_kernel
from cutekernels.engines.cute.row.plan import Operand
from cutekernels.ops.divergence.operands import (
    LEAST_MIXTURE,
    NEAR,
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

if TYPE_CHECKING:
    from cutekernels.engines.cute.fragment import Fragment
    from cutekernels.engines.cute.row.reduce import Lanes
    from cutekernels.engines.cute.row.row import Row
    from cutekernels.engines.cute.row.rows import Rows

# At β = ½ the mixture m lies between ½ and 1, where -4 m log m = gap - gap² _BEND(gap) for gap = 4 (1 - m).
# This minimax fit puts the loss within 2e-8 of itself, in two thirds of the instructions of a logarithm.
_BEND = (
    1.46806485e-06,
    -4.33429614e-06,
    1.61480184e-05,
    2.24037558e-05,
    0.000200458773,
    0.00130087428,
    0.010416761,
    0.125,
)


def _weighted(probability: "Fragment", values: "Fragment") -> "Fragment":
    return probability.equals(0.0).choose(0.0, probability * values)


def _kl_terms(part: "Row", options: KlOptions, X: Operand, TARGET: Operand) -> "Fragment":
    def terms(x: "Fragment", target: "Fragment") -> list["Fragment"]:
        if options.log_target:
            return [_weighted(target.exact_exp(), target - x)]
        large, small = target.log_terms()
        # The square root is zero at zero and NaN below it, as the term must be.
        return [(target > 0.0).choose(target * (large - x + small), target.sqrt())]

    return part.piecewise(terms, part.load(X), part.load(TARGET))[0]


@row_kernel(KlTerms, tilings.ELEMENTWISE)
def kl_terms(rows: "Rows", options: KlOptions, t: KlTerms[Operand]) -> None:
    for row in rows:
        row.store(t.terms, _kl_terms(row, options, t.x, t.target))


@row_kernel(KlSums, tilings.SCANNING, sums=1)
def kl_sums(rows: "Rows", options: KlOptions, t: KlSums[Operand]) -> None:
    for row in rows:
        [total] = row.reduce(lambda part: [_kl_terms(part, options, t.x, t.target).thread_sum()], [0.0])
        row.record(t.loss, total * options.scale)


@row_kernel(KlBackward, tilings.ELEMENTWISE_BY_ROW, backwards=True)
def kl_backward(rows: "Rows", options: KlOptions, t: KlBackward[Operand]) -> None:
    for row in rows:
        target = row.load(t.target)
        upstream = row.load(t.dterms) if t.dterms else row.number(t.dloss) * options.scale
        probability = target.exact_exp() if options.log_target else target
        if t.dx:
            row.store(t.dx, probability * -upstream)
        if t.dtarget:
            x = row.load(t.x)
            slope = (target - x + 1.0) * probability if options.log_target else target.log() - x + 1.0
            row.store(t.dtarget, probability.equals(0.0).choose(0.0, slope * upstream))


class _Terms(NamedTuple):
    loss: "Fragment"
    slope: "Fragment"  # The gradient of the loss for log Q.
    probability: "Fragment"  # Q.


def _jsd_terms(options: JsdOptions, q: "Fragment", p: "Fragment", coarse: bool = False) -> _Terms:
    """A `coarse` slope is good enough to be written in 16 bits."""
    lead = q - p
    if options.kind == "forward":
        return _Terms(_weighted(p.exact_exp(), -lead), -p.exact_exp(), q.exact_exp())
    if options.kind == "reverse":
        probability = q.exact_exp()
        return _Terms(_weighted(probability, lead), _weighted(probability, lead + 1.0), probability)
    # All is taken relative to the larger probability, so no logarithm sees one that has underflowed.
    larger, drop, leads = q.max(p).exp(), (-abs(lead)).floored(), lead > 0.0
    # The hardware's exponential is slightly low below zero, and the loss of a close student is smaller still.
    doubled = (drop * (1 / math.log(2)) + 1.0).exp2()
    ratio, near = doubled * 0.5, drop > -NEAR
    variance = options.beta * (1 - options.beta)
    if options.kind == "even":
        weight: Any = 0.5
        gap = -doubled + 2.0
        mixture, bend = doubled * 0.25 + 0.5, gap * gap * gap.polynomial(_BEND)
        log_mixture = (bend - gap) * (doubled + 2.0).reciprocal()
        loss = near.choose(drop * drop * (drop * 0.25 + 0.5), doubled * drop + gap - bend) * 0.25
    else:
        weight = leads.choose(options.beta, 1 - options.beta)
        rounded = weight * (ratio - 1.0) + 1.0
        mixture = rounded.max(LEAST_MIXTURE)
        large, small = mixture.log_terms()
        log_mixture = large + small
        series = drop * drop * ((weight * (variance * (-1 / 6)) + variance * (1 / 3)) * drop + variance * 0.5)
        loss = near.choose(series, weight * ratio * drop - rounded * log_mixture)
    log_mixture = mixture.coarse_log() if coarse else log_mixture
    log_mixture = near.choose((drop * (variance * 0.5) + weight) * drop, log_mixture)
    probability = leads.choose(larger, larger * ratio)
    slope = probability * (leads.choose(0.0, drop) - log_mixture) * (1 - options.beta)
    return _Terms(larger * loss, slope, probability)


def _multiplier(row: "Row", options: JsdOptions, LIVE_ROWS: Operand | None) -> "Fragment":
    count = row.number(LIVE_ROWS)
    return (count > 0.0).choose(count.inverse() * options.scale, 0.0)


def _of_log_probabilities(
    part: "Row", options: JsdOptions, t: JsdForward[Operand] | JsdBackward[Operand]
) -> _Terms:
    terms = functools.partial(_jsd_terms, options, coarse=t.dstudent is not None and t.dstudent.itemsize == 2)
    return _Terms(*part.piecewise(terms, part.load(t.student), part.load(t.teacher)))


@row_kernel(JsdForward, tilings.SCANNING_LONG_FORMULA.capped(80), sums=1)
def jsd_forward(rows: "Rows", options: JsdOptions, t: JsdForward[Operand]) -> None:
    def measure(part: "Row") -> Sequence["Fragment"]:
        terms = _of_log_probabilities(part, options, t)
        if t.dstudent:
            part.store(t.dstudent, terms.slope * multiplier)
        return [terms.loss.thread_sum()]

    for row in rows.labelled(t.labels, options.ignore_index):
        multiplier = _multiplier(row, options, t.live_rows)
        row.record(t.loss, row.reduce(measure, [0.0])[0] * multiplier)


@row_kernel(JsdBackward, tilings.ELEMENTWISE_BY_ROW.capped(80), backwards=True)
def jsd_backward(rows: "Rows", options: JsdOptions, t: JsdBackward[Operand]) -> None:
    for row in rows.labelled(t.labels, options.ignore_index):
        multiplier = _multiplier(row, options, t.live_rows) * row.number(t.dloss)
        row.store(t.dstudent, _of_log_probabilities(row, options, t).slope * multiplier)


def _of_logits(part: "Row", options: JsdOptions, S: Operand, T: Operand, *numbers: "Fragment") -> _Terms:
    def terms(s: "Fragment", t: "Fragment") -> _Terms:
        q = (s - numbers[0]) * options.sharpness - numbers[1]
        return _jsd_terms(options, q, (t - numbers[2]) * options.sharpness - numbers[3])

    return _Terms(*part.piecewise(terms, *(part.inside(part.load(X), padding=-math.inf) for X in (S, T))))


@row_kernel(LogitsForward, tilings.HOLDING_PAIRS, sums=4)
def logits_forward(rows: "Rows", options: JsdOptions, t: LogitsForward[Operand]) -> None:
    def exponentials(part: "Row") -> Iterator["Fragment"]:
        for logits in (t.student, t.teacher):
            x = part.inside(part.load(logits), padding=-math.inf)
            yield (top := x.thread_max())
            yield (x - top).exp(options.sharpness).thread_sum()

    def merge(lanes: "Lanes", top: "Fragment", total: "Fragment", *others: "Fragment") -> list["Fragment"]:
        peak = lanes.max(top)
        merged = [peak, lanes.sum(total * (top - peak).exp(options.sharpness))]
        return merged + merge(lanes, *others) if others else merged

    def measure(part: "Row") -> Sequence["Fragment"]:
        terms = _of_logits(part, options, t.student, t.teacher, *numbers)
        return terms.loss.thread_sum(), terms.slope.thread_sum()

    for row in rows.labelled(t.labels, options.ignore_index):
        multiplier, upstream = _multiplier(row, options, t.live_rows), row.number(t.dloss)
        sums = row.reduce(lambda part: list(exponentials(part)), [-math.inf, 0.0] * 2, merge)
        peak, total, teacher_peak, teacher_total = sums
        numbers = peak, total.log(), teacher_peak, teacher_total.log()
        loss, pull = row.reduce(measure, [0.0, 0.0])
        row.record(t.loss, loss * multiplier)
        row.record(t.statistics, *numbers, pull)
        for part in row.parts() if t.dstudent else ():
            _, slope, probability = _of_logits(part, options, t.student, t.teacher, *numbers)
            part.store(t.dstudent, (slope - probability * pull) * (multiplier * upstream * options.sharpness))


@row_kernel(LogitsBackward, tilings.ELEMENTWISE_BY_ROW)
def logits_backward(rows: "Rows", options: JsdOptions, t: LogitsBackward[Operand]) -> None:
    for row in rows.labelled(t.labels, options.ignore_index):
        *numbers, pull = row.numbers(t.statistics)
        _, slope, probability = _of_logits(row, options, t.student, t.teacher, *numbers)
        multiplier = _multiplier(row, options, t.live_rows) * row.number(t.dloss) * options.sharpness
        row.store(t.dstudent, (slope - probability * pull) * multiplier)
