"""Cross-entropy and `logprob` in Triton."""

from cutekernels.engines.triton.kernel import SPLIT_BLOCK, RowKernel
from cutekernels.ops.cross_entropy.operands import BACKWARD, FORWARD

forward = both = RowKernel(f"{__name__}.kernels:forward", FORWARD, max_block=SPLIT_BLOCK, levels=3)
backward = RowKernel(f"{__name__}.kernels:backward", BACKWARD, max_block=SPLIT_BLOCK, levels=3)
