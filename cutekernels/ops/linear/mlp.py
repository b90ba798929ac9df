"""A gated MLP. It saves its input and pre-activations, and the backward kernel rebuilds the activation."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cutekernels.core.checks import check_choice
from cutekernels.core.composite import Kernel, Pass
from cutekernels.core.operands import Operands
from cutekernels.core.script import temporary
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
    return GATED_MLP.run(input, [*gate_up, (down_weight, down_bias, down_adapter)], activation)[0]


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
        x, (y, *kept) = as_matrix(run, tensors[0]), tensors[count_inputs(options) :]
        gate_up, down, pre = _parts(run, projections_in(tensors, options), x.dtype, iter(kept))
        gate, up = _halves(pre)
        gate_up.reduce(x)
        gate_up.project("gate_up", x, pre)
        _activate(run, FORWARD, options, a=gate, b=up, y=(activation := temporary(gate.shape, x.dtype)))
        down.reduce(activation)
        return lambda: down.project("down", activation, (as_matrix(run, y),))

    def backward(self, run: Pass, options: Structure, tensors: Tensors) -> None:
        inputs, handed, gradients = parts_of_backward(tensors, options)
        dtype, (*dgate_up, ddown) = inputs[0].dtype, projections_in(gradients, options)
        gate_up, down, (*pre, dy) = _parts(run, projections_in(inputs, options), dtype, handed)
        gate, up = _halves(pre)
        activation = temporary(gate.shape, dtype) if ddown.readers else None
        down.receive((as_matrix(run, dy),))
        goes_on = gradients[0] is not None or any(each.tensors for each in dgate_up)
        if goes_on:
            dgate, dup = _halves(dpre := tuple(temporary(each.shape, dtype) for each in pre))
            down.input_gradient(dactivation := temporary(gate.shape, dtype))
            _activate(run, BACKWARD, options, a=gate, b=up, dy=dactivation, da=dgate, db=dup, y=activation)
        elif activation is not None:
            _activate(run, FORWARD, options, a=gate, b=up, y=activation)
        down.parameter_gradients(activation, [ddown])
        if goes_on:
            gate_up.receive(dpre)
            if gradients[0] is not None:
                gate_up.input_gradient(as_matrix(run, gradients[0]))
            gate_up.parameter_gradients(as_matrix(run, inputs[0]), dgate_up)


def _parts(
    run: Pass, projections: list[Projection], dtype: torch.dtype, kept: Iterator[Tensor]
) -> tuple[Products, Products, Tensors]:
    """Gate and up, down, and the rest of `kept`."""
    gate_up, down = (Products(run, each, dtype, kept) for each in (projections[:-1], projections[-1:]))
    return gate_up, down, tuple(kept)


def _halves(pre: Sequence[Tensor]) -> Sequence[Tensor]:
    return pre if len(pre) == 2 else pre[0].tensor_split(2, -1)


def _activate(run: Pass, operands: Operands, structure: Structure, **tensors: Tensor | None) -> None:
    options = GluOptions(1.0, 1.0, structure.activation == "gelu_tanh")
    run.task(GATES[structure.activation]).run(Kernel(glu.__name__, operands), options, **tensors)


GATED_MLP = _GatedMlp("gated_mlp")
