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
    GROUP_NORM,
    LAYER_NORM,
    OPS,
    QK_NORM,
    RMS_NORM,
    ROPE,
    SOFTMAX,
)

pytestmark = pytest.mark.compiler

case = functools.partial(Case, path=NATIVE)
CASES = [
    *(op.case(32, width) for op in OPS for width in (4096 + 128, 4099 + 128)),
    *(op.case(32, 65535, dtype=torch.float32) for op in OPS),
    *(op.case(32, width) for op in (RMS_NORM, FUSED_ADD_RMS_NORM, LAYER_NORM) for width in (128, 65536)),
    *(SOFTMAX.case(32, width) for width in (32768, 262144)),
    case(GROUP_NORM, (4, 512, 16, 16), views={"x": "channels-last"}),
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


def disassemble(plans, arch, folder):
    from cutekernels.ops._cute.jit import compile_plans

    folder.mkdir()
    compile_plans(plans, arch, f"--keep-ptx --keep-cubin --dump-dir {folder}")
    [ptx], [cubin] = folder.glob("*.ptx"), folder.glob("*.cubin")
    assert f".target {arch.target}" in ptx.read_text()
    return subprocess.check_output([cuobjdump()[1], "-sass", "-res-usage", cubin], text=True)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("name", ["sm_90", "sm_100", "sm_103", "sm_120"])
def test_build(name, case, tmp_path):
    if name == "sm_103" and cuobjdump()[0] < (12, 9):
        pytest.skip("reading sm_103 takes cuobjdump 12.9: put a newer one on PATH")
    arch = Arch.parse(name)
    for index, plans in enumerate(launches(case, name)):
        sass, plan = disassemble(plans, arch, tmp_path / str(index)), plans[0]
        assert f"code for {name}" in sass
        assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", sass)) == {"0"}, f"{plan.kernel} spills"
        assert not re.search(r"\b(LDL|STL)\b", sass)

        assert bool(re.search(r"\bF(FMA|MUL|ADD)2\b", sass)) == (name in ("sm_100", "sm_103"))
        assert ("STAS" in sass) == bool(plan.tile.cluster > 1 and plan.sums)
        if plan.width >= 16:
            bits = 256 if name != "sm_90" and plan.aligned and plan.width % 16 == 0 else 128
            assert re.search(r"\bLDGSTS\S*\.128\b" if plan.tile.stages else rf"\bLDG\S*\.{bits}\b", sass)
            assert bool(re.search(rf"\bSTG\S*\.{bits}\b", sass)) == bool(plan.having(Role.WRITE))
