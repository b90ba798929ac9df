"""The epilogue form: when it is chosen, what it runs and what it promises.

With no GPU, the real plans are made and each kernel's reference computes.
"""

import collections

import pytest
import torch

import cutekernels as ck
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import tuning
from cutekernels.engines.cute.gemm.plan import GemmPlan
from cutekernels.engines.cute.gemm.tile import Tile
from cutekernels.engines.cute.kernel import KERNELS
from cutekernels.testing.accuracy import assert_same_bits, assert_same_results
from cutekernels.testing.builds import explained, launches
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.parity import check_accuracy, differentiate, named_outputs, run
from cutekernels.testing.table.loss_ops import FUSED_LINEAR_CROSS_ENTROPY as LOSS
from cutekernels.testing.table.loss_ops import FUSED_LINEAR_LOGPROB as LOGPROB
from cutekernels.testing.table.projections import GATED_MLP, without_adapters

pytestmark = pytest.mark.compiler

HOPPER, CUTEDSL = Arch(9, 0), "nvidia-cutedsl"
BARE, ALL_OUTPUTS = without_adapters(GATED_MLP), ("entropy", "is_top1", "mean_logits", "log_sum_sq_probs")


def tasks(calls):
    return collections.Counter(f"{call.phase} {call.op.partition('.')[2]}" for call in calls)


@pytest.mark.parametrize(
    ("case", "arch", "why"),
    [
        (LOSS.case(4, 264), "sm_100", "Blackwell's main loop is off"),
        (GATED_MLP.case(4, 264), "sm_120", "the GEMM has no main loop for sm_120"),
        (LOSS.case(4, 264, dtype=torch.float32), "sm_90", "16-bit operands, not float32"),
        (LOSS.case(4, 264, dtype=torch.float16), "sm_90", "float16 would take one matmul more"),
        (LOSS.case(4, 264, hidden=36), "sm_90", "the rows of x do not lie at multiples of 16 bytes"),
        (LOSS.case(4, 264, options={"label_smoothing": 0.1}), "sm_90", "label smoothing does not fold"),
        (LOSS.case(4, 2**20), "sm_90", "more than 524288 classes"),
        (Case(GATED_MLP, (1, 100), NATIVE), "sm_90", "the rows of gate do not lie"),
    ],
    ids=str,
)
def test_the_library_form_says_why_and_is_no_fallback(case, arch, why):
    calls = explained(case, arch)
    assert {(call.form, call.fallbacks) for call in calls} == {("library", ())}
    assert why in str(next(call for call in calls if call.is_product).plan)


def test_an_mlp_has_no_pass_of_its_own_and_an_adapter_is_a_step_along_k():
    bare, adapted = (explained(GATED_MLP.case(4, 264, dtypes=dtypes), "sm_90") for dtypes in (BARE, {}))
    forward = {"forward swiglu": 1, "forward down": 1}
    assert tasks(bare) == forward | {
        "backward swiglu": 1,
        "backward input_grad": 2,
        "backward weight_grad": 3,
    }
    gemms = [call.plan for call in adapted if isinstance(call.plan, GemmPlan)]
    assert [[term.depth for term in plan.terms] for plan in gemms] == [[64, 32], [64, 16]]
    thin = [call.plan.key.kernel for call in adapted if call.op.endswith("adapter")]
    assert thin == ["lora.reduce", "lora.reduce", "lora.expand"]  # The last is down's.


def test_dropout_before_the_down_projection_leaves_the_backward_pass_to_the_library(device):
    x, gate_up, down, a, b = (
        torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
        for shape in ((9, 32), (128, 32), (32, 64), (8, 64), (32, 8))
    )
    with ck.testing.expect_native(form="epilogue"):
        y = ck.gated_mlp(x, gate_up, down, down_adapter=ck.Adapter(a, b, 1.0, 0.5))
    with ck.testing.expect_native(form="library"):
        y.sum().backward()


def test_an_adapter_of_zeros_gives_the_bits_of_none(device):
    arguments = GATED_MLP.case(70, 264).arguments(device)
    adapters = {name: t for name, t in arguments.items() if name.endswith(("_a", "_b"))}
    with ck.testing.expect_native(form="epilogue"):
        zeros = GATED_MLP.function(**arguments | {n: t * n.endswith("_a") for n, t in adapters.items()})
        assert_same_bits("y", zeros, GATED_MLP.function(**arguments | dict.fromkeys(adapters)))


@pytest.mark.parametrize(
    ("changes", "whole", "products"),
    [
        ({}, 4, {"forward input_grad": 2, "forward weight_grad": 4}),
        ({"frozen": ("weight",)}, 4, {"forward input_grad": 2}),
        ({"frozen": ("input", "weight")}, 1, {}),
        ({"options": {"reduction": "none"}}, 1, {"backward input_grad": 2, "backward weight_grad": 2}),
        (
            {"options": {"reduction": "none", "chunk_size": 4096}},
            2,
            {"backward input_grad": 1, "backward weight_grad": 1},
        ),
    ],
    ids=str,
)
def test_a_loss_reads_its_logits_in_products_alone(changes, whole, products):
    """Where `e` is stored, half of the GEMMs over the whole vocabulary are for strays, and skip the rest."""
    calls = explained(LOSS.case(2048, 32768, dtypes={"bias": None}, **changes), "sm_90")
    assert tasks(call for call in calls if call.is_product) == products
    assert sum(call.op.endswith("measure") and call.shapes[1][0] == 32768 for call in calls) == whole
    rows = [call for call in calls if not call.is_product and not isinstance(call.plan, GemmPlan)]
    assert max(call.shapes[0][1] for call in rows) < 200
    stores = any(call.plan.traits.stores for call in calls if call.op.endswith("measure"))
    assert stores == (whole > 1)


def test_any_token_count_and_any_size_take_the_same_gemm():
    def gemms(case):
        return {repr(plan) for plan, *_ in launches(case, "sm_90") if isinstance(plan, GemmPlan)}

    for op in (GATED_MLP, LOSS):
        assert gemms(op.case(1, 264)) == gemms(op.case(1500, 8192, hidden=896)) != set()


@pytest.mark.parametrize(
    "case",
    [
        LOSS.case(150, 1271, ignored=0.3, options={"return_metrics": True, "softcap": 3.0}),
        LOSS.case(150, 1271, dtypes={"bias": None}, options={"return_metrics": True}),
        LOGPROB.case(
            150, 3, dtypes={"bias": None}, options={"return_entropy": False, "outputs": ALL_OUTPUTS}
        ),
        LOGPROB.case(150, 1271, dtype=torch.float16, options={"batch_invariant": True}),
        LOGPROB.case(
            150, 1271, dtype=torch.float16, options={"batch_invariant": True}, frozen=("weight", "bias")
        ),
    ],
    ids=str,
)
def test_what_only_this_form_gives(case, device):
    """Rounded logits would tie for the largest."""
    check_accuracy(case, CUTEDSL, device)


def test_the_prediction_is_the_first_of_equal_logits(device):
    x, weight = (torch.randn(rows, 32, device=device).bfloat16() for rows in (4, 1000))
    x[:, 0], weight[[333, 334, 341, 900]] = 1.0, 64 * torch.eye(32, device=device)[0].bfloat16()
    with ck.testing.expect_native(form="epilogue"):
        target = torch.tensor([0, 333, 334, 900], device=device)
        _, metrics = ck.fused_linear_cross_entropy(x, weight, target, return_metrics=True)
    assert metrics.prediction.tolist() == [333] * 4


def test_a_target_ahead_by_60_keeps_its_loss_and_gradients(device):
    """PyTorch's formula gives zero even in float64."""
    x, weight = (torch.randn(rows, 32, device=device).div(4).bfloat16() for rows in (64, 1271))
    x[:, 0], weight[:, 0], weight[-1, 0] = 1.0, 0.0, 60.0
    given, exact = (
        [t.to(dtype).detach().requires_grad_() for t in (x, weight)] for dtype in (x.dtype, torch.float64)
    )
    with ck.testing.expect_native(form="epilogue"):
        loss = ck.fused_linear_cross_entropy(*given, torch.full((64,), 1270, device=device))
    logits = exact[0] @ exact[1].T
    truth = (logits[:, :-1] - logits[:, -1:]).exp().sum(-1).log1p().mean()
    torch.testing.assert_close(loss.double(), truth, rtol=1e-4, atol=0)
    for found, wanted in zip(
        torch.autograd.grad(loss, given), torch.autograd.grad(truth, exact), strict=True
    ):
        assert ((found - wanted).abs() <= 2**-6 * wanted.abs().amax(-1, keepdim=True)).all()


def test_classes_that_the_bias_masks(device):
    case, results = LOGPROB.case(20, 1271), []
    for mask in (-1e4, -torch.inf):
        arguments = case.arguments(device)
        arguments["bias"].detach()[:300] = mask
        arguments["target"].clamp_(min=300)
        with ck.testing.expect_native(form="epilogue"):
            logprob, entropy = LOGPROB.function(**arguments)
            results.append(
                (logprob, entropy, differentiate({"y": logprob}, arguments, {"y": entropy.detach()}))
            )
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_stray_row_leaves_the_other_rows_bits(device):
    case = LOSS.case(300, 1271, options={"reduction": "none"}, frozen=("weight", "bias"))
    results = []
    for height in (0.0, 500.0):
        arguments = case.arguments(device)
        x, weight = arguments["input"].detach(), arguments["weight"].detach()
        x[..., 0], weight[:, 0] = 0.0, 0.0
        x[140, 1, 0], weight[-1, 0] = height, 1.0
        with ck.testing.expect_native(form="epilogue"):
            loss = LOSS.function(**arguments)
            results.append((loss, *torch.autograd.grad(loss.sum(), arguments["input"])))
    for calm, strayed in zip(*results, strict=True):
        assert strayed.isfinite().all()
        assert not torch.equal(strayed[140, 1], calm[140, 1])
        assert_same_bits("the others", strayed[:, 0], calm[:, 0])


@pytest.mark.gpu
@pytest.mark.optional
@pytest.mark.parametrize(("dtype", "softcap"), [(torch.bfloat16, None), (torch.float16, 30.0)], ids=str)
def test_a_log_probability_has_the_same_bits_in_any_batch(dtype, softcap, hopper):
    case = Case(LOGPROB, (1500, 32003), NATIVE, dtype, hidden=520, spread=4.0, dtypes={"bias": None})
    given = case.arguments(hopper) | {"return_entropy": False, "softcap": softcap, "batch_invariant": True}
    shuffled = torch.randperm(1500, generator=torch.Generator().manual_seed(0)).tolist()

    def logprob(rows, outputs=(), **changes):
        tokens = {name: given[name][rows] for name in ("input", "target")}
        with ck.testing.expect_native(form="epilogue"):
            return ck.fused_linear_logprob(**given | tokens | changes, outputs=outputs).logprob.detach()

    whole = logprob(slice(None))
    for rows in ([1499], shuffled, shuffled[:129]):
        for changes in (
            {},
            {"chunk_size": 100},
            {"weight": given["weight"].detach()},
            {"outputs": ALL_OUTPUTS},
        ):
            assert_same_bits(str(list(changes)), logprob(rows, **changes), whole[rows])
        with torch.no_grad():
            assert_same_bits("no_grad", logprob(rows), whole[rows])


@pytest.mark.parametrize(
    ("backend", "arch", "changes", "why"),
    [
        ("torch", "sm_90", {}, "that needs nvidia-cutedsl"),
        ("nvidia-triton", "sm_90", {}, "that needs nvidia-cutedsl"),
        ("auto", "sm_80", {}, "that needs nvidia-cutedsl"),
        ("auto", "sm_100", {}, "Blackwell's main loop is off"),
        ("auto", "sm_90", {"dtype": torch.float32}, "the GEMM takes 16-bit operands"),
        ("auto", "sm_90", {"hidden": 36}, "the rows of x"),
    ],
    ids=str,
)
def test_batch_invariant_raises_where_it_cannot_be_had(backend, arch, changes, why, pretend_gpu):
    pretend_gpu(arch)
    arguments = LOGPROB.case(3, 264, **changes).arguments("cpu")
    message = f"^batch_invariant=True takes the epilogue form, but {why}"
    with ck.use_backend(backend), ck.trace() as calls, pytest.raises(ValueError, match=message):
        ck.fused_linear_logprob(**arguments, batch_invariant=True)
    assert not calls


def test_tuning_may_choose_the_library_form_unless_the_call_insists(device):
    case = LOGPROB.case(3, 264)
    [[plan], *_] = launches(case, "sm_90")
    with tuning.trying({plan.key: Tile(library=True)}):
        with ck.testing.expect_native(form="library") as calls:
            check_accuracy(case, CUTEDSL, device)
        assert calls[0].tuned
        assert "tune found it faster" in str(calls[0].plan)
        with ck.testing.expect_native(form="epilogue"):
            named_outputs(case, LOGPROB.function(**case.arguments(device), batch_invariant=True))


@pytest.mark.gpu
@pytest.mark.optional
@pytest.mark.parametrize("index", range(2, 11))
def test_each_tile_that_tuning_may_choose_gives_the_same_bits(index, hopper):
    """With several tiles for each block."""
    case = Case(GATED_MLP, (4099, 2888), NATIVE, hidden=200, dtypes=BARE)
    expected, keys = run(case, CUTEDSL, hopper), [plan.key for [plan] in launches(case, "sm_90")]
    with tuning.trying({key: KERNELS[key.kernel].candidates(key, HOPPER)[index] for key in keys}):
        assert_same_results(run(case, CUTEDSL, hopper), expected)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"m": 96}, "m must be"),
        ({"n": 200}, "n must be a multiple of 64"),
        ({"n": 256}, "256 accumulators"),
        ({"piece": 8}, "piece must be"),
        ({"cluster": 4}, "cluster must be"),
        ({"panel": 0}, "from 1 to"),
        ({"ahead": 64}, "no room for 3 stages"),
    ],
    ids=str,
)
def test_an_illegal_tile_is_named(changes, problem):
    [_, [plan]] = launches(GATED_MLP.case(4, 264, dtypes=BARE), "sm_90")
    with pytest.raises(ValueError, match=problem):
        tuning.legal_tile(KERNELS[plan.key.kernel], plan.key, HOPPER, vars(Tile()) | changes)
