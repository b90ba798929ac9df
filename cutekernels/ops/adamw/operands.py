"""The tensors and options of AdamW's kernels."""

from typing import NamedTuple

from cutekernels.core.lists import ListOperands
from cutekernels.core.operands import RowInput, RowResult, T

LISTS = "gradient", "weight", "exp_avg", "exp_avg_sq", "compensation"  # The last may be absent.
# Each place's numbers: the step over the first moment's bias, the second's bias under its root, what
# weight decay leaves, what clipping leaves, and a whole number below 2**16 that varies from step to step.
STEP_SIZE, ROOT_OF_BIAS, DECAY, CLIP, DITHER = COLUMNS = range(5)


class SumOptions(NamedTuple):
    lists: tuple[str, ...]


class StepOptions(NamedTuple):
    lists: tuple[str, ...]
    beta1: float
    beta2: float
    rate1: float  # 1 - beta1. In fp32, that difference would cancel.
    rate2: float
    # Whether DITHER is added to a moment's bits before they are cut to bf16. Rounded to the nearest, the
    # second moment could not change by the thousandth that a step asks of it.
    dithers: bool
    eps: float
    columns: int = len(COLUMNS)  # Of the numbers.


class SumSquares(ListOperands[T]):
    """Of the gradients."""

    sums: RowResult[T]


class Step(ListOperands[T]):
    numbers: RowInput[T]
