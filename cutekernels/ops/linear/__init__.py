"""Projections with LoRA adapters: one, several of one input, and the three of a gated MLP."""

from cutekernels.ops.linear.arguments import Adapter
from cutekernels.ops.linear.mlp import GATED_MLP, gated_mlp
from cutekernels.ops.linear.shared import LINEAR, LINEARS, linear, linears

__all__ = ["GATED_MLP", "LINEAR", "LINEARS", "Adapter", "gated_mlp", "linear", "linears"]
