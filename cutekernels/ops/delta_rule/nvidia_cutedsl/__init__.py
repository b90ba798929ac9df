"""The gated delta rule's kernels in CuTe DSL."""

from cutekernels.ops.delta_rule.nvidia_cutedsl.chunk_gradients import gradients
from cutekernels.ops.delta_rule.nvidia_cutedsl.scans import scan, scan_back
from cutekernels.ops.delta_rule.nvidia_cutedsl.systems import solve

__all__ = ["gradients", "scan", "scan_back", "solve"]
