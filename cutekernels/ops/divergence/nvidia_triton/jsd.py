"""The Jensen-Shannon divergence, of log-probabilities and of logits."""

import math

import triton
import triton.language as tl
from torch import Tensor

from cutekernels.engines.triton.functions import LOWEST, exact_exp, floored, weighted
from cutekernels.engines.triton.kernel import Grid
from cutekernels.engines.triton.rows import (
    by_blocks,
    labelled,
    load,
    locate,
    locate_block,
    number,
    record,
    row_kernel,
    split_index,
    start_of,
    store,
    sum_columns,
)
from cutekernels.ops.divergence.operands import (
    LEAST_MIXTURE,
    NEAR,
    STATISTICS,
    JsdBackward,
    JsdForward,
    LogitsForward,
)

_LOG2E, _STATISTICS = map(tl.constexpr, (1 / math.log(2), STATISTICS))
_NEAR, _LEAST_MIXTURE = map(tl.constexpr, (NEAR, LEAST_MIXTURE))


def jsd_forward(grid: Grid, t: JsdForward[Tensor]) -> None:
    grid.launch(_of_log_probabilities, (grid.tiles,), dloss=None)


def jsd_backward(grid: Grid, t: JsdBackward[Tensor]) -> None:
    grid.launch(_of_log_probabilities, (grid.tiles,), loss=None)


def logits_forward(grid: Grid, t: LogitsForward[Tensor]) -> None:
    grid.launch(_logits_forward, (grid.tiles,))
    if t.dstudent is not None:
        logits_backward(grid, t)


@triton.jit
def _terms(q: tl.tensor, p: tl.tensor, kind: tl.constexpr, beta: tl.tensor) -> tuple:
    """The loss, its gradient for `q`, and Q: from log-probabilities."""
    lead = q - p
    if kind == "forward":
        probability, slope = exact_exp(q), -exact_exp(p)
        loss = weighted(slope, lead)
    elif kind == "reverse":
        probability = exact_exp(q)
        loss, slope = weighted(probability, lead), weighted(probability, lead + 1)
    else:
        # All is taken relative to the larger probability, so no logarithm sees one that has underflowed.
        larger, drop = tl.exp(tl.maximum(q, p, tl.PropagateNan.ALL)), floored(-tl.abs(lead))
        ratio = tl.exp2(drop * _LOG2E + 1) * 0.5  # The hardware's exponential is slightly low below zero.
        weight, variance = tl.where(lead > 0, beta, 1 - beta), beta * (1 - beta)
        mixture = weight * (ratio - 1) + 1
        log_mixture = tl.log(tl.maximum(mixture, _LEAST_MIXTURE))
        probability = tl.where(lead > 0, larger, larger * ratio)
        series = variance * drop * drop * (0.5 + (2 - weight) * drop * (1 / 6))
        loss = larger * tl.where(drop > -_NEAR, series, weight * ratio * drop - mixture * log_mixture)
        log_mixture = tl.where(drop > -_NEAR, (weight + 0.5 * variance * drop) * drop, log_mixture)
        slope = probability * (tl.where(lead > 0, 0.0, drop) - log_mixture) * (1 - beta)
    return loss, slope, probability


@triton.jit
def _multiplier(live_rows: tl.tensor, scale: tl.tensor, row: tl.tensor, present: tl.tensor) -> tl.tensor:
    count = number(live_rows, row, 0, present)
    return tl.where(count > 0, tl.div_rn(tl.zeros_like(count) + scale, count), 0.0)


@row_kernel
def _of_log_probabilities(
    student: tl.tensor, teacher: tl.tensor, labels: tl.tensor, live_rows: tl.tensor, dloss: tl.tensor,
    loss: tl.tensor, dstudent: tl.tensor,
    student_outer_stride: tl.int64, student_middle_stride: tl.int64, student_stride: tl.int64,
    teacher_outer_stride: tl.int64, teacher_middle_stride: tl.int64, teacher_stride: tl.int64,
    count: tl.int64, middle_count: tl.int64, inner_count: tl.int64,
    ignore_index: tl.constexpr, kind: tl.constexpr, beta: tl.float32, scale: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    row, present, _ = locate(tl.program_id(0), count, None, ROWS)
    _label, live = labelled(labels, row, present, ignore_index)
    index = split_index(row, middle_count, inner_count, UNIT)
    student_start = start_of(index, student_outer_stride, student_middle_stride, student_stride)
    teacher_start = start_of(index, teacher_outer_stride, teacher_middle_stride, teacher_stride)
    multiplier = _multiplier(live_rows, scale, row, present) * number(dloss, row, 0, present)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        q = load(student, student_start, columns, live & (columns < WIDTH))
        p = load(teacher, teacher_start, columns, live & (columns < WIDTH))
        terms, slope, _probability = _terms(q, p, kind, beta)
        sums += terms
        if dstudent is not None:
            gradient = tl.where(live, slope * multiplier, 0.0)
            store(dstudent, row * WIDTH, columns, gradient, present & (columns < WIDTH))
    record(loss, row, present, live, (sum_columns(sums) * multiplier,))


@triton.jit
def _peak_and_log_total(
    x: tl.tensor, start: tl.tensor, live: tl.tensor, sharpness: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple:  # fmt: skip
    peak, total = tl.full(live.shape, LOWEST, tl.float32), tl.zeros(live.shape, tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        logits = tl.where(columns < WIDTH, load(x, start, columns, live & (columns < WIDTH)), -float("inf"))
        top = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        total = total * tl.exp((peak - top) * sharpness) + sum_columns(tl.exp((logits - top) * sharpness))
        peak = top
    return peak, tl.log(total)


@triton.jit
def _of_logits(
    student: tl.tensor, teacher: tl.tensor, starts: tl.tuple, columns: tl.tensor, wanted: tl.tensor,
    numbers: tl.tuple, sharpness: tl.tensor, kind: tl.constexpr, beta: tl.tensor,
) -> tuple:  # fmt: skip
    q = (load(student, starts[0], columns, wanted) - numbers[0]) * sharpness - numbers[1]
    p = (load(teacher, starts[1], columns, wanted) - numbers[2]) * sharpness - numbers[3]
    return _terms(tl.where(wanted, q, -float("inf")), tl.where(wanted, p, -float("inf")), kind, beta)


@row_kernel
def _logits_forward(
    student: tl.tensor, teacher: tl.tensor, labels: tl.tensor, live_rows: tl.tensor,
    loss: tl.tensor, statistics: tl.tensor,
    student_stride: tl.int64, teacher_stride: tl.int64, count: tl.int64, ignore_index: tl.constexpr,
    kind: tl.constexpr, beta: tl.float32, sharpness: tl.float32, scale: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    row, present, _ = locate(tl.program_id(0), count, None, ROWS)
    _label, live = labelled(labels, row, present, ignore_index)
    starts = row * UNIT * student_stride, row * UNIT * teacher_stride
    peak, log_total = _peak_and_log_total(student, starts[0], live, sharpness, WIDTH, BLOCK)
    teacher_peak, teacher_log_total = _peak_and_log_total(teacher, starts[1], live, sharpness, WIDTH, BLOCK)
    numbers = peak, log_total, teacher_peak, teacher_log_total
    losses, pull = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        wanted = live & (columns < WIDTH)
        terms = _of_logits(student, teacher, starts, columns, wanted, numbers, sharpness, kind, beta)
        losses += sum_columns(terms[0])
        pull += sum_columns(terms[1])
    record(loss, row, present, live, (losses * _multiplier(live_rows, scale, row, present),))
    record(statistics, row, present, live, (peak, log_total, teacher_peak, teacher_log_total, pull))


@by_blocks
def logits_backward(
    student: tl.tensor, teacher: tl.tensor, labels: tl.tensor, live_rows: tl.tensor, statistics: tl.tensor,
    dloss: tl.tensor, dstudent: tl.tensor,
    student_stride: tl.int64, teacher_stride: tl.int64, dstudent_stride: tl.int64, count: tl.int64,
    ignore_index: tl.constexpr, kind: tl.constexpr, beta: tl.float32, sharpness: tl.float32,
    scale: tl.float32, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    row, columns, wanted = locate_block(count, WIDTH, BLOCK, ROWS)
    _label, live = labelled(labels, row, row < count, ignore_index)
    starts, at = (row * UNIT * student_stride, row * UNIT * teacher_stride), statistics + row * _STATISTICS
    numbers = load(at, 0, 0, live), load(at, 0, 1, live), load(at, 0, 2, live), load(at, 0, 3, live)
    terms = _of_logits(student, teacher, starts, columns, wanted & live, numbers, sharpness, kind, beta)
    multiplier = _multiplier(live_rows, scale, row, live) * number(dloss, row, 0, live) * sharpness
    result = (terms[1] - terms[2] * load(at, 0, 4, live)) * multiplier
    store(dstudent, row * UNIT * dstudent_stride, columns, tl.where(live, result, 0.0), wanted)
