"""Scaling a gradient, in PyTorch."""

from torch import Tensor

from cutekernels.core.tensors import working_dtype
from cutekernels.engines.reference import Formula, weighted
from cutekernels.ops.scaling.operands import ScaleOptions


@Formula
def scale(options: ScaleOptions, source: Tensor, factor: Tensor | None, target: Tensor) -> None:
    if factor is not None:
        source = weighted(source.to(working_dtype(source, factor)), factor[..., None])
    target.copy_(source)
