"""Divergences between two distributions over the last dimension."""

from cutekernels.ops.divergence.jensen_shannon import jsd, jsd_loss_and_grad
from cutekernels.ops.divergence.kullback_leibler import kl_div

__all__ = ["jsd", "jsd_loss_and_grad", "kl_div"]
