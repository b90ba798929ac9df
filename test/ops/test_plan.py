"""The CuTe plans, for every architecture."""

import dataclasses
import itertools
import re
from pathlib import Path

import pytest
import torch

import cutekernels as ck
from cutekernels._compiling import launches_in
from cutekernels.core.operands import Role
from cutekernels.dispatch.arch import Arch, Limits
from cutekernels.engines.cute.element.plan import ElementPlan
from cutekernels.engines.cute.row import tilings
from cutekernels.engines.cute.row.plan import RowPlan
from cutekernels.engines.cute.thin.plan import ThinPlan
from cutekernels.engines.cute.window.plan import WindowPlan
from cutekernels.testing.builds import explained, launches
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.table import CASES, CAUSAL_CONV1D, GROUP_NORM, KERNEL_OPS, MOE_MLP, RMS_NORM
from cutekernels.testing.table.common import DTYPES

pytestmark = pytest.mark.compiler

ARCHS = ["sm_90", "sm_100", "sm_103", "sm_120", "sm_121"]
POWERS = [2**power + step for power in range(1, 17) for step in (-1, 0, 1, 8, 2 ** (power - 2))]
WIDTHS = sorted(
    {int(width) for width in (*POWERS, *range(1, 65536, 3999), *range(768, 65536, 3072)) if width <= 65536}
)


def plans(case, arch):
    """Those of row kernels."""
    return [plan for launch in launches(case, arch) for plan in launch if isinstance(plan, RowPlan)]


@pytest.mark.parametrize("arch", ["sm_90", "sm_100", "sm_120"])
def test_every_case_is_routed_as_it_declares(arch):
    for case in CASES:
        calls = ck.explain(case.op.function, arch=arch, **case.arguments("meta"))
        assert calls, case
        own = [call for call in calls if call.op.startswith(case.op.name)]  # A head's adapter is a `linear`.
        assert {call.form for call in own if call.phase == "forward"} == {case.form("forward", arch)}, case
        for call in (call for call in calls if not call.is_product):
            declared = case.path.from_backend("nvidia-cutedsl", call.phase, Arch.parse(arch))
            assert (call.backend, call.reason) == declared, case


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("arch", ["sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("op", KERNEL_OPS, ids=lambda op: op.name)
def test_plans_are_legal_and_vectorised_at_every_width(op, arch, dtype):
    facts = Arch.parse(arch)
    for width in WIDTHS:
        case = op.case(3, width, dtype=dtype)
        for plan in plans(
            dataclasses.replace(case, views={case.rows[0]: "one-in"} if width % 3 else {}), arch
        ):
            tile, itemsize = plan.tile, plan.operands[0].itemsize
            assert plan.width <= tile.columns <= max(2 * plan.width, tile.vector), plan
            assert 16 <= tile.vector * itemsize <= facts.access_bytes, plan
            assert tile.threads % 32 == 0, plan
            assert tile.threads * max(tile.resident, 1) <= 1024, plan
            assert plan.cluster <= facts.max_cluster, plan
            assert tile.cluster == 1 or (tile.rows == 1 and tile.lanes >= 32), plan
            assert plan.shared_bytes <= facts.shared_bytes_each(max(tile.resident, 1)), plan
            assert plan.aligned or tile.stages, plan
            assert all(each.role is Role.LOOKUP for each in plan.operands if each.name in plan.copies), plan


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
@pytest.mark.parametrize("op", [op for op in KERNEL_OPS if not op.has_matmuls], ids=lambda op: op.name)
def test_row_count_changes_nothing_and_alignment_changes_no_order(op, arch, dtype):
    for width in (8, 1000, 4096, 4099, 65536):
        case = op.case(2, width, dtype=dtype)
        assert plans(op.case(70_001, width, dtype=dtype), arch) == plans(case, arch)
        shifted = plans(dataclasses.replace(case, views=dict.fromkeys(case.rows, "one-in")), arch)
        for one, other in zip(shifted, plans(case, arch), strict=True):
            assert dataclasses.replace(one.tile, stages=0) == dataclasses.replace(other.tile, stages=0)


@pytest.mark.parametrize(
    ("offset", "stride", "aligned"), [(0, 4096, True), (16, 4112, True), (8, 4096, False), (0, 4104, False)]
)
def test_256_bit_accesses_need_32_byte_alignment(offset, stride, aligned):
    x = torch.empty(10**5, dtype=torch.bfloat16, device="meta").as_strided((4, 4096), (stride, 1), offset)
    [call] = ck.explain(ck.rms_norm, x, arch="sm_100")
    assert (call.plan.tile.vector, call.plan.aligned) == (16, aligned)


@pytest.mark.parametrize("op", [op for op in KERNEL_OPS if op != CAUSAL_CONV1D], ids=lambda op: op.name)
def test_each_launch_checks_its_own_addresses(op, pretend_gpu):
    """A route that was made for 32-byte alignment must not serve a tensor that has only 16."""
    pretend_gpu("sm_100")
    case = op.case(3, 256 + 64)
    arguments, first = case.arguments("cpu"), case.rows[0]
    memory, found = torch.zeros(arguments[first].numel() + 8, dtype=case.dtype), []
    for start in (0, 8):
        moved = memory[start:][: arguments[first].numel()].view(arguments[first].shape)
        with ck.trace() as calls:
            op.function(**arguments | {first: moved})
        found.append(next(plan for plan, *_ in launches_in(calls) if isinstance(plan, RowPlan)))
    assert [plan.tile.vector * plan.operands[0].itemsize for plan in found] == [32, 32]
    assert [plan.aligned for plan in found] == [True, op.has_matmuls]  # Its kernel reads a product.
    assert [bool(plan.copies) for plan in found] == [False, op == MOE_MLP]  # Or it gathers from a copy.


@pytest.mark.parametrize("width", [64, 3080, 4096, 4099, 7168, 65536])
def test_staged_strips_can_lie_in_their_lines_as_in_global_memory(width):
    """Staging that starts 16 bytes into a line slows the backward pass; docs/kernels.md has the figure."""
    plan = plans(RMS_NORM.case(3, width), "sm_90")[1]
    assert plan.skewed == (width % 64 != 0)
    for size in (plan.staging_offset, plan.stage_bytes, plan.strip_bytes(plan.operands[0])):
        assert size % 128 == 0, plan


@pytest.mark.parametrize(
    ("shape", "groups", "arch", "blocks"),
    [
        ((2, 512, 64, 64), 32, "sm_90", 16),
        ((2, 512, 64, 64), 32, "sm_120", 8),
        ((2, 320, 64, 64), 32, "sm_90", 10),
        ((2, 320, 96, 96), 32, "sm_90", 10),
        ((2, 320, 128, 128), 32, "sm_100", 10),
        ((2, 32, 8, 8), 8, "sm_90", 1),
        ((2, 320, 95, 95), 32, "sm_90", None),  # Realigning would take more registers.
        ((2, 2048, 64, 64), 2, "sm_90", None),  # More than a cluster holds.
        ((2, 8, 128, 136), 2, "sm_90", None),  # A channel is more than a block holds.
        ((2, 6, 7, 7), 2, "sm_90", None),  # Less than a warp.
    ],
)
def test_group_norm_reads_once_where_a_cluster_holds_a_group(shape, groups, arch, blocks):
    case = Case(GROUP_NORM, shape, NATIVE, options={"num_groups": groups})
    found = {plan.key.kernel: plan for plan in plans(case, arch)}
    if blocks is None:
        assert {"group_norm.normalise", "group_norm.input_gradient"} <= found.keys()
    else:
        assert found.keys() == {
            f"group_norm.{name}" for name in ("group_forward", "group_backward", "sum_samples")
        }
        plan = found["group_norm.group_backward"]
        assert (plan.pool, plan.pool * plan.tile.rows) == (blocks, shape[1] // groups)


@pytest.mark.parametrize("cluster", [8, 4, 1])
@pytest.mark.parametrize("op", KERNEL_OPS, ids=lambda op: op.name)
def test_a_smaller_card_gets_legal_plans_or_a_signalled_fallback(op, cluster, monkeypatch):
    from cutekernels.engines.cute import occupancy

    monkeypatch.setattr(occupancy, "arch_of", lambda device: Arch(9, 0))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(occupancy, "limits_of", lambda device: Limits(cluster, 228, 2048, 32))
    for width in (4096, 32000, 65536, 128256, 262144):
        calls = explained(op.case(3, width), "sm_90")
        found = [plan for launch in launches_in(calls) for plan in launch]
        clustered = [plan for plan in found if not isinstance(plan, (ElementPlan, ThinPlan, WindowPlan))]
        assert all(getattr(plan, "cluster", plan.tile.cluster) <= cluster for plan in clustered)
        assert {call.reason for call in calls} <= {None, "shape"}
        if width == 4096 or (cluster == 8 and not documented_limits()[op.name, "sm_90"][0]):
            assert not any(call.fallbacks for call in calls)


@pytest.mark.parametrize("arch", ARCHS)
def test_every_tiling_has_a_tile_for_every_row(arch):
    for tiling in (each for each in vars(tilings).values() if isinstance(each, tilings.Tiling)):
        for width, itemsize in itertools.product((1, 100, 4096, 50257, 2**17, 2**18, 2**20), (2, 4)):
            if not tiling.max_width or width <= tiling.max_width(Arch.parse(arch)):
                assert tiling.tiles(width, itemsize, Arch.parse(arch))[0].columns >= width


def test_sm_103_has_the_plans_of_sm_100():
    for case in CASES[::7]:
        assert plans(case, "sm_103") == plans(case, "sm_100")


def documented_limits():
    """The rows of the support table in docs/ops.md, one for each op and architecture."""
    table = (Path(__file__).parents[2] / "docs/ops.md").read_text().partition("## Limits")[2]
    limits = {}
    for ops, archs, limit, beyond in re.findall(
        r"^\| (`.*?) \| (.*?) \| (.*?) \| (.*?) \|$", table, re.MULTILINE
    ):
        for op, arch in itertools.product(
            re.findall(r"`(\w+)`", ops), ARCHS if archs == "all" else archs.split(", ")
        ):
            limits[op, arch] = None if limit == "none" else int(limit.split()[0].replace(",", "")), beyond
    return limits


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("op", KERNEL_OPS, ids=lambda op: op.name)
def test_the_support_table_is_true(op, arch):
    def paths(width):
        calls = ck.explain(op.function, arch=arch, **op.widest(width).arguments("meta"))
        return {(call.backend, call.reason) for call in calls if not call.is_product}

    limit, beyond = documented_limits()[op.name, arch]
    assert paths(limit or 2**26) == {("nvidia-cutedsl", None)}
    if limit:
        assert paths(limit + 2) == {tuple(re.findall(r"`(.*?)`", beyond))}
