"""GroupNorm in Triton. A row is one channel of one sample, so channels-last tensors go through copies."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from cutekernels.core.operands import COLUMN_SUM, PARAMETER, READ, ROW_RESULT, WRITE, operands
from cutekernels.core.sequence import Invocation, KernelSequence, invoke
from cutekernels.engines.triton.kernel import RowKernel
from cutekernels.ops.group_norm.operands import BACKWARD, FORWARD, GroupOptions, positions, read_as_rows

_KERNEL = RowKernel(
    f"{__name__}.kernels:either_pass",
    operands(
        x=READ,
        weight=PARAMETER,
        bias=PARAMETER,
        dy=READ,
        out=WRITE,
        centre=ROW_RESULT,
        rstd=ROW_RESULT,
        dweight=COLUMN_SUM,
        dbias=COLUMN_SUM,
    ),
    max_block=4096,
)


class _Groups(NamedTuple):
    eps: float
    CHANNELS: int
    GROUP: int  # Channels in each.


def _invocation(options: GroupOptions, x: Tensor, out: Tensor | None, **tensors: Any) -> Invocation:
    groups = _Groups(options.eps, x.shape[1], x.shape[1] // options.num_groups)
    return invoke(
        _KERNEL, groups, x=x, out=out if out is None else out.view(*out.shape[:2], positions(out)), **tensors
    )


def _forward(
    options: GroupOptions, x: Tensor, weight: Any, bias: Any, y: Tensor, centre: Tensor, rstd: Tensor
) -> Iterator[Invocation]:
    x = yield from read_as_rows("x", x, channels_last=False)
    yield _invocation(options, x, y, weight=weight, bias=bias, centre=centre[..., None], rstd=rstd[..., None])


def _backward(
    options: GroupOptions,
    x: Tensor,
    weight: Any,
    bias: Any,
    centre: Tensor,
    rstd: Tensor,
    dy: Tensor,
    dx: Any,
    dweight: Any,
    dbias: Any,
) -> Iterator[Invocation]:
    x = yield from read_as_rows("x", x, channels_last=False)
    dy = yield from read_as_rows("dy", dy, channels_last=False)
    yield _invocation(options, x, dx, weight=weight, dy=dy, dweight=dweight, dbias=dbias)


forward = KernelSequence(_forward, FORWARD)
backward = KernelSequence(_backward, BACKWARD)
