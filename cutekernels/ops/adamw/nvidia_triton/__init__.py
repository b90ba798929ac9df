"""AdamW in Triton."""

from cutekernels.engines.triton.kernel import ListKernel

sum_squares = ListKernel("cutekernels.ops.adamw.nvidia_triton.kernels:sum_squares")
step = ListKernel("cutekernels.ops.adamw.nvidia_triton.kernels:step")
