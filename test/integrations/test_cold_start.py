"""What happens before a patched model's first training step. PyTorch computes, for a pretend card."""

import copy
import operator
import threading
import types
import weakref

import pytest
import torch

import cutekernels as ck
from cutekernels import _compiling
from cutekernels.dispatch.arch import Arch
from cutekernels.integrations.hf import cold_start

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
pytestmark = [pytest.mark.compiler, pytest.mark.optional, pytest.mark.usefixtures("fresh_accelerate")]

IN_BACKGROUND = cold_start._in_background


@pytest.fixture
def compiled(pretend_gpu, monkeypatch, tmp_path):
    """For an architecture, the launches of each cold start there."""
    starts = []
    monkeypatch.setenv("CUTEKERNELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(_compiling, "compile_all", lambda launches, *rest: starts.append(launches))
    monkeypatch.setattr(_compiling, "usual_workers", lambda: 2)
    monkeypatch.setattr(cold_start, "_in_background", operator.call)

    def on(arch):
        pretend_gpu(arch)
        monkeypatch.setattr(cold_start, "arch_of", lambda device: Arch.parse(arch))
        return starts

    cold_start._say_once.cache_clear()
    with ck.use_backend("auto"):
        yield on


@pytest.fixture
def model(tiny):
    return tiny().to("cpu", torch.bfloat16).train()


def step(model):
    ids = torch.arange(24).view(2, 12)
    mask = ids < 20
    model(input_ids=ids, attention_mask=mask, labels=ids.where(mask, -100), use_cache=False).loss.backward()


def missed(calls, launches):
    return [
        str(each[0].key) for each in _compiling.launches_in(calls) if repr(each) not in map(repr, launches)
    ]


@pytest.mark.parametrize("lora", [False, True])
def test_it_compiles_all_that_trl_will_run(lora, compiled, model, tokenizer, prose, settings):
    starts, texts = compiled("sm_90"), [prose[: 12 + index] for index in range(12)]
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1)
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(**settings | {"max_steps": 2, "bf16": True, "use_cpu": True}),
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        processing_class=tokenizer,
        peft_config=adapters if lora else None,
    )
    ck.patch(trainer)
    with ck.use_backend("auto"), ck.trace() as calls:
        trainer.train()
    [launches] = starts
    assert missed(calls, launches) == []


def test_it_leaves_no_trace_on_the_model(compiled, model):
    starts, seen = compiled("sm_90"), []
    ck.patch(model)
    model.model.embed_tokens.register_forward_hook(
        lambda module, args, output: seen.append(output.device.type)
    )
    ck.reset_summary()
    for _ in range(2):
        step(model)
    assert (len(starts), seen, ck.summary().tokens.passes) == (1, ["cpu"] * 2, 2)
    assert ck.summary().lost == {}


def test_a_model_that_needs_values_still_trains(compiled, model, monkeypatch):
    starts = compiled("sm_90")
    monkeypatch.setattr(cold_start, "_forward", lambda *args: args[-1].lm_head.weight.tolist())
    ck.patch(model)
    step(model)
    assert (starts, model.lm_head.weight.grad.isfinite().all()) == ([], True)


@pytest.mark.parametrize(("arch", "rank", "told"), [("sm_100", 0, 1), ("sm_100", 1, 0), ("sm_90", 0, 0)])
def test_rank_0_is_told_once_how_to_set_a_card_up(arch, rank, told, compiled, model, monkeypatch, caplog):
    compiled(arch)
    monkeypatch.setenv("RANK", str(rank))
    model.name_or_path = "my models/tiny"
    for _ in range(2):
        ck.patch(model)
        step(model)
    assert caplog.text.count("run `cutekernels tune --model 'my models/tiny'`") == told


class Stateful(torch.nn.Module):
    """It keeps a table by way of a bound method, and a running mean in a record."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.table, self.get_table = inner, None, self.make_table
        self.state = {"running": [types.SimpleNamespace(mean=0)]}

    def make_table(self, x):
        self.table = torch.linspace(0, 1, x.shape[-1]).to(x) if self.table is None else self.table
        return self.table

    def forward(self, x):
        y, [running] = self.inner(x), self.state["running"]
        running.mean = 0.9 * running.mean + 0.1 * y.detach().mean((0, 1))
        return y * self.get_table(y)


@pytest.mark.parametrize("name", ["model.embed_tokens", "model.layers.0.mlp"])
def test_no_twin_touches_the_state_of_a_module(name, compiled, model):
    starts = compiled("sm_90")
    model.float().set_submodule(name, Stateful(model.get_submodule(name)))
    stock = copy.deepcopy(model)
    ck.patch(model)
    step(model), step(stock)
    means = (each.get_submodule(name).state["running"][0].mean for each in (model, stock))
    torch.testing.assert_close(*means)
    assert not starts


def test_a_twin_draws_none_of_the_callers_numbers(compiled, model, monkeypatch):
    starts, forward = compiled("sm_90"), cold_start._forward
    monkeypatch.setattr(cold_start, "_forward", lambda *args: (torch.rand(()), forward(*args))[1])
    ck.patch(model)
    state = torch.get_rng_state()
    step(model)
    assert (len(starts), torch.equal(torch.get_rng_state(), state)) == (1, True)


def test_the_step_waits_for_no_worker(compiled, model, monkeypatch):
    compiled("sm_90")
    began, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(cold_start, "_in_background", IN_BACKGROUND)
    monkeypatch.setattr(_compiling, "compile_all", lambda *args: (began.set(), may_end.wait()))
    ck.patch(model)
    step(model)
    assert began.wait(60)
    may_end.set()


def test_a_twin_keeps_no_weight_alive(compiled, tiny, no_collector):
    starts = compiled("sm_90")
    ck.patch(model := tiny().to("cpu", torch.bfloat16).train())
    step(model)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model
    assert (len(starts), weight()) == (1, None)


@pytest.mark.filterwarnings("ignore:cutekernels does not run")
def test_a_global_hook_sees_no_twin(compiled, model):
    compiled("sm_90")
    ck.patch(model)
    seen = set()
    note = lambda module, args: seen.update(each.device.type for each in module.parameters())  # noqa: E731
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        step(model)
    assert seen == {"cpu"}
