"""Patched models under DDP and FSDP2, against a stock model that sees both ranks' batches."""

import functools

import pytest
import torch
import torch.distributed as dist
from cards import ATTENTION, LAYER, PretendCard
from replays import EAGER_PASSES, wait_for_the_host
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import cutekernels as ck
from cutekernels.core import tiles


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


def assert_trains_alike(stock, model, batch, device="cpu", objective=lambda outputs: outputs.loss):
    """In the second step, the second rank has only ignored tokens. Returns the ops that were called."""
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (stock, model)]
    with ck.trace() as calls:
        for step in range(3):
            batches = [batch(2 * step + rank, device) | {"num_items_in_batch": 80} for rank in range(2)]
            if step == 1:
                batches[1]["labels"].fill_(-100)
            losses = [objective(stock(**inputs)) for inputs in batches]
            (sum(losses) / 2).backward()
            loss = objective(model(**batches[dist.get_rank()]))
            loss.backward()
            torch.testing.assert_close(loss, losses[dist.get_rank()])
            for wanted, found in zip(trained(stock), trained(model), strict=True):
                gradient = found.grad.full_tensor() if isinstance(found.grad, DTensor) else found.grad
                assert (gradient - wanted.grad).norm() <= 1e-4 * wanted.grad.norm()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return {call.op.partition(".")[0] for call in calls}


@pytest.mark.parametrize("finds_unused", [False, True])
@pytest.mark.usefixtures("no_logits")
def test_ddp(finds_unused, pair, batch, model_target):
    stock, model = pair("llama", model_target.device, patch={"skip_ignored": finds_unused})
    model = DistributedDataParallel(model, find_unused_parameters=finds_unused)
    assert "fused_linear_cross_entropy" in assert_trains_alike(stock, model, batch, model_target.device)


@pytest.fixture(params=["torch"])
def shard():
    def shard(model, head, **root):
        mesh = init_device_mesh("cpu", (2,))
        units = {"apart": [model.lm_head], "with the norm": [[model.model.norm, model.lm_head]]}
        for unit in (*model.model.layers, *units.get(head, ())):
            fully_shard(unit, mesh=mesh)
        fully_shard(model, mesh=mesh, **root)

    return shard


@pytest.mark.parametrize("head", ["apart", "with the norm", "in the root"])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_fsdp2(moment, head, shard, tiny, batch):
    family = "gemma2" if head == "in the root" else "qwen3"  # Gemma ties its head.
    stock, model = tiny(family), tiny(family)
    if moment == "before":
        ck.patch(model)
    shard(model, head)
    if moment == "after":
        assert not ck.patch(model).skipped
    assert assert_trains_alike(stock, model, batch) >= {"fused_linear_cross_entropy", "fused_add_rms_norm"}
    assert_trains_alike(stock, model, batch, objective=lambda out: out.loss + out.logits.square().mean())
    ck.unpatch(model)
    assert isinstance(model.model.layers[0], FSDPModule)
    assert not assert_trains_alike(stock, model, batch)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_ranks_unpad_on_their_own(wrapper, shard, pair, batch):
    """The first rank's rows are padded and share a prefix, and the second rank's loss reads its padding."""

    def uneven(index, device):
        inputs = batch(index, device) | {"attention_mask": torch.ones(2, 24, dtype=torch.int64)}
        inputs["input_ids"][1, :9] = inputs["input_ids"][0, :9]
        inputs["attention_mask"][1, 20 - index :] = 0
        if index % 2 == 0:
            inputs["labels"][1, 20 - index :] = -100
        return inputs

    stock, model = pair()
    model.gradient_checkpointing_enable()
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    else:
        shard(model, "with the norm")
    assert "attention" in assert_trains_alike(stock, model, uneven)
    tokens = ck.summary().tokens
    assert tokens.passes == [3, 1][dist.get_rank()]
    assert tokens.shared >= 9 * tokens.passes


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("memory", ["auto", "least"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_ranks_keep_what_each_has_room_for(wrapper, memory, reentrant, shard, pair, batch, monkeypatch):
    PretendCard(monkeypatch).leave_room_for([3 * LAYER, 1.5 * ATTENTION][dist.get_rank()])
    monkeypatch.setattr(tiles, "FEWEST_TOKENS", 128)
    stock, model = pair(patch={"memory": memory})
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    else:
        shard(model, "with the norm")
    assert_trains_alike(stock, model, functools.partial(batch, length=70))
    if memory == "least":
        assert ck.summary().layers == (6, 6, 0, 3)
    elif wrapper == "ddp" or not reentrant:  # FSDP's hooks could tell the two kinds apart.
        assert ck.summary().layers == [(6, 2, 0, 0), (6, 6, 2, 0)][dist.get_rank()]


def test_adamw_clips_by_the_norm_of_all_shards_and_resumes_from_them(shard, tiny, batch):
    whole, model = tiny(), tiny()
    shard(model, "apart")
    stock, saved = torch.optim.AdamW(whole.parameters(), 0.01, eps=1e-3), None
    for step in range(3):
        optimizer = ck.optim.AdamW(model.parameters(), 0.01, eps=1e-3, max_grad_norm=0.5)
        if saved:
            optimizer.load_state_dict(saved)
        for each in (whole, model):
            each.zero_grad()
            each(**batch(step)).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.5)
        stock.step()
        optimizer.step()
        torch.testing.assert_close(optimizer.grad_norm, norm)
        saved = optimizer.state_dict()
    torch.testing.assert_close([each.full_tensor() for each in model.parameters()], [*whole.parameters()])


@pytest.mark.parametrize("target", ["torch"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_one_rank_may_replay_while_the_other_does_not(wrapper, target, shard, pair, batch, monkeypatch):
    wait_for_the_host(monkeypatch, "cpu").is_shared = bool(dist.get_rank())
    stock, model = pair()
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    else:
        shard(model, "with the norm")
    for _ in range(3):
        assert_trains_alike(stock, model, batch)
    assert ck.summary().passes.replayed == (9 - EAGER_PASSES) * (wrapper == "ddp" and not dist.get_rank())
    assert wrapper == "ddp" or any(each.op == "graphs" for each in ck.summary().lost)


@pytest.mark.filterwarnings("ignore:cutekernels does not run")
@pytest.mark.parametrize("target", ["torch"])
def test_layers_that_hold_collectives_are_recomputed_on_every_rank(target, pair, batch, monkeypatch):
    PretendCard(monkeypatch).leave_room_for([3 * LAYER, 0][dist.get_rank()])
    (stock, model), mesh = pair("llama"), init_device_mesh("cpu", (2,))
    model.gradient_checkpointing_enable()
    for layer in model.model.layers:
        tensor_parallel(layer, mesh)
    for _ in range(2):
        wanted, found = (each(**batch()).loss for each in (stock, model))
        torch.autograd.backward([wanted, found])
    torch.testing.assert_close(model.model.embed_tokens.weight.grad, stock.model.embed_tokens.weight.grad)
    assert ck.summary().layers == (4, 4, 0, 0)
    assert any("talks to other ranks" in each.reason for each in ck.summary().lost)


def test_fp8_under_fsdp2(shard, tiny, batch):
    """Each rank scales its own tokens, and so does the whole model that sees one batch at a time."""
    whole, model = tiny(), tiny()
    shard(model, "apart")
    for each in whole, model:
        assert not ck.patch(each, precision="fp8").skipped
    with ck.trace() as calls:
        assert_trains_alike(whole, model, batch)
    assert {call.precision for call in calls if call.op.startswith("gated_mlp") and call.is_product} == {
        "fp8"
    }


@pytest.mark.usefixtures("no_logits")
@pytest.mark.parametrize("moment", ["before", "after"])
def test_lora_under_fsdp2(moment, shard, tiny, batch):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stock, model = (peft.get_peft_model(tiny(), config).base_model.model for _ in range(2))
    if moment == "before":
        ck.patch(model)
    shard(model, "apart")
    if moment == "after":
        assert not ck.patch(model).skipped
    assert assert_trains_alike(stock, model, batch) >= {"linear", "linears", "gated_mlp"}
    assert not ck.summary().lost


def test_lora_on_the_head_under_fsdp2(shard, tiny, batch):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    stock, model = (peft.get_peft_model(tiny(), config).base_model.model for _ in range(2))
    shard(model, "in the root")
    assert not ck.patch(model).skipped
    assert "fused_linear_cross_entropy" in assert_trains_alike(stock, model, batch)
    assert_trains_alike(stock, model, batch, objective=lambda out: out.loss + out.logits.square().mean())


def own_units(layer, mesh):
    for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.mlp.up_proj):
        fully_shard(projection, mesh=mesh)


def tensor_parallel(layer, mesh):
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    plan = {name: ColwiseParallel() for name in columns}
    parallelize_module(
        layer, mesh, plan | {n: RowwiseParallel() for n in ("self_attn.o_proj", "mlp.down_proj")}
    )


@pytest.mark.filterwarnings("ignore:cutekernels does not run")
@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("divide", [own_units, tensor_parallel])
def test_projections_that_ranks_divide_are_called_as_modules(divide, moment, shard, tiny, batch):
    stock, model, mesh = tiny("llama"), tiny("llama"), init_device_mesh("cpu", (2,))
    with ck.use_backend("torch", strict=True), ck.trace() as calls:
        report = ck.patch(model) if moment == "before" else None
        for layer in model.model.layers:
            divide(layer, mesh)
        if divide is own_units:
            shard(model, "in the root")
        report = report or ck.patch(model, mlp=None)
        wanted, found = (each(**batch()).loss for each in (stock, model))
        torch.autograd.backward([wanted, found])
    torch.testing.assert_close(found, wanted)
    for one, other in zip(stock.parameters(), model.parameters(), strict=True):
        gradient = other.grad.full_tensor() if isinstance(other.grad, DTensor) else other.grad
        assert (gradient - one.grad).norm() <= 1e-4 * one.grad.norm()
    assert {call.op for call in calls} >= {"swiglu", "rope"}
    reasons = [
        each.reason for each in (*report.skipped, *ck.summary().lost) if each[0] not in ("unpad", "graphs")
    ]
    assert reasons
    assert all("tensor parallelism or as an FSDP unit" in reason for reason in reasons)


@pytest.mark.parametrize("reshards", [True, False])
@pytest.mark.parametrize("head", ["apart", "with the norm", "in the root"])
def test_a_loss_from_the_logits_of_a_sharded_head_alone(head, reshards, shard, pair, batch):
    stock, model = pair()
    shard(model, head, reshard_after_forward=reshards)
    assert_trains_alike(stock, model, batch, objective=lambda outputs: outputs.logits.square().mean())
    outputs = model(**batch())
    outputs.loss.backward()
    if dist.get_rank():  # Reading them needs no other rank.
        torch.testing.assert_close(outputs.logits[...], stock(**batch()).logits)


@pytest.mark.parametrize("head", ["with the norm", "in the root"])
def test_fsdp2_in_a_compiled_model(head, shard, pair, batch):
    torch.compiler.reset()
    stock, model = pair(num_hidden_layers=0, use_cache=False)
    shard(model, head)
    assert_trains_alike(stock, torch.compile(model, backend="aot_eager"), batch)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("target", ["torch"])
def test_fsdp1(target, pair, batch):
    stock, model = pair()
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    model = FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
    )
    for objective in (lambda outputs: outputs.loss, lambda outputs: outputs.logits.square().mean()):
        for each in (stock, model):
            objective(each(**batch())).backward()
    with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
        for wanted, found in zip(stock.parameters(), model.parameters(), strict=True):
            assert (found.grad - wanted.grad).norm() <= 1e-4 * wanted.grad.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_an_output_dtype_does_not_round_the_loss(dtype, shard, pair):
    """The sum over these tokens is beyond the range of fp16."""
    (stock, model), mesh = pair(num_hidden_layers=1), init_device_mesh("cpu", (2,))
    fully_shard(model.lm_head, mesh=mesh, mp_policy=MixedPrecisionPolicy(output_dtype=dtype))
    fully_shard(model, mesh=mesh)
    tokens = torch.randint(256, (200, 64), generator=torch.Generator().manual_seed(0))
    wanted, found = (each(tokens, labels=tokens, num_items_in_batch=200 * 63).loss for each in (stock, model))
    torch.testing.assert_close(found, wanted)
    torch.autograd.backward([wanted, found])
    for one, other in zip(stock.parameters(), model.parameters(), strict=True):
        assert (other.grad.full_tensor() - one.grad).norm() <= 1e-4 * one.grad.norm()
