"""GroupNorm."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cutekernels.core.checks import check_integer, check_number, check_parameters, check_tensor
from cutekernels.core.definition import Cut
from cutekernels.core.op import Op
from cutekernels.core.tensors import Tensors, empty_gradients, working_dtype
from cutekernels.ops.group_norm.operands import (
    BACKWARD,
    FORWARD,
    GroupOptions,
    empty_in_order,
    is_channels_last,
)


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each group of channels of each sample of `x`, which is `[N, C, ...]`.

    `weight` and `bias` are `[C]`. The result is channels-last if `x` is.
    """
    return _GROUP_NORM((x, weight, bias), (num_groups, eps))[0]


class _GroupNorm(Op):
    family = __name__
    options_type = GroupOptions
    forward_operands = FORWARD
    backward_operands = BACKWARD
    fills_gradients = False

    def check(self, inputs: Tensors, settings: tuple[Any, ...]) -> GroupOptions:
        (x, weight, bias), (num_groups, eps) = inputs, settings
        check_tensor("x", x)
        if x.ndim < 2:
            raise ValueError(f"x must be [N, C, ...]; got shape {tuple(x.shape)}")
        num_groups = check_integer("num_groups", num_groups, 1)
        if x.shape[1] % num_groups:
            raise ValueError(f"num_groups must divide the {x.shape[1]} channels of x; got {num_groups}")
        check_parameters(x, x.shape[1], weight=weight, bias=bias)
        return GroupOptions(num_groups, check_number("eps", eps, 0.0))

    def cuts(self, inputs: Tensors, options: Any) -> list[Cut]:
        return [Cut((0, None, None), 0)]

    def allocate(self, inputs: Tensors, options: Any) -> Tensors:
        x, dtype = inputs[0], working_dtype(*inputs)
        centre, rstd = x.new_empty(x.shape[:2], dtype=dtype), x.new_empty(x.shape[:2], dtype=dtype)
        return empty_in_order(x, is_channels_last(x)), centre, rstd

    def save(self, inputs: Tensors, outputs: Tensors, options: Any) -> Tensors:
        return *inputs, *outputs[1:]

    def backward_inputs(self, needs: Sequence[bool], saved: Tensors, grads: Tensors) -> Tensors:
        return *saved, saved[0].new_zeros(()).expand_as(saved[0]) if grads[0] is None else grads[0]

    def allocate_gradients(self, needs: Sequence[bool], inputs: Tensors, in_place: bool) -> Tensors:
        x = inputs[0]
        return empty_in_order(x, is_channels_last(x)) if needs[0] else None, *empty_gradients(
            needs[1:], inputs[1:]
        )


_GROUP_NORM = _GroupNorm("group_norm")
