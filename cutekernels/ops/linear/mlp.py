"""A gated MLP. It saves its input and pre-activations, and the backward kernel rebuilds the activation."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from cutekernels.core.checks import check_choice
from cutekernels.core.composite import Kernel, Pass
from cutekernels.core.operands import Operands
from cutekernels.core.tensors import Tensors
from cutekernels.core.variadic import Ending
from cutekernels.ops import glu
from cutekernels.ops.glu.operands import BACKWARD, FORWARD, GluOptions
from cutekernels.ops.linear.arguments import (
    Adapters,
    Projection,
    Structure,
    check_each,
    check_projection,
    count_inputs,
    projections_in,
)
from cutekernels.ops.linear.op import Projecting, parts_of_backward
from cutekernels.ops.linear.products import Products, allocate_kept, as_matrix

GATES = {"silu": "swiglu", "gelu_tanh": "geglu"}  # Each activation's kernel.


def gated_mlp(
    input: Tensor,
    gate_up_weight: Tensor | Sequence[Tensor],
    down_weight: Tensor,
    *,
    gate_up_bias: Tensor | Sequence[Tensor | None] | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    gate_up_adapter: Adapters | Sequence[Adapters] = None,
    down_adapter: Adapters = None,
) -> Tensor:
    """`down(activation(gate(input)) * up(input))`, where each projection is a `linear`.

    Args:
        gate_up_weight: One tensor with the gate's rows first, or a pair. Then its bias and its adapter are
            pairs too.
        activation: "silu" or "gelu_tanh".
    """
    check_choice("activation", activation, tuple(GATES))
    gate_up: list[Any] = [(gate_up_weight, gate_up_bias, gate_up_adapter)]
    if isinstance(gate_up_weight, (tuple, list)):
        if len(gate_up_weight) != 2:
            raise ValueError(
                f"gate_up_weight must be one tensor or a pair; got {len(gate_up_weight)} entries"
            )
        biases = check_each("gate_up_bias", gate_up_bias, 2, "gate_up_weight")
        adapters = check_each("gate_up_adapter", gate_up_adapter, 2, "gate_up_weight")
        gate_up = list(zip(gate_up_weight, biases, adapters, strict=True))
    return _GATED_MLP.run(input, [*gate_up, (down_weight, down_bias, down_adapter)], activation)[0]


class _GatedMlp(Projecting):
    """It hands over what `allocate_kept` gives for gate and up and for down, and the pre-activations."""

    def argument(self, kind: str, index: int, count: int) -> str:
        return f"down_{kind}" if index == count - 1 else f"gate_up_{kind}" + f"[{index}]" * (count == 3)

    def check_projections(
        self, names: list[Projection], given: list[Projection], x: Tensor, dtypes: Collection[torch.dtype]
    ) -> None:
        check_projection(names[0], given[0], x, (None, x.shape[-1]), dtypes)
        inner = given[0].width
        if len(given) == 3:
            check_projection(names[1], given[1], x, (inner, x.shape[-1]), dtypes)
        elif inner % 2:
            raise ValueError(
                f"gate_up_weight must have an even number of rows, the gate's first; got {inner}"
            )
        check_projection(names[-1], given[-1], x, (None, inner if len(given) == 3 else inner // 2), dtypes)

    def count_results(self, structure: Structure) -> int:
        return 1

    def first(self, projections: list[Projection]) -> list[Projection]:
        return projections[:-1]

    def allocate(self, inputs: Tensors, options: Structure) -> Tensors:
        x, (*gate_up, down) = inputs[0], projections_in(inputs, options)
        pre = (x.new_empty((math.prod(x.shape[:-1]), each.width)) for each in gate_up)
        return (
            x.new_empty((*x.shape[:-1], down.width)),
            *allocate_kept(x, gate_up),
            *allocate_kept(x, [down]),
            *pre,
        )

    def forward(self, run: Pass, options: Structure, tensors: Tensors) -> Ending:
        x, outputs = as_matrix(tensors[0]), tensors[count_inputs(options) :]
        gate_up, down, pre = _parts(run, projections_in(tensors, options), outputs[1:])
        gate, up = _halves(pre)
        activate = _ready(run, FORWARD, options, a=gate, b=up, y=(activation := gate.new_empty(gate.shape)))
        gate_up.reduce(x)
        gate_up.project("gate_up", x, pre)
        activate()
        down.reduce(activation)
        return lambda: down.project("down", activation, (as_matrix(outputs[0]),))

    def backward(self, run: Pass, options: Structure, tensors: Tensors) -> None:
        inputs, (*kept, dy), gradients = parts_of_backward(tensors, options)
        gate_up, down, pre = _parts(run, projections_in(inputs, options), tuple(kept))
        *dgate_up, ddown = projections_in(gradients, options)
        gate, up = _halves(pre)
        activation = gate.new_empty(gate.shape) if ddown.readers else None
        down.receive((as_matrix(dy),))
        goes_on = gradients[0] is not None or any(each.tensors for each in dgate_up)
        if goes_on:
            dpre, dactivation = tuple(map(torch.empty_like, pre)), gate.new_empty(gate.shape)
            dgate, dup = _halves(dpre)
            launch = _ready(
                run, BACKWARD, options, a=gate, b=up, dy=dactivation, da=dgate, db=dup, y=activation
            )
            down.input_gradient(dactivation)
            launch()
            del launch, dactivation
        elif activation is not None:
            _ready(run, FORWARD, options, a=gate, b=up, y=activation)()
        down.parameter_gradients(activation, [ddown])
        del activation
        if goes_on:
            gate_up.receive(dpre)
            if gradients[0] is not None:
                gate_up.input_gradient(as_matrix(gradients[0]))
            gate_up.parameter_gradients(as_matrix(inputs[0]), dgate_up)


def _parts(run: Pass, projections: list[Projection], kept: Tensors) -> tuple[Products, Products, Tensors]:
    return Products(run, projections[:-1], *kept[:2]), Products(run, projections[-1:], *kept[2:4]), kept[4:]


def _halves(pre: Tensors) -> Tensors:
    return pre if len(pre) == 2 else pre[0].tensor_split(2, -1)


def _ready(
    run: Pass, operands: Operands, structure: Structure, **tensors: Tensor | None
) -> Callable[[], None]:
    options = GluOptions(1.0, 1.0, structure.activation == "gelu_tanh")
    return run.task(GATES[structure.activation]).ready(Kernel(glu.__name__, operands), options, **tensors)


_GATED_MLP = _GatedMlp("gated_mlp")
