"""The norms in Triton."""

from cutekernels.ops._triton.backend import RowKernel
from cutekernels.ops.norm.operands import RMS_BACKWARD, RMS_FORWARD

rms_forward = RowKernel(f"{__name__}.rms:forward", RMS_FORWARD)
rms_backward = RowKernel(f"{__name__}.rms:backward", RMS_BACKWARD)
