"""The tensors and options that the divergences pass to their backends."""

from typing import NamedTuple

from cutekernels.core.operands import ABSENT, Operands, Read, RowInput, RowResult, T, Write

# Where two log-probabilities are closer than this, the kernels take JSD from its Taylor series in their gap.
NEAR = 1 / 128
# For its logarithm. If β is almost 0 or 1, the mixture can round to 0 of the larger probability. In fp32, its
# next value is twice this.
LEAST_MIXTURE = 2**-25


class KlOptions(NamedTuple):
    log_target: bool
    scale: float


class JsdOptions(NamedTuple):
    ignore_index: int
    kind: str  # "forward" for KL(P‖Q) at β = 0, "even" at ½, "reverse" for KL(Q‖P) at 1, and else "mixture".
    beta: float
    sharpness: float  # 1 / temperature, for logits.
    scale: float  # Results are multiplied by this, and divided by the scalar `live_rows` if it is present.


class KlTerms(Operands[T]):
    x: Read[T]
    target: Read[T]
    terms: Write[T]


class KlSums(Operands[T]):
    x: Read[T]
    target: Read[T]
    loss: RowResult[T]


class KlBackward(Operands[T]):
    """Only `dtarget` needs `x`. The upstream gradient is either `dterms` or `dloss`."""

    target: Read[T]
    x: Read[T] = ABSENT
    dterms: Read[T] = ABSENT
    dloss: RowInput[T] = ABSENT
    dx: Write[T] = ABSENT
    dtarget: Write[T] = ABSENT


class Pair(Operands[T]):
    student: Read[T]
    teacher: Read[T]
    labels: RowInput[T] = ABSENT
    live_rows: RowInput[T] = ABSENT


class JsdForward(Pair[T]):
    """On log-probabilities, as is the next. It can write the gradient too."""

    loss: RowResult[T]
    dstudent: Write[T] = ABSENT


class JsdBackward(Pair[T]):
    dloss: RowInput[T]
    dstudent: Write[T]


# On logits, of which the backward pass may be given a slice. A log-probability is
# `(logit - peak) * sharpness - log_total`. `statistics` holds the student's peak and log_total, then the
# teacher's, and then the sum of the gradients of log Q.
STATISTICS = 5


class LogitsForward(Pair[T]):
    dloss: RowInput[T] = ABSENT
    loss: RowResult[T]
    statistics: RowResult[T]
    dstudent: Write[T] = ABSENT


class LogitsBackward(Pair[T]):
    statistics: RowInput[T]
    dloss: RowInput[T]
    dstudent: Write[T]
