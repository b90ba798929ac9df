"""The tensors and options that the softmaxes pass to their backends."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from cutekernels.ops._operands import READ, WRITE, operands
from cutekernels.ops._steps import Step, Steps, step


class SoftmaxOptions(NamedTuple):
    dim: int
    log: bool


FORWARD = operands("forward", x=READ, y=WRITE)
BACKWARD = operands("backward", x=READ, dy=READ, dx=WRITE)


def along_dim(kernel: Any) -> Steps:
    """A kernel over rows, given `dim` as its last dimension. For any other, its plan shows the copies."""

    def schedule(options: SoftmaxOptions, *tensors: Tensor) -> Iterator[Step]:
        rows = (tensor.movedim(options.dim, -1) for tensor in tensors)
        yield step(kernel, options._replace(dim=-1), **dict(zip(kernel.operands.roles, rows, strict=True)))

    return Steps(schedule, kernel.operands)
