"""What takes the place of transformers' `loss_function` for the next token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels.core.losses import as_divisor
from cutekernels.integrations.classes import UnsafeError
from cutekernels.integrations.lazy import unread_projection
from cutekernels.integrations.probes import are_close, numbers, probing
from cutekernels.ops.cross_entropy import cross_entropy
from cutekernels.ops.linear_loss import fused_linear_cross_entropy


def is_stock_loss(loss: Any) -> bool:
    place = getattr(loss, "__module__", None), getattr(loss, "__name__", None)
    return place == ("transformers.loss.loss_utils", "ForCausalLMLoss")


def check_loss(loss: Any) -> None:
    if not is_stock_loss(loss):
        raise UnsafeError("it has a loss_function of its own")
    with probing():
        logits, labels = numbers(1, 4, 5), torch.tensor([[0, 3, -100, 1]])
        total = -logits[0, [0, 2], [3, 1]].sum() + logits[0, [0, 2]].logsumexp(-1).sum()
        try:
            found = loss(logits, labels, 5), loss(logits, labels, 5, num_items_in_batch=7)
        except Exception:  # Another library may have put a GPU kernel inside it.
            found = None, None
        if not all(map(are_close, found, (total / 2, total / 7))):
            raise UnsafeError("its loss_function is not the cross-entropy of the next token")


def causal_loss(
    options: dict[str, Any],
    /,
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    name, target = "shift_labels", shift_labels
    if target is None:
        name, target = "labels", F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if target.numel() != logits.shape[:-1].numel():
        raise ValueError(
            f"{name} must have one entry for each row of the logits, {tuple(logits.shape[:-1])}; "
            f"got shape {tuple(target.shape)}"
        )
    reduction = "mean" if num_items_in_batch is None else "sum"
    target = target.to(logits.device).reshape(logits.shape[:-1])
    keywords: dict[str, Any] = {"target": target, "ignore_index": ignore_index, "reduction": reduction}
    if (unread := unread_projection(logits)) is None:
        return _divided(cross_entropy(logits, **keywords), num_items_in_batch)
    projection, shaping = unread
    keywords |= shaping | {"chunk_size": options["chunk_size"], "skip_ignored": options["skip_ignored"]}

    def criterion(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        loss = fused_linear_cross_entropy(hidden, weight, bias=bias, **keywords)
        return _divided(loss, num_items_in_batch)

    return projection.fuse(criterion)


def _divided(loss: Tensor, count: Any) -> Tensor:
    if count is None:
        return loss
    return loss / as_divisor(count.to(loss.device) if isinstance(count, Tensor) else count)
