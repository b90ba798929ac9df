"""The tensors and options that `causal_conv1d` passes to its backends."""

from typing import NamedTuple

from cutekernels.core.operands import ABSENT, ColumnSum, Operands, Parameter, Read, T, Write


class ConvOptions(NamedTuple):
    width: int
    silu: bool


class Forward(Operands[T]):
    """`x` is [batch, tokens, channels], and `weight` is [channels, width] flattened."""

    x: Read[T]
    weight: Parameter[T]
    bias: Parameter[T] = ABSENT
    cu_seqlens: Parameter[T] = ABSENT
    y: Write[T]


class Backward(Operands[T]):
    """`x` is present if the activation or `dweight` needs it."""

    dy: Read[T]
    x: Read[T] = ABSENT
    weight: Parameter[T]
    bias: Parameter[T] = ABSENT
    cu_seqlens: Parameter[T] = ABSENT
    dx: Write[T] = ABSENT
    dweight: ColumnSum[T] = ABSENT
    dbias: ColumnSum[T] = ABSENT
