"""Faults to plant in the PTX of a few small launches. A verifier that passed one would be proving nothing."""

import functools
import re
from typing import NamedTuple

from cutekernels.engines.cute.gemm.switch import on_trial
from cutekernels.engines.cute.gemm.tile import TWO_CTA_COLUMNS
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.table import CAUSAL_CONV1D, GATED_DELTA_RULE, LAYER_NORM
from cutekernels.testing.table.loss_ops import FUSED_LINEAR_CROSS_ENTROPY
from cutekernels.testing.table.projections import LINEAR
from proofs.calls import kernel_calls
from proofs.subjects import BLACKWELL

_NO_GRADIENTS = {"frozen": ("input", "weight"), "dtypes": {"bias": None}}
SAMPLES = {  # A case, and one of its kernels. Each stage is used a second time.
    "gemm": (Case(FUSED_LINEAR_CROSS_ENTROPY, (4, 384), NATIVE, hidden=192, **_NO_GRADIENTS), "measure"),
    "row": (Case(LAYER_NORM, (4, 16384), NATIVE), "layer_backward"),
    "thin": (Case(LINEAR, (64, 64), NATIVE), "reduce"),
    "window": (Case(CAUSAL_CONV1D, (1, 24, 120), NATIVE), "backward"),
    "chunk": (Case(GATED_DELTA_RULE, (1, 200, 1, 32), NATIVE), "scan"),
}
_WAIT = r"mbarrier\.try_wait[^;]*;[^;]*;[^;]*;"  # With its two branches.
_WARP_BARRIER = r"bar\.warp\.sync\s+-1;"
_NO_WAIT = r"(?:(?!try_wait).)*?"


class Fault(NamedTuple):
    sample: str
    pattern: str
    replacement: str = ""

    def plant(self, ptx):
        planted, count = re.subn(self.pattern, self.replacement, ptx, flags=re.S)
        if not count:
            raise LookupError(f"the PTX has no {self.pattern}")
        return planted


def _wait_before(instruction):
    return Fault("gemm", rf"{_WAIT}(?={_NO_WAIT}{instruction})")


FAULTS = {
    "gemm-fills-a-stage-in-use": _wait_before("expect_tx"),
    "gemm-multiplies-an-empty-stage": _wait_before(r"tcgen05\.mma"),
    "gemm-overwrites-accumulators": _wait_before(rf"{_WAIT}{_NO_WAIT}tcgen05\.mma"),
    "gemm-loads-accumulators-early": _wait_before(r"tcgen05\.ld"),
    "gemm-frees-tensor-memory-early": _wait_before(r"tcgen05\.dealloc"),
    "gemm-expects-too-few-bytes": Fault("gemm", r"\d+(;\s*mbarrier\.arrive\.expect_tx)", r"16384\1"),
    "gemm-releases-for-other-lanes": Fault("gemm", _WARP_BARRIER),
    "row-reads-sums-early": Fault("row", _WAIT),
    "row-posts-for-other-lanes": Fault("row", rf"{_WARP_BARRIER}(?=(?:(?!bar\.warp).)*?st\.async)"),
    "thin-has-no-barrier": Fault("thin", r"bar(rier)?\.sync\s+0;"),
    "window-reads-a-stage-early": Fault("window", r"(cp\.async\.wait_group\s+)\d+", r"\g<1>9"),
    "chunk-hands-over-early": Fault("chunk", r"barrier\.sync 1,[^;]*;"),
}


@functools.cache
def sample(kind):
    case, kernel = SAMPLES[kind]
    with on_trial(min(TWO_CTA_COLUMNS)):
        calls = kernel_calls(case, BLACKWELL)
    return next(call for call in calls if call.plans[0].key.kernel.endswith(f".{kernel}"))
