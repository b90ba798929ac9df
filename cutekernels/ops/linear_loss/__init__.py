"""Losses fused with the linear layer before them, so that the logits are never held whole."""

from cutekernels.ops.linear_loss.cross_entropy import fused_linear_cross_entropy, fused_linear_logprob
from cutekernels.ops.linear_loss.jsd import fused_linear_jsd

__all__ = ["fused_linear_cross_entropy", "fused_linear_jsd", "fused_linear_logprob"]
