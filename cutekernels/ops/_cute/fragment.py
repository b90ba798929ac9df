"""One thread's share of a row, with arithmetic."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import cutlass.cute as cute
import torch
from cutlass import Float32

from cutekernels.dispatch.arch import Arch
from cutekernels.ops._cute import blackwell, ptx
from cutekernels.ops._cute.ptx import Value

LOWEST = torch.finfo(torch.float32).min


def maximum(first: Value, second: Value) -> Value:
    return ptx.function("max", first, second)


@dataclasses.dataclass(frozen=True)
class Fragment:
    """Float32 registers. A fragment of one value, such as a row's sum, broadcasts.

    A product remembers its factors, so adding to it is always one fused multiply-add. Left to itself, the
    assembler fuses packed instructions but not scalar ones, and Blackwell would differ from Hopper.
    """

    arch: Arch
    values: Sequence[Value]
    factors: "tuple[Fragment, Fragment] | None" = None

    def __mul__(self, other: "Fragment | Value") -> "Fragment":
        factors = self, self._lift(other)
        return Fragment(self.arch, self._apply("mul", *factors).values, factors)

    def __add__(self, other: "Fragment | Value") -> "Fragment":
        other = self._lift(other)
        if self.factors:
            return self._apply("fma", *self.factors, other)
        if other.factors:
            return self._apply("fma", *other.factors, self)
        return self._apply("add", self, other)

    def __neg__(self) -> "Fragment":
        factors = self.factors and (self.factors[0], -self.factors[1])
        return Fragment(self.arch, [-value for value in self.values], factors)

    def __sub__(self, other: "Fragment | Value") -> "Fragment":
        return self + -other

    def settled(self) -> "Fragment":
        """The rounded values alone, so that every later use sees the same ones."""
        return Fragment(self.arch, self.values)

    def rsqrt(self) -> "Fragment":
        return self._map("rsqrt.approx")

    def reciprocal(self) -> "Fragment":
        return self._map("rcp.approx.ftz")

    def exp(self, scale: float = 1.0) -> "Fragment":
        """`exp(scale * self)`. Results below 2**-126 are zero."""
        return (self * (scale / math.log(2)))._map("ex2.approx.ftz")

    def log(self) -> "Fragment":
        """Accurate near 1, and slow: for a row's sum, not for its elements."""
        return Fragment(self.arch, [Float32(cute.math.log(value)) for value in self.values])

    def sigmoid(self) -> tuple["Fragment", "Fragment"]:
        """The sigmoid, and its complement: found as a product, since the difference would cancel."""
        e = self.exp(-1.0)
        value = (e + 1.0).reciprocal()
        # Saturation turns the NaN of infinity times zero into zero, where the sigmoid is zero too.
        rest = [ptx.function("mul.rn.sat", *pair) for pair in zip(e.values, value.values, strict=True)]
        return value, Fragment(self.arch, rest)

    def turned_pairs(self) -> "Fragment":
        """Each pair of adjacent columns (a, b) as (-b, a)."""
        pairs = zip(self.values[0::2], self.values[1::2], strict=True)
        return Fragment(self.arch, [value for first, second in pairs for value in (-second, first)])

    def rounded(self, dtype: torch.dtype) -> "Fragment":
        """The values as a tensor of `dtype` would hold them."""
        if dtype == torch.float32:
            return self
        return Fragment(self.arch, ptx.unpack(ptx.pack(self.values, dtype), dtype))

    def thread_sum(self) -> "Fragment":
        """The sum of this thread's values: even and odd columns apart, as packed arithmetic has them."""
        if len(self.values) == 1:
            return Fragment(self.arch, self.values)
        total = self._pair(0)
        for start in range(2, len(self.values), 2):
            total = self._pair(start) + total
        return Fragment(self.arch, total.values[:1]) + Fragment(self.arch, total.values[1:])

    def thread_max(self) -> "Fragment":
        """The largest of this thread's values, ignoring NaN. At least LOWEST, so it can be subtracted."""
        return Fragment(self.arch, [functools.reduce(maximum, self.values, Float32(LOWEST))])

    def _map(self, opcode: str) -> "Fragment":
        return Fragment(self.arch, [ptx.function(opcode, value) for value in self.values])

    def _pair(self, start: int) -> "Fragment":
        if len(self.values) == 1:
            return self
        factors = self.factors and (self.factors[0]._pair(start), self.factors[1]._pair(start))
        return Fragment(self.arch, self.values[start : start + 2], factors)

    def _lift(self, other: "Fragment | Value") -> "Fragment":
        return other if isinstance(other, Fragment) else Fragment(self.arch, [Float32(other)])

    def _apply(self, name: str, *operands: "Fragment") -> "Fragment":
        count = max(len(operand.values) for operand in operands)
        spread = [[*operand.values] * (count // len(operand.values)) for operand in operands]
        return Fragment(self.arch, blackwell.arithmetic(self.arch, name, *spread))
