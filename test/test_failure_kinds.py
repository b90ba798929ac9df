"""The ways in which kernel libraries fail their users, tried on every op and backend.

Layouts, tails, rounding and partial gradients are cells of the table. test_invariance.py, test_compile.py,
ops/test_cache.py and cutedsl/test_gpu_context.py hold the other kinds.
"""

import dataclasses
import inspect
import itertools
import re
import threading

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import cutekernels as ck
from cutekernels.testing.accuracy import assert_same_bits, assert_same_results
from cutekernels.testing.parity import declared_path, differentiate, named_outputs, run, tensors_in, trainable
from cutekernels.testing.table import LOSSES, MOE_MLP, OPS
from cutekernels.testing.table.common import DTYPES
from cutekernels.testing.table.loss_ops import CROSS_ENTROPY, FUSED_LINEAR_CROSS_ENTROPY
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
    case = dataclasses.replace(case, dtype=torch.float32)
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
    phases = [call.phase for call in calls if not call.is_product]
    has_several = case.op.is_fused_linear or case.op == MOE_MLP
    forward, backward = map(phases.count, ("forward", "backward")) if has_several else (2, 1)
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
