"""One thread's share of a row, with arithmetic."""

import dataclasses
from collections.abc import Sequence

import torch
from cutlass import Float32

from cutekernels.dispatch.arch import Arch
from cutekernels.ops._cute import blackwell, ptx
from cutekernels.ops._cute.ptx import Value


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

    def rsqrt(self) -> "Fragment":
        text = "rsqrt.approx.f32 $0, $1;"
        return Fragment(self.arch, [ptx.asm(text, v, outputs=[Float32], pure=True)[0] for v in self.values])

    def rounded(self, dtype: torch.dtype) -> "Fragment":
        """The values as a tensor of `dtype` would hold them."""
        if dtype == torch.float32:
            return self
        return Fragment(self.arch, ptx.unpack(ptx.pack(self.values, dtype), dtype))

    def thread_sum(self) -> Value:
        """The sum of this thread's values: even and odd columns apart, as packed arithmetic has them."""
        total = self._pair(0)
        for start in range(2, len(self.values), 2):
            total = self._pair(start) + total
        return blackwell.arithmetic(self.arch, "add", total.values[:1], total.values[1:])[0]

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
