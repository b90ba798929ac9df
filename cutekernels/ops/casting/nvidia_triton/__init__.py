"""The casts in Triton."""

import dataclasses
import functools

from cutekernels.core.operands import Operands
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.signature import Launcher, Signature
from cutekernels.ops.casting.operands import CAST, MEASURE


@dataclasses.dataclass(frozen=True)
class CastPlan:
    size: int  # A program takes this many rows and columns.

    def __str__(self) -> str:
        return f"cast tile={self.size}x{self.size}"


@dataclasses.dataclass(frozen=True)
class _CastKernel:
    operands: Operands

    def plan(self, signature: Signature, arch: Arch | None) -> CastPlan:
        return CastPlan(64 if arch else 128)  # The interpreter's time goes by programs.

    def build(self, plan: CastPlan, signature: Signature) -> Launcher:
        from cutekernels.ops.casting.nvidia_triton.kernels import launch

        return functools.partial(launch, self.operands, plan.size, signature)


measure, cast = _CastKernel(MEASURE), _CastKernel(CAST)
