"""A gated MLP. It saves its input and pre-activations, and the backward kernel rebuilds the activation."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cutekernels.core.definition import Context
from cutekernels.core.operands import ABSENT, Operands
from cutekernels.core.passes import Offer, Pass
from cutekernels.core.tensors import empty_like, halves
from cutekernels.core.tiles import Tiling, fewest_tokens
from cutekernels.dispatch.records import EPILOGUE, Reason
from cutekernels.dispatch.signature import Refusal
from cutekernels.engines.blas import operand
from cutekernels.ops.casting import Side, Source
from cutekernels.ops.glu.gate import Gate
from cutekernels.ops.glu.operands import Backward, Forward, GluOptions
from cutekernels.ops.linear.arguments import (
    Adapters,
    Inputs,
    Outputs,
    Projection,
    Structure,
    check_each,
    check_projection,
    width_of,
)
from cutekernels.ops.linear.dora import has_dora, is_rebuilt
from cutekernels.ops.linear.matmuls import Matmuls, as_matrix
from cutekernels.ops.linear.op import Projecting, any_upstream
from cutekernels.ops.linear.operands import Activate, Differentiate, PassBack
from cutekernels.ops.linear.scaled import allocate_kept, matmuls_for, takes_sources
from cutekernels.ops.linear.thin import ThinAdapters, meet_at_gate

_Projections = Sequence[Projection[Tensor]]


def gated_mlp(
    input: Tensor,
    gate_up_weight: Tensor | Sequence[Tensor],
    down_weight: Tensor,
    *,
    gate_up_bias: Tensor | Sequence[Tensor | None] | None = None,
    down_bias: Tensor | None = None,
    activation: str | Gate = "silu",
    gate_up_adapter: Adapters | Sequence[Adapters] = None,
    down_adapter: Adapters = None,
    precision: str | None = None,
) -> Tensor:
    """`down(activation(gate(input)) * up(input))`, where each projection is a `linear`.

    Args:
        gate_up_weight: One tensor with the gate's rows first, or a pair. Then its bias and its adapter are
            pairs too.
        activation: "silu", "gelu_tanh" or a Gate.
        precision: As for `linear`.
    """
    gate_up: list[Any] = [(gate_up_weight, gate_up_bias, gate_up_adapter)]
    if isinstance(gate_up_weight, (tuple, list)):
        if len(gate_up_weight) != 2:
            raise ValueError(
                f"gate_up_weight must be one tensor or a pair; got {len(gate_up_weight)} entries"
            )
        biases = check_each("gate_up_bias", gate_up_bias, 2, "gate_up_weight")
        adapters = check_each("gate_up_adapter", gate_up_adapter, 2, "gate_up_weight")
        gate_up = list(zip(gate_up_weight, biases, adapters, strict=True))
    projections = [*gate_up, (down_weight, down_bias, down_adapter)]
    return GATED_MLP.run(input, projections, activation, precision=precision)[0]


class _GatedMlp(Projecting):
    """It keeps what `allocate_kept` gives for gate and up and for down.

    The pre-activations follow, but for those that DoRA rebuilds.
    """

    public_outputs = 1

    def argument(self, kind: str, index: int, count: int) -> str:
        return f"down_{kind}" if index == count - 1 else f"gate_up_{kind}" + f"[{index}]" * (count == 3)

    def check_projections(
        self, names: list[Projection[str]], inputs: Inputs, dtypes: Collection[torch.dtype]
    ) -> None:
        x, _, given = inputs
        check_projection(names[0], given[0], x, (None, x.shape[-1]), dtypes)
        inner = width_of(given[0])
        if len(given) == 3:
            check_projection(names[1], given[1], x, (inner, x.shape[-1]), dtypes)
        elif inner % 2:
            raise ValueError(
                f"gate_up_weight must have an even number of rows, the gate's first; got {inner}"
            )
        check_projection(names[-1], given[-1], x, (None, inner if len(given) == 3 else inner // 2), dtypes)

    def first(self, inputs: Inputs) -> list[Projection[Tensor]]:
        return inputs.projections[:-1]

    def tiling(self, inputs: Inputs) -> Tiling:
        x, _, projections = inputs
        tokens = fewest_tokens([each.weight for each in projections], x.shape[-1])
        return Tiling((0, 1), width_of(projections[-1]), tokens)

    def allocate(self, inputs: Inputs, options: Structure) -> Outputs:
        x, _, (*gate_up, down) = inputs
        kept = allocate_kept(x, gate_up, *options.scaling) + allocate_kept(
            x, [down], options.precision, False
        )
        pre = (
            x.new_empty((math.prod(x.shape[:-1]), width_of(each))) for each in gate_up if not is_rebuilt(each)
        )
        return Outputs([x.new_empty((*x.shape[:-1], width_of(down)))], [*kept, *pre])

    def forward(self, run: Pass, options: Structure, inputs: Inputs, outputs: Outputs) -> None:
        x = as_matrix(run, inputs.input)
        run = run.in_form(_forward_offer(run, options, x, inputs.projections))
        gate_up, down, pre = _parts(run, options, inputs, x, iter(outputs.kept))
        gate, up = _halves(pre)
        activation = _room_for_activation(down, gate, up, options)
        gate_up.reduce(x)
        if run.form == EPILOGUE:
            operands = _gate_up_operands(gate_up, is_joined=len(pre) == 1)
            _activate(run, options, Activate(x=x, **operands, gate=gate, up=up, y=_stored(activation)))
        else:
            gate_up.project("gate_up", x, pre)
            _activate(run, options, Forward(a=gate, b=up, y=_stored(activation)))
        down.reduce(activation)
        run.end_after_saving()
        down.project("down", activation, [as_matrix(run, *outputs.results)])

    def backward(self, run: Pass, options: Structure, ctx: Context[Inputs, Outputs], grad: Inputs) -> None:
        dy, projections, (*dgate_up, ddown) = any_upstream(ctx), ctx.inputs.projections, grad.projections
        goes_on = grad.input is not None or any(each.parameters for each in dgate_up)
        is_lora = goes_on and ddown.weight is None and not has_dora(projections)
        meets = is_lora and meet_at_gate(run, projections, dy)
        if goes_on:
            run = run.in_form(_backward_offer(run, options, dy, projections, meets))
        gate_up, down, pre = _parts(run, options, ctx.inputs, dy, iter(ctx.outputs.kept))
        gate_up.rebuild(pre)
        gate, up = _halves([operand(run, each, dy.dtype) for each in pre])
        dpre: Sequence[Tensor] | Source
        dgate, dup = _halves(dpre := [empty_like(each) for each in pre])
        activation = _room_for_activation(down, gate, up, options) if ddown.readers else ABSENT
        down.receive([as_matrix(run, dy)], [ddown], goes_on)
        if meets:
            gate_up.adapters.receive(dpre, dgate_up)
            _through_gate(run, options.activation, gate_up, down, (gate, up))
        elif run.form == EPILOGUE:
            results = {"dgate": dgate, "dup": dup, "y": _stored(activation)}
            _activate(run, options, Differentiate(**down.gradient_operands(), gate=gate, up=up, **results))
        elif not goes_on:
            _activate(run, options, Forward(a=gate, b=up, y=_stored(activation)))
        else:
            down.input_gradient(dy := empty_like(gate))
            if takes_sources(gate_up) and takes_sources(down) and all(each.bias is None for each in dgate_up):
                again = Side() if activation is None else down.room_for_columns(gate.shape[0])
                dpre = Source(gate, up, dy, options.activation, again)
            else:
                kernel = Backward(a=gate, b=up, dy=dy, da=dgate, db=dup, y=_stored(activation))
                _activate(run, options, kernel)
        if goes_on:
            gate_up.receive(dpre, dgate_up, grad.input is not None)
        down.parameter_gradients(activation)
        if goes_on:
            gate_up.pass_back(as_matrix(run, ctx.inputs.input), as_matrix(run, grad.input))


def _parts(
    run: Pass, structure: Structure, inputs: Inputs, like: Tensor, kept: Iterator[Tensor]
) -> tuple[Matmuls, Matmuls, list[Tensor]]:
    """Gate and up, down, and the pre-activations."""
    _, seeds, (*first, last) = inputs
    gate_up = matmuls_for(run, first, like, kept, seeds, *structure.scaling)
    down, tokens = matmuls_for(run, [last], like, kept, seeds, structure.precision, False), like.shape[:-1]
    pre = [like.new_empty((math.prod(tokens), width_of(p))) if is_rebuilt(p) else next(kept) for p in first]
    return gate_up, down, pre


def _through_gate(
    run: Pass, activation: GluOptions, gate_up: Matmuls, down: Matmuls, pre: Sequence[Tensor]
) -> None:
    """The main matmul, and then one kernel for the derivative and the adapters' work at the inner size."""
    first, last, dy = gate_up.adapters, down.take_adapters(), empty_like(pre[0])
    assert isinstance(first, ThinAdapters)
    assert isinstance(last, ThinAdapters)
    if run.form == EPILOGUE:
        main = down.gradient_operands()
        run.task("input_grad").launch(PassBack(doutput=main["doutput"], weight=main["weight"], dy=dy))
    else:
        down.input_gradient(dy)
    first.through_gate(run.task(activation.task), last, activation, pre, dy)


def _room_for_activation(down: Matmuls, gate: Tensor, up: Tensor, structure: Structure) -> Tensor | Source:
    """It needs none where the casts can form it as they read gate and up."""
    return Source(gate, up, activation=structure.activation) if takes_sources(down) else empty_like(gate)


def _stored(activation: Tensor | Source) -> Tensor | None:
    return None if isinstance(activation, Source) else activation


def _activate(run: Pass, structure: Structure, kernel: Operands[Tensor | None]) -> None:
    if kernel.has_outputs():
        run.task(structure.activation.task).launch(kernel, structure.activation)


def _halves(pre: Sequence[Tensor]) -> Sequence[Tensor]:
    return pre if len(pre) == 2 else halves(pre[0], -1)


def _gate_up_operands(matmuls: Matmuls, is_joined: bool) -> dict[str, Tensor | None]:
    if is_joined:
        weight, bias, low, b = matmuls.operands(0)
        weights, biases, bs = ((None, None) if t is None else halves(t, 0) for t in (weight, bias, b))
        pairs: Iterable[Sequence[Tensor | None]] = weights, biases, (low, low), bs
    else:
        pairs = zip(matmuls.operands(0), matmuls.operands(1), strict=True)
    operands = {
        f"{half}_{kind}": tensor
        for kind, pair in zip(("weight", "bias", "low", "b"), pairs, strict=True)
        for half, tensor in zip(("gate", "up"), pair, strict=True)
    }
    if isinstance(adapters := matmuls.adapters, ThinAdapters) and len(adapters.members) == 2:
        operands |= {"low": adapters.low, "gate_low": None, "up_low": None}  # One k-tile in place of two.
    return operands


# An offer is for two rows, since the form must not depend on the batch.


def _forward_offer(run: Pass, structure: Structure, x: Tensor, projections: _Projections) -> Offer:
    hidden, inner = x.shape[1], projections[-1].weight.shape[1]
    x, weight, half = x.new_empty((2, hidden)), x.new_empty((inner, hidden)), x.new_empty((2, inner))
    gemm = Activate(x=x, gate_weight=weight, up_weight=weight, gate=half, up=half, y=half)
    return _offer(run, structure, gemm, projections)


def _backward_offer(
    run: Pass, structure: Structure, dy: Tensor, projections: _Projections, meets: bool
) -> Offer:
    down = projections[-1]
    (width, inner), weight = down.weight.shape, dy.new_empty(down.weight.shape).t()
    dy, half = dy.new_empty((2, width)), dy.new_empty((2, inner))
    if meets:
        bare = PassBack(doutput=dy, weight=weight, dy=half)
        offer = None if structure.precision else run.task("input_grad").offer(bare)
        return None if getattr(offer, "is_two_cta", False) else offer  # It is known to beat cuBLAS on Hopper.
    gemm = Differentiate(doutput=dy, weight=weight, gate=half, up=half, dgate=half, dup=half)
    offer = _offer(run, structure, gemm, projections)
    if offer is not None and any(each.dropout for each in down.branches):
        return Refusal(Reason.SHAPE, "the down projection's dropout does not fold into the matmul")
    return offer


def _offer(run: Pass, structure: Structure, gemm: Operands[Tensor], projections: _Projections) -> Offer:
    activation = structure.activation
    offer = None if structure.precision else run.task(activation.task).offer(gemm, activation)
    if offer is not None and has_dora(projections):
        return Refusal(Reason.SHAPE, "DoRA's gain does not fold into the matmul")
    return offer


GATED_MLP = _GatedMlp("gated_mlp")
