"""What the layer ops promise beyond accuracy."""

import pytest
import torch
import torch.nn.functional as F

import cutekernels as ck
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.parity import check_accuracy, named_outputs, run, trainable
from cutekernels.testing.table import GROUP_NORM, OPS, QK_NORM, ROPE, SWIGLU


def explained(case):
    return ck.explain(case.op.function, arch="sm_100", **case.arguments("meta"))


@pytest.mark.parametrize("op", [op for op in OPS if op.differentiable], ids=lambda op: op.name)
def test_float64_gradients_match_finite_differences(op):
    arguments = op.case(2, 4, dtype=torch.float64).arguments("cpu")
    inputs = trainable(arguments)

    def function(*tensors):
        return op.function(**arguments | dict(zip(inputs, tensors, strict=True)))

    assert torch.autograd.gradcheck(function, tuple(inputs.values()))


def test_defaults_equal_pytorchs(target):
    x = 1e-3 * torch.randn(3, 8, 40, device=target.device)  # Small enough for eps to count.
    torch.testing.assert_close(ck.layer_norm(x), F.layer_norm(x, (40,)))
    torch.testing.assert_close(ck.group_norm(x, 4), F.group_norm(x, 4))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_multiplies_pairs_by_complex_phases(target, interleaved):
    q, angles = torch.randn(1, 2, 5, 16, device=target.device), torch.randn(5, 8, device=target.device)
    first, second = (slice(0, 16, 2), slice(1, 16, 2)) if interleaved else (slice(0, 8), slice(8, 16))
    table = angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 2)
    y, _ = ck.rope(q, q, table.cos(), table.sin(), interleaved=interleaved)
    expected = torch.complex(q[..., first], q[..., second]) * torch.polar(torch.ones_like(angles), angles)
    torch.testing.assert_close(torch.complex(y[..., first], y[..., second]), expected)


@pytest.mark.parametrize("view", ["token-major", "fused-qkv"])
@pytest.mark.parametrize("op", [ROPE, QK_NORM], ids=lambda op: op.name)
def test_heads_keep_their_layout(op, view, target):
    case = Case(op, (2, 8, 7, 64), NATIVE, views=dict.fromkeys(["q", "k", "dq_y", "dk_y"], view))
    results = run(case, *target)
    assert all(results[name].transpose(1, 2).is_contiguous() for name in ("q_y", "k_y", "dq", "dk"))


def test_group_norm_keeps_channels_last(target):
    results = run(Case(GROUP_NORM, (2, 8, 4, 4), NATIVE, views={"x": "channels-last"}), *target)
    assert all(results[name].is_contiguous(memory_format=torch.channels_last) for name in ("y", "dx"))


def test_group_norm_merges_groups_of_thousands_of_channels(kernel_target):
    case = Case(GROUP_NORM, (2, 4200, 3), NATIVE, torch.float32, mean=1000.0, spread=0.1)
    check_accuracy(case, *kernel_target)


@pytest.mark.compiler
@pytest.mark.parametrize(
    "case",
    [
        Case(SWIGLU, (4, 7, 1024), NATIVE, views={"a": "half", "b": "half"}),
        Case(GROUP_NORM, (2, 64, 8, 8), NATIVE, views={"x": "channels-last"}),
        *(
            Case(op, (2, 8, 7, 128), NATIVE, views={"q": "fused-qkv", "k": "token-major"})
            for op in (ROPE, QK_NORM)
        ),
    ],
    ids=str,
)
def test_the_views_that_models_pass_are_not_copied(case):
    assert "copies:" not in str([str(call.plan) for call in explained(case)])


@pytest.mark.compiler
def test_q_and_k_share_one_launch():
    assert all(
        call.plan.side_by_side and len(call.plan.plans) == 2 for call in explained(QK_NORM.case(2, 128))
    )


@pytest.mark.compiler
def test_softmax_over_another_dim_records_its_copies():
    [call] = ck.explain(ck.softmax, torch.empty(8, 16, device="meta"), dim=0, arch="sm_100")
    assert str(call.plan).endswith("copies:x copies:y")


def test_a_row_of_only_minus_infinity_is_nan_as_in_pytorch(target):
    x = torch.full((2, 40), -torch.inf, device=target.device)
    x[1, 3] = torch.finfo(x.dtype).min
    torch.testing.assert_close(ck.softmax(x), x.softmax(-1), equal_nan=True)
    torch.testing.assert_close(ck.log_softmax(x), x.log_softmax(-1), equal_nan=True)


def test_gated_activations_save_only_their_inputs(target):
    case, saved = SWIGLU.case(2, 64), []
    arguments = case.arguments(target.device)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.data_ptr()), lambda _: None
    ):
        named_outputs(case, ck.swiglu(**arguments))
    assert saved == [arguments["a"].data_ptr(), arguments["b"].data_ptr()]


@pytest.mark.parametrize("width", [5, 520, 20000])
def test_softmax_gradient_of_a_confident_row_does_not_cancel(target, width):
    x = torch.linspace(-1, 1, width, device=target.device)
    x[3] = 25.0
    dy = 3 + torch.arange(width, device=target.device).sin()
    [dx] = torch.autograd.grad(ck.softmax(x.requires_grad_()), x, dy)
    p, upstream = x.detach().double().softmax(-1), dy.double()
    assert dx[3].item() == pytest.approx(
        (p[3] * (p * (upstream[3] - upstream)).sum()).item(), rel=1e-3, abs=0
    )
