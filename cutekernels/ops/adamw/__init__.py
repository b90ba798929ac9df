"""AdamW on many tensors of one dtype and device, in one launch for their norm and one for their step."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cutekernels._compat import layout_check
from cutekernels.core.lists import SUMS_FOR_A_CHUNK, ListOperands, Table, describing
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


class _Layout(NamedTuple):
    """Of a list that has been checked."""

    is_shared_by: Callable[..., bool]
    is_contiguous: bool


class Batch:
    """What can be kept from step to step for weights that are like these, and for the lists in `names`."""

    def __init__(self, weights: Sequence[Tensor], names: tuple[str, ...]) -> None:
        like, dtype = weights[0], working_dtype(weights[0])
        self.names, self._sizes, self._kind = names, [*map(Tensor.numel, weights)], (like.dtype, like.device)
        self._gradients, self._table = (Table(self._sizes, each, *self._kind) for each in (names[:1], names))
        self._sums = like.new_empty((len(self._table.operands["places"]), SUMS_FOR_A_CHUNK), dtype=dtype)
        self._numbers = like.new_zeros((len(weights), len(COLUMNS)), dtype=dtype)
        self._columns = self._numbers.unbind(1)
        self._layouts: dict[str, _Layout] = {}
        self._given: dict[str, Sequence[Tensor]] = {}
        self._lists: dict[str, Sequence[Tensor]] = {}

    def take(self, name: str, tensors: Sequence[Tensor]) -> bool:
        """For one step, if they are laid out as those were that it has admitted."""
        layout = self._layouts.get(name)
        if not (layout and len(tensors) == len(self._sizes) and layout.is_shared_by(*tensors)):
            return False
        self._hold(name, tensors)
        return True

    def admit(self, name: str, tensors: Sequence[Tensor]) -> None:
        """The same for any, after checks: a kernel sees only their addresses."""
        is_alike = all((each.dtype, each.device) == self._kind for each in tensors)
        if not is_alike or [*map(Tensor.numel, tensors)] != self._sizes:
            raise ValueError(f"each {name} must have the size, the dtype and the device of its parameter")
        if any(each.layout != torch.strided for each in tensors):
            raise ValueError(f"each {name} must be dense; got a sparse one")
        self._layouts[name] = _Layout(layout_check(tensors), all(map(Tensor.is_contiguous, tensors)))
        self._hold(name, tensors)

    def release(self) -> None:
        self._given, self._lists = {}, {}

    def sum_of_squares(self) -> Tensor:
        """Of the gradients, in a fixed order."""
        self._gradients.point_to(self._lists)
        kernel = SumSquares(**self._gradients.operands, sums=self._sums)
        self._ready("adamw.norm", kernel, SumOptions(self._gradients.names))()
        return self._sums.sum(dtype=torch.float64)

    def ready(self, steps: Tensor, settings: Settings, clip: Tensor | None) -> Callable[[], None]:
        """Raises any strict refusal now, and returns what takes the step and counts it in `steps`."""
        lr, (first, second), eps, weight_decay = settings
        dithers = "compensation" in self.names and self._kind[0] == torch.bfloat16
        options = StepOptions(self.names, first, second, 1 - first, 1 - second, dithers, float(eps))
        self._table.point_to(self._lists)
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

    def _hold(self, name: str, tensors: Sequence[Tensor]) -> None:
        is_contiguous, self._given[name] = self._layouts[name].is_contiguous, tensors
        self._lists[name] = tensors if is_contiguous else [*map(Tensor.contiguous, tensors)]

    def _ready(self, name: str, kernel: ListOperands[Tensor], options: object) -> Callable[[], None]:
        launch = Pass(name, "forward", current.request, None, None).ready(kernel, options)

        def run() -> None:
            with describing(self._lists):
                launch()

        return run


def _bias(steps: Tensor, beta: float) -> Tensor:
    """`1 - beta**steps`, without the cancellation."""
    return (steps * (math.log(beta) if beta else -math.inf)).expm1_().neg_()
