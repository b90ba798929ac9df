"""The tensors and options that the gated activations pass to their backends."""

import math
from typing import NamedTuple

from cutekernels.core.operands import ABSENT, Operands, Read, T, Write

# SiLU and GELU are `a * sigmoid(z)`. For SiLU, z = a; for the tanh GELU, z = a * (LINEAR + CUBIC * a²).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


class GluOptions(NamedTuple):
    gate_multiplier: float = 1.0
    down_multiplier: float = 1.0
    gelu: bool = False
    has_constants: bool = False  # Those of a Gate, which follow.
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0
    sigmoid: bool = False  # The activation is `sigmoid(a)` alone, and takes no constants.

    @property
    def task(self) -> str:
        """The name of the activation's task in an op that holds one."""
        return "geglu" if self.gelu else "swiglu"


class Forward(Operands[T]):
    a: Read[T]
    b: Read[T]
    y: Write[T]


class Backward(Operands[T]):
    """`y` is the forward pass's result again, for a caller that did not save it."""

    a: Read[T]
    b: Read[T]
    dy: Read[T]
    da: Write[T] = ABSENT
    db: Write[T] = ABSENT
    y: Write[T] = ABSENT
