"""What cross-entropy and `logprob` accept and return, whether or not a linear layer comes first."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels.core.checks import check_choice, check_flag, check_number, check_positive
from cutekernels.core.composite import Kernel
from cutekernels.core.losses import as_divisor, check_ignore_index, count_live, or_zero, per_row
from cutekernels.core.tensors import Tensors
from cutekernels.ops.cross_entropy import operands
from cutekernels.ops.cross_entropy.operands import RowOptions
from cutekernels.ops.cross_entropy.ranks import ALONE, Ranks

FORWARD, BOTH, BACKWARD = (
    Kernel("cutekernels.ops.cross_entropy", each)
    for each in (operands.FORWARD, operands.BOTH, operands.BACKWARD)
)
RESULTS = ("loss", "entropy", "lse", "prediction", "statistics", "spread")


class LossMetrics(NamedTuple):
    """Detached values for each token. An ignored one has 0, 0 and -1."""

    lse: Tensor
    entropy: Tensor
    prediction: Tensor


class Criterion(NamedTuple):
    rows: RowOptions
    reduction: str
    validate: bool
    extras: bool  # A loss's metrics, or a log-probability's entropy.
    ranks: Ranks = ALONE

    @property
    def is_plain(self) -> bool:
        """Whether a kernel has the registers to hold a whole row beside all that this asks for."""
        return not (self.rows.capped or self.rows.smoothed or self.extras)

    def allocate(self, rows: Tensor, dtype: torch.dtype) -> Tensors:
        """The RESULTS."""
        loss = per_row(rows, dtype=dtype) if self.reduction == "none" else rows.new_empty((), dtype=dtype)
        metrics = self.extras and self.rows.sign > 0
        return (
            loss,
            per_row(rows, dtype=dtype) if self.extras else None,
            per_row(rows, dtype=dtype) if metrics else None,
            per_row(rows, dtype=torch.int64) if metrics else None,
            per_row(rows, 4, dtype=dtype),
            per_row(rows, 2, dtype=dtype) if self.extras and not metrics else None,
        )

    def divisors(self, target: Tensor, weight: Tensor | None, dtype: torch.dtype) -> dict[str, Tensor]:
        """The kernels' `mass` and `live_rows`, if this is a mean."""
        if self.reduction != "mean":
            return {}
        live_rows = count_live(target, self.rows.ignore_index, target.new_empty((), dtype=dtype))
        mass = self.ranks.add_over_tokens(live_rows)
        if weight is not None:
            weights = weight.take(target.clamp(0, len(weight) - 1)).to(dtype)
            mass = self.ranks.add_over_tokens(weights.where(target != self.rows.ignore_index, 0.0).sum())
            mass = as_divisor(mass)
        return {"mass": mass, "live_rows": live_rows}


def check_cross_entropy(
    ignore_index: Any, reduction: Any, smoothing: Any, z_scale: Any, softcap: Any, validate: Any, metrics: Any
) -> Criterion:
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    smoothing = check_number("label_smoothing", smoothing, 0.0, 1.0)
    z_scale = check_number("lse_square_scale", z_scale, 0.0)
    rows = RowOptions(
        check_ignore_index(ignore_index),
        1.0,
        1.0,
        *_check_cap(softcap),
        smoothing > 0,
        smoothing,
        z_scale > 0,
        z_scale,
    )
    return Criterion(rows, reduction, check_flag("validate", validate), check_flag("return_metrics", metrics))


def check_logprob(
    ignore_index: Any, temperature: Any, softcap: Any, validate: Any, entropy: Any
) -> Criterion:
    sharpness = 1 / check_positive("temperature", temperature)
    rows = RowOptions(
        check_ignore_index(ignore_index), -1.0, sharpness, *_check_cap(softcap), False, 0.0, False, 0.0
    )
    return Criterion(rows, "none", check_flag("validate", validate), check_flag("return_entropy", entropy))


def _check_cap(softcap: Any) -> tuple[bool, float]:
    return (False, 1.0) if softcap is None else (True, check_positive("softcap", softcap))


def with_metrics(results: Tensors) -> Any:
    loss, entropy, lse, prediction = results[:4]
    return loss if lse is None else (loss, LossMetrics(lse.detach(), entropy.detach(), prediction))


def with_entropy(results: Tensors) -> Any:
    return results[0] if results[1] is None else results[:2]


def upstream_of(statistics: Tensor, spread: Tensor | None, grads: Tensors) -> Tensors:
    """The gradients of the loss and of a differentiable entropy."""
    return or_zero(grads[0], statistics.dtype, statistics), None if spread is None else grads[1]
