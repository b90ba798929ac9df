"""The tensors and options that the norms pass to their backends."""

from typing import NamedTuple

from cutekernels.ops._operands import Operands, Role


class RmsOptions(NamedTuple):
    eps: float
    offset: float
    round_first: bool  # Round the normalised value to the normalised tensor's dtype before scaling it.


RMS_FORWARD = Operands(
    "rms_forward",
    {
        "x": Role.READ,
        "residual": Role.READ,
        "weight": Role.PARAMETER,
        "row_mask": Role.MASK,
        "y": Role.WRITE,
        "s": Role.WRITE,
    },
)

# `x` is the tensor that was normalised: `s`, after a residual. `dx` and `dresidual` differ only in dtype.
RMS_BACKWARD = Operands(
    "rms_backward",
    {
        "x": Role.READ,
        "weight": Role.PARAMETER,
        "row_mask": Role.MASK,
        "dy": Role.READ,
        "ds": Role.READ,
        "dx": Role.WRITE,
        "dresidual": Role.WRITE,
        "dweight": Role.COLUMN_SUM,
    },
)
