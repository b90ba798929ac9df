"""GPU kernels for training language models, written in CuTe DSL for Blackwell."""

from cutekernels import _source, nn, optim, testing  # noqa: F401  The source is noted before any of it is run.
from cutekernels.dispatch.choice import get_backend, set_backend, use_backend
from cutekernels.dispatch.counts import Summary, reset_summary, summary
from cutekernels.dispatch.explain import explain
from cutekernels.dispatch.records import Call, Fallback, Reason, Trace, trace
from cutekernels.dispatch.signal import FallbackError, FallbackWarning
from cutekernels.integrations.patching import PatchError, patch, unpatch
from cutekernels.integrations.report import PatchReport
from cutekernels.integrations.verify.verification import Verification
from cutekernels.integrations.verify.verifying import verify
from cutekernels.ops.attention import attention
from cutekernels.ops.convolution import causal_conv1d
from cutekernels.ops.cross_entropy import cross_entropy, logprob
from cutekernels.ops.cross_entropy.criterion import LogprobOutputs, LossMetrics
from cutekernels.ops.delta_rule import gated_delta_rule
from cutekernels.ops.divergence import jsd, jsd_loss_and_grad, kl_div
from cutekernels.ops.experts import moe_mlp
from cutekernels.ops.gated_norm import gated_rms_norm
from cutekernels.ops.glu import geglu, swiglu
from cutekernels.ops.glu.gate import Gate
from cutekernels.ops.group_norm import group_norm
from cutekernels.ops.linear import Adapter, gated_mlp, linear, linears
from cutekernels.ops.linear_loss import fused_linear_cross_entropy, fused_linear_jsd, fused_linear_logprob
from cutekernels.ops.norm import fused_add_rms_norm, layer_norm, rms_norm
from cutekernels.ops.rope import qk_norm, rope
from cutekernels.ops.softmax import log_softmax, softmax

__version__ = "0.1.0"

__all__ = [
    "Adapter",
    "Call",
    "Fallback",
    "FallbackError",
    "FallbackWarning",
    "Gate",
    "LogprobOutputs",
    "LossMetrics",
    "PatchError",
    "PatchReport",
    "Reason",
    "Summary",
    "Trace",
    "Verification",
    "attention",
    "causal_conv1d",
    "cross_entropy",
    "explain",
    "fused_add_rms_norm",
    "fused_linear_cross_entropy",
    "fused_linear_jsd",
    "fused_linear_logprob",
    "gated_delta_rule",
    "gated_mlp",
    "gated_rms_norm",
    "geglu",
    "get_backend",
    "group_norm",
    "jsd",
    "jsd_loss_and_grad",
    "kl_div",
    "layer_norm",
    "linear",
    "linears",
    "log_softmax",
    "logprob",
    "moe_mlp",
    "nn",
    "optim",
    "patch",
    "qk_norm",
    "reset_summary",
    "rms_norm",
    "rope",
    "set_backend",
    "softmax",
    "summary",
    "swiglu",
    "testing",
    "trace",
    "unpatch",
    "use_backend",
    "verify",
]
