"""What the unfused losses promise beyond their cells in the table."""

import math

import pytest
import torch
import torch.nn.functional as F

import cutekernels as ck
from cutekernels.testing.accuracy import assert_same_bits
from cutekernels.testing.parity import named_outputs, run
from cutekernels.testing.table.loss_ops import CROSS_ENTROPY, JSD, KL_DIV, LOGPROB, LOSSES
from cutekernels.testing.table.losses import BETAS


@pytest.mark.parametrize("wrong", [-1, 264])
@pytest.mark.parametrize("op", [op for op in LOSSES if op.labels == "target"], ids=lambda op: op.name)
def test_a_target_out_of_range_is_named(op, wrong, target):
    arguments = op.case(3, 264).arguments(target.device)
    arguments["target"][1, 0] = wrong
    with ck.trace() as calls, pytest.raises(IndexError, match=f"^target must be from 0 to 263.*got {wrong}$"):
        op.function(**arguments, validate=target.device == "cuda")
    assert not calls


def test_a_row_index_out_of_range_is_named(target):
    arguments = LOGPROB.case(3, 264).arguments(target.device)
    with pytest.raises(ValueError, match=r"^row_indices must be from 0 to 5; got 6"):
        ck.logprob(**arguments, row_indices=torch.tensor([0, 6], device=target.device), validate=True)


@pytest.mark.parametrize("with_out", [False, True])
def test_row_indices_and_out_change_no_bit(with_out, target):
    case = LOGPROB.case(3, 1271, dtype=torch.float32)
    expected, arguments = run(case, *target), case.arguments(target.device)
    chosen = torch.tensor([[False, True], [False, False], [True, True]], device=target.device)
    arguments["logits"].detach()[~chosen] = torch.nan
    arguments["target"][~chosen] = 10**6
    out = torch.full((3, 4), 7.0, device=target.device)[:, ::2] if with_out else None
    indices = torch.tensor([5, 1, 4, 1], dtype=torch.int32, device=target.device)
    outputs = named_outputs(case, ck.logprob(**arguments, row_indices=indices, out=out))
    torch.autograd.backward(list(outputs.values()), list(case.upstream(outputs, target.device).values()))
    assert outputs["logprob"] is out or not with_out
    for name, result in (outputs | {"dlogits": arguments["logits"].grad}).items():
        assert_same_bits(name, result[chosen], expected[name][chosen])
        assert (result[~chosen] == (7 if result is out else 0)).all()


@pytest.mark.parametrize("width", [1271, 40000])
def test_asking_for_the_entropy_changes_no_log_probability(width, target):
    case = LOGPROB.case(1, width, dtype=torch.float32, options={"temperature": 0.7}, unused=("entropy",))
    expected, arguments = run(case, *target), case.arguments(target.device)
    result = ck.logprob(**arguments | {"return_entropy": False})
    result.backward(case.upstream({"logprob": result}, target.device)["logprob"])
    assert_same_bits("logprob", result, expected["logprob"])
    assert_same_bits("dlogits", arguments["logits"].grad, expected["dlogits"])


def test_a_confident_row_keeps_its_small_loss_and_gradient(target):
    logits = torch.tensor([[30.0, 0.0, 0.0]], device=target.device, requires_grad=True)
    loss = ck.cross_entropy(logits, torch.zeros(1, dtype=torch.int64, device=target.device))
    loss.backward()
    small = math.exp(-30)
    assert loss.item() == pytest.approx(2 * small, rel=1e-5, abs=0)
    assert logits.grad[0].tolist() == pytest.approx([-2 * small, small, small], rel=1e-5, abs=0)


def test_metrics_are_named_and_detached(target):
    arguments = CROSS_ENTROPY.case(3, 264).arguments(target.device)
    arguments["target"][0, 0] = -100
    loss, metrics = ck.cross_entropy(**arguments, return_metrics=True)
    assert isinstance(metrics, ck.LossMetrics)
    assert not any(value.requires_grad for value in metrics)
    assert (metrics.lse[0, 0], metrics.entropy[0, 0], metrics.prediction[0, 0]) == (0, 0, -1)
    assert_same_bits("loss", loss, ck.cross_entropy(**arguments))


def test_in_place_reuses_the_logits_only_when_no_pass_can_follow(target):
    case = CROSS_ENTROPY.case(3, 264)
    expected, arguments = run(case, *target), case.arguments(target.device)
    logits = arguments["input"] = arguments["input"].clone()
    loss, other = ck.cross_entropy(**arguments, in_place=True), logits.square().sum()
    upstream = case.upstream({"loss": loss}, target.device)["loss"]
    for retain_graph in (True, False):
        [gradient] = torch.autograd.grad(loss, logits, upstream, retain_graph=retain_graph)
        assert_same_bits("dinput", gradient, expected["dinput"])
        assert (gradient.data_ptr() == logits.data_ptr()) != retain_graph
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        other.backward()


@pytest.mark.parametrize("op", [op for op in LOSSES if not op.is_fused_linear], ids=lambda op: op.name)
def test_sliced_logits_are_not_copied(op, kernel_target):
    case = op.case(3, 1271, views=dict.fromkeys([*op.case(1, 1).rows, *op.tables], "sliced"))
    with ck.trace() as calls:
        run(case, *kernel_target)
    assert {name for call in calls for name in call.plan.copies} <= {"labels", "target"} - set(case.rows)


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum", "none"])
def test_kl_div_is_pytorchs(reduction, log_target, target):
    case = KL_DIV.case(
        3, 264, dtype=torch.float32, options={"reduction": reduction, "log_target": log_target}
    )
    arguments = case.arguments(target.device)
    torch.testing.assert_close(ck.kl_div(**arguments), F.kl_div(**arguments))


def test_kl_div_at_the_edges_of_a_probability(target):
    x = torch.tensor([-math.inf, -1.0, -1.0, -1.0, -math.inf], device=target.device)
    terms = ck.kl_div(x, x.new_tensor([0.0, 1e-42, -0.5, math.nan, 0.5]), reduction="none")
    torch.testing.assert_close(terms, x.new_tensor([0, 0, math.nan, math.nan, math.inf]), equal_nan=True)


@pytest.mark.parametrize("beta", BETAS)
def test_jsd_is_the_sum_of_its_primitive(beta, target):
    arguments = JSD.case(3, 1271, options={"beta": beta}, ignored=0.3).arguments(target.device)
    arguments["target"].requires_grad_()
    loss = ck.jsd(**arguments)
    loss.backward()
    assert arguments["target"].grad is None
    count = (arguments["shift_labels"] != -100).sum()
    for n_non_ignore in (None, count):
        losses, gradient = ck.jsd_loss_and_grad(**arguments, n_non_ignore=n_non_ignore)
        assert not losses.requires_grad
        assert_same_bits("loss", losses.sum(), loss)
        assert_same_bits("gradient", gradient, arguments["input"].grad)
    for zero in (0, 0 * count):
        assert not any(result.any() for result in ck.jsd_loss_and_grad(**arguments, n_non_ignore=zero))


@pytest.mark.parametrize("beta", BETAS)
def test_jsd_of_a_distribution_with_itself_is_zero(beta, target):
    q = torch.randn(2, 1271, device=target.device).log_softmax(-1)
    assert ck.jsd(q, q, beta=beta) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("beta", [1e-30, 1e-9, 1 - 1e-9])
def test_jsd_vanishes_where_beta_rounds_to_0_or_1(beta, dtype, target):
    """As a schedule may make it. Each model has a class that the other gives under 1e-8."""
    q, p = (
        torch.tensor([each], device=target.device).log_softmax(-1).to(dtype)
        for each in ([0, -20.0], [-20.0, 0])
    )
    loss, gradient = ck.jsd_loss_and_grad(q, p, beta=beta)
    assert loss.abs().max() < 1e-7  # Both are under 3e-8.
    assert gradient.abs().max() < 1e-7


@pytest.mark.parametrize("beta", [0.01, 0.5])
def test_jsd_of_a_confident_and_close_student_is_not_rounding_noise(beta, target):
    q, p = (torch.tensor([[-gap, -30.0]], device=target.device) for gap in (3e-6, 1e-6))
    expected = beta * (1 - beta) * (q - p)[0, 0].item() ** 2 / 2
    assert ck.jsd(q, p, beta=beta).item() == pytest.approx(expected, abs=1e-12)
