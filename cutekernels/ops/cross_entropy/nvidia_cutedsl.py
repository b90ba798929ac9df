"""Cross-entropy and `logprob` in CuTe DSL.

Each thread takes exponentials against its own largest logit, and sums are rescaled as they meet. The
target's term is kept out of them, so a confident row's loss and gradient lose nothing to rounding.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cutekernels.engines.cute.row.kernel import row_kernel
from cutekernels.engines.cute.row.plan import Operand
from cutekernels.engines.cute.row.tilings import ELEMENTWISE_BY_ROW, HOLDING, SCANNING
from cutekernels.ops.cross_entropy.operands import BACKWARD, FORWARD, NO_PREDICTION, RowOptions

if TYPE_CHECKING:
    from cutekernels.engines.cute.fragment import Fragment
    from cutekernels.engines.cute.row.reduce import Lanes
    from cutekernels.engines.cute.row.row import Row
    from cutekernels.engines.cute.row.rows import Rows


def _bent(part: "Row", options: RowOptions, X: Operand) -> "Fragment":
    return (part.load(X) * (1 / options.softcap)).tanh()


def _logits(part: "Row", options: RowOptions, X: Operand) -> "Fragment":
    return (_bent(part, options, X) * options.softcap).settled() if options.capped else part.load(X)


def _padded(part: "Row", options: RowOptions, X: Operand) -> "Fragment":
    return part.inside(_logits(part, options, X), padding=-math.inf)


def _exponentials(part: "Row", options: RowOptions, x: "Fragment") -> tuple["Fragment", "Fragment"]:
    """The thread's largest logit, and the exponentials against that one."""
    top = x.thread_max()
    return top, (x - top).exp(options.sharpness)


def _tally(row: "Row", options: RowOptions, X: Operand, W: Operand | None, extras: Sequence[str]) -> Any:
    """A row's sums in one pass, each against its largest logit `top`. `extras` names the optional ones."""

    def measure(part: "Row") -> dict[str, "Fragment"]:
        x = _padded(part, options, X)
        picked, (top, e) = part.label.pick(x), _exponentials(part, options, x)
        found = {"top": top, "picked": picked, "others": part.label.sum_others(e)}
        if "depth" in extras:
            found["depth"] = part.label.sum_others(e * (x - top).floored())
        if options.smoothed:
            weight = part.load(W) if W else part.inside(part.filled(1.0))
            found |= {"mass": weight.thread_sum(), "below": (part.inside(top - x) * weight).thread_sum()}
        if "rank" in extras:
            found["rank"] = part.rank_of(x, top)
        if "logits" in extras:
            found["logits"] = part.inside(x).thread_sum()
        if "squares" in extras:
            found["squares"] = (e * e).thread_sum()
        return found

    def merge(lanes: "Lanes", each: Any) -> dict[str, "Fragment"]:
        top = lanes.max(each.top)
        drop = (each.top - top).floored()
        rescale = drop.exp(options.sharpness)
        others = (each.others * rescale).settled()
        found = {"top": top, "picked": lanes.sum(each.picked), "others": lanes.sum(others)}
        if "depth" in extras:
            found["depth"] = lanes.sum(each.depth * rescale + others * drop)
        if options.smoothed:
            found |= {"mass": lanes.sum(each.mass), "below": lanes.sum(each.below - each.mass * drop)}
        if "rank" in extras:
            found["rank"] = lanes.max(each.top.equals(top).choose(each.rank, 0.0))
        if "logits" in extras:
            found["logits"] = lanes.sum(each.logits)
        if "squares" in extras:
            found["squares"] = lanes.sum(each.squares * rescale * rescale)
        return found

    maxima = ["top", *(name for name in extras if name == "rank")]
    sums = ["picked", "others", *(name for name in extras if name != "rank")]
    return row.tally(measure, merge, maxima, sums + ["mass", "below"] * options.smoothed)


def _gradient(
    part: "Row", options: RowOptions, W: Operand | None, term: "Fragment", own: "Fragment", even: "Fragment"
) -> "Fragment":
    dx = part.label.replace(term, own)
    return dx - (part.load(W) * even if W else even) if options.smoothed else dx


def _uncapped(part: "Row", options: RowOptions, X: Operand, dx: "Fragment") -> "Fragment":
    if not options.capped:
        return dx
    bent = _bent(part, options, X)
    return dx * (-(bent * bent) + 1.0)


@row_kernel(FORWARD, SCANNING.capped(64), sums=7)
def forward(
    rows: "Rows",
    options: RowOptions,
    X: Operand,
    TARGET: Operand,
    W: Operand | None,
    MASS: Operand | None,
    LIVE_ROWS: Operand | None,
    DLOSS: Operand | None,
    LOSS: Operand,
    STATISTICS: Operand,
    SPREAD: Operand | None,
    LSE: Operand | None,
    ENTROPY: Operand | None,
    PREDICTION: Operand | None,
    MEAN_LOGITS: Operand | None,
    LOG_SUM_SQ_PROBS: Operand | None,
    DX: Operand,
) -> None:
    needs = {"depth": ENTROPY, "rank": PREDICTION, "logits": MEAN_LOGITS, "squares": LOG_SUM_SQ_PROBS}
    for row in rows.labelled(TARGET, options.ignore_index):
        # Loaded ahead of the row, these arrive while it is summed.
        scale, z_scale = (
            row.number(MASS).inverse() * options.sign,
            row.number(LIVE_ROWS).inverse() * options.z_scale,
        )
        hard, upstream = scale * (1 - options.smoothing), row.number(DLOSS)
        hard = (hard * row.label.look_up(W) if W else hard).settled()
        even = scale * (options.smoothing / rows.width)

        tally = _tally(row, options, X, W, [name for name, result in needs.items() if result])
        gap = row.label.checked(tally.picked - tally.top)
        own = gap.exp(options.sharpness)
        total = own + tally.others
        inverse = total.inverse()
        log_total = ((own - 1.0) + tally.others - (total - 1.0)) * inverse + total.log()
        lse, unit = tally.top * options.sharpness + log_total, inverse * options.sharpness
        soft = z_scale * lse * 2.0 if options.regularised else hard * 0.0
        if options.smoothed:
            soft += even * tally.mass
        factor, own_term = (hard + soft) * unit, (soft * own - hard * tally.others) * unit
        even_term = even * options.sharpness if options.smoothed else even

        for part in row.parts() if DX else ():
            top, e = _exponentials(part, options, _padded(part, options, X))
            term = e * ((top - tally.top).exp(options.sharpness) * factor * upstream)
            dx = _gradient(part, options, W, term, own_term * upstream, even_term * upstream)
            part.store(DX, _uncapped(part, options, X, dx))
        with row.once():
            loss = hard * (log_total - gap * options.sharpness)
            if options.regularised:
                loss += z_scale * lse * lse
            if options.smoothed:
                loss += even * tally.mass * log_total + even_term * tally.below
            row.record(LOSS, loss)
            row.record(STATISTICS, tally.top, factor, own_term, even_term)
            if LSE:
                row.record(LSE, lse)
            if ENTROPY:
                depth = (own * gap.floored() + tally.depth) * unit
                row.record(ENTROPY, log_total - depth)
                if SPREAD:
                    row.record(SPREAD, depth, unit)
            if PREDICTION:
                row.record(PREDICTION, row.column_of(tally.rank), masked=NO_PREDICTION)
            if MEAN_LOGITS:
                row.record(MEAN_LOGITS, tally.logits * (options.sharpness * (1 / rows.width)))
            if LOG_SUM_SQ_PROBS:
                row.record(LOG_SUM_SQ_PROBS, tally.squares.log() - log_total * 2.0)


both = dataclasses.replace(forward, name="cross_entropy.both", tiling=HOLDING)


@row_kernel(BACKWARD, ELEMENTWISE_BY_ROW, backwards=True)
def backward(
    rows: "Rows",
    options: RowOptions,
    X: Operand,
    TARGET: Operand,
    FIRST: Operand | None,
    W: Operand | None,
    STATISTICS: Operand,
    SPREAD: Operand | None,
    DLOSS: Operand,
    DENTROPY: Operand | None,
    DX: Operand,
) -> None:
    for row in rows.labelled(TARGET, options.ignore_index, FIRST):
        (peak, factor, own, even), upstream = row.numbers(STATISTICS), row.number(DLOSS)
        gap = _logits(row, options, X) - peak
        e = gap.exp(options.sharpness)
        dx = _gradient(row, options, W, e * (factor * upstream), own * upstream, even * upstream)
        if SPREAD and DENTROPY:
            depth, unit = row.numbers(SPREAD)
            dx -= e * (gap * options.sharpness - depth).floored() * (unit * row.number(DENTROPY))
        row.store(DX, _uncapped(row, options, X, dx))
