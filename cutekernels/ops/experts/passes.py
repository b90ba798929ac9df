"""Both passes, as steps that each form takes in its own way. docs/experts.md explains them."""

from typing import Any

from torch import Tensor

from cutekernels.core.tensors import flat
from cutekernels.ops.experts.library_form import Steps


def forward(steps: Steps, t: Any) -> None:
    activation = steps.through_gate_up(steps.gather(t.x), t.gate_up, t.gate_up_bias, t.pre)
    steps.combine(steps.project("down", activation, t.down.mT), t.y, t.down_bias)


def backward(steps: Steps, t: Any) -> None:
    if (dpre := _through_down(steps, t)) is None:
        return
    if t.dx is not None:
        steps.combine(steps.project("input_grad", dpre, t.gate_up), t.dx)
    if t.dgate_up is not None:
        steps.sum_products("weight_grad", steps.gather(t.x), dpre, t.dgate_up, transposes=True)
    if t.dgate_up_bias is not None:
        steps.sum_rows(dpre, t.dgate_up_bias)


def _through_down(steps: Steps, t: Any) -> Tensor | None:
    """Fill the gradients of the down projection and the routing weights. Returns that of `pre`, if needed."""
    dy, dpre = steps.gather(t.dy), None
    if any(each is not None for each in (t.dx, t.dgate_up, t.dgate_up_bias, t.dtop_k_weights)):
        activation = None if t.ddown is None else steps.new_rows(t.down.shape[2])
        dpre, dweights = steps.back_through_down(dy, t.down, t.pre, t.gate_up_bias, activation)
        if t.dtop_k_weights is not None:
            if t.down_bias is not None:
                dweights += steps.times_biases(t.dy, t.down_bias)
            flat(t.dtop_k_weights).copy_(dweights[steps.order.rows])
    else:
        activation = None if t.ddown is None else steps.activate(t.pre, t.gate_up_bias)
    if activation is not None:
        steps.sum_products("weight_grad", dy, activation, t.ddown)
    if t.ddown_bias is not None:
        steps.sum_weighted(dy, t.ddown_bias)
    return dpre
