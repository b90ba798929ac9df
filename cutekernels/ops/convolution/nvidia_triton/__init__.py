"""The causal convolution in Triton. A tile loads each of its shifted copies, mostly from L1."""

from cutekernels.engines.triton.kernel import RowKernel

forward = RowKernel(f"{__name__}.kernels:forward", max_block=128)
backward = RowKernel(f"{__name__}.kernels:backward", max_block=128)
