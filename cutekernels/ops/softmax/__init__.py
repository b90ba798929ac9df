"""Softmax and its logarithm."""

from typing import Any

from torch import Tensor

from cutekernels.core.checks import check_integer, check_rows
from cutekernels.core.definition import Cut
from cutekernels.core.op import Op
from cutekernels.core.tensors import Tensors
from cutekernels.ops.softmax.operands import BACKWARD, FORWARD, SoftmaxOptions


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`, in `x`'s dtype. Any `dim` but the last goes through copies."""
    return _SOFTMAX((x,), (dim,))[0]


def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`x - log(sum(exp(x)))` along `dim`, in `x`'s dtype. Any `dim` but the last goes through copies."""
    return _LOG_SOFTMAX((x,), (dim,))[0]


class _Softmax(Op):
    """Saves the input, not the output: a gradient from rounded probabilities would miss our accuracy."""

    family = __name__
    options_type = SoftmaxOptions
    forward_operands = FORWARD
    backward_operands = BACKWARD

    def check(self, inputs: Tensors, settings: tuple[Any, ...]) -> SoftmaxOptions:
        [x] = inputs
        check_rows("x", x)
        return SoftmaxOptions(
            check_integer("dim", settings[0], -x.ndim, x.ndim - 1), self.name == "log_softmax"
        )

    def cuts(self, inputs: Tensors, options: SoftmaxOptions) -> list[Cut]:
        rank = inputs[0].ndim
        return [Cut((dim,), dim) for dim in range(rank) if dim != options.dim % rank]


_SOFTMAX = _Softmax("softmax")
_LOG_SOFTMAX = _Softmax("log_softmax")
