"""Compiles each kernel for each architecture with no GPU, and reads its machine code."""

import re
import subprocess
from functools import partial

import pytest
import torch

import cutekernels as ck
from cutekernels.dispatch.arch import Arch
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.table import FUSED_ADD_RMS_NORM, OPS, RMS_NORM

pytestmark = pytest.mark.compiler

case = partial(Case, path=NATIVE)
CASES = [
    *(case(op, (64, width)) for op in OPS for width in (128, 4096, 4099, 65536)),
    *(case(op, (64, 65535), dtype=torch.float32) for op in OPS),
    case(RMS_NORM, (64, 5120), dtype=torch.float16, masked=True, options={"casting_mode": "llama"}),
    case(RMS_NORM, (4, 16, 8192), views={"x": "sliced", "weight": "one-in"}),
    case(FUSED_ADD_RMS_NORM, (64, 8192), views={"x": "one-in"}),
    case(FUSED_ADD_RMS_NORM, (64, 8192), dtypes={"residual": torch.float32, "weight": torch.float32}),
]


def disassemble(plan, arch, folder):
    from triton import knobs

    from cutekernels.ops._cute.jit import compile_plan

    folder.mkdir()
    compile_plan(plan, arch, f"--keep-cubin --dump-dir {folder}")
    [cubin] = folder.glob("*.cubin")
    return subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin], text=True)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("name", ["sm_90", "sm_100", "sm_103", "sm_120"])
def test_build(name, case, tmp_path):
    arch = Arch.parse(name)
    for call in ck.explain(case.op.function, arch=name, **case.arguments("meta")):
        plan = call.plan
        sass = disassemble(plan, arch, tmp_path / call.phase)
        assert f"code for {name}a" in sass
        assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", sass)) == {"0"}, f"{call.phase} spills"
        assert not re.search(r"\b(LDL|STL)\b", sass)

        assert bool(re.search(r"\bF(FMA|MUL|ADD)2\b", sass)) == (name in ("sm_100", "sm_103"))
        wide = name != "sm_90" and plan.aligned
        assert re.search(rf"\bSTG\S*\.{256 if wide else 128}\b", sass)
        assert re.search(
            r"\bLDGSTS\S*\.128\b" if plan.tile.stages else rf"\bLDG\S*\.{256 if wide else 128}\b", sass
        )
        assert ("STAS" in sass) == (plan.tile.cluster > 1)
