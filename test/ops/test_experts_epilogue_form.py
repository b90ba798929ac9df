"""The experts on our grouped GEMM. With no GPU, each kernel's reference computes."""

import collections
import dataclasses

import pytest
import torch

import cutekernels as ck
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import tuning
from cutekernels.engines.cute.gemm.plan import GemmPlan
from cutekernels.engines.cute.gemm.tile import Tile
from cutekernels.engines.cute.kernel import KERNELS
from cutekernels.testing.accuracy import assert_same_results
from cutekernels.testing.builds import explained, launches
from cutekernels.testing.parity import (
    both_passes,
    check_accuracy,
    compare,
    differentiate,
    expect,
    run,
    tensors_in,
)
from cutekernels.testing.table import MOE_MLP, cases_of
from cutekernels.testing.table.experts import GPT_OSS, NO_BIASES, ROUTINGS, TRANSPOSED

pytestmark = [pytest.mark.compiler, pytest.mark.filterwarnings("ignore:Deterministic behavior")]

CUTEDSL = "nvidia-cutedsl"
PLAIN = MOE_MLP.case(35, 264, hidden=72, dtypes=NO_BIASES)
WIDE = MOE_MLP.case(35, 2056, hidden=72, dtypes=NO_BIASES)
IN_16_BITS = [case for case in cases_of(MOE_MLP) if case.dtype.itemsize == 2]
RIVALS = 5  # The most tiles that a kernel has beside its built-in one.
LAYOUTS = [PLAIN, WIDE, MOE_MLP.case(35, 264, hidden=72, options=GPT_OSS, views=TRANSPOSED)]


def gemms(case):
    return [plan for [plan] in launches(case, "sm_90") if isinstance(plan, GemmPlan)]


@pytest.mark.gpu
@pytest.mark.optional
@pytest.mark.usefixtures("memory_of_nans")
@pytest.mark.parametrize("case", IN_16_BITS, ids=str)
def test_each_case(case, hopper):
    with ck.testing.expect_native(form="epilogue"):
        check_accuracy(case, CUTEDSL, hopper)


@pytest.mark.usefixtures("memory_of_nans")
@pytest.mark.parametrize("case", [case for case in IN_16_BITS if case.shape[0] > 1000], ids=str)
def test_each_large_case_at_a_small_size(case, pretend_gpu):
    """test_accuracy.py has the others."""
    pretend_gpu("sm_90")
    with ck.testing.expect_native(form="epilogue"):
        check_accuracy(dataclasses.replace(case, shape=(40, 48), hidden=64), CUTEDSL, "cpu")


@pytest.mark.parametrize(
    ("arch", "dtype", "why"),
    [
        ("sm_100", torch.bfloat16, "the grouped GEMM has no main loop for sm_100"),
        ("sm_90", torch.float32, "16-bit operands, not float32"),
    ],
)
def test_the_library_form_says_why_and_is_no_fallback(arch, dtype, why):
    calls = explained(dataclasses.replace(PLAIN, dtype=dtype), arch)
    assert {(call.form, call.fallbacks) for call in calls} == {("library", ())}
    assert {why in str(call.plan) for call in calls if call.is_product} == {True}


def test_nothing_is_gathered_apart_and_the_gate_has_no_pass_of_its_own():
    calls = explained(PLAIN, "sm_90")
    assert collections.Counter(f"{call.phase} {call.op.partition('.')[2]}" for call in calls) == {
        "forward order": 2,
        "forward swiglu": 1,
        "forward down": 1,
        "forward combine": 1,
        "backward swiglu": 1,
        "backward input_grad": 1,
        "backward weight_grad": 2,
        "backward combine": 1,
    }
    assert [call.plan.gathers for call in calls if call.op.endswith(("swiglu", "weight_grad"))] == [True] * 4


def test_wide_experts_gather_in_a_pass_of_its_own():
    assert sum(call.op.endswith(".gather") for call in explained(WIDE, "sm_90")) == 3
    assert {plan.gathers for plan in gemms(WIDE)} == {False}


@pytest.mark.parametrize("case", LAYOUTS, ids=str)
def test_no_plan_depends_on_the_tokens_or_on_the_number_of_experts(case):
    other = dataclasses.replace(
        case, shape=(1, case.shape[-1]), options={**case.options, "experts": 300, "k": 7}
    )
    assert [(plan, plan.key) for plan in gemms(other)] == [(plan, plan.key) for plan in gemms(case)] != []


@pytest.mark.usefixtures("memory_of_nans")
@pytest.mark.parametrize("case", LAYOUTS, ids=str)
def test_a_nan_stays_with_its_expert(case, device):
    """A tile and a step of a sum reach into another expert's rows. Expert 0 has only a blank row."""
    arguments = case.arguments(device)
    arguments["top_k_index"][:] = 1 + torch.arange(35, device=device)[:, None, None] % 7
    with ck.use_backend(CUTEDSL):
        expected = both_passes(case, arguments)
        for name in ("gate_up_weight", "down_weight"):
            arguments[name].detach()[[0, 4]] = torch.nan
        arguments["input"].detach()[3::7] = torch.nan
        found = both_passes(case, arguments)
    for name, result in found.items():
        index = torch.arange(len(result), device=device)
        is_clean = index != 4 if name[1:] in MOE_MLP.parameters else index % 7 != 3
        assert torch.equal(result[is_clean], expected[name][is_clean]), name
    assert not found["dgate_up_weight"][0].any()


@pytest.mark.usefixtures("memory_of_nans")
@pytest.mark.parametrize(
    "forms", [("library", "epilogue"), ("epilogue", "library"), ("library",) * 2], ids=str
)
def test_tuning_may_choose_the_library_form_and_either_backward_pass_can_follow(forms, device):
    case = dataclasses.replace(PLAIN, options={"experts": 24, "routing": "skewed"})
    arguments, [key] = (
        case.arguments(device),
        (plan.key for plan in gemms(case) if plan.key.op == "moe_mlp.down"),
    )
    with ck.use_backend(CUTEDSL):
        with (
            tuning.trying({key: Tile(library=forms[0] == "library")}),
            ck.testing.expect_native(form=forms[0]),
        ):
            outputs = {"y": MOE_MLP.function(**arguments)}
        with (
            tuning.trying({key: Tile(library=forms[1] == "library")}),
            ck.testing.expect_native(form=forms[1]),
        ):
            results = outputs | differentiate(outputs, arguments, case.upstream(outputs, device))
    compare(CUTEDSL, results, expect(case, device))


@pytest.mark.gpu
@pytest.mark.optional
@pytest.mark.parametrize("index", range(RIVALS))
@pytest.mark.parametrize("case", LAYOUTS, ids=str)
def test_each_tile_that_tuning_may_choose(case, index, hopper):
    """With several tiles for each block."""
    case = dataclasses.replace(
        case, shape=(4099, max(case.shape[-1], 1000)), options={**case.options, "routing": "skewed"}
    )
    keys = [plan.key for plan in gemms(case)]
    rivals = {key: KERNELS[key.kernel].candidates(key, Arch(9, 0))[2:] for key in keys}
    assert max(map(len, rivals.values())) == RIVALS
    with tuning.trying({key: tiles[index % len(tiles)] for key, tiles in rivals.items()}):
        check_accuracy(case, CUTEDSL, hopper)


@pytest.mark.gpu
@pytest.mark.optional
@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_graph_in_fp16_replays_with_any_routing_and_repeats_bitwise(routing, hopper):
    case = dataclasses.replace(PLAIN, shape=(4099, 264), dtype=torch.float16, options={"routing": routing})
    arguments, graph = dataclasses.replace(case, options={}).arguments(hopper), torch.cuda.CUDAGraph()
    expected = run(case, CUTEDSL, hopper)
    upstream = case.upstream({"y": expected["y"]}, hopper)
    with torch.cuda.graph(graph):
        outputs = {"y": MOE_MLP.function(**arguments)}
        results = outputs | differentiate(outputs, arguments, upstream)
    for name, tensor in tensors_in(case.arguments(hopper)).items():
        arguments[name].detach().copy_(tensor.detach())
    for _ in range(100):
        graph.replay()
        assert_same_results(results, expected)
