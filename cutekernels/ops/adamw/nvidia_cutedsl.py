"""AdamW in CuTe DSL."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cutekernels.engines.cute.lists.kernel import list_kernel
from cutekernels.ops.adamw.operands import COLUMNS, Step, StepOptions, SumOptions, SumSquares

if TYPE_CHECKING:
    from cutekernels.engines.cute.lists.program import Element


@list_kernel(SumSquares)
def sum_squares(element: Element, options: SumOptions) -> None:
    gradient = element.load("gradient")
    element.summand = gradient * gradient


@list_kernel(Step)
def step(element: Element, options: StepOptions) -> None:
    gradient, weight, mean, square, *rest = map(element.load, options.lists)
    step_size, root_of_bias, decay, clip, dither = map(element.number, COLUMNS)
    gradient = gradient * clip
    mean = options.beta1 * mean + options.rate1 * gradient
    square = options.beta2 * square + options.rate2 * gradient * gradient
    scale = element.reciprocal(element.root(square) * element.reciprocal(root_of_bias) + options.eps)
    weight = sum(rest, weight) * decay - step_size * mean * scale
    if options.dithers:
        mean, square = element.dithered(mean, dither), element.dithered(square, dither)
    element.stored = {"weight": weight, "exp_avg": mean, "exp_avg_sq": square}
    if rest:
        element.stored["compensation"] = weight - element.rounded(weight)
