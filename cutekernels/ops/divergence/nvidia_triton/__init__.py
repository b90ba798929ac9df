"""The divergences in Triton."""

from cutekernels.core.operands import Operands
from cutekernels.engines.triton.kernel import SPLIT_BLOCK, RowKernel
from cutekernels.ops.divergence import operands


def _kernel(module: str, tensors: Operands, levels: int = 3) -> RowKernel:
    return RowKernel(f"{__name__}.{module}:{tensors.kernel}", tensors, max_block=SPLIT_BLOCK, levels=levels)


kl_terms = _kernel("kl", operands.KL_TERMS)
kl_sums = _kernel("kl", operands.KL_SUMS)
kl_backward = _kernel("kl", operands.KL_BACKWARD)
jsd_forward = _kernel("jsd", operands.JSD_FORWARD)
jsd_backward = _kernel("jsd", operands.JSD_BACKWARD)
logits_forward = _kernel("jsd", operands.LOGITS_FORWARD, levels=1)
logits_backward = _kernel("jsd", operands.LOGITS_BACKWARD, levels=1)
