"""The fused linear losses' schedules, read from their records."""

import collections

import pytest
import torch

import cutekernels as ck
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.signature import Signature
from cutekernels.engines import blas
from cutekernels.ops.linear_loss.head import Head, Layer
from cutekernels.testing.accuracy import assert_same_results
from cutekernels.testing.parity import check_accuracy, differentiate, named_outputs, run
from cutekernels.testing.table.loss_ops import (
    FUSED_LINEAR,
    FUSED_LINEAR_CROSS_ENTROPY,
    FUSED_LINEAR_JSD,
    FUSED_LINEAR_LOGPROB,
)

TOKENS, HIDDEN, CLASSES = 5000, 16, 20001

every_op = pytest.mark.parametrize("op", FUSED_LINEAR, ids=lambda op: op.name)


def explained(op, **changes):
    case = op.case(TOKENS // 2, CLASSES, hidden=HIDDEN, **changes)
    return ck.explain(op.function, arch="sm_100", **case.arguments("meta"))


def products(calls):
    """How many times each task goes through tokens × hidden × classes, in each phase."""
    work = collections.Counter()
    for call in calls:
        if call.is_product:
            (m, k), (_, n) = call.shapes
            work[f"{call.phase} {call.op.partition('.')[2]}"] += m * k * n
    assert not any(amount % (TOKENS * HIDDEN * CLASSES) for amount in work.values())
    return {task: amount // (TOKENS * HIDDEN * CLASSES) for task, amount in work.items()}


@pytest.mark.parametrize(
    ("changes", "forward", "backward"),
    [
        ({}, "input_grad weight_grad", ""),
        ({"frozen": ("weight", "bias")}, "input_grad", ""),
        ({"frozen": ("input",)}, "weight_grad", ""),
        ({"frozen": ("input", "weight", "bias")}, "", ""),
        ({"options": {"chunk_size": 512}}, "", "logits input_grad weight_grad"),
        ({"options": {"chunk_size": 512}, "dtype": torch.float32}, "input_grad weight_grad", ""),
        ({"options": {"chunk_size": 512}, "frozen": ("weight",)}, "input_grad", ""),
        ({"options": {"reduction": "none"}}, "", "logits input_grad weight_grad"),
        ({"options": {"reduction": "none"}, "frozen": ("weight",)}, "", "logits input_grad"),
        ({"options": {"reduction": "none"}, "frozen": ("weight", "bias")}, "input_grad", ""),
        ({"options": {"reduction": "none", "chunk_size": TOKENS}}, "", "input_grad weight_grad"),
    ],
    ids=str,
)
def test_only_the_needed_products_run_and_each_once(changes, forward, backward):
    tasks = [f"forward {name}" for name in f"logits {forward}".split()] + [
        f"backward {name}" for name in backward.split()
    ]
    assert products(explained(FUSED_LINEAR_CROSS_ENTROPY, **changes)) == dict.fromkeys(tasks, 1)


@pytest.mark.parametrize(
    ("tokens", "hidden", "changes", "chunks"),
    [
        (3500, 8192, {}, 1),
        (6030, 4096, {}, 1),
        (6032, 4096, {}, 2),
        (3500, 896, {}, 2),  # Two even chunks hold only 2,048 tokens.
        (3500, 8192, {"frozen": ("weight",)}, 2),
        (3500, 8192, {"dtype": torch.float16}, 2),
        (3500, 8192, {"options": {"chunk_size": 3072}}, 2),
    ],
)
def test_the_default_takes_one_chunk_where_that_needs_less_memory(tokens, hidden, changes, chunks):
    op = FUSED_LINEAR_CROSS_ENTROPY
    arguments = op.case(tokens // 2, 32000, hidden=hidden, **changes).arguments("meta")
    calls = ck.explain(op.function, arch="sm_100", **arguments)
    assert sum(call.op.endswith(".logits") for call in calls) == chunks


@pytest.mark.parametrize(
    ("tokens", "chunks"),
    [
        (8192, [3072, 3072, 2048]),
        (16384, [3072] * 5 + [1024]),
        (6200, [2560, 2560, 1080]),
        (12346, [2560] * 4 + [2106]),
        (9218, [2560] * 3 + [1538]),
    ],
)
def test_the_last_chunk_is_not_short(tokens, chunks):
    op = FUSED_LINEAR_CROSS_ENTROPY
    calls = ck.explain(op.function, arch="sm_100", **op.case(tokens // 2, 32000, hidden=64).arguments("meta"))
    assert [call.shapes[0][0] for call in calls if call.op.endswith(".logits")] == chunks


def test_the_students_entropy_takes_no_matmul():
    calls = explained(FUSED_LINEAR_JSD, options={"return_entropy": True})
    assert products(calls) == products(explained(FUSED_LINEAR_JSD))
    assert sum(call.shapes[0][0] for call in calls if call.op.endswith(".entropy")) == TOKENS


def test_a_teachers_matmul_has_the_dtype_of_its_own_input():
    calls = explained(FUSED_LINEAR_JSD, dtypes={"teacher_input": torch.float32})
    dtypes = {(call.op.partition(".")[2], call.dtypes[1]) for call in calls if call.op.endswith("logits")}
    assert dtypes == {("logits", torch.bfloat16), ("teacher_logits", torch.float32)}


@every_op
def test_no_grad_runs_only_the_logits(op):
    with torch.no_grad():
        assert set(products(explained(op))) <= {"forward logits", "forward teacher_logits"}


@every_op
@pytest.mark.compiler
@pytest.mark.parametrize("chunk_size", [None, 1024, 300])
def test_tasks_are_recorded_apart_and_hold_one_chunk(op, chunk_size, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    calls = explained(op, options={"chunk_size": chunk_size})
    for call in calls:
        name, _, task = call.op.partition(".")
        assert name == op.name
        assert call.backend == ("nvidia-cutedsl" if task in ("loss", "scale") else "cublas")
        assert not call.fallbacks
        if task == "loss":
            assert call.shapes[0][0] * call.shapes[0][1] <= (chunk_size or 4096) * CLASSES
        if task == "logits":  # cuBLAS is slow at an odd size, so only the last few classes may have one.
            assert call.shapes[1][1] % 8 == 0 or call.shapes[1][1] <= 1024
    assert "matrix product" in str(calls)


@every_op
def test_products_are_no_fallback_and_the_expectations_ignore_them(op, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    case = op.case(3, 264)
    with ck.testing.expect_fallback("device", to="torch") as calls:
        op.function(**case.arguments("cpu"))
    assert {(call.backend, call.fallbacks) for call in calls if call.is_product} == {("torch", ())}
    assert ck.summary()[f"{op.name}.logits", "forward", "torch", None] == 1
    assert "matrix product" in str(ck.summary())


@every_op
def test_a_strict_refusal_comes_before_any_product(op):
    with ck.use_backend("nvidia-cutedsl", strict=True), ck.trace() as calls, pytest.raises(ck.FallbackError):
        op.function(**op.case(3, 264).arguments("cpu"))
    assert not calls


@every_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_the_products_take_its_dtype_and_gradients_keep_theirs(op, dtype, target):
    case = op.case(3, 264, dtype=torch.float32)
    expected = run(case, *target)
    with torch.autocast(target.device, dtype), ck.trace() as calls:
        results = run(case, *target)
    assert {call.dtypes for call in calls if call.is_product} == {(dtype, dtype)}
    for name, result in results.items():
        torch.testing.assert_close(
            result, expected[name], rtol=0, atol=0.03 * expected[name].abs().max().item()
        )


@pytest.mark.native_speed
@pytest.mark.parametrize("batch", [3, 520])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@every_op
def test_each_backward_pass_gets_its_own_upstream_gradient(op, dtype, batch, target):
    case, name = op.case(batch, 264, dtype=dtype, options={"chunk_size": 1024}), op.outputs[0]

    def gradients(*upstreams):
        arguments = case.arguments(target.device)
        outputs = named_outputs(case, op.function(**arguments))
        for left, value in reversed(list(enumerate(reversed(upstreams)))):
            found = differentiate(
                outputs, arguments, {name: torch.full_like(outputs[name], value)}, retain_graph=left > 0
            )
        return found

    for last in (1.0, 3.0):
        assert_same_results(gradients(0.7, last), gradients(last))


def test_a_first_upstream_gradient_of_one_does_not_stand_for_all(target):
    """Under a frozen head, an fp32 input's gradient is scaled in place by each token's."""
    case = FUSED_LINEAR_CROSS_ENTROPY.case(3, 264, dtype=torch.float32, frozen=("weight", "bias"))
    upstream, found = torch.arange(1.0, 7.0, device=target.device).view(3, 2), []
    for factors in (upstream, torch.ones_like(upstream)):
        arguments = case.arguments(target.device)
        found += torch.autograd.grad(
            case.op.function(**arguments, reduction="none"), arguments["input"], factors
        )
    assert torch.equal(found[0], found[1] * upstream[..., None])


def test_skip_ignored_leaves_tokens_out_of_the_products(target):
    case = FUSED_LINEAR_LOGPROB.case(8, 264, ignored=0.5, options={"skip_ignored": True})
    with ck.trace() as calls:
        check_accuracy(case, *target)
    live = int((case.arguments(target.device)["target"] != -100).sum())
    assert {call.shapes[0][0] for call in calls if call.op.endswith((".logits", ".measure"))} == {live}


@pytest.mark.parametrize("chunk_size", [None, 1024, 300])
@pytest.mark.parametrize(
    ("op", "options"),
    [
        (FUSED_LINEAR_CROSS_ENTROPY, {}),
        (FUSED_LINEAR_CROSS_ENTROPY, {"reduction": "none"}),
        (FUSED_LINEAR_LOGPROB, {}),
    ],
    ids=str,
)
def test_16_bit_logits_are_formed_again_only_by_the_same_products(op, options, chunk_size):
    calls = explained(op, options=options | {"chunk_size": chunk_size})
    forward, backward = (
        [call.shapes for call in calls if call.op.endswith(".logits") and call.phase == phase]
        for phase in ("forward", "backward")
    )
    assert backward in ([], forward)


@pytest.mark.parametrize(
    ("classes", "widths"), [(128256, [32256] * 3 + [31488]), (151936, [30464] * 4 + [30080])]
)
def test_slices_are_as_even_as_whole_tiles_allow(classes, widths):
    x, weight = (torch.empty(rows, 64, dtype=torch.bfloat16, device="meta") for rows in (8192, classes))
    head = Head(Layer(x, weight), None, torch.bfloat16)
    assert [logits.shape[1] for _, logits in head.slices(head.slice_width(4096))] == widths


def test_a_slice_of_classes_that_the_bias_masks(target):
    case = FUSED_LINEAR_LOGPROB.case(20, 1271, dtype=torch.float32)
    results = []
    for chunk_size in (None, 4):
        arguments = case.arguments(target.device) | {"chunk_size": chunk_size}
        arguments["bias"].detach()[:300] = -torch.inf
        arguments["target"].clamp_(min=300)
        outputs = named_outputs(case, case.op.function(**arguments))
        results.append(outputs | differentiate(outputs, arguments, case.upstream(outputs, target.device)))
    torch.testing.assert_close(results[1], results[0])


@pytest.mark.parametrize("arch", [Arch(7, 0), Arch(7, 5), None], ids=["V100", "T4", "AMD"])
def test_cards_without_an_fp32_product_of_bf16_are_not_asked_for_one(arch, monkeypatch):
    """The CPU refuses `out_dtype` as they do."""
    monkeypatch.setattr(blas, "arch_of", lambda device: arch)
    factor, out = torch.ones(8, 8, dtype=torch.bfloat16), torch.empty(8, 8)
    signature = Signature(blas.Multiply(a=factor, b=factor, out=out), None, torch.device("cuda"))
    blas.multiplier(signature)(factor, factor, None, out)
    assert (out == 8).all()


def test_outputs_are_read_by_attribute_alone():
    arguments = FUSED_LINEAR_LOGPROB.case(3, 264).arguments("cpu") | {"return_entropy": False}
    found = ck.fused_linear_logprob(**arguments, outputs=["is_top1", "mean_logits"])
    assert torch.equal(found.logprob, ck.fused_linear_logprob(**arguments))
    assert (found.entropy, found.log_sum_sq_probs, found.mean_logits.requires_grad) == (None, None, False)
    with pytest.raises(TypeError):
        tuple(found)
    with pytest.raises(ValueError, match=r"^outputs must .*'entropy'.*got 'top1'"):
        ck.fused_linear_logprob(**arguments, outputs=("top1",))
    calls = ck.explain(ck.fused_linear_logprob, **arguments, outputs=())
    assert {call.phase for call in calls} == {"forward", "backward"}
