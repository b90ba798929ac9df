"""Patched mixtures of experts under FSDP2 and under transformers' expert parallelism."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import cutekernels as ck
from bench.census.small import small_model

pytestmark = pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])


def gradients(model):
    return [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()]


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("target", ["torch"])
def test_fsdp2(target, moment, family, batch):
    stock, model, mesh = small_model(family), small_model(family), init_device_mesh("cpu", (2,))
    if moment == "before":
        ck.patch(model)
    for layer in model.model.layers:
        fully_shard(layer.mlp.experts, mesh=mesh)
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    if moment == "after":
        assert "experts" not in {each.part for each in ck.patch(model).skipped}
    (sum(stock(**batch(rank)).loss for rank in range(2)) / 2).backward()
    with ck.trace() as calls:
        model(**batch(dist.get_rank())).loss.backward()
    assert "moe_mlp.weight_grad" in {call.op for call in calls}
    for wanted, found in zip(gradients(stock), gradients(model), strict=True):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm()


@pytest.fixture
def divided(family, monkeypatch):
    """Loads the model with half of the experts on each rank."""
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    folder = os.environ["RENDEZVOUS"].removeprefix("file://") + family
    small_model(family).save_pretrained(folder)
    dist.barrier()
    for name, value in {"LOCAL_RANK": dist.get_rank(), "WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))

    def load(way):
        if hasattr(DistributedConfig, "ep_implementation"):
            config = DistributedConfig(tp_size=2, tp_plan={}, ep_size=2, ep_implementation=way)
        else:  # transformers 5.17 has the first way alone.
            config = DistributedConfig(tp_size=2, enable_expert_parallel=True)
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()

    return load


@pytest.mark.parametrize("way", ["all_reduce", "all_to_all"])
@pytest.mark.parametrize("target", ["torch"])
def test_expert_parallelism(target, way, divided, batch, plant):
    stock, model, rows = divided(way), divided(way), []
    assert "experts" not in {each.part for each in ck.patch(model).skipped}
    plant(
        target,
        "forward",
        tamper=lambda t: rows.append(t.rows) if hasattr(t, "index") and hasattr(t, "rows") else 0,
    )
    wanted, found = (each(**batch()).loss for each in (stock, model))
    torch.testing.assert_close(found, wanted)
    wanted.backward()
    with ck.trace() as calls:
        found.backward()
    assert 4 in {call.shapes[1][0] for call in calls if call.op == "moe_mlp.input_grad"}  # Of the 8 experts.
    if way == "all_reduce":  # The other rank's slots are empty.
        assert {bool((each == -1).any()) for each in rows} == {True}
    for wanted, found in zip(gradients(stock), gradients(model), strict=True):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm()
