"""The ops on queries and keys in Triton, with a launch for each of the two."""

from cutekernels.core.operands import Operands
from cutekernels.core.sequence import KernelSequence
from cutekernels.engines.triton.kernel import RowKernel
from cutekernels.ops.rope import operands


def _pass(function: str, each: Operands, both: Operands) -> KernelSequence:
    return operands.for_q_and_k(
        RowKernel(f"{__name__}.kernels:{function}", each, max_block=2048, levels=3), both
    )


rope_forward = _pass("forward", operands.ROTATE, operands.ROPE_FORWARD)
rope_backward = _pass("backward", operands.ROTATE_BACK, operands.ROPE_BACKWARD)
qk_norm_forward = _pass("forward", operands.NORM_HEADS, operands.QK_NORM_FORWARD)
qk_norm_backward = _pass("backward", operands.NORM_HEADS_BACK, operands.QK_NORM_BACKWARD)
