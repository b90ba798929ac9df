"""What a mixture of experts accepts, allocates and saves."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels.core.checks import (
    AUTOCAST_FLOATS,
    check_beside,
    check_flag,
    check_rows,
    check_sizes,
    check_tensor,
)
from cutekernels.core.composite import CompositeOp, Names, Pass
from cutekernels.core.definition import Cut
from cutekernels.core.losses import INTEGERS
from cutekernels.core.tensors import Tensors, empty_like, working_dtype
from cutekernels.dispatch.records import EPILOGUE, LIBRARY
from cutekernels.engines.blas.grouped import is_transposed
from cutekernels.ops.experts import epilogue_form, library_form, passes
from cutekernels.ops.experts.operands import Options
from cutekernels.ops.experts.order import Order, fill_order
from cutekernels.ops.glu.gate import check_activation

_TRAINED = ("x", "gate_up", "down", "top_k_weights", "gate_up_bias", "down_bias")
_ARGUMENTS = ("input", "gate_up_weight", "down_weight", *_TRAINED[3:], "top_k_index")


class Settings(NamedTuple):
    activation: Any
    interleaved: Any
    autocasts: bool
    trains: bool


class _Experts(CompositeOp):
    """Its hidden and inner sizes are multiples of ALIGNMENT. It saves `pre`, each row's gate and up."""

    form, public_outputs, options_type = LIBRARY, 1, Options
    forward_operands = Names((*_TRAINED, "index"), ("y", "pre", *Order._fields))
    backward_operands = Names(("dy", *_TRAINED, "pre", *Order._fields), [f"d{name}" for name in _TRAINED])

    def check(self, inputs: Tensors, settings: Any) -> Options:
        x, gate_up, down, weights, gate_up_bias, down_bias, index = inputs
        check_rows("input", x)
        dtypes, hidden = AUTOCAST_FLOATS if settings.autocasts else (x.dtype,), x.shape[-1]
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
        _check_routing(x, index, weights)
        trained = any(t is not None and t.requires_grad for t in (gate_up, down, gate_up_bias, down_bias))
        interleaved = check_flag("interleaved", settings.interleaved)
        return Options(check_activation(settings.activation), interleaved, settings.trains and trained)

    def allocate(self, inputs: Tensors, options: Options) -> Tensors:
        x, gate_up, _, weights, *biases, _ = inputs
        experts, tokens, k = gate_up.shape[0], math.prod(x.shape[:-1]), weights.shape[-1]
        rows, is_biased = tokens * k + experts, any(bias is not None for bias in biases)
        order = Order(
            ends=x.new_empty(experts, dtype=torch.int32),
            sizes=x.new_empty(experts, dtype=torch.int32),
            rows=x.new_empty((tokens, k), dtype=torch.int64),
            tokens=x.new_empty(rows, dtype=torch.int64),
            experts=x.new_empty(rows, dtype=torch.int64) if is_biased else None,
            weights=x.new_empty(rows, dtype=working_dtype(x)),
        )
        return empty_like(x), x.new_empty((rows, gate_up.shape[1])), *order

    def save(self, inputs: Tensors, outputs: Tensors, options: Options) -> Tensors:
        x, gate_up, *rest, _ = inputs
        return x if gate_up.requires_grad else None, gate_up, *rest, *outputs[1:]

    def differentiate(self, ctx: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
        return (None,) * len(needs) if grads[0] is None else super().differentiate(ctx, needs, grads)

    def backward_inputs(self, needs: Sequence[bool], saved: Tensors, grads: Tensors) -> Tensors:
        return grads[0], *saved

    def allocate_gradients(self, needs: Sequence[bool], inputs: Tensors, in_place: bool) -> Tensors:
        likes = inputs[0], *inputs[2 : 1 + len(_TRAINED)]  # `x` may not have been saved.
        return tuple(
            (_like_weight if name in ("gate_up", "down") else empty_like)(like) if need else None
            for name, need, like in zip(_TRAINED, needs, likes, strict=False)
        )

    def cuts(self, inputs: Tensors, options: Options) -> list[Cut]:
        return [Cut((dim, None, None, dim, None, None, dim), dim) for dim in range(inputs[0].ndim - 1)]

    def choose_form(self, run: Pass, options: Options, t: Any) -> Pass:
        return run.in_form(epilogue_form.offer(run, t.down, t.pre))

    def forward(self, run: Pass, options: Options, t: Any) -> None:
        steps = _steps(run, options, t)
        fill_order(run.task("order"), t.index, t.top_k_weights, steps.order, options.pads_idle)
        passes.forward(steps, t)

    def backward(self, run: Pass, options: Options, t: Any) -> None:
        passes.backward(_steps(run, options, t), t)


def _steps(run: Pass, options: Options, t: Any) -> library_form.Steps:
    steps = epilogue_form.steps_for(t.down) if run.form == EPILOGUE else library_form.Steps
    return steps(run, options, Order.of(t), t.pre.dtype)


def _like_weight(weight: Tensor) -> Tensor:
    """A transposed view's gradient is transposed too, and so is contiguous for its parameter."""
    return empty_like(weight.mT).mT if is_transposed(weight) else empty_like(weight)


def _check_routing(x: Tensor, index: Any, weights: Any) -> None:
    check_tensor("top_k_index", index, INTEGERS)
    if not index.ndim or not index.shape[-1]:
        raise ValueError(
            f"top_k_index must have at least one slot for each token; got shape {tuple(index.shape)}"
        )
    check_beside("top_k_index", index, x, (*x.shape[:-1], index.shape[-1]), INTEGERS)
    check_beside("top_k_weights", weights, x, index.shape)


MOE_MLP = _Experts("moe_mlp", _ARGUMENTS)
