"""The gated activations in Triton."""

from cutekernels.engines.triton.kernel import RowKernel
from cutekernels.ops.glu.operands import BACKWARD, FORWARD

forward = RowKernel(f"{__name__}.kernels:forward", FORWARD, max_block=2048)
backward = RowKernel(f"{__name__}.kernels:backward", BACKWARD, max_block=2048)
