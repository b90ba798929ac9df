"""The tensors and options that the divergences pass to their backends."""

from typing import NamedTuple

from cutekernels.core.operands import READ, ROW_INPUT, ROW_RESULT, WRITE, operands

FAMILY = "cutekernels.ops.divergence"

# Where two log-probabilities are closer than this, the kernels take JSD from its Taylor series in their gap.
NEAR = 1 / 128


class KlOptions(NamedTuple):
    log_target: bool
    scale: float


class JsdOptions(NamedTuple):
    ignore_index: int
    kind: str  # "forward" for KL(P‖Q) at β = 0, "even" at ½, "reverse" for KL(Q‖P) at 1, and else "mixture".
    beta: float
    sharpness: float  # 1 / temperature, for logits.
    scale: float  # Results are multiplied by this, and divided by the scalar `live_rows` if it is present.


KL_TERMS = operands("kl_terms", x=READ, target=READ, terms=WRITE)
KL_SUMS = operands("kl_sums", x=READ, target=READ, loss=ROW_RESULT)
# Only `dtarget` needs `x`. The upstream gradient is either `dterms` or `dloss`.
KL_BACKWARD = operands(
    "kl_backward", target=READ, x=READ, dterms=READ, dloss=ROW_INPUT, dx=WRITE, dtarget=WRITE
)

# On log-probabilities. The forward pass can write the gradient too.
_PAIR = {"student": READ, "teacher": READ, "labels": ROW_INPUT, "live_rows": ROW_INPUT}
JSD_FORWARD = operands("jsd_forward", **_PAIR, loss=ROW_RESULT, dstudent=WRITE)
JSD_BACKWARD = operands("jsd_backward", **_PAIR, dloss=ROW_INPUT, dstudent=WRITE)

# On logits, of which the backward pass may be given a slice. A log-probability is
# `(logit - peak) * sharpness - log_total`. `statistics` holds the student's peak and log_total, then the
# teacher's, and then the sum of the gradients of log Q.
STATISTICS = 5
LOGITS_FORWARD = operands(
    "logits_forward", **_PAIR, dloss=ROW_INPUT, loss=ROW_RESULT, statistics=ROW_RESULT, dstudent=WRITE
)
LOGITS_BACKWARD = operands("logits_backward", **_PAIR, statistics=ROW_INPUT, dloss=ROW_INPUT, dstudent=WRITE)
