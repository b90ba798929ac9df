"""Projections with LoRA adapters: one, several of one input, and the three of a gated MLP."""

from cutekernels.ops.linear.arguments import Adapter
from cutekernels.ops.linear.mlp import gated_mlp
from cutekernels.ops.linear.shared import adapter_terms, linear, linears

__all__ = ["Adapter", "adapter_terms", "gated_mlp", "linear", "linears"]
