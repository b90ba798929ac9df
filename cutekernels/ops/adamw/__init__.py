"""AdamW on many tensors of one dtype and device, in one launch for their norm and one for their step."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cutekernels.core.lists import SUMS_FOR_A_CHUNK, ListOperands, Lists, Table, describing
from cutekernels.core.passes import Pass
from cutekernels.core.tensors import working_dtype
from cutekernels.dispatch.choice import current
from cutekernels.ops.adamw.operands import (
    CLIP,
    COLUMNS,
    DECAY,
    DITHER,
    ROOT_OF_BIAS,
    STEP_SIZE,
    Step,
    StepOptions,
    SumOptions,
    SumSquares,
)

_GOLDEN = 40_503  # 2**16 over the golden ratio. Its multiples spread evenly from the first on.


class Settings(NamedTuple):
    lr: float | Tensor
    betas: tuple[float, float]
    eps: float
    weight_decay: float


class Batch:
    """What can be kept from step to step for tensors of these sizes."""

    def __init__(self, sizes: Sequence[int], lists: int, like: Tensor) -> None:
        self.key, dtype = (sizes, lists), working_dtype(like)
        self._table = Table(sizes, lists, like.dtype, like.device)
        self._sums = like.new_empty((len(self._table.operands["places"]), SUMS_FOR_A_CHUNK), dtype=dtype)
        self._numbers = like.new_zeros((len(sizes), len(COLUMNS)), dtype=dtype)
        self._columns = self._numbers.unbind(1)
        self._given: Lists = {}
        self._lists: Lists = {}

    def take(self, lists: Lists) -> None:
        """For one step. A tensor that is not contiguous is copied."""
        self._given = lists
        self._lists = {
            name: each if all(map(Tensor.is_contiguous, each)) else [*map(Tensor.contiguous, each)]
            for name, each in lists.items()
        }
        self._table.point_to(self._lists)

    def release(self) -> None:
        self._given = self._lists = {}

    def sum_of_squares(self) -> Tensor:
        """Of the gradients, in a fixed order."""
        kernel = SumSquares(**self._table.operands, sums=self._sums)
        self._ready("adamw.norm", kernel, SumOptions(tuple(self._lists)))()
        return self._sums.sum(dtype=torch.float64)

    def ready(self, steps: Tensor, settings: Settings, clip: Tensor | None) -> Callable[[], None]:
        """Raises any strict refusal now, and returns what takes the step and counts it in `steps`."""
        lr, (first, second), eps, weight_decay = settings
        dithers = "compensation" in self._lists and self._lists["weight"][0].dtype == torch.bfloat16
        options = StepOptions(tuple(self._lists), first, second, 1 - first, 1 - second, dithers, float(eps))
        launch = self._ready("adamw.step", Step(**self._table.operands, numbers=self._numbers), options)

        def step() -> None:
            columns, counts = self._columns, steps.add_(1).to(self._numbers.dtype)
            torch.mul(_bias(counts, first).reciprocal_(), lr, out=columns[STEP_SIZE])
            torch.sqrt(_bias(counts, second), out=columns[ROOT_OF_BIAS])
            columns[DECAY].fill_(1 - lr * weight_decay)
            columns[CLIP].fill_(1 if clip is None else clip)
            if dithers:
                columns[DITHER].copy_(counts.long().mul_(_GOLDEN).remainder_(2**16))
            launch()
            for name, given in self._given.items():
                if name != "gradient" and given is not self._lists[name]:
                    for each, copy in zip(given, self._lists[name], strict=True):
                        each.copy_(copy)

        return step

    def _ready(self, name: str, kernel: ListOperands[Tensor], options: object) -> Callable[[], None]:
        launch = Pass(name, "forward", current.request, None, None).ready(kernel, options)

        def run() -> None:
            with describing(self._lists):
                launch()

        return run


def _bias(steps: Tensor, beta: float) -> Tensor:
    """`1 - beta**steps`, without the cancellation."""
    return (steps * (math.log(beta) if beta else -math.inf)).expm1_().neg_()
