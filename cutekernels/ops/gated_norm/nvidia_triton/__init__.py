"""The gated norm in Triton."""

from cutekernels.engines.triton.kernel import RowKernel

forward = RowKernel(f"{__name__}.kernels:forward", max_block=8192, levels=3)
backward = RowKernel(f"{__name__}.kernels:backward", max_block=8192, levels=3)
