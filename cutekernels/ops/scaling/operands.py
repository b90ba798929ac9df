"""The tensors of the kernel that scales a finished gradient, and rounds it to its dtype."""

from typing import NamedTuple

from cutekernels.core.operands import READ, ROW_INPUT, WRITE, operands


class ScaleOptions(NamedTuple):
    skips_one: bool  # The target is the source, and all rows share the factor: 1 then leaves nothing to do.


SCALE = operands("scale", source=READ, factor=ROW_INPUT, target=WRITE)
