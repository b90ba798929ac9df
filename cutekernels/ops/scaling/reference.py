"""Scaling a gradient, in PyTorch."""

from torch import Tensor

from cutekernels.ops._torch import Formula, weighted, working_dtype
from cutekernels.ops.scaling.operands import ScaleOptions


@Formula
def scale(options: ScaleOptions, source: Tensor, factor: Tensor | None, target: Tensor) -> None:
    target.copy_(source if factor is None else weighted(source.to(working_dtype(source, factor)), factor))
