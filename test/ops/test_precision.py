"""The projections with 8-bit factors."""

import collections
import dataclasses
import functools
import json

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cutekernels as ck
from cutekernels.core.precision import PRECISIONS
from cutekernels.dispatch import task
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.blas import scaled
from cutekernels.replay.programs import forget_programs
from cutekernels.testing import borrowed_plans
from cutekernels.testing.accuracy import assert_same_results
from cutekernels.testing.builds import explained
from cutekernels.testing.parity import both_passes, check_accuracy, differentiate, named_outputs, tensors_in
from cutekernels.testing.projection_oracles import ScaledProjection
from cutekernels.testing.table import ALL_CASES
from cutekernels.testing.table.projections import GATED_MLP, LINEAR, LINEARS, without_adapters

pytestmark = pytest.mark.filterwarnings("ignore:cutekernels does not run")


@pytest.fixture(params=PRECISIONS)
def precision(request):
    """A GPU that lacks MXFP8's product runs Blackwell's plans, and multiplies the dequantised factors."""
    on_gpu = request.node.get_closest_marker("gpu")
    lacks = on_gpu and request.param not in scaled.precisions_of(Arch(*torch.cuda.get_device_capability()))
    with borrowed_plans.plans_for(Arch(10, 0) if lacks else scaled.planning.arch):
        yield request.param


def bare(op, precision, tokens=45, width=192, **changes):
    return op.case(
        tokens, width, hidden=144, dtypes=without_adapters(op), options={"precision": precision}, **changes
    )


def tasks(calls):
    return collections.Counter(f"{call.phase} {call.op.partition('.')[2]}" for call in calls)


def error(found, truth):
    return float((found.detach().double() - truth).norm() / truth.norm())


def three_products(project, x, weight, dy):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = project(x, weight)
    return y.detach(), *torch.autograd.grad(y, (x, weight), dy)


def operands(device, tokens=300, hidden=256, width=272, outliers=False):
    generator = torch.Generator().manual_seed(0)
    drawn = [
        torch.randn(shape, generator=generator)
        for shape in ((tokens, hidden), (width, hidden), (tokens, width))
    ]
    for each in drawn if outliers else ():
        each[3::97] *= 300
        each[:, 5::61] *= 100
    return [each.to(device, torch.bfloat16) for each in drawn]


@pytest.mark.parametrize("case", [c for c in ALL_CASES if c.options.get("precision") == "fp8"], ids=str)
def test_each_case(case, precision, target):
    if target.device == "cpu" and case.shape[0] > 1000:
        case = dataclasses.replace(case, shape=(130, 144), hidden=32)
    case = dataclasses.replace(case, options={**case.options, "precision": precision})
    with ck.trace() as calls:
        check_accuracy(case, *target)
    assert {call.precision for call in calls} == {None, precision}
    real = target.device == "cuda" and not scaled.planning.arch
    assert not real or not any(call.plan.dequantised for call in calls if call.precision)


@pytest.mark.parametrize("outliers", [False, True])
def test_each_product_is_that_of_its_quantised_factors(outliers, precision, target):
    given = operands(target.device, outliers=outliers)
    found = three_products(functools.partial(ck.linear, precision=precision), *given)
    wanted = three_products(
        lambda *both: ScaledProjection.apply(*both, precision), *(t.double() for t in given)
    )
    assert max(map(error, found, wanted)) < 2**-8


@pytest.mark.gpu
@pytest.mark.optional
@pytest.mark.parametrize("outliers", [False, True])
def test_each_product_is_as_accurate_as_torchaos_row_wise_recipe(outliers, precision):
    float8 = pytest.importorskip("torchao.float8")
    x, weight, dy = operands("cuda", 4096, 2048, 3072, outliers)
    layer = torch.nn.Linear(2048, 3072, bias=False, device="cuda", dtype=torch.bfloat16)
    layer = float8.convert_to_float8_training(
        layer, config=float8.Float8LinearConfig.from_recipe_name("rowwise")
    )
    truths = three_products(torch.nn.functional.linear, x.double(), weight.double(), dy.double())
    ours = three_products(functools.partial(ck.linear, precision=precision), x, weight, dy)
    theirs = three_products(lambda x, w: torch.func.functional_call(layer, {"weight": w}, x), x, weight, dy)
    ratios = [error(a, truth) / error(b, truth) for a, b, truth in zip(ours, theirs, truths, strict=True)]
    print(f"{precision} over torchao's error: {ratios}")
    assert max(ratios) <= 1.1


@pytest.mark.parametrize("poisoned", range(3))
def test_a_nan_reaches_only_what_it_would_in_bf16(poisoned, precision, target):
    given = operands(target.device, 70, 64, 96)
    given[poisoned][40, 33] = torch.nan
    found = three_products(functools.partial(ck.linear, precision=precision), *given)
    wanted = three_products(torch.nn.functional.linear, *(each.float() for each in given))
    assert all(torch.equal(a.isnan(), b.isnan()) for a, b in zip(found, wanted, strict=True))


def test_rows_of_zeros_give_zeros(precision, target):
    x, weight, dy = operands(target.device, 70, 64, 96)
    x[3], x[:, 5], weight[7], dy[9] = 0, 0, 0, 0
    y, dx, dweight = results = three_products(
        functools.partial(ck.linear, precision=precision), x, weight, dy
    )
    assert all(each.isfinite().all() for each in results)
    assert not any(each.any() for each in (y[3], y[:, 7], dx[9], dweight[:, 5]))


def test_no_quantised_weight_outlives_a_call(precision, target):
    x, weight, _ = operands(target.device, 70, 64, 96)
    before = ck.linear(x, weight, precision=precision)
    weight.data.mul_(2)  # Autograd does not see this.
    assert torch.equal(ck.linear(x, weight, precision=precision), 2 * before)


@pytest.mark.parametrize("op", [LINEARS, GATED_MLP], ids=str)
def test_the_input_is_saved_in_8_bits_or_not_at_all(op, precision):
    def saved_bytes(case):
        arguments, saved = case.arguments("cpu"), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: None):
            op.function(**arguments)
        return sum(t.nbytes for t in saved if all(t is not arguments.get(name) for name in op.parameters))

    size = 2048 * 144
    assert saved_bytes(bare(op, None, 1024)) - saved_bytes(bare(op, precision, 1024)) > 0.85 * size
    frozen = (saved_bytes(bare(op, each, 1024, frozen=op.parameters)) for each in (precision, None))
    assert next(frozen) - next(frozen) < 0.1 * size


def test_checkpointing_and_autocast_give_the_same_bits(precision, target):
    case = bare(GATED_MLP, precision)
    arguments = case.arguments(target.device)
    expected = both_passes(case, arguments)
    recomputed = functools.partial(checkpoint, GATED_MLP.function, use_reentrant=False)
    assert_same_results(both_passes(case, arguments, recomputed), expected)
    masters = arguments | {
        name: t.detach().float().requires_grad_() for name, t in tensors_in(arguments).items()
    }
    with torch.autocast(target.device, torch.bfloat16):
        found = both_passes(case, masters)
    assert {each.dtype for name, each in found.items() if name != "y"} == {torch.float32}
    assert_same_results({name: each.bfloat16() for name, each in found.items()}, expected)


def test_one_graph_serves_every_token_count(precision):
    torch.compiler.reset()
    compiled = torch.compile(GATED_MLP.function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(101, "default"), (77, "fail_on_recompile"), (300, "fail_on_recompile")]:
        case = bare(GATED_MLP, precision, tokens)
        with torch.compiler.set_stance(stance):
            results = both_passes(case, case.arguments("cpu"), compiled)
        assert_same_results(results, both_passes(case, case.arguments("cpu")))


def test_a_cuda_graph_follows_the_weights_and_repeats_bitwise(precision, gpu_target):
    case, graph = bare(GATED_MLP, precision, 301), torch.cuda.CUDAGraph()
    arguments, others = case.arguments("cuda"), case.arguments("cuda", seed=1)
    expected = both_passes(case, others)
    upstream = case.upstream({"y": expected["y"]}, "cuda")
    with torch.cuda.graph(graph):
        outputs = named_outputs(case, GATED_MLP.function(**arguments))
        results = outputs | differentiate(outputs, arguments, upstream)
    for name, tensor in tensors_in(others).items():
        arguments[name].detach().copy_(tensor.detach())
    for _ in range(20):
        graph.replay()
        assert_same_results(results, expected)


@pytest.mark.compiler
def test_projections_share_their_casts_and_the_gate_has_no_pass_of_its_own():
    assert tasks(explained(bare(LINEARS, "mxfp8"), "sm_100")) == {
        "forward cast": 1 + 3,
        "forward output": 3,
        "backward cast": 3 + 3,
        "backward input_grad": 1,
        "backward weight_grad": 3,
    }
    calls = explained(bare(GATED_MLP, "fp8"), "sm_90")
    assert (tasks(calls)["backward measure"], tasks(calls)["backward cast"]) == (2, 2 + 3)
    assert not any(call.op.endswith("swiglu") for call in calls)
    assert [call.precision for call in calls if call.is_product] == ["fp8"] * 8
    assert {(call.form, call.fallbacks) for call in calls} == {("library", ())}
    assert {each.get("precision") for each in json.loads(calls.to_json())["calls"]} == {None, "fp8"}


@pytest.mark.filterwarnings("default")
def test_a_projection_that_does_not_fit_keeps_its_precision_and_says_so():
    x, weight, _ = operands("cpu", 70, 64, 96)
    with pytest.warns(UserWarning, match="does not run fp8: .* multiples of 16"), ck.trace() as calls:
        _, unfit = ck.linears(x, [weight, weight[:24]], precision="fp8")
    assert torch.equal(unfit, ck.linear(x, weight[:24]))
    [first, second] = (call for call in calls if call.is_product)
    assert (first.precision, second.precision, "multiples of 16" in str(second.plan)) == ("fp8", None, True)
    assert [each.op for each in ck.summary().lost] == ["fp8"]


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("wanted", "arch", "has"),
    [("mxfp8", "sm_90", "None and 'fp8'"), ("mxfp8", "sm_89", "None and 'fp8'"), ("fp8", "sm_80", "None")],
)
def test_a_card_that_lacks_the_product_says_what_it_has(wanted, arch, has):
    for case in bare(LINEAR, wanted), bare(LINEAR, wanted, width=7):
        with pytest.raises(ValueError, match=f"precision='{wanted}' needs .* {arch} has only {has}$"):
            explained(case, arch)
    with ck.use_backend("torch"):
        calls = ck.explain(LINEAR.function, arch=arch, **bare(LINEAR, wanted).arguments("meta"))
    assert {call.plan.dequantised for call in calls if call.is_product} == {True}


def test_float64_has_no_precision():
    with pytest.raises(TypeError, match="input must have dtype"):
        ck.linear(*(each.double() for each in operands("cpu")[:2]), precision="fp8")


def right_product(a, b, a_scales, b_scales, bias, *others, out, is_swizzled=True):
    """What PyTorch's product does on a card."""

    def widened(values, scales):
        if scales.dtype == torch.float32:
            return values.float() * scales.reshape(-1, 1)
        squares = scales.float().view(len(scales), -1, 32, 4, 4).permute(0, 3, 2, 1, 4)
        by_line = (squares if is_swizzled else scales.float()).reshape(128 * len(scales), -1)
        return values.float() * by_line[: len(values)].repeat_interleave(32, 1)

    out.copy_(widened(a, a_scales) @ widened(b.T, b_scales).T + (0 if bias is None else bias))


def missing_product(*args, out):
    raise RuntimeError("no kernel image")


WRONG_PRODUCTS = {
    "raises": missing_product,
    "writes nothing": lambda *args, out: None,
    "drops the bias": lambda *args, out: right_product(*args[:4], None, out=out),
    "reads other scales": lambda a, b, a_scales, b_scales, *args, out: right_product(
        a, b, a_scales.float().flip(0).to(a_scales.dtype), b_scales, *args, out=out, is_swizzled=False
    ),
}


@pytest.fixture
def card(monkeypatch, fresh_routes):
    """CPU tensors go to the products of a card with this `scaled_mm`. Returns the arguments that it gets."""
    find, given = task.Task._implementation, []

    def pretend(arch, product):
        def casts_on_torch(self, backend):
            return find(self, backend if backend == "cublas" else "torch")

        for module in (task, scaled):
            monkeypatch.setattr(module, "arch_of", lambda device: Arch.parse(arch))
        monkeypatch.setattr(task.backends, "refusal", lambda *args: None)
        monkeypatch.setattr(task.Task, "_implementation", casts_on_torch)
        monkeypatch.setattr(scaled, "_faults", {})
        monkeypatch.setattr(
            scaled, "scaled_mm", lambda *args, out: (given.append(args), product(*args, out=out))
        )
        return given

    return pretend


def dequantised_results(precision, tensors):
    with ck.use_backend("torch"):
        return three_products(functools.partial(ck.linear, precision=precision), *tensors)


def test_a_product_is_tried_once_and_leaves_the_random_state_alone(precision, card):
    given, state = card("sm_100", right_product), torch.get_rng_state()
    ck.explain(ck.linear, *operands("cpu")[:2], precision=precision, arch="sm_100")
    assert not given
    with ck.use_backend("nvidia-cutedsl", strict=True), ck.trace() as calls:
        for tokens in (32, 48):
            three_products(functools.partial(ck.linear, precision=precision), *operands("cpu", tokens))
    assert len(given) == 2 + 2 * 3
    assert {(c.backend, c.plan.dequantised) for c in calls if c.is_product} == {("cublas", False)}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("fault", WRONG_PRODUCTS)
def test_a_product_that_fails_its_trial_is_a_fallback(fault, precision, card):
    tensors, project = operands("cpu"), functools.partial(ck.linear, precision=precision)
    expected, given = dequantised_results(precision, tensors), card("sm_100", WRONG_PRODUCTS[fault])
    message = f"cublas refused .architecture.: PyTorch's {precision} matmul .* trial"
    refused = pytest.raises(ck.FallbackError, match=message)
    with ck.use_backend("nvidia-cutedsl", strict=True), ck.trace() as calls, refused:
        project(*tensors[:2])
    assert not calls
    with (
        ck.use_backend("nvidia-cutedsl"),
        ck.trace() as calls,
        pytest.warns(ck.FallbackWarning, match=message),
    ):
        assert all(map(torch.equal, three_products(project, *tensors), expected))
    paths = {(call.backend, call.reason, call.plan.dequantised) for call in calls if call.is_product}
    assert (paths, len(given)) == ({("torch", "architecture", True)}, 1)
    assert ck.summary()["linear.output", "forward", "torch", "architecture"] == 1
    assert "cublas refused" in " ".join(str(calls).split())
    assert ck.explain(project, *tensors[:2], arch="sm_100")[-1].reason == "architecture"


def test_a_trial_that_a_capture_puts_off_comes_with_the_next_call(card, monkeypatch):
    given, (x, weight, _) = card("sm_100", WRONG_PRODUCTS["drops the bias"]), operands("cpu")
    for is_capturing in (True, False):
        monkeypatch.setattr(scaled, "is_capturing", lambda device, answer=is_capturing: answer)
        with ck.trace() as calls:
            ck.linear(x, weight, precision="fp8")
        assert bool(calls[-1].fallbacks) != is_capturing
    assert [len(a) for a, *_ in given] == [len(x), scaled._TRIAL_SIZES[0]]


def test_a_compiled_first_call_has_its_trial(precision, card):
    torch.compiler.reset()
    tensors, project = operands("cpu"), functools.partial(ck.linear, precision=precision)
    expected, _ = dequantised_results(precision, tensors), card("sm_100", missing_product)
    compiled = torch.compile(project, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, three_products(compiled, *tensors), expected))


@pytest.mark.parametrize("is_default", [True, False])
def test_sm_89_has_row_wise_scales_only_on_the_default_stream(is_default, card, monkeypatch):
    tensors = operands("cpu", outliers=True)
    expected, given = dequantised_results("fp8", tensors), card("sm_89", right_product)
    monkeypatch.setattr(scaled, "_is_on_default_stream", lambda device: is_default)
    with ck.use_backend("nvidia-triton", strict=True):
        found = three_products(functools.partial(ck.linear, precision="fp8"), *tensors)
    assert [a_scales.ndim for _, _, a_scales, *_ in given] == [2, 2, 0, 0] + [2 * is_default] * 3
    assert all(map(torch.equal, found, expected))


@pytest.mark.gpu
@pytest.mark.parametrize("as_sm_89", [False, True])
@pytest.mark.parametrize("first", ["side stream", "graph", "compiled"])
def test_a_first_product_on_a_gpu(first, as_sm_89, monkeypatch, fresh_routes):
    x, weight, _ = operands("cuda", outliers=True)
    project = functools.partial(ck.linear, x, weight, x[0, :16].repeat(17), precision="fp8")
    with ck.use_backend("torch"):
        expected = project()
    project()  # Loads the casts, and starts cuBLAS.
    forget_programs()
    monkeypatch.setattr(scaled, "_faults", {})
    if as_sm_89:
        monkeypatch.setattr(scaled, "_ADA", Arch(*torch.cuda.get_device_capability()))
    torch.cuda.synchronize()
    state, graph = torch.cuda.get_rng_state(), torch.cuda.CUDAGraph()
    place = torch.cuda.graph(graph) if first == "graph" else torch.cuda.stream(torch.cuda.Stream())
    with ck.use_backend("nvidia-cutedsl", strict=True), place:
        found = (
            torch.compile(project, fullgraph=True, backend="aot_eager") if first == "compiled" else project
        )()
    assert list(scaled._faults.values()) == [""] * (first != "graph")
    if first == "graph":
        graph.replay()
    torch.cuda.synchronize()
    assert error(found, expected.double()) < 2**-7
    assert torch.equal(torch.cuda.get_rng_state(), state)
