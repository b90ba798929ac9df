"""The names that a profiler shows."""

import pytest
import torch

import cutekernels as ck
from cutekernels.testing.parity import run
from cutekernels.testing.table import FUSED_ADD_RMS_NORM, QK_NORM, RMS_NORM
from cutekernels.testing.table.loss_ops import FUSED_LINEAR_CROSS_ENTROPY, FUSED_LINEAR_LOGPROB


def test_each_kernel_is_named_for_its_op_and_pass(gpu_target):
    ops = RMS_NORM, FUSED_ADD_RMS_NORM, QK_NORM, FUSED_LINEAR_CROSS_ENTROPY, FUSED_LINEAR_LOGPROB
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile, ck.trace() as calls:
        for op in ops:
            run(op.case(32, 256), *gpu_target)
        torch.cuda.synchronize()
    names = {event.name for event in profile.events() if "cutekernels" in event.name}
    starts = {f"cutekernels_{c.op.replace('.', '_')}_{c.phase}" for c in calls if not c.is_product}
    assert {start for start in starts for name in names if name.startswith(start)} == starts
    assert all(name.startswith(tuple(starts)) for name in names)


@pytest.mark.interpreter
def test_tritons_cache_keeps_names_apart(python, tmp_path):
    script = """
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource
        from cutekernels.engines.triton.rows import _add_partials

        sizes = {"WIDTH": 32, "BLOCK": 32, "ROWS": 4}
        types = {"partials": "*fp32", "total": "*fp32", "count": "i64"} | dict.fromkeys(sizes, "constexpr")
        for name in ("cutekernels_one", "cutekernels_two"):
            source = ASTSource(_add_partials(name), types, sizes)
            print(triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": True}).name)
    """
    output = python(script, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))()
    assert output.split()[-2:] == ["cutekernels_one", "cutekernels_two"]
