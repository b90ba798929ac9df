"""Scaling a gradient, in Triton."""

from cutekernels.engines.triton.kernel import SPLIT_BLOCK, RowKernel
from cutekernels.ops.scaling.operands import SCALE

scale = RowKernel(f"{__name__}.kernels:scale", SCALE, max_block=SPLIT_BLOCK)
