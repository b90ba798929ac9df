"""The norms in Triton."""

from cutekernels.engines.triton.kernel import RowKernel
from cutekernels.ops.norm.operands import LAYER_BACKWARD, LAYER_FORWARD, RMS_BACKWARD, RMS_FORWARD

rms_forward = RowKernel(f"{__name__}.rms:forward", RMS_FORWARD)
rms_backward = RowKernel(f"{__name__}.rms:backward", RMS_BACKWARD)
layer_forward = RowKernel(f"{__name__}.layer:forward", LAYER_FORWARD)
layer_backward = RowKernel(f"{__name__}.layer:backward", LAYER_BACKWARD, max_block=8192)
