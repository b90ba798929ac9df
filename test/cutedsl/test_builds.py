"""Compiles each kernel for each architecture with no GPU, and reads its machine code."""

import functools
import re
import shutil
import subprocess

import pytest
import torch

from cutekernels.dispatch.arch import Arch
from cutekernels.ops._operands import Role
from cutekernels.testing.builds import launches
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.table import (
    FUSED_ADD_RMS_NORM,
    GEGLU,
    GROUP_NORM,
    LAYER_NORM,
    LAYER_OPS,
    LOG_SOFTMAX,
    OPS,
    QK_NORM,
    RMS_NORM,
    ROPE,
    SOFTMAX,
)
from cutekernels.testing.table.loss_ops import (
    CROSS_ENTROPY,
    FUSED_LINEAR_CROSS_ENTROPY,
    FUSED_LINEAR_JSD,
    FUSED_LINEAR_LOGPROB,
    JSD,
    JSD_LOSS_AND_GRAD,
    KL_DIV,
    LOGPROB,
)

pytestmark = pytest.mark.compiler

case = functools.partial(Case, path=NATIVE)
SHARING = (FUSED_LINEAR_LOGPROB, GEGLU, JSD_LOSS_AND_GRAD, LOG_SOFTMAX)  # Another op's kernels.
EVERY_KERNEL = [
    *(op.case(32, 4096 + 128) for op in OPS if op not in SHARING),
    RMS_NORM.case(32, 50257),
    KL_DIV.case(32, 4096 + 128, options={"reduction": "none", "log_target": True}),
    FUSED_LINEAR_JSD.case(32, 128256, options={"chunk_size": 16}),
    case(GROUP_NORM, (4, 512, 16, 16), views={"x": "channels-last"}),
]
OTHER_PLANS = [
    *(op.case(32, 4096 + 128) for op in SHARING),
    *(op.case(32, 4099 + 128) for op in (*LAYER_OPS, CROSS_ENTROPY, KL_DIV, JSD)),
    *(op.case(32, 65535, dtype=torch.float32) for op in (*LAYER_OPS, LOGPROB)),
    *(
        FUSED_LINEAR_CROSS_ENTROPY.case(32, width, dtypes={"bias": None})
        for width in (50257, 128256, 151936, 262144)
    ),
    FUSED_LINEAR_JSD.case(32, 151936),
    FUSED_LINEAR_CROSS_ENTROPY.case(
        32,
        128256,
        shapes={"ce_weight": (128256,)},
        options={"label_smoothing": 0.1, "lse_square_scale": 1e-4, "softcap": 30.0, "return_metrics": True},
    ),
    *(op.case(32, width) for op in (RMS_NORM, FUSED_ADD_RMS_NORM, LAYER_NORM) for width in (128, 65536)),
    *(SOFTMAX.case(32, width) for width in (32768, 131072, 262144)),
    case(
        QK_NORM,
        (2, 8, 16, 80),
        shapes={"cos": (16, 32), "sin": (16, 32)},
        dtypes=dict.fromkeys(ROPE.tables, torch.float32),
    ),
    case(ROPE, (2, 8, 16, 128), options={"interleaved": True}),
    case(RMS_NORM, (64, 5120), dtype=torch.float16, masked=True, options={"casting_mode": "llama"}),
    case(RMS_NORM, (4, 16, 8192), views={"x": "sliced", "weight": "one-in"}),
    case(FUSED_ADD_RMS_NORM, (64, 8192), views={"x": "one-in"}),
    case(FUSED_ADD_RMS_NORM, (64, 8192), dtypes={"residual": torch.float32, "weight": torch.float32}),
]


@functools.cache
def cuobjdump():
    """The newer of Triton's and a toolkit's, with its release."""
    from triton import knobs

    def release(path):
        text = subprocess.check_output([path, "--version"], text=True)
        return tuple(map(int, re.search(r"release (\d+)\.(\d+)", text).groups()))

    return max(
        (release(path), path) for path in (knobs.nvidia.cuobjdump.path, shutil.which("cuobjdump")) if path
    )


def build(plans, name, folder, *flags):
    """What cuobjdump says of one launch, which must not spill."""
    from cutekernels.ops._cute.jit import compile_plans

    if name == "sm_103" and cuobjdump()[0] < (12, 9):
        pytest.skip("reading sm_103 takes cuobjdump 12.9: put a newer one on PATH")
    arch = Arch.parse(name)
    folder.mkdir()
    compile_plans(plans, arch, f"--keep-ptx --keep-cubin --dump-dir {folder}")
    [ptx], [cubin] = folder.glob("*.ptx"), folder.glob("*.cubin")
    assert f".target {arch.target}" in ptx.read_text()
    text = subprocess.check_output([cuobjdump()[1], "-res-usage", *flags, cubin], text=True)
    assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", text)) == {"0"}, f"{plans[0].kernel} spills"
    return text


@pytest.mark.parametrize("case", OTHER_PLANS, ids=str)
def test_no_spills(case, tmp_path):
    for name in ("sm_90", "sm_100", "sm_120"):
        for index, plans in enumerate(launches(case, name)):
            # Only a persistent grid has a budget of registers that cannot give way.
            if name == "sm_100" or plans[0].tile.resident:
                build(plans, name, tmp_path / f"{name}-{index}")


@pytest.mark.parametrize("case", EVERY_KERNEL, ids=str)
@pytest.mark.parametrize("name", ["sm_90", "sm_100", "sm_103", "sm_120"])
def test_machine_code(name, case, tmp_path):
    for index, plans in enumerate(launches(case, name)):
        sass, plan = build(plans, name, tmp_path / str(index), "-sass"), plans[0]
        assert f"code for {name}" in sass
        assert not re.search(r"\b(LDL|STL)\b", sass)

        assert bool(re.search(r"\bF(FMA|MUL|ADD)2\b", sass)) == (name in ("sm_100", "sm_103"))
        assert ("STAS" in sass) == bool(plan.tile.cluster > 1 and plan.sums)
        if plan.width >= 16:
            bits = 256 if name != "sm_90" and plan.aligned and plan.width % 16 == 0 else 128
            assert re.search(r"\bLDGSTS\S*\.128\b" if plan.tile.stages else rf"\bLDG\S*\.{bits}\b", sass)
            for output in plan.having(Role.WRITE):  # fp32 in and 16 bits out gives half a vector.
                stored = min(bits, 8 * plan.tile.vector * output.itemsize)
                assert re.search(rf"\bSTG\S*\.{stored}\b", sass)
