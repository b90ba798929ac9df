"""What a mixture of experts accepts, allocates and saves."""

import math

import torch
from torch import Tensor

from cutekernels.core.checks import (
    AUTOCAST_FLOATS,
    check_beside,
    check_flag,
    check_number,
    check_rows,
    check_sizes,
    check_tensor,
)
from cutekernels.core.definition import Context, Cut
from cutekernels.core.losses import INTEGERS
from cutekernels.core.op import Op
from cutekernels.core.operands import ABSENT
from cutekernels.core.passes import Pass
from cutekernels.core.records import flatten
from cutekernels.core.tensors import Tensors, empty_in_order, empty_like, working_dtype
from cutekernels.core.tiles import Tiling, fewest_tokens
from cutekernels.dispatch.records import LIBRARY
from cutekernels.engines.blas.grouped import is_transposed
from cutekernels.ops.experts import adapters, epilogue_form, passes
from cutekernels.ops.experts.operands import Options
from cutekernels.ops.experts.order import Order
from cutekernels.ops.experts.passes import Inputs, Outputs
from cutekernels.ops.glu.gate import Gate, check_activation

_ARGUMENTS: tuple[str, ...] = ("input", "gate_up_weight", "down_weight", *Inputs._fields[3:7])
_ARGUMENTS += tuple(f"{name}.{part}" for name in adapters.NAMES for part in "ab")
_PER_TOKEN = tuple(map(Inputs._fields.index, ("x", "top_k_weights", "top_k_index")))


class _Experts(Op[Inputs, Outputs, Options]):
    """Its hidden and inner sizes are multiples of ALIGNMENT."""

    form, public_outputs = LIBRARY, 1

    def check(
        self,
        inputs: Inputs,
        activation: str | Gate,
        interleaved: bool,
        autocasts: bool,
        trains: bool,
        *scales: object,
    ) -> Options:
        x, gate_up, down, weights, gate_up_bias, down_bias, index, *factors = inputs
        check_rows("input", x)
        dtypes, hidden = AUTOCAST_FLOATS if autocasts else (x.dtype,), x.shape[-1]
        experts = check_sizes("gate_up_weight", gate_up, x, dtypes, experts=None, out=None, hidden=hidden)
        if not experts or (out := gate_up.shape[1]) % 2:
            raise ValueError(
                "gate_up_weight must have at least one expert, and an even number of rows in each; "
                f"got shape {tuple(gate_up.shape)}"
            )
        check_sizes("down_weight", down, x, dtypes, experts=experts, hidden=hidden, inner=out // 2)
        if gate_up_bias is not None:
            check_sizes("gate_up_bias", gate_up_bias, x, dtypes, experts=experts, out=out)
        if down_bias is not None:
            check_sizes("down_bias", down_bias, x, dtypes, experts=experts, hidden=hidden)
        for name, weight, a, b in zip(
            adapters.NAMES, (gate_up, down), factors[::2], factors[1::2], strict=True
        ):
            if a is not None:
                adapters.check_factors(name, a, b, weight.shape, x)
        _check_routing(x, index, weights)
        parameters = gate_up, down, gate_up_bias, down_bias, *factors
        trained = any(t is not None and t.requires_grad for t in parameters)
        interleaved = check_flag("interleaved", interleaved)
        numbers = map(check_number, (f"{name}.scale" for name in adapters.NAMES), scales)
        return Options(check_activation(activation), interleaved, trains and trained, *numbers)

    def allocate(self, inputs: Inputs, options: Options) -> Outputs:
        x, gate_up, down, weights, *biases = inputs[:6]
        experts, tokens, k = gate_up.shape[0], math.prod(x.shape[:-1]), weights.shape[-1]
        rows, is_biased = tokens * k + experts, any(bias is not None for bias in biases)
        order = Order(
            ends=x.new_empty((experts,), dtype=torch.int32),
            sizes=x.new_empty((experts,), dtype=torch.int32),
            rows=x.new_empty((tokens, k), dtype=torch.int64),
            tokens=x.new_empty((rows,), dtype=torch.int64),
            experts=x.new_empty((rows,), dtype=torch.int64) if is_biased else ABSENT,
            weights=x.new_empty((rows,), dtype=working_dtype(x)),
        )
        first = adapters.allocate(inputs.gate_up_a, inputs.gate_up_b, gate_up, rows, x.dtype)
        second = adapters.allocate(inputs.down_a, inputs.down_b, down, rows, x.dtype)
        return Outputs(empty_like(x), x.new_empty((rows, gate_up.shape[1])), order, *first, *second)

    def forward(self, run: Pass, options: Options, inputs: Inputs, outputs: Outputs) -> None:
        run = run.in_form(epilogue_form.offer(run, inputs.down, outputs.pre))
        run.each_call(passes.forward, options, inputs, outputs)

    def save(self, inputs: Inputs, outputs: Outputs, options: Options) -> Tensors:
        needs_input = any(t is not None and t.requires_grad for t in (inputs.gate_up, inputs.gate_up_a))
        return inputs.x if needs_input else None, *inputs[1:6], *inputs[7:], *flatten(outputs)[1:]

    def allocate_gradients(self, ctx: Context[Inputs, Outputs]) -> Tensors:
        weights, factors = map(_like_weight, ctx.inputs[1:3]), map(_like_factor, ctx.inputs[7:])
        return empty_like(ctx.upstream.y), *weights, *tuple(super().allocate_gradients(ctx))[3:7], *factors

    def backward(self, run: Pass, options: Options, ctx: Context[Inputs, Outputs], grad: Inputs) -> None:
        run = run.in_form(epilogue_form.offer(run, ctx.inputs.down, ctx.outputs.pre))
        run.each_call(passes.backward, options, ctx.inputs, ctx.outputs, ctx.upstream.y, grad)

    def tiling(self, inputs: Inputs) -> Tiling:
        """A tile reads every expert's weights, so it grows until each has a quarter of a dense tile."""
        (experts, hidden, _), k = inputs.down.shape, inputs.top_k_index.shape[-1]
        tokens = fewest_tokens([inputs.gate_up, inputs.down], hidden) * max(experts // (4 * k), 1)
        return Tiling(_PER_TOKEN, hidden, tokens)

    def cuts(self, inputs: Inputs, options: Options) -> list[Cut]:
        places, dims = range(len(inputs)), range(inputs.x.ndim - 1)
        return [Cut(tuple(dim if at in _PER_TOKEN else None for at in places), dim) for dim in dims]


def _like_weight(weight: Tensor) -> Tensor:
    """A transposed view's gradient is transposed too, and so is contiguous for its parameter."""
    return empty_in_order(weight, (0, 2, 1) if is_transposed(weight) else (0, 1, 2))


def _like_factor(factor: Tensor | None) -> Tensor | None:
    if factor is None:
        return None
    return empty_in_order(factor, (1, 2, 0)) if adapters.has_experts_last(factor) else _like_weight(factor)


def _check_routing(x: Tensor, index: Tensor, weights: Tensor) -> None:
    check_tensor("top_k_index", index, INTEGERS)
    if not index.ndim or not index.shape[-1]:
        raise ValueError(
            f"top_k_index must have at least one slot for each token; got shape {tuple(index.shape)}"
        )
    check_beside("top_k_index", index, x, (*x.shape[:-1], index.shape[-1]), INTEGERS)
    check_beside("top_k_weights", weights, x, index.shape)


MOE_MLP = _Experts("moe_mlp", _ARGUMENTS)
