"""Norms over the last dimension."""

from cutekernels.ops.norm.layer import layer_norm
from cutekernels.ops.norm.rms import fused_add_rms_norm, rms_norm

__all__ = ["fused_add_rms_norm", "layer_norm", "rms_norm"]
