"""The tensors and options that cross-entropy and `logprob` pass to their backends."""

from typing import NamedTuple

from cutekernels.core.operands import PARAMETER, READ, ROW_INPUT, ROW_RESULT, WRITE, Operands, operands


class RowOptions(NamedTuple):
    ignore_index: int
    sign: float  # 1 for a loss, and -1 for a log-probability.
    sharpness: float  # Multiplies the capped logits: the logit scale over the temperature.
    capped: bool
    softcap: float
    smoothed: bool
    smoothing: float
    regularised: bool
    z_scale: float


NO_PREDICTION = -1  # For an ignored row.

# A mean divides each row's loss by the scalar `mass`, and its z-loss by `live_rows`.
#
# With `x` capped and `e = exp((x - peak) * sharpness)`, a row's gradient is `e * factor - weight * even`,
# where `own` replaces the first term in the target's column. `statistics` holds (peak, factor, own, even).
# The entropy's gradient is `-e * ((x - peak) * sharpness - depth) * part`; `spread` holds (depth, part).
FORWARD = operands(
    "forward",
    x=READ,
    target=ROW_INPUT,
    weight=PARAMETER,
    mass=ROW_INPUT,
    live_rows=ROW_INPUT,
    dloss=ROW_INPUT,
    loss=ROW_RESULT,
    statistics=ROW_RESULT,
    spread=ROW_RESULT,
    lse=ROW_RESULT,
    entropy=ROW_RESULT,
    prediction=ROW_RESULT,
    mean_logits=ROW_RESULT,
    log_sum_sq_probs=ROW_RESULT,
    dx=WRITE,
)
# The same pass, planned to read the row once for both results. `dx` may be `x`; an absent `dloss` is 1.
BOTH = Operands("both", FORWARD.roles)
# `x` may be a slice of the classes, from the scalar `first` on.
BACKWARD = operands(
    "backward",
    x=READ,
    target=ROW_INPUT,
    first=ROW_INPUT,
    weight=PARAMETER,
    statistics=ROW_INPUT,
    spread=ROW_INPUT,
    dloss=ROW_INPUT,
    dentropy=ROW_INPUT,
    dx=WRITE,
)
