"""The tensors of the kernel that scales a finished gradient, and rounds it to its dtype."""

from typing import NamedTuple

from cutekernels.core.operands import READ, ROW_INPUT, WRITE, operands


class ScaleOptions(NamedTuple):
    in_place: bool  # Then a factor of 1 leaves nothing to do.


SCALE = operands("scale", source=READ, factor=ROW_INPUT, target=WRITE)
