"""Cross-entropy, and the log-probability of a target."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutekernels._compat import is_graph_kept
from cutekernels.core.checks import (
    check_beside,
    check_classes,
    check_constant,
    check_device,
    check_parameters,
    check_tensor,
    check_writable,
)
from cutekernels.core.composite import CompositeOp, Names, Pass
from cutekernels.core.definition import Cut
from cutekernels.core.losses import INTEGERS, add_up, check_labels, check_range, per_row
from cutekernels.core.sharded import Sharding, on_shards, refuse_sharded
from cutekernels.core.tensors import Tensors, empty_like, realised, reusable, working_dtype
from cutekernels.ops.cross_entropy.criterion import (
    BACKWARD,
    FORWARD,
    PUBLIC_RESULTS,
    RESULTS,
    Criterion,
    check_cross_entropy,
    check_logprob,
    upstream_of,
    with_entropy,
    with_metrics,
)
from cutekernels.ops.cross_entropy.ranks import ALONE, ranks_of
from cutekernels.ops.cross_entropy.slices import measure_shard


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    validate: bool = False,
    in_place: bool = False,
    return_metrics: bool = False,
) -> Any:
    """The cross-entropy of logits `[..., classes]` against integer targets `[...]`, in fp32.

    Args:
        weight: One for each class. A mean divides by the sum of the targets' weights.
        lse_square_scale: Adds this multiple of logsumexp² (z-loss).
        softcap: `c` maps the logits to `c * tanh(x / c)`.
        validate: Raise for a target out of range, for one host sync. Otherwise, on a GPU, its row is NaN.
        in_place: Lets the backward pass overwrite `input` with its gradient.
        return_metrics: Return `(loss, LossMetrics)`.
    """
    settings = (ignore_index, reduction, label_smoothing, lse_square_scale, softcap, validate, return_metrics)
    return with_metrics(_CROSS_ENTROPY((input, target, weight, None), (settings, ALONE), in_place))


def logprob(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    validate: bool = False,
    return_entropy: bool = False,
    row_indices: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """The log-probability of each row's target, in fp32: the same bits in any batch.

    Args:
        temperature: Divides the logits, after `softcap`.
        return_entropy: Return `(logprob, entropy)`, both differentiable.
        row_indices: Compute only these flat rows. The rest are zero, or untouched in `out`.
        out: Receives the log-probabilities, with any strides, as by `out.copy_`.
    """
    logits = realised(logits)
    inputs = (logits, target, None, row_indices)
    settings = (ignore_index, temperature, softcap, validate, return_entropy), ALONE
    if out is None:
        return with_entropy(_LOGPROB(inputs, settings))
    _LOGPROB.check(inputs, settings)
    check_beside("out", out, logits, logits.shape[:-1], (working_dtype(logits),))
    check_writable(out)
    refuse_sharded("out", out, *inputs)
    result, entropy = _LOGPROB(inputs, settings)[:2]
    out.copy_(result if row_indices is None else result.where(_chosen(row_indices, target), out))
    return with_entropy((out, entropy))


def _chosen(row_indices: Tensor, target: Tensor) -> Tensor:
    """Which rows are listed. An index out of range lands in a spare place."""
    count = target.numel()
    places = row_indices.where((row_indices >= 0) & (row_indices < count), count).long()
    return (
        target.new_zeros(count + 1, dtype=torch.bool).index_fill(0, places, True)[:count].view(target.shape)
    )


def _labels(options: Criterion, target: Tensor, row_indices: Tensor | None) -> Tensor:
    labels = target.long()
    return (
        labels
        if row_indices is None
        else labels.where(_chosen(row_indices, target), options.rows.ignore_index)
    )


class _CrossEntropy(CompositeOp):
    options_type = Criterion
    public_outputs = len(PUBLIC_RESULTS)
    forward_operands = Names(("x", "target", "weight", "row_indices"), RESULTS)
    backward_operands = Names(
        (*forward_operands.inputs, "statistics", "spread", "dloss", "dentropy"), ("dx",)
    )

    def check(self, inputs: Tensors, settings: tuple[Any, ...]) -> Criterion:
        (x, target, weight, row_indices), (keywords, ranks) = inputs, settings
        check_classes(self.argument_names[0], x)
        check_labels("target", target, x)
        check_parameters(x, ranks.classes(x.shape[-1]), weight=weight)
        check_constant("weight", weight)
        if row_indices is not None:
            check_tensor("row_indices", row_indices, INTEGERS)
            if row_indices.ndim != 1:
                raise ValueError(f"row_indices must have one dimension; got shape {tuple(row_indices.shape)}")
            check_device("row_indices", row_indices, x)
            refuse_sharded("row_indices", *inputs)
        check = check_cross_entropy if self.name == "cross_entropy" else check_logprob
        return check(*keywords)._replace(ranks=ranks)

    def cuts(self, inputs: Tensors, options: Criterion) -> list[Cut]:
        last = inputs[0].ndim - 1
        return [
            Cut((last, None, None, None), None),
            *(Cut((dim, dim, None, None), dim) for dim in range(last)),
        ]

    def call_sharded(self, inputs: Tensors, settings: tuple[Any, ...], options: Criterion) -> Tensors:
        def call(shards: Tensors, sharding: Sharding) -> Tensors:
            return self(
                shards, (settings[0], ranks_of(sharding, self.argument_names[0], inputs[0].shape[-1]))
            )

        return on_shards(self, inputs, options, call)

    def allocate(self, inputs: Tensors, options: Criterion) -> Tensors:
        return options.allocate(inputs[0], working_dtype(inputs[0]))

    def forward(self, run: Pass, options: Criterion, t: Any) -> None:
        if t.row_indices is not None:
            check_range("row_indices", t.row_indices, math.prod(t.target.shape), None, options.validate)
        target = _labels(options, t.target, t.row_indices)
        classes = options.ranks.classes(t.x.shape[-1])
        check_range("target", target, classes, options.rows.ignore_index, options.validate)
        losses = t.loss if options.reduction == "none" else per_row(t.x)
        divisors = options.divisors(target, t.weight, losses.dtype)
        tensors = vars(t) | divisors | {"target": target, "loss": losses}
        if options.ranks.class_groups:
            measure_shard(run, options, **tensors)
        else:
            run.run(FORWARD, options.rows, **tensors)
        if losses is not t.loss:
            options.ranks.add_over_tokens(add_up(losses, t.loss))

    def save(self, inputs: Tensors, outputs: Tensors, options: Any) -> Tensors:
        return *inputs, *outputs[-2:]

    def backward_inputs(self, needs: Sequence[bool], saved: Tensors, grads: Tensors) -> Tensors:
        return *saved, *upstream_of(saved[-2], saved[-1], grads)

    def allocate_gradients(self, needs: Sequence[bool], inputs: Tensors, in_place: bool) -> Tensors:
        x = inputs[0]
        if in_place and reusable(x) and not is_graph_kept():
            torch.autograd.graph.increment_version(x)  # Whatever else saved the logits must notice.
            return (x.detach(),)
        return (empty_like(x),)

    def backward(self, run: Pass, options: Criterion, t: Any) -> None:
        target, ranks = _labels(options, t.target, t.row_indices), options.ranks
        held = {"first": ranks.first(target), "weight": ranks.held(t.weight, t.x.shape[-1])}
        run.run(BACKWARD, options.rows, **vars(t) | held | {"target": target})


_CROSS_ENTROPY = _CrossEntropy("cross_entropy", ("input", "target", "weight"))
_LOGPROB = _CrossEntropy("logprob", ("logits", "target"))
