"""GPU kernels for training language models, written in CuTe DSL for Blackwell."""

from cutekernels import testing
from cutekernels.dispatch.choice import get_backend, set_backend, use_backend
from cutekernels.dispatch.counts import Summary, reset_summary, summary
from cutekernels.dispatch.explain import explain
from cutekernels.dispatch.records import Call, Fallback, Reason, Trace, trace
from cutekernels.dispatch.signal import FallbackError, FallbackWarning
from cutekernels.ops.norm import fused_add_rms_norm, rms_norm

__version__ = "0.1.0"

__all__ = [
    "Call",
    "Fallback",
    "FallbackError",
    "FallbackWarning",
    "Reason",
    "Summary",
    "Trace",
    "explain",
    "fused_add_rms_norm",
    "get_backend",
    "reset_summary",
    "rms_norm",
    "set_backend",
    "summary",
    "testing",
    "trace",
    "use_backend",
]
