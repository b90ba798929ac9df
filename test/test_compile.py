"""Every op under `torch.compile` and `torch.library.opcheck`."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import cutekernels as ck
from cutekernels._compat import tree_map_only
from cutekernels.core.custom_op import _SOURCE
from cutekernels.testing.accuracy import assert_same_bits, assert_same_results
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.parity import both_passes, declared_path, named_outputs, run, tensors_in
from cutekernels.testing.table import (
    FUSED_ADD_RMS_NORM,
    GROUP_NORM,
    MOE_MLP,
    OPS,
    QK_NORM,
    RMS_NORM,
    delta_rule,
)
from cutekernels.testing.table.loss_ops import CROSS_ENTROPY, FUSED_LINEAR_CROSS_ENTROPY, LOGPROB
from cutekernels.testing.table.projections import GATED_MLP, LINEARS, without_adapters

PLAIN = [op.case(3, 264) for op in OPS]
CASES = [
    *PLAIN,
    Case(RMS_NORM, (2, 5, 264), NATIVE, masked=True, views={"x": "sliced"}, options={"in_place": True}),
    GROUP_NORM.case(3, 264, views={"x": "channels-last"}),
    QK_NORM.case(3, 264, views={"q": "fused-qkv"}, frozen=("k", "k_weight")),
    Case(RMS_NORM, (0, 264), NATIVE, dtypes={"weight": None}),
    Case(FUSED_ADD_RMS_NORM, (10, 264), NATIVE, dtypes={"residual": torch.float32}, frozen=("weight",)),
    Case(FUSED_ADD_RMS_NORM, (10, 264), NATIVE, unused=("y",)),
    CROSS_ENTROPY.case(3, 264, shapes={"weight": (264,)}, options={"return_metrics": True, "in_place": True}),
    LOGPROB.case(3, 264, unused=("logprob",), ignored=0.3),
    FUSED_LINEAR_CROSS_ENTROPY.case(520, 264, options={"chunk_size": 1024}),
    FUSED_LINEAR_CROSS_ENTROPY.case(3, 264, dtype=torch.float16, options={"chunk_size": 4}),
    FUSED_LINEAR_CROSS_ENTROPY.case(3, 264, ignored=0.5, options={"skip_ignored": True, "reduction": "none"}),
    LINEARS.case(3, 264, frozen=("input", "k_weight")),
    GATED_MLP.case(3, 264, options={"joined": True}, frozen=GATED_MLP.parameters),
    GATED_MLP.case(3, 264, dtypes=without_adapters(GATED_MLP)),
    GATED_MLP.case(3, 272, dtypes=without_adapters(GATED_MLP), options={"precision": "fp8"}),
    LINEARS.case(3, 256, options={"precision": "fp8"}),
    delta_rule.packed(options=delta_rule.STATES | {"lengths": (70, 0, 5)}),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def tasks(calls):
    """Eager code scales a gradient where it lies, which takes more launches."""
    return [(call.op, call.phase) for call in calls if not call.op.endswith(".scale")]


def graph_backend(target):
    """On the CPU, Inductor would add only the time that it takes to probe the C++ compiler."""
    return "inductor" if target.device == "cuda" else "aot_eager"


@pytest.mark.parametrize("case", CASES, ids=str)
def test_full_graph_gives_eager_bits_and_records_each_call(case, target):
    with ck.trace() as eager:
        expected = run(case, *target)
    compiled = torch.compile(case.op.function, fullgraph=True, backend=graph_backend(target))
    for _ in range(2):
        with declared_path(case, target.backend) as calls:
            found = both_passes(case, case.arguments(target.device), compiled)
        # A compiled graph gives an unused result a gradient of zeros, where eager code gives none.
        assert not any(found.pop(name).any() for name in found.keys() - expected.keys() if case.unused)
        assert_same_results(found, expected)
        assert tasks(calls) == tasks(eager)
        assert {call.op for call in calls} == {call.op for call in eager}
        if not (case.op.has_matmuls or case.op.is_delta_rule):
            phases = ["forward", "backward"] if case.op.differentiable else ["forward"]
            assert tasks(calls) == [(case.op.name, phase) for phase in phases]


@pytest.mark.native_speed  # What is traced is the same on every backend.
@pytest.mark.parametrize("case", PLAIN, ids=str)
def test_one_graph_serves_every_row_count(case, target):
    compiled = torch.compile(case.op.function, fullgraph=True, dynamic=True, backend=graph_backend(target))
    for rows, stance in [(11, "default"), (4, "fail_on_recompile"), (9, "fail_on_recompile")]:
        sized = case.op.case(rows, 264)
        with torch.compiler.set_stance(stance):
            results = both_passes(sized, sized.arguments(target.device), compiled)
        assert_same_results(results, run(sized, *target))


def test_out_in_compiled_code(target):
    arguments = Case(RMS_NORM, (10, 264), NATIVE, views={"out": "padded"}).arguments(target.device)
    torch.compile(ck.rms_norm, fullgraph=True, backend=graph_backend(target))(**arguments)
    assert_same_bits("out", arguments["out"], ck.rms_norm(arguments["x"], arguments["weight"]))


def test_compiled_code_follows_set_backend_and_signals():
    compiled = torch.compile(lambda x: ck.rms_norm(x), fullgraph=True, backend="aot_eager")
    x = torch.randn(2, 8)
    with ck.use_backend("torch"), ck.testing.expect_native("torch"):
        compiled(x)
    with ck.use_backend("nvidia-cutedsl"), pytest.warns(ck.FallbackWarning) as caught:
        compiled(x)
    assert caught[0].filename == __file__
    with ck.use_backend("nvidia-cutedsl", strict=True), pytest.raises(ck.FallbackError):
        compiled(x)


class LibraryCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "cutekernels":
            self.seen.append((function, args))
        return function(*args, **kwargs or {})


@pytest.mark.native_speed
@pytest.mark.parametrize("case", [case for case in CASES if not case.masked], ids=str)
def test_opcheck(case, target):
    with LibraryCalls() as mode:
        both_passes(case, case.arguments(target.device))
    assert [args[-1] for _, args in mode.seen] == [_SOURCE] * (1 + case.op.differentiable)
    _, args = mode.seen[0]
    whole = getattr(torch.ops.cutekernels, f"{case.op.name}_with_autograd").default
    is_scaled = "precision" in case.options  # PyTorch can neither compare nor add up 8-bit tensors.
    checks = ["test_faketensor"] + ["test_schema"] * (not is_scaled)
    # The last check would compare the blanks that the experts and the delta rule save and never write.
    compares = not (is_scaled or case.op == MOE_MLP or case.op.is_delta_rule)
    others = ["test_autograd_registration"] + ["test_aot_dispatch_dynamic"] * compares
    torch.library.opcheck(whole, args, test_utils=checks + others)
    for function, args in mode.seen:
        detached = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        torch.library.opcheck(function, detached, test_utils=checks)


@pytest.mark.parametrize("case", PLAIN, ids=str)
def test_fake_tensors_give_shapes_and_record_nothing(case):
    arguments = case.arguments("cpu")
    with FakeTensorMode() as mode, ck.trace() as calls:
        fakes = {name: mode.from_tensor(tensor) for name, tensor in tensors_in(arguments).items()}
        outputs = named_outputs(case, case.op.function(**arguments | fakes))
    for name, real in named_outputs(case, case.op.function(**arguments)).items():
        assert (outputs[name].shape, outputs[name].dtype) == (real.shape, real.dtype)
    assert not calls


def test_a_repeated_library_call_is_still_seen_by_whatever_watches():
    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    x, seen = torch.randn(2, 8, requires_grad=True), []
    with LibraryCalls() as mode:
        ck.rms_norm(x)
    [(function, args)] = mode.seen
    with torch.no_grad():
        for _ in range(2):
            assert_same_bits("y", function(*args)[0], ck.rms_norm(x))
        with Functions():
            function(*args)
        with torch.profiler.profile() as profile:
            function(*args)
    assert seen == [function]
    assert "cutekernels::rms_norm" in {event.name for event in profile.events()}


@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
@pytest.mark.parametrize(
    "capture",
    [lambda f, *x: make_fx(f)(*x), lambda f, *x: torch.export.export(f, x).module()],
    ids=["make_fx", "export"],
)
def test_a_captured_graph_can_be_trained(capture):
    module, x = ck.nn.RMSNorm(8), torch.randn(2, 8, requires_grad=True)
    wanted, found = (torch.autograd.grad(each(x)[:, 0].sum(), x) for each in (module, capture(module, x)))
    assert_same_bits("dx", found[0], wanted[0])


def test_inductor_takes_absent_outputs():
    case = RMS_NORM.case(3, 264, frozen=("weight",))
    compiled = torch.compile(case.op.function, fullgraph=True, options={"cpp.vec_isa_ok": False})
    assert_same_results(both_passes(case, case.arguments("cpu"), compiled), run(case, "torch", "cpu"))


@pytest.mark.native_speed
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_skip_ignored_compiles_whole_at_any_length(dtype, reduction, target):
    def loss(x, weight, labels):
        return ck.fused_linear_cross_entropy(x, weight, labels, reduction=reduction, skip_ignored=True).sum()

    compiled = torch.compile(loss, fullgraph=True, backend=graph_backend(target))
    for tokens, every in ((5, 2), (7, 2), (4096, 1), (4096, 2)):
        sizes = (tokens, 64), (264, 64)
        tensors = [torch.randn(size, dtype=dtype, device=target.device, requires_grad=True) for size in sizes]
        labels = torch.arange(tokens, device=target.device)
        labels = (labels % 264).masked_fill(labels % every > 0, -100)
        values = [each(*tensors, labels) for each in (compiled, loss)]
        found, wanted = ([value, *torch.autograd.grad(value, tensors)] for value in values)
        for ours, eager in zip(found, wanted, strict=True):  # The graph schedules for all the tokens.
            assert (ours - eager).norm() <= 8 * torch.finfo(dtype).eps * eager.norm()
