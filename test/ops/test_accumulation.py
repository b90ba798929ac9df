"""Weights' and adapters' gradients are added to `.grad` where they are formed, unless anything could tell."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cutekernels as ck
from cutekernels.core import accumulation
from cutekernels.core import op as ops
from cutekernels.testing.accuracy import assert_same_bits
from cutekernels.testing.table.projections import GATED_MLP, LINEARS

MAY_RACE = accumulation.may_race


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(accumulation, "may_race", lambda device: device.type == "cuda" and MAY_RACE(device))


@pytest.fixture
def added(monkeypatch):
    """For each backward pass of an op, the number of gradients that it added to."""
    counts, find = [], ops.totals_of
    monkeypatch.setattr(ops, "totals_of", lambda *args: counts.append(len(found := find(*args))) or found)
    return counts


def node_of(leaf):
    return torch.autograd.graph.get_gradient_edge(leaf).node


@pytest.fixture
def layer():
    """A loss, and an adapter that has ones for gradients so far."""
    torch.manual_seed(0)
    x, weight, a, b = (torch.randn(shape).round() for shape in ((5, 8), (6, 8), (2, 8), (6, 2)))
    for each in (a, b):
        each.requires_grad_().grad = torch.ones_like(each)
    return lambda: ck.linear(x, weight, adapter=ck.Adapter(a, b, 2.0)), a, b


@pytest.mark.parametrize("samples", [0, 21])
@pytest.mark.parametrize("options", [{"rank": 16, "dropout": 0.2}, {"rank": 8}, {"rank": 3}], ids=str)
@pytest.mark.parametrize("op", [LINEARS, GATED_MLP], ids=str)
def test_two_passes_give_the_sum_of_their_gradients(op, options, samples, device, added):
    weights = tuple(name for name in op.parameters if name.endswith("weight"))
    case = op.case(
        samples, 288, options=options, frozen=weights, dtypes=dict.fromkeys(op.masters, torch.float32)
    )
    arguments = case.arguments(device)
    leaves = [arguments[name] for name in op.masters if name in arguments]

    def loss():
        outputs = checkpoint(op.function, **arguments, use_reentrant=False)
        return sum(each.square().sum() for each in (outputs if op is LINEARS else [outputs]))

    alone, earlier = torch.autograd.grad(loss(), leaves), [torch.randn_like(each) for each in leaves]
    for leaf, each in zip(leaves, earlier, strict=True):
        leaf.grad = each.clone()
    totals = [each.grad for each in leaves]
    loss().backward()
    assert added == [0, 6]
    for leaf, total, new, old in zip(leaves, totals, alone, earlier, strict=True):
        assert leaf.grad is total
        torch.testing.assert_close(total, old + new)


@pytest.mark.parametrize("tokens", [0, 21])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "count"), [("mlp", 3), ("joined", 2), ("linears", 2), ("fp8", 0)])
def test_a_weights_gradient_is_added_in_its_matmul(kind, count, dtype, tokens, device, added):
    torch.manual_seed(0)
    shapes = {"joined": [(128, 64), (64, 64)], "mlp": [(64, 64)] * 3}.get(kind, [(64, 64)] * 2)
    weights = [(torch.randn(each) / 8).to(device, dtype).requires_grad_() for each in shapes]
    x, bias = torch.randn(tokens, 64, device=device), torch.randn(64, device=device, requires_grad=True)

    def loss():
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            if kind in ("mlp", "joined"):
                first = weights[:2] if kind == "mlp" else weights[0]
                return ck.gated_mlp(x, first, weights[-1], down_bias=bias).sum()
            return sum(ck.linears(x, weights, [bias, None], precision=kind if kind == "fp8" else None)).sum()

    alone = torch.autograd.grad(loss(), [*weights, bias])
    for _ in range(2):
        loss().backward()
    assert added == [0, 0, count]
    for leaf, each in zip([*weights, bias], alone, strict=True):
        torch.testing.assert_close(leaf.grad, 2 * each)


def test_autograd_grad_and_a_choice_of_inputs_leave_other_gradients_alone(layer):
    forward, a, b = layer
    [da] = torch.autograd.grad(forward().sum(), a)
    assert (a.grad.unique().tolist(), b.grad.unique().tolist()) == ([1], [1])
    forward().sum().backward(inputs=[a])
    assert_same_bits("da", a.grad, 1 + da)
    assert b.grad.unique().tolist() == [1]


@pytest.mark.parametrize(
    "kind", ["tensor", "accumulated", "before its node", "after its node", "the op's node"]
)
def test_a_hook_sees_what_it_would(layer, kind):
    (forward, a, _), seen = layer, []
    [da], y = torch.autograd.grad(forward().sum(), a), forward()
    {
        "tensor": lambda: a.register_hook(seen.append),
        "accumulated": lambda: a.register_post_accumulate_grad_hook(lambda a: seen.append(a.grad - 1)),
        "before its node": lambda: node_of(a).register_prehook(seen.extend),
        "after its node": lambda: node_of(a).register_hook(lambda _, given: seen.extend(given)),
        "the op's node": lambda: y.grad_fn.register_hook(lambda found, _: seen.append(found[-2])),
    }[kind]()
    y.sum().backward()
    assert_same_bits("what it saw", *seen, da)
    assert_same_bits("da", a.grad, 1 + da)


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("change", ["none", "strided", "frozen"])
def test_a_gradient_that_cannot_be_added_to_is_left_to_autograd(layer, change, added):
    forward, a, b = layer
    (da, db), y = torch.autograd.grad(forward().sum(), (a, b)), forward()
    if change == "frozen":
        a.requires_grad_(False)
    else:
        a.grad = None if change == "none" else a.grad.t().contiguous().t()
    y.sum().backward()
    assert added == [0, 0]
    assert torch.equal(a.grad, {"none": da, "strided": 1 + da, "frozen": torch.ones_like(da)}[change])
    assert torch.equal(b.grad, 1 + db)


def test_the_cpu_leaves_the_sum_to_autograds_lock(layer, added, monkeypatch):
    monkeypatch.setattr(accumulation, "may_race", MAY_RACE)
    layer[0]().sum().backward()
    assert added == [0]


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
def test_anomaly_mode_sees_the_adapters_gradients(layer):
    with torch.autograd.detect_anomaly():
        y = layer[0]()
        with pytest.raises(RuntimeError, match="returned nan"):
            y.backward(torch.full_like(y, torch.nan))


def test_a_node_that_is_called_by_hand_returns_its_gradients(layer):
    forward, a, _ = layer
    [da], y = torch.autograd.grad(forward().sum(), a), forward()
    with torch.no_grad():
        assert_same_bits("da", y.grad_fn.apply(torch.ones_like(y))[-2], da)
    assert a.grad.unique().tolist() == [1]


def test_a_matrix_that_serves_twice_gets_both_gradients(layer):
    (_, a, b), x, weight = layer, torch.ones(3, 8), torch.zeros(6, 8)
    for calls in ([2], [1, 1]):
        a.grad.fill_(1)
        outputs = [
            y for n in calls for y in ck.linears(x, [weight] * n, adapters=[ck.Adapter(a, b, 1.0)] * n)
        ]
        sum(outputs).sum().backward()
        assert torch.equal(a.grad, 1 + 2 * 3 * b.detach().sum(0)[:, None].expand_as(a))


@pytest.mark.gpu
def test_another_stream_or_ddp_leaves_the_sum_to_autograd(tmp_path):
    device = torch.device("cuda", 0)
    assert not MAY_RACE(device)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert MAY_RACE(device)
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        assert MAY_RACE(device)
    finally:
        torch.distributed.destroy_process_group()
