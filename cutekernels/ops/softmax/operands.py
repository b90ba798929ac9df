"""The tensors and options that the softmaxes pass to their backends."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from cutekernels.core.operands import READ, WRITE, operands
from cutekernels.core.sequence import Invocation, KernelSequence, invoke


class SoftmaxOptions(NamedTuple):
    dim: int
    log: bool


FORWARD = operands("forward", x=READ, y=WRITE)
BACKWARD = operands("backward", x=READ, dy=READ, dx=WRITE)


def along_dim(kernel: Any) -> KernelSequence:
    """A kernel over rows, given `dim` as its last dimension. For any other, its plan shows the copies."""

    def script(options: SoftmaxOptions, *tensors: Tensor) -> Iterator[Invocation]:
        rows = (tensor.movedim(options.dim, -1) for tensor in tensors)
        yield invoke(kernel, options._replace(dim=-1), **dict(zip(kernel.operands.roles, rows, strict=True)))

    return KernelSequence(script, kernel.operands)
