"""The causal convolution in Triton. A thread keeps a window in registers, so its tile is small."""

from cutekernels.engines.triton.kernel import RowKernel

forward = RowKernel(f"{__name__}.kernels:forward", max_block=128, min_tile=1024)
backward = RowKernel(f"{__name__}.kernels:backward", max_block=128, min_tile=1024)
