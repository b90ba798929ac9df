"""A replayed decoder gives the results of an eager one, and no graph outlives what it was captured from."""

import contextlib
import copy
import functools
import gc
import io
import random
import threading
import weakref

import pytest
import torch
from replays import EAGER_PASSES, wait_for_the_host
from torch import nn

import cutekernels as ck
from cutekernels.integrations.decoder import pacing, replays
from cutekernels.integrations.hf import replaying, walks
from cutekernels.integrations.memory import budget

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4}
EXPERTS = {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_.*able` is deprecated")


class Twins:
    """Two patched copies of a model, of which the second may be replayed."""

    def __init__(self, model, device, **options):
        self.eager, self.replayed, self.device = model, copy.deepcopy(model), device
        self._draws = random.Random(0)
        ck.patch(self.eager, graphs=False, **options)
        ck.patch(self.replayed, **options)

    def __iter__(self):
        return iter((self.eager, self.replayed))

    def batch(self, *lengths, prefix=0):
        lengths = lengths or [self._draws.randint(8, 20) for _ in range(3)]
        ids = torch.tensor([[self._draws.randrange(256) for _ in range(max(lengths))] for _ in lengths])
        ids[:, :prefix] = ids[0, :prefix]
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        return {name: each.to(self.device) for name, each in inputs.items()}

    def loss(self, model, inputs):
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            return model(**inputs).loss

    def step(self, model, inputs):
        loss = self.loss(model, inputs)
        if loss.requires_grad:
            loss.backward()
        return loss

    def compare(self, inputs=None, step=None):
        """Returns whether the second was replayed."""
        inputs, results = inputs or self.batch(), []
        for model in self:
            torch.manual_seed(1)
            model.zero_grad()
            ck.reset_summary()
            found = (step or self.step)(model, inputs)
            gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
            results.append({"result": found, "next number": torch.rand(1, device=self.device)} | gradients)
        assert results[1].keys() == results[0].keys()
        for name, wanted in results[0].items():
            self.assert_close(results[1][name], wanted, name)
        return ck.summary().passes.replayed > 0

    def assert_close(self, found, wanted, name=""):
        bound = 0.04 if self.device == "cuda" else 1e-4
        assert (found - wanted).float().norm() <= bound * wanted.float().norm() + 1e-8, name

    def settle(self, inputs=None, step=None):
        """Returns whether it is replayed in the end."""
        return [self.compare(inputs, step) for _ in range(EAGER_PASSES + 2)][-1]


@pytest.fixture
def card(model_target, monkeypatch):
    return wait_for_the_host(monkeypatch, model_target.device)


@pytest.fixture
def twins(tiny, model_target, card):
    def build(family="llama", lora=0.0, reentrant=None, edit=lambda model: None, patch=None, **settings):
        """`lora` is the adapters' dropout, or None for no adapters."""
        model = tiny(family, model_target.device, **SIZES | settings)
        model = model.bfloat16() if model_target.device == "cuda" else model
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        edit(model.model)
        if lora is not None:
            peft = pytest.importorskip("peft")
            targets = ["q_proj", "v_proj"] if "num_experts" in settings else "all-linear"
            config = peft.LoraConfig(r=16, target_modules=targets, lora_dropout=lora, init_lora_weights=False)
            model = peft.get_peft_model(model, config)
            model.add_adapter("other", config)
        return Twins(model.train(), model_target.device, **patch or {})

    return build


@pytest.fixture
def settled(twins):
    pair = twins()
    assert pair.settle(), reasons()
    return pair


def reasons():
    return " ".join({each.reason for each in ck.summary().lost if each.op == "graphs"})


def layer_of(model):
    return model.get_decoder().layers[1]


@pytest.mark.parametrize(
    "kind",
    [
        {"lora": None},
        {"reentrant": False},
        {"reentrant": True, "lora": None},
        {"family": "qwen3", "num_key_value_heads": 4},
        {"family": "gemma3_text", "sliding_window": 9},
        EXPERTS | {"lora": None},
        EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 1.0},
    ],
    ids=["full", "checkpoints", "reentrant", "one query a key", "window", "experts", "router's loss"],
)
def test_any_batch_gives_the_eager_result(kind, twins, monkeypatch):
    pair = twins(**kind)
    pair.settle()
    assert pair.settle(), reasons()
    monkeypatch.setattr(pacing, "_CAPTURE", 0)  # Each new bucket is captured at once.
    for lengths in ((90, 3, 70, 1), (2,), (32, 32), (5,) * 20, (100, 20), (64,)):
        assert pair.compare(pair.batch(*lengths)), reasons()
    for lengths, prefix in (((40, 33), 30), ((40, 30, 35, 39), 30), ((9, 12), 0)):
        assert pair.compare(pair.batch(*lengths, prefix=prefix)), reasons()


def test_samples_in_one_row_stay_apart(settled):
    inputs = settled.batch(40) | {"attention_mask": None, "use_cache": False}
    positions = torch.arange(40, device=settled.device)[None] % 15
    assert settled.settle(inputs | {"position_ids": positions}), reasons()


def test_a_cache_that_the_model_makes_is_filled(settled):
    def values(model, inputs):
        with torch.autocast(settled.device, torch.bfloat16, enabled=settled.device == "cuda"):
            return model(**inputs).past_key_values.layers[1].values

    assert settled.compare(step=values)


def test_two_hundred_steps_give_the_same_losses(twins):
    pair, losses = twins(reentrant=False), []
    batches = [pair.batch() for _ in range(10)]
    for model in pair:
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.02)
        losses.append([])
        for step in range(200):
            losses[-1].append(pair.step(model, batches[step % 10]).item())
            if step % 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=step % 4 == 1)
    assert ck.summary().passes.replayed == 200 - EAGER_PASSES - 1
    assert sum(losses[0][-10:]) < sum(losses[0][:10]) - 0.5
    assert losses[1] == pytest.approx(losses[0], rel=2e-3 if pair.device == "cuda" else 1e-5)


def test_replayed_calls_are_seen_as_eager_ones(settled):
    inputs, found = settled.batch(), []
    for model in settled:
        ck.reset_summary()
        with ck.trace() as calls:
            settled.step(model, inputs)
        found.append((dict(ck.summary()), [(each.op, each.phase, each.module) for each in calls]))
    assert found[1] == found[0]
    assert ck.summary().passes[:3] == (1, 0, inputs["attention_mask"].sum())
    assert "replayed" in str(ck.summary())


def test_dropout_is_new_in_each_pass_and_follows_the_seed(twins, monkeypatch):
    pair = twins(lora=0.3)
    monkeypatch.setattr(pacing, "_HEADROOM", 1)
    inputs = pair.batch(32, 32 if pair.device == "cpu" else 9)  # Spare tokens would use up the CPU's numbers.
    assert pair.settle(inputs), reasons()
    assert len({pair.step(pair.replayed, inputs).item() for _ in range(3)}) == 3

    def two_passes(model, inputs):
        loss = pair.loss(model, inputs) - 2 * pair.loss(model, inputs)
        loss.backward()
        return loss

    assert pair.compare(inputs, two_passes)


def _swap_weights(model):
    changed = {name: each * 1.5 for name, each in model.state_dict().items() if "layers.1.mlp" in name}
    model.load_state_dict(changed, strict=False, assign=True)


def _move(model):
    for each in layer_of(model).parameters():
        each.data = each.data * 1.5


def _replace_norm(model):
    layer_of(model).input_layernorm = nn.Identity()


CHANGES = {
    "set_adapter": lambda model: model.set_adapter("other"),
    "merge_adapter": lambda model: model.merge_adapter(),
    "eval": lambda model: model.eval(),
    "unfreezing": lambda model: layer_of(model).input_layernorm.requires_grad_(),
    "freezing": lambda model: layer_of(model).requires_grad_(False),
    "assigned weights": _swap_weights,
    "moved weights": _move,
    "a hook": lambda model: layer_of(model).mlp.register_forward_hook(lambda *given: 9 * given[-1]),
    "a bound forward": lambda model: setattr(layer_of(model).mlp, "forward", torch.sin),
    "an attribute": lambda model: setattr(layer_of(model).self_attn, "scaling", 3.0),
    "an item": lambda model: layer_of(model).mlp.up_proj.scaling.update(default=9.0),
    "a number's type": lambda model: layer_of(model).mlp.up_proj.scaling.update(
        default=torch.tensor(0.5, requires_grad=True)
    ),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "a module": _replace_norm,
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_to_the_model_meets_an_old_graph(change, settled):
    for model in settled:
        CHANGES[change](model)
    assert not settled.compare()
    settled.settle()


@pytest.mark.filterwarnings("ignore:cutekernels does not run")
@pytest.mark.parametrize("rope", [True, False])
@pytest.mark.parametrize("name", ["LlamaMLP.forward", "LlamaRMSNorm.__call__", "rotate_half"])
def test_no_change_to_the_code_meets_an_old_graph(name, rope, twins, monkeypatch):
    pair = twins(patch={"rope": rope})
    assert pair.settle(), reasons()
    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{name}", lambda *given: given[-1].sin())
    assert not pair.compare()


def test_a_change_that_only_a_fused_module_watches_meets_no_old_graph(settled, monkeypatch):
    monkeypatch.setattr(
        "transformers.integrations.sdpa_attention.repeat_kv", lambda x, n: x.repeat(1, n, 1, 1)
    )
    assert not settled.compare()


@pytest.mark.parametrize(
    "context",
    [torch.no_grad, torch.inference_mode, lambda: ck.use_backend(ck.get_backend(), strict=False)],
    ids=["no_grad", "inference_mode", "backend"],
)
def test_each_context_has_its_own_graphs(context, settled):
    with context():
        assert not settled.compare()
        assert settled.settle(), reasons()
    assert settled.compare()


def test_weights_that_change_in_place_are_read_anew(settled):
    for model in settled:
        for each in layer_of(model).parameters():
            each.data *= 1.5
    assert settled.compare()


def test_a_reference_pass_between_the_two_passes(twins):
    pair = twins(reentrant=False)

    def step(model, inputs):
        loss = pair.loss(model, inputs)
        with torch.no_grad(), model.disable_adapter():
            reference = pair.loss(model, inputs)
        (loss * reference).backward()
        return torch.stack([loss, reference])

    assert pair.settle(step=step), reasons()
    assert ck.summary().passes.replayed == 2


def _two_forwards(pair, model, inputs):
    loss = pair.loss(model, inputs) + 3 * pair.loss(model, {name: t[:1] for name, t in inputs.items()})
    loss.backward()
    return loss


def _retained(pair, model, inputs):
    loss = pair.loss(model, inputs)
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    return loss


def _accumulated(pair, model, inputs):
    return sum(pair.step(model, {name: t[:rows] for name, t in inputs.items()}) for rows in (1, 2, 3))


def _asked_for(pair, model, inputs):
    pair.step(model, inputs)
    return torch.autograd.grad(pair.loss(model, inputs), layer_of(model).mlp.up_proj.lora_A.default.weight)[0]


def _hooked(pair, model, inputs):
    with layer_of(model).mlp.up_proj.lora_A.default.weight.register_hook(lambda gradient: -gradient):
        return _accumulated(pair, model, inputs)


def _kept(pair, model, inputs):
    hidden = model.get_decoder()(inputs["input_ids"]).last_hidden_state
    pair.step(model, inputs)
    gradient = layer_of(model).mlp.up_proj.lora_A.default.weight.grad
    model.zero_grad()
    pair.step(model, {name: t[:1] for name, t in inputs.items()})
    return torch.cat([hidden.flatten() / hidden.norm(), gradient.flatten() / gradient.norm()])


def test_weights_that_the_loss_does_not_reach_get_no_gradient(settled):
    def step(model, inputs):
        with torch.autocast(settled.device, torch.bfloat16, enabled=settled.device == "cuda"):
            layer = model(**inputs).past_key_values.layers[0]
        (loss := (layer.keys + layer.values)[:, :, :8].float().square().sum()).backward()
        model.get_decoder().layers[0].self_attn.q_proj.zero_grad()  # It shares its op with the other two.
        return loss

    assert settled.compare(step=step)


def _positions_moved(pair, model, inputs):
    positions = torch.arange(8, device=pair.device)[None]
    ids = inputs["input_ids"][:1, :8]
    loss = pair.loss(model, {"input_ids": ids, "labels": ids, "position_ids": positions})
    positions += 10
    loss.backward()
    return loss


@pytest.mark.parametrize(
    "step",
    [_positions_moved, _two_forwards, _retained, _accumulated, _asked_for, _hooked, _kept],
)
def test_nothing_that_the_caller_holds_is_overwritten(step, settled):
    assert settled.settle(step=lambda model, inputs: step(settled, model, inputs))


def test_a_weight_that_changes_before_the_backward_pass_is_an_error(settled):
    loss = settled.loss(settled.replayed, settled.batch())
    with torch.no_grad():
        layer_of(settled.replayed).mlp.up_proj.lora_A.default.weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_pass_with_nan_leaves_nothing_for_the_spare_tokens(twins):
    pair = twins(lora=None)
    whole = pair.batch(64, 60, prefix=30)
    assert pair.settle(whole), reasons()
    weight = pair.replayed.get_input_embeddings().weight
    saved = weight.data.clone()
    weight.data.fill_(torch.nan)
    assert pair.step(pair.replayed, whole).isnan()
    weight.data.copy_(saved)
    assert pair.compare(pair.batch(20, 19, prefix=17))
    assert pair.compare(pair.batch(2, 3))


LOG = []


class Counting(nn.Identity):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


class Logging(nn.Identity):
    def forward(self, x):
        LOG.append(1)
        return x


class Listing(nn.Identity):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(None)
        return x


class Calling(nn.Identity):
    def __init__(self):
        super().__init__()
        self.log = LOG.append

    def forward(self, x):
        self.log(1)
        return x


class Drawing(nn.Identity):
    def forward(self, x):
        return x * (1 + 0 * random.random())


class Syncing(nn.Identity):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x):
        return x * self.scale.item()


class Inheriting(Logging):
    def forward(self, x):
        return super().forward(x)


class Defaulting(nn.Identity):
    def forward(self, x, log=LOG):
        log.append(1)
        return x


class Sharing(nn.Identity):
    log = LOG

    def forward(self, x):
        self.log.append(1)
        return x


class SkippingSamples(nn.Identity):
    def forward(self, x):
        return x * x.new_empty(x.shape[0], 1, 1).bernoulli_()


class CountingRows(nn.Identity):
    def forward(self, x):
        return x * x.shape[0]


def inserting(kind):
    def edit(decoder):
        norm = decoder.layers[1].input_layernorm
        decoder.layers[1].input_layernorm = nn.Sequential(norm, kind().to(norm.weight))

    return edit


@pytest.mark.parametrize("kind", [SkippingSamples, CountingRows])
@pytest.mark.parametrize("lengths", [(20, 20), (20, 9)])
def test_code_that_tells_rows_apart_keeps_its_rows(kind, lengths, twins):
    pair = twins(edit=inserting(kind))
    ck.unpatch(pair.eager)
    assert not pair.settle(pair.batch(*lengths))
    assert not ck.summary().tokens.passes


@pytest.mark.parametrize(
    "kind", [Inheriting, Defaulting, Sharing, Counting, Logging, Listing, Calling, Drawing, Syncing]
)
def test_python_that_a_replay_would_skip_keeps_a_model_eager(kind, twins, monkeypatch):
    monkeypatch.setattr("cutekernels.integrations.hf.replaying._MOST_MISSES", 2)

    pair = twins(edit=inserting(kind))
    assert not pair.settle(pair.batch(20, 20))
    assert reasons()


FACTOR = 1.0


class Shifting(nn.Identity):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(SIZES["hidden_size"]))

    @property
    def factor(self):
        return FACTOR

    def forward(self, x):
        return (x + self.shift) * self.factor


def test_code_that_only_computes_is_replayed_until_what_it_reads_changes(twins, monkeypatch):
    pair = twins(edit=inserting(Shifting))
    assert pair.settle(), reasons()
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    assert not pair.compare()


def test_a_buffer_may_change_between_two_forward_passes(twins):
    pair = twins(edit=inserting(Shifting))

    def step(model, inputs):
        loss = 0
        for value in (0.0, 2.0):
            layer_of(model).input_layernorm[1].shift.fill_(value)
            loss = loss + pair.loss(model, inputs)
        loss.backward()
        return loss

    assert pair.settle(step=step)
    assert "has changed since" in reasons()


def test_a_child_of_the_decoder_that_a_layer_holds_is_trained(twins):
    def edit(decoder):
        inserting(lambda: nn.Linear(*[SIZES["hidden_size"]] * 2))(decoder)
        decoder.extra = decoder.layers[1].input_layernorm[1]

    assert twins(edit=edit, lora=None).settle(), reasons()


def test_a_module_that_is_replaced_is_freed(settled):
    norm = weakref.ref(layer_of(settled.replayed).input_layernorm)
    _replace_norm(settled.replayed)
    settled.step(settled.replayed, settled.batch())
    gc.collect()
    assert norm() is None


def test_a_tensor_that_no_graph_is_given_cannot_be_read(twins):
    pair = twins(lora=None)
    for model in pair:
        ck.unpatch(model)
        stock = type(layer_of(model))

        class Steered(stock):
            def forward(self, hidden_states, *args, steer, **kwargs):
                return super().forward(hidden_states, *args, **kwargs).clone().add_(steer)

        layer_of(model).__class__ = Steered
        ck.patch(model, graphs=model is pair.replayed and None, norm=None)
    assert not pair.settle(pair.batch() | {"steer": torch.randn(SIZES["hidden_size"], device=pair.device)})
    assert "no row for each token" in reasons()


def test_dropout_that_a_bucket_would_shift_is_not_replayed(twins, card):
    if card is not None:
        pytest.skip("only a card's generator is counted")
    pair = twins(edit=inserting(nn.Dropout), lora=None)
    assert not any(pair.compare(pair.batch(*[500] * rows)) for rows in (3, 60, 10, 30, 25))
    assert "would draw other numbers" in reasons()


def test_a_failed_capture_leaves_the_model_eager_and_working(twins, monkeypatch):
    pair = twins(lora=0.1)

    def fail(rows, device):
        return rows.sources.sum().item() / 0

    monkeypatch.setattr("cutekernels.integrations.decoder.buckets.FixedPacking.cu_seqlens_on", fail)
    assert not pair.settle()
    assert "its capture failed" in reasons()
    assert all(type(each) is nn.Parameter for each in pair.replayed.parameters())


@contextlib.contextmanager
def _deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:.*determinis")
@pytest.mark.parametrize(
    ("context", "reason"),
    [(_deterministic, "deterministic"), (torch.autograd.graph.save_on_cpu, "hooks on saved tensors")],
)
def test_it_steps_aside_for_a_caller_that_needs_eager_passes(context, reason, settled):
    with context():
        assert not settled.compare()
    assert reason in reasons()


def test_a_second_thread_ends_replay(settled):
    thread = threading.Thread(target=settled.step, args=(settled.replayed, settled.batch()))
    thread.start()
    thread.join()
    assert not settled.compare()
    assert "several threads" in reasons()


def test_a_skip_is_reported_and_strict_raises_for_true(tiny):
    with ck.use_backend("torch", strict=True):
        (skip,) = (each for each in ck.patch(tiny(), memory="least").skipped if each.part == "graphs")
        assert "its memory is limited" in skip.reason
        with pytest.raises(ck.PatchError, match=r"needs the part attention\. Pass graphs=False"):
            ck.patch(tiny(), graphs=True, attention=False)


def test_checkpoints_that_are_left_to_stock_are_not_replayed(twins):
    assert not twins(reentrant=False, patch={"memory": "stock"}).settle()
    assert 'memory is "stock"' in reasons()


def held():
    return sum(each.size for own in budget.budgets.values() for each in own.pools)


def test_unpatch_frees_the_graphs(settled, no_collector):
    assert held()
    ck.unpatch(settled.replayed)
    assert not held()


def test_a_model_that_is_moved_leaves_no_graphs(settled):
    settled.replayed.cpu()
    assert not held()


def test_a_trainer_logs_what_it_logs_as_stock_and_leaves_no_graphs(twins, settings, fresh_accelerate):
    transformers = pytest.importorskip("transformers")
    pair, logs = twins(), []
    rows = [{name: each[0].cpu() for name, each in pair.batch(20, 20).items()} for _ in range(8)]
    ck.unpatch(pair.eager)
    for model in pair:
        arguments = transformers.TrainingArguments(
            **settings | {"max_steps": 5, "learning_rate": 1e-3, "bf16": pair.device == "cuda"},
            gradient_checkpointing=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        if model is pair.replayed:
            ck.patch(trainer)
        trainer.train()
        logs.append(trainer.state.log_history)
    assert ck.summary().passes.replayed == 10 - EAGER_PASSES - 1
    assert not held()
    assert logs[1][-1]["total_flos"] == logs[0][-1]["total_flos"] > 0
    for name in ("loss", "grad_norm"):
        pair.assert_close(*(torch.tensor([each[name] for each in log[:-1]]) for log in logs))


def _by_callback(trainer, monkeypatch):
    callback = pytest.importorskip("transformers").TrainerCallback()
    callback.on_substep_end = lambda *args, **kwargs: None
    trainer.add_callback(callback)


def _by_gradient(trainer, monkeypatch):
    trained = (
        each for name, each in trainer.model.named_parameters() if each.requires_grad and "layers" in name
    )
    next(trained).register_hook(lambda gradient: None)


def _by_method(holder, name, monkeypatch):
    stock = getattr(type(holder), name)
    monkeypatch.setattr(
        type(holder), name, functools.wraps(stock)(lambda *args, **more: stock(*args, **more))
    )


# Each puts code of the user's among a step's passes.
MEDDLERS = {
    "callback": _by_callback,
    "hook": lambda trainer, monkeypatch: trainer.model.register_forward_hook(lambda *args: None),
    "gradient": _by_gradient,
    "trainer": lambda trainer, monkeypatch: _by_method(trainer, "compute_loss_context_manager", monkeypatch),
    "accelerator": lambda trainer, monkeypatch: _by_method(trainer.accelerator, "backward", monkeypatch),
    "nobody": lambda trainer, monkeypatch: None,
}


@pytest.mark.parametrize("meddler", MEDDLERS)
def test_a_step_checks_the_model_once_only_if_nobody_can_change_it(
    meddler, twins, settings, fresh_accelerate, monkeypatch
):
    transformers = pytest.importorskip("transformers")
    pair, checked, find = twins(), [], replaying.Replayer._find
    rows = [{name: each[0].cpu() for name, each in pair.batch(20, 20).items()} for _ in range(24)]
    changes = {"max_steps": 4, "gradient_accumulation_steps": 3, "per_device_train_batch_size": 2}
    trainer = transformers.Trainer(
        pair.replayed, transformers.TrainingArguments(**settings | changes), train_dataset=rows
    )
    ck.patch(trainer)
    MEDDLERS[meddler](trainer, monkeypatch)
    monkeypatch.setattr(
        replaying.Replayer, "_find", lambda *args: checked.append(trainer.state.global_step) or find(*args)
    )
    trainer.train()
    assert ck.summary().passes.replayed >= 6
    assert checked.count(3) == (1 if meddler == "nobody" else 3)


def test_outside_training_a_trainer_counts_the_model_as_it_is(tiny, batch, settings, fresh_accelerate):
    transformers = pytest.importorskip("transformers")
    ck.patch(trainer := transformers.Trainer(tiny(), transformers.TrainingArguments(**settings)))
    before = trainer.floating_point_ops(batch())
    del trainer.model.model.layers[1]
    assert before > trainer.floating_point_ops(batch()) == type(trainer).floating_point_ops(trainer, batch())


def test_a_trainer_counts_once_in_a_step_and_anew_after_an_interrupt(
    tiny, batch, settings, fresh_accelerate, monkeypatch
):
    transformers = pytest.importorskip("transformers")

    class Interrupt(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step:
                raise KeyboardInterrupt

    walked, walk = [], walks.parameters_of
    monkeypatch.setattr(walks, "parameters_of", lambda model: walked.append(model) or walk(model))
    rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 32
    arguments = transformers.TrainingArguments(
        **settings | {"max_steps": 3, "gradient_accumulation_steps": 2, "optim": "sgd"}
    )
    ck.patch(trainer := transformers.Trainer(tiny(), arguments, train_dataset=rows, callbacks=[Interrupt()]))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert len(walked) == 2
    before = trainer.floating_point_ops(batch())
    del trainer.model.model.layers[1]
    assert before > trainer.floating_point_ops(batch()) == type(trainer).floating_point_ops(trainer, batch())


def test_large_gradients_are_replayed_unless_other_ranks_wait_for_them(twins, monkeypatch):
    monkeypatch.setattr(replays, "_MOST_SHARED_GRADIENTS", 0)
    assert twins(lora=None).settle(), reasons()
    monkeypatch.setattr(replays, "has_ranks", lambda: True)
    assert not twins(lora=None).settle()
    assert "other ranks would wait" in reasons()


def test_room_is_left_for_an_optimiser_that_has_not_stepped(twins, card):
    if card is None:
        pytest.skip("it needs the pretend card")
    pair = twins(lora=None)
    card.leave_room_for(3 * sum(each.nbytes for each in pair.replayed.model.layers.parameters()))
    assert not pair.settle()
    for model in pair:
        torch.optim.SGD(model.parameters(), lr=0).step()
    assert pair.settle(), reasons()


def test_train_still_reaches_every_module(tiny):
    model, calls = tiny(), []
    ck.patch(model)
    layer_of(model).mlp.up_proj.training = False
    assert all(each.training for each in model.train().modules())
    layer_of(model).mlp.up_proj.train = calls.append
    model.train()
    assert calls == [True]
    assert not layer_of(model.eval()).mlp.down_proj.training


def test_a_model_that_is_dropped_takes_its_graphs_along(twins, card, no_collector):
    if card is not None:
        pytest.skip("a pretend graph holds the layers")
    pair = twins(lora=None)
    assert pair.settle()
    decoder = weakref.ref(pair.replayed.model)
    del pair
    assert (decoder(), held()) == (None, 0)


def test_a_pickle_holds_no_graph(settled):
    torch.save(settled.replayed, file := io.BytesIO())
    settled.replayed = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert not settled.compare()
    assert settled.settle()


def test_graphs_give_way_to_other_needs(twins, card):
    if card is None:
        pytest.skip("it needs a pretend card")
    pair = twins(reentrant=False)
    assert pair.settle()
    card.is_shared = True
    assert not pair.settle()
    assert not held()
    card.is_shared = False
    assert pair.settle()
    pair.replayed.generate(input_ids=pair.batch(4)["input_ids"], max_new_tokens=1)
    assert held()
    card.others = card.usable // 2
    pair.replayed.generate(input_ids=pair.batch(4)["input_ids"], max_new_tokens=1)
    assert not held()
    card.peak = card.usable
    assert not pair.settle()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fp8", "nf4", "dora", "experts' adapters", "triton"])
def test_other_kinds_of_layer_are_replayed(kind, tiny, monkeypatch, tmp_path):
    peft = pytest.importorskip("peft")
    wait_for_the_host(monkeypatch, "cuda")
    model = tiny(device="cuda", **SIZES | (EXPERTS if "experts" in kind else {})).bfloat16()
    if kind == "nf4":
        pytest.importorskip("bitsandbytes")
        config = pytest.importorskip("transformers").BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
        )
        model.save_pretrained(tmp_path)
        model = model.from_pretrained(tmp_path, quantization_config=config, device_map={"": "cuda"})
    targets = {"target_modules": ["q_proj", "o_proj"] if "experts" in kind else "all-linear"}
    targets |= {"target_parameters": ["mlp.experts.gate_up_proj"]} if "experts" in kind else {}
    if kind != "fp8":
        config = peft.LoraConfig(r=16, init_lora_weights=False, use_dora=kind == "dora", **targets)
        model = peft.get_peft_model(model, config)
    with ck.use_backend("nvidia-cutedsl" if kind not in ("nf4", "triton") else "nvidia-triton", strict=True):
        pair = Twins(model.train(), "cuda", precision="fp8" if kind == "fp8" else None)
        pair.settle()
        assert pair.settle(pair.batch(16, 9, 7)), reasons()
