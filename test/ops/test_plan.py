"""The CuTe plans, for every architecture."""

import dataclasses

import pytest
import torch

import cutekernels as ck
from cutekernels.dispatch.arch import Arch
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.table import CASES, DTYPES, OPS

pytestmark = pytest.mark.compiler

ARCHS = ["sm_90", "sm_100", "sm_103", "sm_110", "sm_120", "sm_121"]
POWERS = [2**power + step for power in range(1, 17) for step in (-1, 0, 1, 8, 2 ** (power - 2))]
WIDTHS = sorted(
    {int(width) for width in (*POWERS, *range(1, 65536, 1999), *range(768, 65536, 3072)) if width <= 65536}
)


def plans(case, arch):
    return [call.plan for call in ck.explain(case.op.function, arch=arch, **case.arguments("meta"))]


@pytest.mark.parametrize("arch", ARCHS)
def test_every_case_is_routed_as_it_declares(arch):
    for case in CASES:
        calls = ck.explain(case.op.function, arch=arch, **case.arguments("meta"))
        assert calls, case
        for call in calls:
            reason = getattr(case.path, call.phase)
            assert (call.backend, call.reason) == ("nvidia-triton" if reason else "nvidia-cutedsl", reason), (
                case
            )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_plans_are_legal_and_vectorised_at_every_width(op, arch, dtype):
    facts = Arch.parse(arch)
    for width in WIDTHS:
        for plan in plans(
            Case(op, (3, width), NATIVE, dtype, views={"x": "one-in"} if width % 3 else {}), arch
        ):
            tile = plan.tile
            assert width <= tile.columns <= max(2 * width, tile.vector), plan
            assert 16 <= tile.vector * dtype.itemsize <= facts.access_bytes, plan
            assert tile.threads % 32 == 0, plan
            assert tile.threads * max(tile.resident, 1) <= 1024, plan
            assert tile.cluster <= facts.max_cluster, plan
            assert tile.cluster == 1 or (tile.rows == 1 and tile.lanes >= 32), plan
            assert plan.shared_bytes <= facts.shared_bytes_each(max(tile.resident, 1)), plan
            assert plan.aligned or tile.stages, plan
            assert not plan.copies, plan


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_row_count_changes_nothing_and_alignment_changes_no_order(op, arch, dtype):
    for width in (8, 1000, 4096, 4099, 65536):
        case = Case(op, (2, width), NATIVE, dtype)
        assert plans(dataclasses.replace(case, shape=(70_001, width)), arch) == plans(case, arch)
        shifted = plans(dataclasses.replace(case, views={"x": "one-in", f"d{op.outputs[0]}": "one-in"}), arch)
        for one, other in zip(shifted, plans(case, arch), strict=True):
            assert dataclasses.replace(one.tile, stages=0) == dataclasses.replace(other.tile, stages=0)


@pytest.mark.parametrize(
    ("offset", "stride", "aligned"), [(0, 4096, True), (16, 4112, True), (8, 4096, False), (0, 4104, False)]
)
def test_256_bit_accesses_need_32_byte_alignment(offset, stride, aligned):
    x = torch.empty(10**5, dtype=torch.bfloat16, device="meta").as_strided((4, 4096), (stride, 1), offset)
    [call] = ck.explain(ck.rms_norm, x, arch="sm_100")
    assert (call.plan.tile.vector, call.plan.aligned) == (16, aligned)
