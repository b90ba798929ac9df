"""What the table's cases leave out for the gated norm, and for the two gates that are not public."""

import math

import pytest
import torch

import cutekernels as ck
from cutekernels.ops.delta_gates import delta_gates
from cutekernels.testing.accuracy import assert_same_bits, assert_same_results
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.parity import both_passes, differentiate, named_outputs, run
from cutekernels.testing.table.gated import DELTA_GATES, GATED_RMS_NORM, SIGMOID_GATE

INTERNAL = [DELTA_GATES, SIGMOID_GATE]


def test_each_decay_and_its_slope_are_accurate_however_small_or_large(target):
    """The table's bound goes by a row's largest value, which would excuse anything in its smallest."""
    a = torch.cat([torch.arange(-80.0, 80.0, 0.25), torch.tensor([1e4, 1e30, math.inf, -math.inf])])
    a = a.view(-1, 4).to(target.device).requires_grad_()
    a_log = a.new_tensor([-3.0, 0.0, 1.0, 2.75])
    log_decay, _ = delta_gates(a, a.detach(), a_log, torch.zeros_like(a_log))
    [slope] = torch.autograd.grad(log_decay.sum(), a)
    x, rate = a.detach().double(), -a_log.double().exp()
    torch.testing.assert_close(log_decay.double(), rate * x.logaddexp(0 * rate), rtol=1e-6, atol=0)
    torch.testing.assert_close(slope.double(), rate * x.sigmoid(), rtol=1e-6, atol=0)


def test_nothing_is_launched_if_only_an_unused_gate_needs_gradients():
    arguments = DELTA_GATES.case(3, 16, frozen=("a", "a_log", "dt_bias")).arguments("cpu")
    log_decay, _ = delta_gates(**arguments)
    with ck.trace() as calls:
        assert torch.autograd.grad(log_decay.sum(), arguments["b"], allow_unused=True) == (None,)
    assert not calls


@pytest.mark.parametrize("backend", ["nvidia-cutedsl", "nvidia-triton"])
@pytest.mark.parametrize(
    "case",
    [
        Case(GATED_RMS_NORM, (2, 9, 4, 128), NATIVE, views={"gate": "sliced"}),
        Case(SIGMOID_GATE, (2, 9, 4, 256), NATIVE, views={"gate": "half"}),
        Case(DELTA_GATES, (2, 9, 16), NATIVE, views={"a": "half", "b": "padded"}),
    ],
    ids=str,
)
def test_a_part_of_a_projection_is_read_where_it_lies(case, backend):
    with ck.use_backend(backend, strict=True):
        calls = ck.explain(case.op.function, arch="sm_90", **case.arguments("meta"))
    assert [(call.phase, call.plan.copies) for call in calls] == [("forward", ()), ("backward", ())]


@pytest.mark.parametrize("op", INTERNAL, ids=repr)
def test_a_sample_has_the_same_bits_in_any_batch(op, target):
    case = op.case(5, 24)
    together, arguments = run(case, *target), case.arguments(target.device)
    arguments |= {name: arguments[name][3:4] for name in case.rows}
    upstream = case.upstream({name: together[name] for name in op.outputs}, target.device)
    alone = named_outputs(case, op.function(**arguments))
    alone |= differentiate(alone, arguments, {name: each[3:4] for name, each in upstream.items()})
    for name in (*op.outputs, *(f"d{name}" for name in case.rows)):
        assert_same_bits(name, alone[name], together[name][3:4])


@pytest.mark.parametrize(
    "case", [*(op.case(3, 24) for op in INTERNAL), DELTA_GATES.case(3, 24, unused=("beta",))], ids=str
)
def test_a_full_graph_gives_eager_bits(case, model_target):
    def used(**arguments):
        outputs = named_outputs(case, case.op.function(**arguments))
        return [each.detach() if name in case.unused else each for name, each in outputs.items()]

    torch.compiler.reset()
    compiled = torch.compile(used, fullgraph=True, backend="aot_eager")
    expected = run(case, *model_target)
    found = both_passes(case, case.arguments(model_target.device), compiled)
    assert_same_results({name: found[name].detach() for name in expected}, expected)


@pytest.mark.parametrize("op", INTERNAL, ids=repr)
def test_a_bad_argument_is_named(op):
    good = op.case(3, 24).arguments("cpu")
    for bad in op.bad_calls:
        with pytest.raises(bad.error, match=rf"^{bad.argument} must"):
            op.function(**good | {bad.argument: bad.value(good)})


@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_5", "Qwen3_5RMSNormGated"), ("qwen3_next", "Qwen3NextRMSNormGated")]
)
def test_the_gated_norm_is_that_of_transformers(family, name):
    module = getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), name)(128, 0.01)
    arguments = GATED_RMS_NORM.case(3, 128, dtype=torch.float32).arguments("cpu")
    module.weight.data = arguments["weight"].detach()
    expected = module(arguments["input"], arguments["gate"])
    torch.testing.assert_close(GATED_RMS_NORM.function(**arguments, eps=0.01), expected)
