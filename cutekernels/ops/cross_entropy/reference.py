"""Cross-entropy in PyTorch: the `torch` backend, and the specification of the kernels."""

import torch
from torch import Tensor

from cutekernels.engines.reference import Formula, weighted, widen, write_rows
from cutekernels.ops.cross_entropy.operands import NO_PREDICTION, RowOptions


def capped(options: RowOptions, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | float]:
    """The capped logits, and their slope."""
    if not options.capped:
        return widen(x, dtype), 1.0
    bent = torch.tanh(widen(x, dtype) / options.softcap)
    return bent * options.softcap, 1 - bent * bent


def is_target(target: Tensor, first: Tensor | None, width: int) -> Tensor:
    classes = torch.arange(width, device=target.device)
    return target[..., None] == (classes if first is None else classes + first)


@Formula
def forward(
    options: RowOptions,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    mass: Tensor | None,
    live_rows: Tensor | None,
    dloss: Tensor | None,
    loss: Tensor,
    statistics: Tensor,
    spread: Tensor | None,
    lse: Tensor | None,
    entropy: Tensor | None,
    prediction: Tensor | None,
    mean_logits: Tensor | None,
    log_sum_sq_probs: Tensor | None,
    dx: Tensor | None,
) -> None:
    dtype, width, live = loss.dtype, x.shape[-1], target != options.ignore_index
    logits, _ = capped(options, x, dtype)
    column = target.clamp(0, width - 1)
    peak, best = logits.max(-1)
    gap = (logits - peak[..., None]) * options.sharpness
    e, picked = gap.exp(), gap.gather(-1, column[..., None])[..., 0].where(column == target, torch.nan)
    # The target is kept out of the sum, so a confident row loses nothing to rounding.
    own, others = picked.exp(), e.masked_fill(is_target(target, None, width), 0.0).sum(-1)
    total, log_total = own + others, (own - 1 + others).log1p()
    log_sum = peak * options.sharpness + log_total

    weights = x.new_ones(width, dtype=dtype) if weight is None else weight.to(dtype)
    scale = torch.full_like(peak, options.sign) / (1.0 if mass is None else mass)
    z_scale = options.z_scale / (1.0 if live_rows is None else live_rows)
    hard, even = scale * (1 - options.smoothing) * weights.take(column), scale * (options.smoothing / width)
    result = hard * (log_total - picked) + z_scale * log_sum * log_sum
    if options.smoothed:
        result += even * (weights * (log_total[..., None] - gap)).sum(-1)
    soft, part = even * weights.sum() + 2 * z_scale * log_sum, options.sharpness / total
    own_term = (soft * own - hard * others) * part
    numbers = torch.stack([peak, (hard + soft) * part, own_term, even * options.sharpness], -1)

    write_rows(live, (loss, result), (statistics, numbers), (lse, log_sum))
    if entropy is not None:
        depth = weighted(e, gap).sum(-1) / total
        write_rows(live, (entropy, log_total - depth), (spread, torch.stack([depth, part], -1)))
    if prediction is not None:
        prediction.copy_(best.where(live, NO_PREDICTION))
    if mean_logits is not None:
        write_rows(live, (mean_logits, logits.mean(-1) * options.sharpness))
    if log_sum_sq_probs is not None:
        write_rows(live, (log_sum_sq_probs, e.square().sum(-1).log() - 2 * log_total))
    if dx is not None:
        backward.function(options, x, target, None, weight, numbers, None, dloss, None, dx)


both = forward


@Formula
def backward(
    options: RowOptions,
    x: Tensor,
    target: Tensor,
    first: Tensor | None,
    weight: Tensor | None,
    statistics: Tensor,
    spread: Tensor | None,
    dloss: Tensor | None,
    dentropy: Tensor | None,
    dx: Tensor,
) -> None:
    logits, slope = capped(options, x, statistics.dtype)
    peak, factor, own, even = statistics.split(1, -1)
    gap = (logits - peak) * options.sharpness
    e = gap.exp()
    result = torch.where(is_target(target, first, x.shape[-1]), own, e * factor)
    if options.smoothed:
        result -= even if weight is None else weight.to(even.dtype) * even
    if dloss is not None:
        result *= dloss[..., None]
    if spread is not None and dentropy is not None:
        depth, part = spread.split(1, -1)
        result -= weighted(e, gap - depth) * (part * dentropy[..., None])
    write_rows(target != options.ignore_index, (dx, result * slope))
