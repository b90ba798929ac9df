"""The delta rule's gates in Triton."""

from cutekernels.engines.triton.kernel import RowKernel

forward = RowKernel(f"{__name__}.kernels:forward", max_block=2048)
backward = RowKernel(f"{__name__}.kernels:backward", max_block=2048)
