"""The gated delta rule. Lengths, ranges, heads and layouts are cells of the table."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cutekernels as ck
from cutekernels.dispatch.task import Task
from cutekernels.ops.delta_rule import joined_delta_rule
from cutekernels.testing import parity
from cutekernels.testing.accuracy import assert_same_results
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.table import GATED_DELTA_RULE, cases_of
from cutekernels.testing.table.common import DTYPES
from cutekernels.testing.table.delta_rule import NOT_BF16, ODD_SIZE, STATES, packed
from cutekernels.testing.views import VIEWS, laid_out

ON_THE_CPU = ["torch", pytest.param("nvidia-triton", marks=pytest.mark.interpreter)]


def results(arguments, upstream):
    outputs = parity.named_outputs(packed(), GATED_DELTA_RULE.function(**arguments))
    return outputs | parity.differentiate(outputs, arguments, upstream)


def drawn(case, device):
    """Its arguments, and its outputs' gradients."""
    with ck.use_backend("torch"):
        like = parity.named_outputs(case, case.op.function(**case.arguments("meta")))
    return case.arguments(device), case.upstream(like, device)


def samples_of(named, lengths, chosen, stacks=False):
    """Those samples of each packed tensor: end to end, or as the rows of a batch."""

    def taken(name, tensor):
        parts = tensor.detach().split(1) if name.endswith("state") else tensor.detach().split(lengths, 1)
        joined = torch.cat([parts[each] for each in chosen], 0 if stacks or name.endswith("state") else 1)
        return joined.requires_grad_(tensor.requires_grad)

    return named | {name: taken(name, tensor) for name, tensor in parity.tensors_in(named).items()}


@pytest.mark.gpu
@pytest.mark.parametrize("case", cases_of(GATED_DELTA_RULE), ids=str)
def test_both_gpu_backends(case):
    parity.check_parity(case)


@pytest.mark.parametrize("edges", [(), ("resets", "like-keys", "beta-2")], ids=str)
def test_the_formulas_and_the_reference_are_the_recurrence_in_float64(edges):
    case = packed(2, 8, dtype=torch.float64, options=STATES | {"edges": edges})
    case = dataclasses.replace(case, dtypes={})
    arguments = case.arguments("cpu")

    def consulted(formula):
        found = parity.consult_oracle(case, arguments, torch.float64, formula=formula)
        return {name: output.value for name, output in found.items()}

    truths = consulted(case.op.oracle)
    for found in (*map(consulted, case.op.formulas), parity.both_passes(case, arguments)):
        torch.testing.assert_close(found, truths, rtol=1e-11, atol=1e-11)


def test_by_hand(target):
    """The second token halves the state, and moves what the key recalls a quarter of the way to its value."""
    key = torch.zeros(1, 2, 1, 32, dtype=torch.bfloat16, device=target.device)
    key[..., 3] = 1
    value = key.new_tensor([8.0, 12.0]).view(1, 2, 1, 1).expand_as(key)
    decay, beta = torch.tensor([[1.0, 0.5], [1.0, 0.25]], device=target.device).view(2, 1, 2, 1)
    y, state = ck.gated_delta_rule(key, key, value, decay.log(), beta, scale=2.0, return_state=True)
    assert y[0, :, 0].tolist() == [[16] * 32, [12] * 32]
    torch.testing.assert_close(state[0, 0], 6 * key[0, 0].T.float().expand(32, 32))


@pytest.mark.native_speed
@settings(max_examples=6)
@given(data=st.data())
def test_random_samples_and_strides(target, data):
    """Each new dtype or size of head would compile for seconds on a GPU."""
    lengths = data.draw(st.lists(st.sampled_from([0, 1, 63, 64, 65]) | st.integers(0, 150), max_size=5))
    names = "query", "key", "value", "log_decay", "beta", "initial_state", "dy", "dfinal_state"
    views = {name: data.draw(st.sampled_from(list(VIEWS))) for name in names}
    parity.check_accuracy(packed(options=STATES | {"lengths": (*lengths, 20)}, views=views), *target)


@pytest.mark.parametrize("backend", ON_THE_CPU)
@settings(max_examples=4)
@given(dtype=st.sampled_from(DTYPES), sizes=st.tuples(st.integers(2, 31), st.integers(1, 80)))
def test_random_heads(backend, dtype, sizes):
    options = STATES | {"lengths": (66, 9), "value_size": sizes[1]}
    path = ODD_SIZE if dtype == torch.bfloat16 else NOT_BF16
    parity.check_accuracy(packed(1, sizes[0], path, dtype=dtype, options=options), backend, "cpu")


@pytest.mark.usefixtures("memory_of_nans")
def test_a_sample_has_the_same_bits_in_any_batch_or_packing(target):
    lengths = 65, 0, 7, 65
    arguments, upstream = drawn(packed(options=STATES | {"lengths": lengths}), target.device)
    whole = results(arguments, upstream)
    for chosen, stacks in (([3, 2, 1], False), ([3, 0], True), ([2], True)):
        own = {"lengths": () if stacks else tuple(lengths[each] for each in chosen)}
        some, gradients, expected = (
            samples_of(each, lengths, chosen, stacks) for each in (arguments, upstream, whole)
        )
        assert_same_results(results(some | own, gradients), expected)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_sample_of_nans_stays_out_of_its_neighbours(target, poison):
    lengths = 5, 30, 31
    arguments, upstream = drawn(packed(options=STATES | {"lengths": lengths}), target.device)
    expected = results(arguments, upstream)
    for name, tensor in parity.tensors_in(arguments | upstream).items():
        (tensor.detach()[1] if name.endswith("state") else tensor.detach()[:, 5:35]).fill_(poison)
    found = results(arguments, upstream)
    assert found["y"][:, 5:35].isnan().all()
    assert_same_results(samples_of(found, lengths, [0, 2]), samples_of(expected, lengths, [0, 2]))


def test_a_nan_in_a_log_decay_is_not_clamped_away(target):
    arguments = GATED_DELTA_RULE.case(1, 32).arguments(target.device)
    arguments["log_decay"].detach()[0, 3, 0] = torch.nan
    y = ck.gated_delta_rule(**arguments)
    assert y[0, 3:, 0].isnan().all()
    assert y[0, :, 1].isfinite().all()


def test_a_state_carries_on_at_a_chunks_end_with_the_same_bits(target):
    arguments = GATED_DELTA_RULE.case(1, 32).arguments(target.device)
    inputs, state, parts = parity.tensors_in(arguments), None, []
    for tokens in (slice(64), slice(64, None)):
        part = arguments | {name: tensor[:, tokens] for name, tensor in inputs.items()}
        y, state = ck.gated_delta_rule(**part, initial_state=state, return_state=True)
        parts.append(y)
    y, final = ck.gated_delta_rule(**arguments, return_state=True)
    assert_same_results({"y": torch.cat(parts, 1), "state": state}, {"y": y, "state": final})


def test_the_values_the_states_and_the_result_may_change_before_the_backward_pass(target):
    arguments, upstream = drawn(packed(options=STATES | {"lengths": (66, 5)}), target.device)
    expected = results(arguments, upstream)
    y, state = GATED_DELTA_RULE.function(**arguments)
    for each in (arguments["value"], arguments["initial_state"], y, state):
        each.detach().fill_(torch.nan)
    found = parity.differentiate({"y": y, "final_state": state}, arguments, upstream)
    assert_same_results(found, {name: each for name, each in expected.items() if name.startswith("d")})


def test_boundaries_may_be_int64_and_strided(target):
    arguments = packed(options={"lengths": (3, 9)}).arguments(target.device)
    expected = GATED_DELTA_RULE.function(**arguments)
    boundaries = laid_out(torch.tensor([0, 3, 12], device=target.device), "every-other")
    found = GATED_DELTA_RULE.function(**arguments | {"lengths": ()}, cu_seqlens=boundaries)
    assert_same_results({"y": found}, {"y": expected})


def test_each_run_gives_the_same_bits(gpu_target):
    case = packed(4, 128, options=STATES | {"lengths": (700, 1, 0, 333, 64, 2000) * 2})
    arguments, upstream = drawn(case, "cuda")
    first = results(arguments, upstream)
    for _ in range(20):
        assert_same_results(results(arguments, upstream), first)


@pytest.mark.parametrize("edges", [(), ("no-decay",)], ids=str)
def test_rounding_does_not_build_up_over_100_000_tokens(gpu_target, edges):
    """The last tokens are about as accurate as the first. The float64 reference stands for the recurrence."""
    arguments, upstream = drawn(packed(1, 128, options={"lengths": (100_000,), "edges": edges}), "cuda")
    found = results(arguments, upstream)
    wide = {name: t.detach().double().requires_grad_() for name, t in parity.trainable(arguments).items()}
    with ck.use_backend("torch"):
        truths = results(arguments | wide, {"y": upstream["y"].double()})
    for name, truth in truths.items():
        errors, sizes = (each.view(100, -1).norm(dim=1) for each in (found[name] - truth, truth))
        # A term meets fewer than 16 roundings, which are independent and each at most half of eps.
        assert (errors / sizes).max() < 16**0.5 * torch.finfo(torch.bfloat16).eps / 2, name


@pytest.mark.usefixtures("most_of_the_gpu")
def test_states_of_more_than_2_to_the_31_elements(gpu_target):
    arguments, upstream = drawn(Case(GATED_DELTA_RULE, (1, 3, 1, 128), NATIVE), "cuda")
    rows = [0] * (2**31 // (2 * 128 * 128) + 2)
    large = results(*(samples_of(each, [3], rows, stacks=True) for each in (arguments, upstream)))
    assert_same_results({name: result[-1:] for name, result in large.items()}, results(arguments, upstream))


def backend_pairs():
    for pair in itertools.permutations(("torch", "nvidia-triton")):
        yield pytest.param(*pair, "cpu", marks=pytest.mark.interpreter)
    for pair in itertools.permutations(("torch", "nvidia-triton", "nvidia-cutedsl"), 2):
        yield pytest.param(*pair, "cuda", marks=pytest.mark.gpu)


@pytest.mark.usefixtures("memory_of_nans")
@pytest.mark.parametrize(("forward", "backward", "device"), list(backend_pairs()))
def test_any_backward_pass_follows_any_forward_pass(forward, backward, device, monkeypatch, fresh_routes):
    def chain(task, request, arch):
        return (forward if task.signature.phase == "forward" else backward,)

    monkeypatch.setattr(Task, "_chain", chain)
    case = packed(options=STATES | {"lengths": (70, 0, 5)})
    with ck.trace() as calls:
        found = parity.both_passes(case, case.arguments(device))
    assert {(call.phase, call.backend) for call in calls} == {("forward", forward), ("backward", backward)}
    parity.compare(backward, {name: t.detach() for name, t in found.items()}, parity.expect(case, device))


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_joined_form_has_the_bits_of_the_public_op_and_copies_nothing(target, is_packed):
    case = packed(options={"lengths": (66, 5)}) if is_packed else GATED_DELTA_RULE.case(2, 32)
    arguments, upstream = drawn(case, target.device)
    expected, names = results(arguments, upstream), ("query", "key", "value")
    expected["dqkv"] = torch.cat([expected.pop(f"d{name}").flatten(2) for name in names], 2)
    qkv = torch.cat([arguments[name].detach().flatten(2) for name in names], 2).requires_grad_()
    joined = {"qkv": qkv, "log_decay": arguments["log_decay"], "beta": arguments["beta"]}
    boundaries = qkv.new_tensor([0, 66, 71], dtype=torch.int32) if is_packed else None
    with ck.trace() as calls:
        outputs = {"y": joined_delta_rule(**joined, key_heads=1, key_size=32, cu_seqlens=boundaries)}
        assert_same_results(outputs | parity.differentiate(outputs, joined, upstream), expected)
    assert {call.op.partition(".")[0] for call in calls} == {"gated_delta_rule"}
    assert not [call for call in calls if "copies" in str(call.plan)]


@pytest.mark.parametrize("boundaries", [[0, 500, 900], [0, -200, 12], [0, 9, 4]], ids=str)
def test_wrong_boundaries_lead_no_kernel_outside_its_tensors(kernel_target, boundaries):
    """Each counts as the nearest token. The inputs lie between NaNs."""
    case = packed(options={"lengths": (12,)}, views=dict.fromkeys(("query", "key", "value"), "sliced"))
    arguments = case.arguments(kernel_target.device) | {"lengths": ()}
    cu_seqlens = torch.tensor(boundaries, dtype=torch.int32, device=kernel_target.device)
    y, states = GATED_DELTA_RULE.function(**arguments, cu_seqlens=cu_seqlens, return_state=True)
    assert y[:, :9].isfinite().all()
    assert states.isfinite().all()
