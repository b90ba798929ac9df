"""The ways in which kernel libraries fail their users, tried on every op and backend.

Layouts, tails, rounding and partial gradients are cells of the table. test_invariance.py, test_compile.py,
ops/test_cache.py and cutedsl/test_gpu_context.py hold the other kinds.
"""

import dataclasses
import functools
import inspect
import itertools
import re
import threading

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import cutekernels as ck
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.task import planning
from cutekernels.testing.accuracy import assert_same_bits, assert_same_results
from cutekernels.testing.borrowed_plans import plans_for
from cutekernels.testing.parity import (
    both_passes,
    declared_path,
    differentiate,
    named_outputs,
    run,
    tensors_in,
    trainable,
)
from cutekernels.testing.table import LOSSES, MOE_MLP, OPS
from cutekernels.testing.table.common import DTYPES
from cutekernels.testing.table.loss_ops import (
    CROSS_ENTROPY,
    FUSED_LINEAR_CROSS_ENTROPY,
    FUSED_LINEAR_JSD,
    FUSED_LINEAR_LOGPROB,
)
from cutekernels.testing.views import VIEWS


@pytest.fixture
def case(request):
    return request.param.case(3, 264)


every_op = pytest.mark.parametrize("case", OPS, ids=lambda op: op.name, indirect=True)
with_gradients = pytest.mark.parametrize(
    "case", [op for op in OPS if op.differentiable], ids=lambda op: op.name, indirect=True
)


def forward(case, arguments):
    return named_outputs(case, case.op.function(**arguments))


@with_gradients
def test_backward_twice_gives_the_same_gradients(case, target):
    arguments = case.arguments(target.device)
    outputs = forward(case, arguments)
    upstream = case.upstream(outputs, target.device)
    first = differentiate(outputs, arguments, upstream, retain_graph=True)
    first = {name: gradient.clone() for name, gradient in first.items()}
    assert_same_results(differentiate(outputs, arguments, upstream), first)


@with_gradients
def test_two_losses_on_one_tensor_add_up(case, target):
    case = case if case.op.mixes_tokens else dataclasses.replace(case, dtype=torch.float32)
    once = run(case, *target)
    arguments = case.arguments(target.device)
    for _ in range(2):
        outputs = forward(case, arguments)
        torch.autograd.backward(list(outputs.values()), list(case.upstream(outputs, target.device).values()))
    for name, tensor in trainable(arguments).items():
        assert_same_bits(name, tensor.grad, 2 * once[f"d{name}"])


@with_gradients
def test_an_input_changed_before_backward_is_noticed(case, target):
    arguments = case.arguments(target.device)
    outputs = forward(case, arguments)
    with torch.no_grad():
        for tensor in (*tensors_in(arguments).values(), *outputs.values()):
            tensor.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs[case.op.outputs[0]].sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@every_op
def test_modes_without_gradients(case, target, mode):
    expected = run(case, *target)
    with mode():
        outputs = forward(case, case.arguments(target.device))
    for name, output in outputs.items():
        assert not output.requires_grad
        assert_same_bits(name, output, expected[name])


@with_gradients
def test_frozen_parameters_get_no_work(case, kernel_target, plant):
    def work(case):
        """The sums over rows that the backward kernels are given, and the products for a weight."""
        given.clear()
        with ck.trace() as calls:
            results = run(case, *kernel_target)
        sums = [name for name in given if name.endswith(("dweight", "dbias"))]
        return results.keys(), sums + [
            call for call in calls if call.op.endswith((".weight_grad", ".adapter_grad"))
        ]

    given = set()
    plant(
        kernel_target.backend,
        "backward",
        tamper=lambda t: given.update(k for k, v in vars(t).items() if v is not None),
    )
    assert bool(work(case)[1]) == bool(case.op.parameters)
    assert work(dataclasses.replace(case, frozen=case.op.parameters)) == (
        {*case.op.outputs, *(f"d{name}" for name in case.rows)},
        [],
    )


@with_gradients
def test_second_derivative_is_a_clear_error(case, target):
    expected, arguments = run(case, *target), case.arguments(target.device)
    outputs = forward(case, arguments)
    upstream = {
        name: gradient.requires_grad_() for name, gradient in case.upstream(outputs, target.device).items()
    }
    gradients = differentiate(outputs, arguments, upstream, create_graph=True)
    assert_same_results(outputs | gradients, expected)
    with pytest.raises(RuntimeError, match=f"{case.op.name} has no second derivative"):
        next(iter(gradients.values())).sum().backward()


@with_gradients
def test_forward_mode_is_an_error_and_not_a_lost_tangent(case, target):
    arguments = dataclasses.replace(case, frozen=(*case.rows, *case.op.parameters)).arguments(target.device)
    first = arguments[case.rows[0]]
    with forward_ad.dual_level():
        arguments[case.rows[0]] = forward_ad.make_dual(first, torch.ones_like(first))
        with pytest.raises(NotImplementedError, match="jvp"):
            forward(case, arguments)


# Channels-last is left out: group_norm has other kernels for it, which add in another order.
@pytest.mark.parametrize("view", [view for view in VIEWS if view != "channels-last"])
@every_op
def test_any_layout_gives_the_bits_of_the_contiguous_one(case, target, view):
    views = dict.fromkeys([*case.rows, *(f"d{name}" for name in case.op.outputs)], view)
    assert_same_results(run(dataclasses.replace(case, views=views), *target), run(case, *target))


@pytest.mark.parametrize("op", [op for op in OPS if op.unreduced is not None], ids=lambda op: op.name)
def test_a_nan_stays_in_its_sample(op, target):
    case = op.case(3, 264, options=op.unreduced)
    expected, arguments = run(case, *target), case.arguments(target.device)
    arguments[case.rows[0]].detach()[1, ..., -1] = torch.nan
    outputs = forward(case, arguments)
    assert outputs[case.op.outputs[0]][1].isnan().any()
    for name, output in outputs.items():
        assert_same_bits(name, output[::2], expected[name][::2])


@every_op
def test_autocast_with_fp32_parameters(case, target):
    case = dataclasses.replace(case, dtypes=dict.fromkeys(case.op.masters, torch.float32))
    expected = run(case, *target)
    with torch.autocast(target.device, torch.bfloat16):
        assert_same_results(run(case, *target), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@with_gradients
def test_checkpointing(case, target, reentrant):
    expected, arguments = run(case, *target), case.arguments(target.device)
    inputs = trainable(arguments)

    def layer(*tensors):
        return case.op.function(**arguments | dict(zip(inputs, tensors, strict=True)))

    with declared_path(case, target.backend) as calls:
        outputs = named_outputs(case, checkpoint(layer, *inputs.values(), use_reentrant=reentrant))
        torch.autograd.backward(list(outputs.values()), list(case.upstream(outputs, target.device).values()))
    phases = [call.phase for call in calls if not (call.is_product or ".adapter" in call.op)]
    has_several = case.op.is_fused_linear or case.op == MOE_MLP
    forward, backward = map(phases.count, ("forward", "backward")) if has_several else (2, 1)
    if case.op.is_delta_rule:  # Each pass is two calls.
        forward, backward = 4, 2
    assert (
        phases
        == (["forward"] * (forward // 2 * 2 or 2) + ["backward"] * (backward or 1)) * case.op.has_kernels
    )
    assert_same_results(outputs | {f"d{name}": tensor.grad for name, tensor in inputs.items()}, expected)


@every_op
def test_a_first_call_from_a_new_thread(case, target, fresh_routes):
    arguments, found = case.arguments(target.device), {}
    thread = threading.Thread(target=lambda: found.update(forward(case, arguments)))
    thread.start()
    thread.join()
    assert_same_results(found, forward(case, arguments))


def without_lessons():
    """Each way to ask for a loss, in each dtype, with all its labels ignored or with none."""
    for op, dtype, batch in itertools.product(LOSSES, DTYPES, (3, 0)):
        keywords = inspect.signature(op.function).parameters
        choices = {
            "reduction": ("mean", "sum", "none"),
            "chunk_size": (None, 4),
            "lse_square_scale": (0.0, 0.1),
        }
        choices = {name: values for name, values in choices.items() if name in keywords}
        for values in itertools.product(*choices.values()) if op.labels and op.differentiable else ():
            yield op.case(
                batch, 264, dtype=dtype, ignored=1.0, options=dict(zip(choices, values, strict=True))
            )


@pytest.mark.native_speed
@pytest.mark.parametrize("case", list(without_lessons()), ids=str)
def test_nothing_to_learn_from_gives_zero_gradients(case, target):
    for upstream in (1.0, 65536.0, torch.inf):  # The last is that of a caller who divides by a count of 0.
        arguments = case.arguments(target.device)
        outputs = forward(case, arguments)
        gradients = {name: torch.full_like(output, upstream) for name, output in outputs.items()}
        for name, result in (outputs | differentiate(outputs, arguments, gradients)).items():
            assert not result.any(), name


@pytest.mark.parametrize(
    ("op", "name"), [(CROSS_ENTROPY, "weight"), (FUSED_LINEAR_CROSS_ENTROPY, "ce_weight")], ids=str
)
def test_a_mean_over_targets_of_no_weight_is_zero(op, name, target):
    arguments = op.case(3, 264, dtype=torch.float16).arguments(target.device)
    loss = op.function(**arguments, **{name: torch.zeros(264, device=target.device)})
    results = {"loss": loss} | differentiate({"loss": loss}, arguments, {"loss": torch.ones_like(loss)})
    assert not any(result.any() for result in results.values())


BAD_CALLS = [
    pytest.param(op, bad, id=f"{op.name}-{bad.argument}-{index}")
    for op in OPS
    for index, bad in enumerate(op.bad_calls)
]


@pytest.mark.parametrize(("op", "bad"), BAD_CALLS)
def test_bad_arguments_raise_the_same_error_before_any_launch(op, bad, target):
    case = op.case(3, 264)
    good = case.arguments(target.device)
    op.function(**good)  # The route that this leaves must not let the bad call through.
    messages = set()
    for backend in ("auto", "nvidia-cutedsl", "nvidia-triton", "torch"):
        named = pytest.raises(bad.error, match=rf"^{re.escape(bad.public_name or bad.argument)}(?!\w)")
        with ck.use_backend(backend, strict=True), ck.trace() as calls, named as raised:
            op.function(**good | {bad.argument: bad.value(good)})
        assert not calls
        messages.add(str(raised.value))
    assert len(messages) == 1
    assert_same_results(tensors_in(good), tensors_in(case.arguments(target.device)))


def fp16_and_fp64(device, call, **values):
    """The gradients of `call`'s sum in fp16, and those of the same values in fp64."""

    def gradients(dtype):
        tensors = {name: t.half().to(device, dtype).requires_grad_() for name, t in values.items()}
        found = torch.autograd.grad(call(**tensors).sum(), list(tensors.values()))
        return dict(zip(values, found, strict=True))

    found = gradients(torch.float16)
    with ck.use_backend("torch"):
        return found, gradients(torch.float64)


def assert_in_range(found, wanted):
    for name, truth in wanted.items():
        largest = truth.abs().max().item()
        assert 0 < largest < 65504, name
        torch.testing.assert_close(found[name].double(), truth, rtol=0, atol=largest * 2**-9)


def head_with_a_peak(peak, classes=264):
    """Only the first token's first logit is large."""
    x, weight = torch.eye(4, 8), torch.zeros(classes, 8)
    x[0, 0], weight[0, 0] = 128, peak / 128
    return x, weight


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none"}, {"chunk_size": 2}, {"softcap": 32768.0}, {"logit_scale": 2.0}],
    ids=str,
)
@pytest.mark.parametrize("source", ["weight", "bias", "negative bias"])
def test_a_z_loss_of_a_large_logit_has_its_fp16_gradient(source, options, target):
    (x, weight), bias = head_with_a_peak(8192 * (source == "weight")), torch.zeros(264)
    if source != "weight":
        x[0, 0], weight[:, 4] = 1, 1
        bias[:] = -16384 if source == "negative bias" else 0
        bias[0] += 8192
    labels = torch.arange(1, 5, device=target.device)

    def loss(x, weight, bias):
        return ck.fused_linear_cross_entropy(x, weight, labels, bias, lse_square_scale=0.01, **options)

    assert_in_range(*fp16_and_fp64(target.device, loss, x=x, weight=weight, bias=bias))


def test_a_z_loss_of_a_large_logit_has_its_fp16_gradient_unfused(target):
    logits, labels = torch.zeros(4, 264), torch.arange(1, 5, device=target.device)
    logits[0, 0] = 8192
    found, wanted = fp16_and_fp64(
        target.device, lambda x: ck.cross_entropy(x, labels, lse_square_scale=0.01), x=logits
    )
    assert_in_range(found, wanted)
    assert found["x"][0, 0].item() == pytest.approx((1 + 2 * 0.01 * 8192) / 4, rel=2**-10)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_reverse_divergence_from_a_large_logit_has_its_fp16_gradient(chunk_size, target):
    teacher, bias = head_with_a_peak(32768), torch.zeros(264, 8)
    bias[0, :4] = 5.5  # So the student gives that class about half.

    def loss(x, weight):
        return ck.fused_linear_jsd(x, weight, *(t.to(x) for t in teacher), None, 1.0, chunk_size=chunk_size)

    assert_in_range(*fp16_and_fp64(target.device, loss, x=torch.eye(4, 8), weight=bias))


@pytest.mark.parametrize("poison", [torch.nan, 60000.0])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_an_ignored_token_does_not_change_the_scale_of_fp16_gradients(reduction, poison, target):
    case = FUSED_LINEAR_CROSS_ENTROPY.case(
        3, 264, dtype=torch.float16, ignored=0.5, options={"lse_square_scale": 1.0, "reduction": reduction}
    )

    def results(value):
        arguments = case.arguments(target.device)
        arguments["input"].detach()[arguments["target"] == -100] = value
        return both_passes(case, arguments)

    assert_same_results(results(poison), results(0.0))


@pytest.mark.parametrize("dropout", [0.0, 1e-9])
def test_adapters_are_scaled_before_they_are_rounded(dropout, target):
    x, a = torch.full((2, 2, 16), 128.0, dtype=torch.float16, device=target.device)
    b, weight = x.new_ones(8, 2), x.new_zeros(8, 16)
    adapters = [ck.Adapter(a, b, scale, dropout) for scale in (2**-10, 2**-11)]
    assert (ck.linear(x, weight, adapter=adapters) == 2 * 16 * 128**2 * (2**-10 + 2**-11)).all()


@pytest.mark.parametrize(("interleaved", "library"), [(False, False), (False, True), (True, True)])
def test_the_experts_gradient_is_weighted_before_it_is_rounded(interleaved, library, target):
    is_hopper = target.device == "cuda" and torch.cuda.get_device_capability() == (9, 0)

    def mixture(x, gate_up):
        down, index = x.new_full((1, 8, 8), 16.0), x.new_zeros((2, 1), dtype=torch.int64)
        y = ck.moe_mlp(x, gate_up, down, index, x.new_full((2, 1), 2**-8), interleaved=interleaved)
        return y * 1024

    with plans_for(Arch(10, 0) if library and is_hopper else planning.arch):
        found = fp16_and_fp64(target.device, mixture, x=torch.ones(2, 8), gate_up=torch.ones(1, 16, 8) / 8)
    assert_in_range(*found)


def numbers_of(op):
    """For each float that the op takes, its name and a function from a value to the keywords."""
    for name, parameter in inspect.signature(op.function).parameters.items():
        if "float" in str(parameter.annotation):
            yield name, lambda value, name=name: {name: value}
        elif name == "activation" and "Gate" in str(parameter.annotation):
            for kind, field in itertools.product(("silu", "gelu_tanh"), ck.Gate._fields[1:]):
                gate = functools.partial(ck.Gate, kind)
                yield f"activation.{field}", lambda v, f=field, gate=gate: {"activation": gate(**{f: v})}


NUMBERS = [pytest.param(op, *each, id=f"{op}-{each[0]}") for op in OPS for each in numbers_of(op)]


@pytest.mark.parametrize(("op", "name", "keywords"), NUMBERS)
def test_a_number_at_the_edge_of_fp32_is_named_or_gives_the_right_result(op, name, keywords, target):
    case = op.case(3, 264, dtype=torch.float32)
    for value in (1e300, -1e300, 10**400):
        with pytest.raises(ValueError, match=f"^{name} must be finite in fp32"):
            op.function(**case.arguments(target.device) | keywords(value))
    for value in (3e38, 1e30, 1e12, 1e-30, 1e-44, 1e-300):
        given = case.arguments(target.device) | keywords(value)
        floats = {n: t for n, t in tensors_in(given).items() if t.is_floating_point()}
        wide = given | {n: t.detach().double().requires_grad_(t.requires_grad) for n, t in floats.items()}
        try:
            found = both_passes(case, given)
        except ValueError as error:
            assert f"{name} must be" in str(error)  # noqa: PT017
            continue
        with ck.use_backend("torch"):
            wanted = both_passes(case, wide)
        for result, truth in wanted.items():
            if (largest := truth.abs().max().item()) < 1e30:  # Sums on the way to a larger one may overflow.
                tolerance = {"rtol": 0, "atol": 1e-4 * largest + 1e-6}
                torch.testing.assert_close(
                    found[result].double(), truth, **tolerance, msg=f"{result} at {value}"
                )


@pytest.mark.parametrize(
    ("op", "keywords", "name"),
    [
        (FUSED_LINEAR_LOGPROB, {"logit_scale": 1e20, "temperature": 1e-20}, "logit_scale / temperature"),
        (FUSED_LINEAR_JSD, {"logit_scale": 1e-20, "temperature": 1e20}, "logit_scale / temperature"),
        (FUSED_LINEAR_CROSS_ENTROPY, {"logit_scale": 1e-20, "softcap": 1e20}, "softcap / logit_scale"),
    ],
    ids=str,
)
def test_a_quotient_of_two_numbers_must_fit_too(op, keywords, name):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        op.function(**op.case(3, 264).arguments("cpu") | keywords)


@pytest.mark.parametrize(("scale", "dropout"), [(1e300, 0.0), (1e38, 0.9)])
def test_an_adapters_scale_must_fit_in_fp32(scale, dropout):
    x = torch.ones(2, 2)
    with pytest.raises(ValueError, match=r"^adapter\.scale .*must be finite in fp32"):
        ck.linear(x, x, adapter=ck.Adapter(x, x, scale, dropout))


@pytest.mark.compiler
def test_a_cap_too_large_for_the_epilogues_arithmetic_takes_the_library_form():
    op, forms = FUSED_LINEAR_CROSS_ENTROPY, []
    for softcap in (30.0, 1e6):
        forms.append(
            ck.explain(op.function, arch="sm_90", **op.case(3, 264).arguments("meta"), softcap=softcap)
        )
    assert [calls[0].form for calls in forms] == ["epilogue", "library"]


@pytest.mark.parametrize("compiles", [False, True])
def test_a_chunk_size_beyond_any_integer_type_is_one_chunk(compiles):
    case, function = FUSED_LINEAR_CROSS_ENTROPY.case(3, 264), ck.fused_linear_cross_entropy
    called = torch.compile(function, fullgraph=True, backend="aot_eager") if compiles else function
    assert called(**case.arguments("cpu"), chunk_size=10**30) == function(**case.arguments("cpu"))
