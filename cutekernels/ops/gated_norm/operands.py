"""The tensors and options that the gated norm passes to its backends."""

from typing import NamedTuple

from cutekernels.core.operands import ABSENT, ColumnSum, Operands, Parameter, Read, T, Write
from cutekernels.ops.glu.operands import GluOptions
from cutekernels.ops.norm.operands import RmsOptions


class GatedNormOptions(NamedTuple):
    eps: float
    sigmoid: bool  # The activation is the sigmoid, in place of SiLU.


def norm_options(options: GatedNormOptions) -> RmsOptions:
    return RmsOptions(options.eps, offset=0.0, round_first=False)


def gate_options(options: GatedNormOptions) -> GluOptions:
    return GluOptions(sigmoid=options.sigmoid)


class Forward(Operands[T]):
    x: Read[T]
    gate: Read[T]
    weight: Parameter[T]
    y: Write[T]


class Backward(Operands[T]):
    x: Read[T]
    gate: Read[T]
    weight: Parameter[T]
    dy: Read[T]
    dx: Write[T] = ABSENT
    dgate: Write[T] = ABSENT
    dweight: ColumnSum[T] = ABSENT
