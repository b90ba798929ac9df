"""The tensors and options that `group_norm` passes to its backends, and their views as rows."""

import contextlib
import math
from collections.abc import Generator
from typing import NamedTuple

import torch
from torch import Tensor

from cutekernels.core.operands import COLUMN_SUM, PARAMETER, READ, ROW_RESULT, TABLE, WRITE, operands
from cutekernels.core.sequence import COPY, Invocation, invoke


class GroupOptions(NamedTuple):
    num_groups: int
    eps: float


# `centre` and `rstd` are [N, C]: each channel holds its group's mean, and 1 / its standard deviation.
FORWARD = operands(
    "forward", x=READ, weight=PARAMETER, bias=PARAMETER, y=WRITE, centre=ROW_RESULT, rstd=ROW_RESULT
)
BACKWARD = operands(
    "backward",
    x=READ,
    weight=PARAMETER,
    bias=PARAMETER,
    centre=TABLE,
    rstd=TABLE,
    dy=READ,
    dx=WRITE,
    dweight=COLUMN_SUM,
    dbias=COLUMN_SUM,
)


def positions(x: Tensor) -> int:
    """The number of elements in one channel of one sample."""
    return math.prod(x.shape[2:])


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.shape[1] > 1 and positions(x) > 1


def empty_in_order(x: Tensor, channels_last: bool) -> Tensor:
    order = (0, *range(2, x.ndim), 1) if channels_last else range(x.ndim)
    return torch.empty_permuted(x.shape, tuple(order), dtype=x.dtype, device=x.device)


def rows_of(tensor: Tensor, channels_last: bool) -> Tensor | None:
    """The view as [N, ..., C] or as [N, C, positions], if there is one with contiguous rows."""
    with contextlib.suppress(RuntimeError):
        rows = tensor.movedim(1, -1) if channels_last else tensor.view(*tensor.shape[:2], positions(tensor))
        if rows.stride(-1) == 1 or rows.shape[-1] == 1:
            return rows
    return None


def read_as_rows(name: str, tensor: Tensor, channels_last: bool) -> Generator[Invocation, None, Tensor]:
    """An input as rows: by way of one copy if it must be, which the later kernels share."""
    if rows_of(tensor, channels_last) is None:
        copy = empty_in_order(tensor, channels_last)
        yield invoke(COPY, name, source=tensor, target=copy)
        tensor = copy
    rows = rows_of(tensor, channels_last)
    assert rows is not None
    return rows
