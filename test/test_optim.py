"""`ck.optim.AdamW` against PyTorch's, in float64."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import Parameter

import cutekernels as ck

SIZES = [(4096,), (3, 4099), (0,), (), (64, 128), (7,)]


def parameters(device, dtype=torch.float32, shapes=SIZES):
    torch.manual_seed(0)
    return [Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]


def give_gradients(*twins, scale=1.0):
    for first, *others in zip(*twins, strict=True):
        first.grad = (scale * torch.randn(first.shape)).to(first)
        for each in others:
            each.grad = first.grad.to(each).clone()


def wide(tensors):
    return [Parameter(each.detach().cpu().double().clone()) for each in tensors]


def assert_follows(found, wanted, steps=1):
    for each, other in zip(found, wanted, strict=True):
        bound = steps * torch.finfo(each.dtype).eps * (4 if each.itemsize > 2 else 1)
        torch.testing.assert_close(
            each.detach().cpu().double(), other.detach(), rtol=bound, atol=bound / 4, equal_nan=True
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("limit", [None, 100.0, torch.inf])
def test_each_step_is_pytorchs(limit, dtype, target):
    ours = parameters(target.device, dtype)
    options = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}
    optimizer = ck.optim.AdamW(ours, **options, max_grad_norm=limit, compensated=False)
    for _ in range(3):
        stock = torch.optim.AdamW(twins := wide(ours), **options)
        stock.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        give_gradients(ours, twins)
        before = [each.grad.clone() for each in ours]
        norm = limit and torch.nn.utils.clip_grad_norm_(twins, limit)
        with ck.trace() as calls:
            optimizer.step()
        stock.step()
        assert [(each.op, each.backend) for each in calls] == [
            (name, target.backend) for name in ["adamw.norm"] * bool(limit) + ["adamw.step"]
        ]
        assert_follows(ours, twins)
        for name in ("exp_avg", "exp_avg_sq"):
            assert_follows(
                [optimizer.state[each][name] for each in ours], [stock.state[each][name] for each in twins]
            )
        assert not limit or optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
        assert all(map(torch.equal, before, (each.grad for each in ours)))


def test_any_parameters_in_any_groups(target):
    """They may be strided or misaligned, and lack a gradient in any step. What lies beside them stays."""

    @settings(max_examples=10)
    @given(
        st.lists(
            st.tuples(st.integers(0, 5000), st.integers(0, 3), st.integers(1, 2)), min_size=2, max_size=6
        ),
        st.randoms(use_true_random=False),
    )
    def check(layouts, random):
        buffers = [torch.ones(size * step + 8, device=target.device) for size, _, step in layouts]
        views = [slice(start, start + size * step, step) for size, start, step in layouts]
        ours = [Parameter(each[view]) for each, view in zip(buffers, views, strict=True)]
        twins = wide(ours)
        groups = (
            [{"params": each[:1], "lr": 0.5, "weight_decay": 0}, {"params": each[1:]}]
            for each in (ours, twins)
        )
        optimizers = (
            ck.optim.AdamW(next(groups), 0.1, max_grad_norm=2.0),
            torch.optim.AdamW(next(groups), 0.1),
        )
        for _ in range(3):
            give_gradients(ours, twins)
            for at in (at for at in range(len(ours)) if random.random() < 0.3):
                ours[at].grad = twins[at].grad = None
            torch.nn.utils.clip_grad_norm_(twins, 2.0)
            for each in optimizers:
                each.step()
        assert_follows(ours, twins, steps=6)
        for each, view in zip(buffers, views, strict=True):
            each[view] = 1
            assert (each == 1).all()

    check()


def test_mixed_dtypes_and_many_tiny_tensors_take_a_launch_for_each_dtype(model_target):
    shapes = [(size % 7,) for size in range(1000)]
    ours = [*parameters(model_target.device, shapes=shapes), *parameters(model_target.device, torch.bfloat16)]
    give_gradients(ours, twins := wide(ours))
    with ck.trace() as calls:
        ck.optim.AdamW(ours, 0.1, max_grad_norm=1e9).step()
    torch.optim.AdamW(twins, 0.1).step()
    assert len(calls) == 4
    assert_follows(ours, twins)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("limit", [None, 1.0])
def test_a_gradient_that_is_not_finite_spreads_as_in_pytorch(limit, bad, target):
    ours = parameters(target.device)
    give_gradients(ours, twins := wide(ours))
    ours[0].grad[5] = twins[0].grad[5] = bad
    ck.optim.AdamW(ours, max_grad_norm=limit).step()
    if limit:
        torch.nn.utils.clip_grad_norm_(twins, limit)
    torch.optim.AdamW(twins).step()
    assert_follows(ours, twins)


def test_compensated_weights_follow_fp32_where_plain_ones_stall(target):
    runs = [parameters(target.device, torch.bfloat16, [(4100,)]) for _ in range(2)]
    start, master = runs[0][0].detach().cpu().double(), wide(runs[0])
    optimizers = (
        ck.optim.AdamW(runs[0], 1e-4),
        ck.optim.AdamW(runs[1], 1e-4, compensated=False),
        torch.optim.AdamW(master, 1e-4),
    )
    give_gradients(*runs, master)
    for _ in range(30):
        for each in optimizers:
            each.step()
    rest = optimizers[0].state[runs[0][0]]["compensation"]
    kept, lost = (
        each.detach().cpu().double() - master[0] for each in (runs[0][0].float() + rest, runs[1][0])
    )
    moved = (master[0] - start).norm()
    assert kept.norm() < 0.05 * moved
    assert lost.norm() > 0.9 * moved


def test_a_compensated_second_moment_rises_and_decays_as_in_fp32(model_target):
    weights = parameters(model_target.device, torch.bfloat16, [(64,)])
    optimizers = ck.optim.AdamW(weights, 1e-4), torch.optim.AdamW(master := wide(weights), 1e-4)
    for scale in (1.0, 0.1):
        give_gradients(weights, master, scale=scale)
        for _ in range(1000):
            for each in optimizers:
                each.step()
        found, wanted = (next(iter(each.state.values()))["exp_avg_sq"].cpu().double() for each in optimizers)
        torch.testing.assert_close(found, wanted, rtol=0.05, atol=0)


def test_all_backends_dither_alike(kernel_target):
    results = []
    for backend in ("torch", kernel_target.backend):
        weights = parameters(kernel_target.device, torch.bfloat16, [(5000,)])
        optimizer = ck.optim.AdamW(weights)
        give_gradients(weights)
        with ck.use_backend(backend, strict=True):
            for _ in range(3):
                optimizer.step()
        results.append(torch.cat([optimizer.state[weights[0]][each] for each in ("exp_avg", "exp_avg_sq")]))
    assert (results[0] != results[1]).float().mean() < 0.01


@pytest.mark.parametrize(("betas", "gradients"), [((0.0, 0.0), (1.0, 1e-4)), ((0.9, 0.999), (1e21, 1.0))])
def test_no_moment_cancels_and_a_spike_leaves_the_weights_finite(betas, gradients, target):
    ours, twins = (parameters(target.device, shapes=[(3,)]) for _ in range(2))
    for optimizer, (weight,) in (
        (ck.optim.AdamW(ours, 0.1, betas), ours),
        (torch.optim.AdamW(twins, 0.1, betas), twins),
    ):
        for each in gradients:
            weight.grad = torch.full_like(weight, each)
            optimizer.step()
    torch.testing.assert_close(ours, twins)


def test_a_clip_for_the_next_step_holds_for_its_own_gradients():
    (weight,) = ours = parameters("cpu", shapes=[(4,)])
    optimizer = ck.optim.AdamW(ours)
    weight.grad = torch.full((4,), torch.nan)
    assert optimizer.clip_next_step(1).isnan()
    weight.grad = torch.ones(4)
    with torch.inference_mode():
        optimizer.step()
    assert optimizer.clip_next_step(1) == 2
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"].tolist() == pytest.approx([0.9 * 0.1 + 0.1 * 0.5] * 4)


def test_a_group_has_no_limit_of_its_own_and_no_parameter_twice():
    with pytest.raises(ValueError, match="max_grad_norm is for the whole"):
        ck.optim.AdamW([{"params": parameters("cpu"), "max_grad_norm": 1.0}])
    with pytest.raises(ValueError, match="twice"):
        ck.optim.AdamW(parameters("cpu") * 2)


def test_a_run_moves_between_the_two_optimisers(model_target):
    ours = parameters(model_target.device)
    stock, saved = torch.optim.AdamW(twins := wide(ours), 0.1), None
    for kind in (torch.optim.AdamW, ck.optim.AdamW) * 2:
        optimizer = kind(ours, 0.1 if saved is None else 7.0)
        if saved:
            optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
        for _ in range(2):
            give_gradients(ours, twins)
            optimizer.step()
            stock.step()
        torch.save(optimizer.state_dict(), saved := io.BytesIO())
    assert_follows(ours, twins, steps=8)


def test_schedulers_tensor_rates_closures_and_edits_to_the_state(model_target):
    ours = parameters(model_target.device)
    twins = wide(ours)
    optimizers = ck.optim.AdamW(ours, torch.tensor(0.1)), torch.optim.AdamW(twins, torch.tensor(0.1))
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, 10) for each in optimizers]
    for step in range(5):
        give_gradients(ours, twins)
        for optimizer, scheduler, own in zip(optimizers, schedulers, (ours, twins), strict=True):
            assert optimizer.step(lambda: 3) == 3
            scheduler.step()
            if step == 1:
                del optimizer.state[own[0]]
                optimizer.state[own[1]]["step"].zero_()
                own[4].data = own[4].data * 2
    assert_follows(ours, twins, steps=10)


def test_a_scaler_skips_a_step(model_target):
    ours, scaler = parameters(model_target.device), torch.amp.GradScaler(model_target.device)
    optimizer, stock = ck.optim.AdamW(ours, 0.1), torch.optim.AdamW(twins := wide(ours), 0.1)
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(factor * sum(each.square().sum() for each in ours)).backward()
        scaler.step(optimizer)
        scaler.update()
    sum(each.square().sum() for each in twins).backward()
    stock.step()
    assert_follows(ours, twins)


def test_autograd_sees_the_change_and_a_copy_goes_on(model_target):
    ours = parameters(model_target.device)
    optimizer, loss = ck.optim.AdamW(ours, max_grad_norm=1.0), ours[0].square().sum()
    give_gradients(ours)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    other = copy.deepcopy(optimizer)
    give_gradients(ours, copies := other.param_groups[0]["params"])
    optimizer.step()
    other.step()
    assert all(map(torch.equal, ours, copies))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda optimizer, last: setattr(last, "grad", last.grad.to_sparse()), "gradient must be dense"),
        (
            lambda optimizer, last: optimizer.state[last].update(exp_avg=torch.zeros(2)),
            "each exp_avg must have",
        ),
        (lambda optimizer, last: optimizer.param_groups[1].update(amsgrad=True), "amsgrad must be False"),
    ],
)
def test_bad_input_changes_no_parameter(spoil, message):
    ours = parameters("cpu")
    optimizer = ck.optim.AdamW([{"params": ours[:-1]}, {"params": ours[-1:]}])
    give_gradients(ours)
    spoil(optimizer, ours[-1])
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert all(map(torch.equal, ours, parameters("cpu")))


def test_a_strict_refusal_changes_nothing():
    ours = parameters("cpu")
    optimizer = ck.optim.AdamW(ours)
    give_gradients(ours)
    with ck.use_backend("nvidia-cutedsl", strict=True), pytest.raises(ck.FallbackError, match="adamw"):
        optimizer.step()
    assert all(map(torch.equal, ours, parameters("cpu")))
    assert not any(each["step"] for each in optimizer.state.values())


@pytest.mark.parametrize("options", [{"max_grad_norm": 0}, {"max_grad_norm": "1"}, {"compensated": "no"}])
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        ck.optim.AdamW(parameters("cpu"), **options)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_repeats_and_never_syncs(gpu_target):
    results = []
    for _ in range(2):
        ours = parameters("cuda", torch.bfloat16, [(3000, 1001), (5,)])
        optimizer = ck.optim.AdamW(ours, max_grad_norm=1.0)
        give_gradients(ours)
        optimizer.step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        results.append([optimizer.grad_norm, *ours])
    assert all(map(torch.equal, *results))


def test_a_tensor_of_more_than_two_billion_elements(gpu_target, most_of_the_gpu):
    weight = Parameter(torch.zeros(2**31 + 5000, dtype=torch.bfloat16, device="cuda"))
    weight.grad = torch.zeros_like(weight)
    weight.grad[-4500:] = 2
    optimizer = ck.optim.AdamW([weight], 0.5, max_grad_norm=1e6, compensated=False)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(2 * 4500**0.5)
    assert (weight[-4500:] == -0.5).all()
    assert not weight[:-4500].any()
