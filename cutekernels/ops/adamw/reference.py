"""AdamW in plain PyTorch."""

import torch
from torch import Tensor

from cutekernels.core.lists import described
from cutekernels.core.tensors import working_dtype
from cutekernels.engines.reference import Formula
from cutekernels.ops.adamw.operands import Step, StepOptions, SumOptions, SumSquares


@Formula
def sum_squares(options: SumOptions, t: SumSquares[Tensor]) -> None:
    norms = [torch.linalg.vector_norm(each, dtype=torch.float64) for each in described.get()["gradient"]]
    t.sums.zero_().view(-1)[:1] = torch.stack(norms).square().sum()


@Formula
def step(options: StepOptions, t: Step[Tensor]) -> None:
    for numbers, *tensors in zip(t.numbers, *described.get().values(), strict=True):
        step_size, root_of_bias, decay, clip, dither = numbers
        gradient, weight, mean, square, *rest = (each.to(working_dtype(each)) for each in tensors)
        gradient = gradient * clip
        mean = options.beta1 * mean + options.rate1 * gradient
        square = options.beta2 * square + options.rate2 * gradient * gradient
        weight = sum(rest, weight) * decay - step_size * mean / (square.sqrt() / root_of_bias + options.eps)
        if options.dithers:
            mean, square = _dithered(mean, dither), _dithered(square, dither)
        for tensor, value in zip(tensors[1:], (weight, mean, square), strict=False):
            tensor.copy_(value)
        if rest:
            tensors[-1].copy_(weight - tensors[1])


def _dithered(values: Tensor, dither: Tensor) -> Tensor:
    return ((values.view(torch.int32) + dither.int()) >> 16 << 16).view(torch.float32)
