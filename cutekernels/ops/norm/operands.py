"""The tensors and options that the norms pass to their backends."""

from typing import NamedTuple

from cutekernels.core.operands import COLUMN_SUM, MASK, PARAMETER, READ, WRITE, operands


class RmsOptions(NamedTuple):
    eps: float
    offset: float
    round_first: bool  # Round the normalised value to the normalised tensor's dtype before scaling it.


class LayerOptions(NamedTuple):
    eps: float


RMS_FORWARD = operands(
    "rms_forward", x=READ, residual=READ, weight=PARAMETER, row_mask=MASK, y=WRITE, s=WRITE
)
# `x` is the tensor that was normalised: `s`, after a residual. `dx` and `dresidual` differ only in dtype.
RMS_BACKWARD = operands(
    "rms_backward",
    x=READ,
    weight=PARAMETER,
    row_mask=MASK,
    dy=READ,
    ds=READ,
    dx=WRITE,
    dresidual=WRITE,
    dweight=COLUMN_SUM,
)

LAYER_FORWARD = operands("layer_forward", x=READ, weight=PARAMETER, bias=PARAMETER, y=WRITE)
LAYER_BACKWARD = operands(
    "layer_backward",
    x=READ,
    weight=PARAMETER,
    bias=PARAMETER,
    dy=READ,
    dx=WRITE,
    dweight=COLUMN_SUM,
    dbias=COLUMN_SUM,
)
