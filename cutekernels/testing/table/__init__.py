"""The table of ops and cases. An op that is listed here inherits every suite."""

from cutekernels.dispatch.arch import Arch
from cutekernels.engines.blas.scaled import precisions_of
from cutekernels.testing.cases import Case, OpSpec
from cutekernels.testing.table import (
    activations,
    attention,
    convolution,
    delta_rule,
    epilogues,
    experts,
    gated,
    heads,
    losses,
    norms,
    projections,
    scaled,
)
from cutekernels.testing.table.activations import GEGLU, LOG_SOFTMAX, SOFTMAX, SWIGLU
from cutekernels.testing.table.attention import ATTENTION
from cutekernels.testing.table.convolution import CAUSAL_CONV1D
from cutekernels.testing.table.delta_rule import GATED_DELTA_RULE
from cutekernels.testing.table.experts import MOE_MLP
from cutekernels.testing.table.gated import GATED_RMS_NORM
from cutekernels.testing.table.heads import QK_NORM, ROPE
from cutekernels.testing.table.loss_ops import LOSSES
from cutekernels.testing.table.norms import FUSED_ADD_RMS_NORM, GROUP_NORM, LAYER_NORM, RMS_NORM
from cutekernels.testing.table.projections import PROJECTIONS

_NORMS = RMS_NORM, FUSED_ADD_RMS_NORM, LAYER_NORM, GROUP_NORM, QK_NORM, GATED_RMS_NORM
LAYER_OPS = (*_NORMS, ROPE, SOFTMAX, LOG_SOFTMAX, SWIGLU, GEGLU, CAUSAL_CONV1D)
OPS = (*LAYER_OPS, *LOSSES, *PROJECTIONS, MOE_MLP, ATTENTION, GATED_DELTA_RULE)
# Those with kernels of ours for rows of any width.
KERNEL_OPS = tuple(op for op in OPS if op.has_kernels and not op.mixes_tokens)
_OF_LAYERS = norms, heads, activations, gated, convolution
_FAMILIES = *_OF_LAYERS, losses, projections, epilogues, experts, attention, delta_rule
CASES = tuple({str(case): case for family in _FAMILIES for case in family.cases()}.values())
ALL_CASES = (*CASES, *scaled.cases())


def cases_of(*ops: OpSpec) -> list[Case]:
    return [case for case in CASES if case.op.name in [op.name for op in ops]]


def cases_on(arch: Arch) -> list[Case]:
    """Those whose precision the architecture has."""
    return [case for case in ALL_CASES if case.options.get("precision") in precisions_of(arch)]
