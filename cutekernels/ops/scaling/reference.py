"""Scaling a gradient, in PyTorch."""

from torch import Tensor

from cutekernels.core.tensors import working_dtype
from cutekernels.engines.reference import Formula, weighted
from cutekernels.ops.scaling.operands import ScaleOptions


@Formula
def scale(options: ScaleOptions, source: Tensor, factor: Tensor | None, target: Tensor) -> None:
    target.copy_(source if factor is None else weighted(source.to(working_dtype(source, factor)), factor))
