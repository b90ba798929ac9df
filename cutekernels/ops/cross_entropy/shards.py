"""The forward kernel's results for rows whose classes lie on several ranks.

Each rank runs the kernel on its own classes, and the ranks exchange a few numbers for each row. What they
derive from those, in float64, lets the backward kernel run with no exchange at all.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from cutekernels.ops._composite import Pass
from cutekernels.ops._losses import per_row
from cutekernels.ops._torch import write_rows
from cutekernels.ops.cross_entropy import operands
from cutekernels.ops.cross_entropy.criterion import BACKWARD, FORWARD, Criterion
from cutekernels.ops.cross_entropy.operands import NO_PREDICTION

_IGNORED = -1


def measure_shard(run: Pass, criterion: Criterion, **tensors: Any) -> None:
    """Takes the forward kernel's operands, with the targets and class weights of the whole vocabulary."""
    t = SimpleNamespace(**dict.fromkeys(operands.FORWARD.roles) | tensors)
    mine = _measure_own(run, criterion, t)
    gathered = criterion.ranks.gather_over_classes(torch.stack(list(mine.values())))
    _combine(
        criterion,
        t,
        SimpleNamespace(**mine),
        SimpleNamespace(**dict(zip(mine, gathered.unbind(1), strict=True))),
    )
    if t.dx is not None:
        shard = {"first": criterion.ranks.first(t.x), "weight": criterion.ranks.held(t.weight, t.x.shape[-1])}
        run.run(BACKWARD, criterion.rows, **vars(t) | shard | {"spread": None})


def _measure_own(run: Pass, criterion: Criterion, t: Any) -> dict[str, Tensor]:
    """Numbers for each row, as if this rank's classes were all that there are."""
    rows, ranks, width, dtype = criterion.rows, criterion.ranks, t.x.shape[-1], t.loss.dtype
    column = t.target - ranks.first_class
    owned = (column >= 0) & (column < width)
    labels = column.where(owned, 0).where(t.target != rows.ignore_index, _IGNORED)
    plain = rows._replace(
        ignore_index=_IGNORED, sign=1.0, smoothed=False, smoothing=0.0, regularised=False, z_scale=0.0
    )
    loss, statistics = per_row(t.x, dtype=dtype), per_row(t.x, 4, dtype=dtype)
    given = {"x": t.x, "target": labels, "loss": loss, "statistics": statistics}
    extras = {name: getattr(t, name) for name in ("entropy", "spread", "lse", "prediction")}
    run.run(FORWARD, plain, **given, **extras)

    peak, share = statistics.double().unbind(-1)[:2]
    # All of a rank's classes may be masked with -inf. The kernels' maximum passes over NaN.
    masked = (peak <= torch.finfo(torch.float32).min) & ~t.x[..., 0].isnan()
    log_total = (rows.sharpness / share).log().where(~masked, 0.0)
    mine = {
        "peak": peak.where(~masked, -torch.inf),
        "log_total": log_total,
        "owned": owned.double(),
        "loss": loss.double().where(~masked, torch.inf),
    }
    if t.entropy is not None:
        mine["entropy"] = t.entropy.double().where(~masked, 0.0)
    if t.prediction is not None:
        mine["prediction"] = t.prediction.double() + ranks.first_class
    if rows.smoothed:  # With nothing but smoothing, the loss is the classes' mean.
        weight, even = ranks.held(t.weight, width), per_row(t.x, dtype=dtype)
        scratch = {"loss": even, "statistics": torch.empty_like(statistics)}
        run.run(FORWARD, plain._replace(smoothed=True, smoothing=1.0), **given | scratch, weight=weight)
        mine["all_losses"] = even.double().where(~masked, torch.inf) * width
        mine["mass"] = torch.ones_like(peak) * (width if weight is None else weight.double().sum())
    return mine


def _combine(criterion: Criterion, t: Any, mine: Any, each: Any) -> None:
    """The formulas of `reference.forward`. `each` has a first dimension for the ranks."""
    rows, classes = criterion.rows, criterion.ranks.all_classes
    live, top = t.target != rows.ignore_index, each.peak.amax(0)

    def log_sum_of(shard: Any) -> Tensor:
        return (shard.peak - top) * rows.sharpness + shard.log_total

    log_sums = log_sum_of(each)
    log_total = log_sums.logsumexp(0)
    log_shares, log_share = log_sums - log_total, log_sum_of(mine) - log_total
    log_sum, owner = top * rows.sharpness + log_total, each.owned > 0
    surprise = (each.loss - log_shares).where(owner, 0.0).sum(0).where(owner.any(0), torch.nan)

    scale = torch.full_like(top, rows.sign) / (1.0 if t.mass is None else t.mass)
    z_scale = torch.full_like(top, rows.z_scale) / (1.0 if t.live_rows is None else t.live_rows)
    hard, even = scale * (1 - rows.smoothing), scale * (rows.smoothing / classes)
    if t.weight is not None:
        hard = hard * t.weight.take(t.target.clamp(0, classes - 1))
    result, soft = hard * surprise + z_scale * log_sum * log_sum, 2 * z_scale * log_sum
    if rows.smoothed:
        result += even * (each.all_losses - each.mass * log_shares).sum(0)
        soft += even * each.mass.sum(0)
    part = (log_share - mine.log_total).exp() * rows.sharpness
    part = part.where(~surprise.isnan(), torch.nan)
    own = (soft * (-surprise).exp() + hard * (-surprise).expm1()) * rows.sharpness
    peak = mine.peak.nan_to_num(torch.nan, torch.inf, 0.0)
    numbers = torch.stack([peak, (hard + soft) * part, own, even], -1)

    write_rows(live, (t.loss, result), (t.statistics, numbers), (t.lse, log_sum))
    if t.entropy is not None:
        entropy = (log_shares.exp() * each.entropy + torch.special.entr(log_shares.exp())).sum(0)
        depth = (mine.log_total - log_share - entropy).where(part != 0, 0.0)
        write_rows(live, (t.entropy, entropy), (t.spread, torch.stack([depth, part], -1)))
    if t.prediction is not None:
        best = each.prediction.gather(0, each.peak.argmax(0, keepdim=True))[0]
        t.prediction.copy_(best.where(live, NO_PREDICTION))
