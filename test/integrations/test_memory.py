"""`patch(memory=...)` gives the bits of plain checkpoints, whatever it keeps on a pretend card."""

import copy
import functools
import gc
import io
import warnings
import weakref

import pytest
import torch
from cards import ATTENTION, LAYER, PretendCard
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cutekernels as ck
from cutekernels.core import tiles
from cutekernels.integrations.memory import host, offload, passes
from cutekernels.integrations.memory.card import Usage
from cutekernels.integrations.memory.costs import Costs
from cutekernels.integrations.memory.frames import Keeps
from cutekernels.integrations.memory.policy import GIB

LAYERS = 4
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
KINDS = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_.*able` is deprecated")


@pytest.fixture
def card(monkeypatch):
    with ck.use_backend("torch", strict=True):
        yield PretendCard(monkeypatch)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "FEWEST_TOKENS", 128)
    monkeypatch.setattr(offload, "BLOCK", 2**14)
    monkeypatch.setattr(offload, "pool_of", functools.cache(offload.Pool))


@pytest.fixture
def compared(tiny):
    """A model with `memory="stock"`, and one with the given policy."""

    def build(
        memory="auto", family="qwen3", lora=False, checkpoints=True, reentrant=False, patch=None, **sizes
    ):
        model = tiny(family, num_hidden_layers=LAYERS, **sizes)
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        if lora:
            peft = pytest.importorskip("peft")
            config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.2, init_lora_weights=False)
            model = peft.get_peft_model(model, config).train()
        models = model, copy.deepcopy(model)
        for each, policy in zip(models, ("stock", memory), strict=True):
            ck.patch(each, memory=policy, **patch or {})
        return models

    return build


def step(model, inputs, between=lambda outputs: None):
    """The loss, the gradients and the generator's state; and what `memory` counted."""
    torch.manual_seed(1)
    model.zero_grad()
    ck.reset_summary()
    outputs = model(**inputs)
    between(outputs)
    outputs.loss.backward()
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    return [outputs.loss, torch.get_rng_state(), *gradients], ck.summary().layers


def assert_same_bits(models, inputs, between=lambda outputs: None):
    (wanted, _), (found, layers) = (step(each, inputs, between) for each in models)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    return layers


def assert_close(models, inputs):
    (wanted, _), (found, layers) = (step(each, inputs) for each in models)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-6)
    return layers


def reasons():
    return " ".join({each.reason for each in ck.summary().lost if each.op == "memory"})


def padded(inputs):
    mask = torch.ones_like(inputs["input_ids"])
    mask[1, -5:] = 0
    return inputs | {"attention_mask": mask, "labels": inputs["labels"].masked_fill(mask == 0, -100)}


@KINDS
@pytest.mark.parametrize(
    "kind",
    [
        {"lora": True},
        {"family": "gemma2"},
        {"family": "qwen3_moe", **EXPERTS},
        {"family": "gpt2", "n_inner": 96, "patch": {"mlp": None}},
        {
            "attention_dropout": 0.2,
            "patch": dict.fromkeys(("norm", "mlp", "rope", "attention", "unpad"), False),
        },
    ],
    ids=["lora", "gemma2", "experts", "gpt2", "memory alone"],
)
def test_auto_recomputes_only_in_its_first_pass(kind, reentrant, compared, card, batch):
    models = compared(reentrant=reentrant, **kind)
    assert assert_same_bits(models, padded(batch())) == (LAYERS, LAYERS, 0, 0)
    for index in (1, 2):
        assert assert_same_bits(models, padded(batch(index))) == (LAYERS, 0, 0, 0)
    assert not card.kept


@KINDS
@pytest.mark.parametrize(
    ("room", "kept"),
    [
        (2 * LAYER + 3 * ATTENTION, ["ATTENTION"] * 2 + ["EVERYTHING"] * 2),
        (5 * ATTENTION, ["ATTENTION"] * 4),
        (ATTENTION * 5 // 2, ["ATTENTION"] * 2),
        (0, []),
    ],
)
def test_the_first_layers_give_way_and_attention_goes_last(room, kept, reentrant, compared, card, batch):
    models = compared(lora=True, reentrant=reentrant)
    assert_same_bits(models, batch())
    card.leave_room_for(room)
    seen = []
    layers = assert_same_bits(models, padded(batch(1)), lambda outputs: seen.append(card.kept))
    assert seen[-1] == kept
    assert layers == (LAYERS, LAYERS - kept.count("EVERYTHING"), kept.count("ATTENTION"), 0)
    calls = sum(count for path, count in ck.summary().items() if path[:2] == ("attention", "forward"))
    assert calls == 2 * LAYERS - len(kept)


def test_the_delta_rules_outputs_are_kept_as_attentions_are(compared, card, batch, monkeypatch):
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "full_attention_interval": LAYERS}
    models = compared("auto", "qwen3_5_text", lora=True, **sizes)
    assert_same_bits(models, batch())
    monkeypatch.setattr(passes.Pass, "_choose", lambda *args: Keeps.ATTENTION)
    assert assert_same_bits(models, padded(batch(1))).with_attention_kept == LAYERS
    calls = {path.op: count for path, count in ck.summary().items() if path.phase == "forward"}
    assert (calls["gated_delta_rule.solve"], calls["causal_conv1d"]) == (LAYERS - 1, 2 * (LAYERS - 1))


def test_any_room_at_any_moment_gives_the_same_bits(compared, card, batch):
    models = compared(lora=True)
    wanted, _ = step(models[0], padded(batch()))
    usage = card.usage

    @settings(max_examples=12)
    @given(st.randoms(use_true_random=False))
    def check(random):
        card.usage = lambda: card.leave_room_for(random.uniform(0, 5) * LAYER) or usage()
        torch.testing.assert_close(step(models[1], padded(batch()))[0], wanted, rtol=0, atol=0)

    check()


def test_a_retained_graph_gives_its_gradients_twice_though_the_cache_is_dropped(compared, card, batch):
    models = compared(lora=True)
    assert_same_bits(models, batch())

    def first_backward(outputs):
        outputs.loss.backward(retain_graph=True)
        with torch.no_grad():
            models[0](**batch(), use_cache=True)

    assert assert_same_bits(models, batch(), first_backward).recomputed == LAYERS


def test_what_a_layer_keeps_is_freed_with_its_graph(compared, card, batch):
    _, model = compared()
    step(model, batch())
    seen = []
    model.model.layers[1].register_forward_pre_hook(
        lambda _, args: seen.append(weakref.ref(args[0].untyped_storage()))
    )
    gc.disable()
    try:
        outputs = model(**batch())
        assert (len(card.kept), seen[0]() is None) == (LAYERS, False)
        del outputs
        assert (card.kept, seen[0]()) == ([], None)
    finally:
        gc.enable()


def test_a_kept_tensor_that_is_overwritten_is_made_again(compared, card, batch):
    models, kept = compared(patch={"mlp": False}), []
    for each in models:
        each.model.layers[1].mlp.up_proj.register_forward_hook(lambda *args: kept.append(args[2]))
    assert_same_bits(models, batch())
    assert assert_same_bits(models, batch(), lambda outputs: kept[-1].detach().zero_()).recomputed == 1


def test_a_longer_batch_leaves_its_head_more_room(compared, card, batch):
    _, model = compared()

    def head(outputs):
        card.turnover += LAYER
        card.peak = max(card.peak, card.usage().allocated + LAYER)

    card.leave_room_for(5.5 * LAYER)
    assert [step(model, batch(), head)[1].recomputed for _ in range(2)] == [LAYERS, 0]
    assert step(model, batch(length=240))[1] == (LAYERS, LAYERS, 0, 0)


def test_logits_that_are_read_for_the_first_time_get_room(compared, card, batch, monkeypatch):
    models = compared()
    assert_same_bits(models, batch())
    card.leave_room_for(4.5 * LAYER)
    monkeypatch.setattr("cutekernels.integrations.lm_head.projection._BYTES_FOR_A_LOGIT", LAYER // (48 * 264))
    assert assert_same_bits(models, batch()).recomputed == 0
    assert assert_same_bits(models, batch(), lambda outputs: outputs.logits.argmax(-1)).recomputed == 1


def test_a_neighbour_gets_the_card_back(compared, card, batch):
    models = compared()
    assert_same_bits(models, batch())
    card.is_shared = True
    assert not any(assert_same_bits(models, batch()))
    assert card.gave_back
    assert "another process uses the card" in reasons()
    card.is_shared = False
    assert assert_same_bits(models, batch()) == (LAYERS, 0, 0, 0)


@pytest.mark.parametrize("place", ["model.layers.2", "model.norm", "the loss"])
def test_running_out_of_memory_drops_the_cache_and_goes_on(place, compared, card, batch):
    models = compared(lora=True)

    def allocate(*args):
        if card.kept:
            raise torch.OutOfMemoryError("planted")

    for each in (model.base_model.model for model in models):
        if place == "the loss":
            loss = each.loss_function
            each.loss_function = lambda *args, loss=loss, **kwargs: allocate() or loss(*args, **kwargs)
        else:
            each.get_submodule(place).register_forward_hook(allocate)
    with warnings.catch_warnings(action="ignore"):  # The loss is no longer fused.
        assert_same_bits(models, batch())
        assert assert_same_bits(models, batch()).recomputed == LAYERS
    assert "was run again with nothing kept" in reasons()


def test_running_out_with_nothing_kept_raises(compared, card, batch):
    _, model = compared()
    step(model, batch())
    calls = []

    def fail(*args):
        calls.append(1)
        raise torch.OutOfMemoryError("planted")

    model.model.layers[0].register_forward_pre_hook(fail)
    with pytest.raises(torch.OutOfMemoryError, match="planted"):
        model(**batch())
    assert calls == [1]


def count_calls(layer):
    layer.mlp.register_buffer("calls", torch.zeros(()))
    layer.mlp.register_forward_pre_hook(lambda mlp, args: mlp.calls.add_(1) is None or None)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: count_calls(model.model.layers[2]), "changes its buffers"),
        (
            lambda model: model.gradient_checkpointing_enable(
                {"use_reentrant": False, "preserve_rng_state": False}
            ),
            "plain ones",
        ),
    ],
)
def test_where_recomputing_has_an_effect_it_stays(change, reason, compared, card, batch):
    models = compared(attention_dropout=0.2)
    for each in models:
        change(each)
    for _ in range(2):
        assert assert_same_bits(models, batch()).recomputed == LAYERS
    assert reason in reasons()
    torch.testing.assert_close(*(each.state_dict() for each in models))


def test_a_reentrant_checkpoint_still_hides_the_routers_from_their_loss(compared, card, batch):
    models = compared(family="qwen3_moe", reentrant=True, output_router_logits=True, **EXPERTS)
    for _ in range(2):
        assert assert_same_bits(models, batch()).recomputed == LAYERS
    assert "reentrant" in reasons()


def test_a_reentrant_checkpoint_still_cuts_what_layers_hand_each_other(compared, card, batch):
    shared = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    sizes = {"vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 16, "global_head_dim": 16}
    with ck.use_backend("torch"):
        models = compared(family="gemma4_text", reentrant=True, **shared, **sizes)
    for _ in range(2):
        assert assert_same_bits(models, batch()).recomputed == LAYERS


@pytest.mark.parametrize("memory", ["auto", "least"])
def test_a_layer_with_a_forward_of_its_own_keeps_its_checkpoint(memory, tiny, batch):
    model, calls = tiny(), []
    model.gradient_checkpointing_enable()
    layer = model.model.layers[1]
    layer.forward = functools.partial(layer.forward)
    layer.mlp.register_forward_pre_hook(lambda *args: calls.append(1))
    assert "memory" in {each.part for each in ck.patch(model, memory=memory).skipped}
    step(model, batch())
    assert len(calls) == 2


def test_a_pass_that_fills_the_callers_cache_is_not_run_twice(compared, card, batch, tiny):
    (_, model), other = compared(), tiny().eval()
    ck.patch(other, memory="stock", attention=False, unpad=False)
    step(model, batch())
    cache, outputs = other(**batch(), use_cache=True).past_key_values, model(**batch())
    assert card.kept
    other.model.register_forward_pre_hook(lambda *args: pytest.fail("it kept some") if card.kept else None)
    other(batch()["input_ids"], None, None, cache)
    outputs.loss.backward()


@pytest.mark.parametrize("memory", ["auto", "least"])
def test_the_callers_own_hooks_and_checkpoints_are_left_alone(memory, compared, card, batch):
    models = compared(memory)
    assert_close(models, batch())
    with torch.autograd.graph.save_on_cpu():
        assert not assert_close(models, batch()).offloaded
    assert "its own hooks" in reasons()
    for each in models:
        each.model.forward = functools.partial(checkpoint, each.model.forward, use_reentrant=False)
    assert not assert_close(models, batch()).offloaded


def test_auto_follows_the_users_setting_as_it_changes(compared, card, batch):
    models = compared(checkpoints=False)
    assert not any(assert_same_bits(models, batch()))
    for each in models:
        each.gradient_checkpointing_enable()
        each.model.layers[1].gradient_checkpointing = False
    assert [assert_same_bits(models, batch())[:2] for _ in range(2)] == [(3, 3), (3, 0)]
    ck.unpatch(models[1])
    assert [vars(each)["gradient_checkpointing"] for each in models[1].model.layers] == [
        True,
        False,
        True,
        True,
    ]
    assert not any(step(models[1], batch())[1])


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "kind",
    [
        {"lora": True},
        {"lora": True, "reentrant": True},
        {"checkpoints": False},
        {"family": "phi3"},
        {"family": "qwen3_moe", **EXPERTS},
        {"family": "gpt2", "n_inner": 96, "checkpoints": False, "patch": {"mlp": None}},
    ],
    ids=["lora", "reentrant", "no checkpoints", "phi3", "experts", "gpt2"],
)
def test_least_tiles_and_offloads(kind, compared, card, batch):
    models, inputs = compared("least", **kind), padded(batch(length=150))
    with ck.trace() as calls:
        assert assert_close(models, inputs) == (LAYERS, LAYERS, 0, LAYERS - 1)
    ops = [call.op for call in calls if call.phase == "backward" and call.op.endswith("glu")]
    assert len(ops) == (0 if kind.get("family") == "gpt2" else (1 + 3) * LAYERS)
    assert any(vars(each).get("gradient_checkpointing") for each in models[1].modules()) == kind.get(
        "checkpoints", True
    )


def _around_mlps(model):
    for layer in model.model.layers:
        layer.mlp.forward = functools.partial(checkpoint, layer.mlp.forward, use_reentrant=False)


def _selective(model):
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": policy})


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.filterwarnings("ignore:.*the pass is given a cache")
@pytest.mark.parametrize(
    ("change", "given"), [(id, {"use_cache": True}), (_around_mlps, {}), (_selective, {})]
)
def test_least_works_with_checkpoints_that_are_not_its_own(change, given, compared, card, batch):
    models = compared("least", family="gemma3_text")
    for each in models:
        change(each)
    assert_close(models, batch(length=150) | given)


@pytest.mark.parametrize("memory", ["least", 8])
def test_a_checkpoint_that_the_user_did_not_ask_for_has_no_effect(memory, compared, card, batch):
    models = compared(memory, lora=True, checkpoints=False)

    def change_settings(outputs):
        for each in models:
            each.eval().get_decoder().layers[1].mlp.up_proj.scaling["default"] = 9.0

    for each in models:
        count_calls(each.get_decoder().layers[2])
    results = []
    for each in models:
        each.train().get_decoder().layers[1].mlp.up_proj.scaling["default"] = 1.0
        results.append(step(each, batch(), change_settings)[0])
        assert each.get_decoder().layers[1].mlp.up_proj.scaling["default"] == 9
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)
    assert [each.get_decoder().layers[2].mlp.calls for each in models] == [1, 1]


@pytest.mark.usefixtures("small_tiles")
def test_least_frees_the_inputs_and_reuses_its_blocks(compared, card, batch):
    _, model = compared("least", checkpoints=False, patch={"unpad": False})
    inputs, pool = [], offload.pool_of(torch.device("cpu"))
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    for _ in range(2):
        inputs.clear()
        loss = model(**batch(length=100)).loss
        assert ([each() is None for each in inputs[1:]], pool.free) == ([True, True, False], [])
        loss.backward()
        assert len(pool.free) == 3 * 4


@pytest.mark.usefixtures("small_tiles")
def test_inputs_stay_on_the_card_once_the_host_is_full(compared, card, batch, monkeypatch):
    spare = iter([2**20, 0, 0])
    monkeypatch.setattr(host, "spare_bytes", lambda: next(spare))
    with pytest.warns(UserWarning, match="the host has no room"):
        assert assert_close(compared("least"), batch()).offloaded == 1


@pytest.mark.usefixtures("small_tiles")
def test_an_overwritten_input_is_an_error_as_in_stock(compared, card, batch):
    inputs = []
    for model in compared("least"):
        model.model.layers[1].register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            step(model, batch(), lambda outputs: inputs[-1].detach().add_(1))


@pytest.mark.usefixtures("small_tiles")
def test_least_leaves_evaluation_and_generation_as_they_are(compared, card, batch):
    stock, model = compared("least", checkpoints=False)
    prompt = batch(length=150)["input_ids"]
    for mode in (True, False):
        wanted, found = (
            each.train(mode).generate(prompt, max_new_tokens=3, do_sample=False) for each in (stock, model)
        )
        assert torch.equal(found, wanted)
    assert ck.verify(model.train(), batch(length=150))
    with pytest.warns(UserWarning, match="the pass is given a cache"):
        assert not any(assert_close((stock.train(), model), batch() | {"use_cache": True}))


@pytest.mark.usefixtures("small_tiles")
def test_a_limit_is_met_in_the_fastest_way(compared, card, batch):
    models = compared(8, checkpoints=False)
    card.is_shared = True
    assert assert_close(models, batch()) == (LAYERS, LAYERS, 0, LAYERS - 1)
    assert assert_close(models, batch()) == (LAYERS, 0, 0, 0)
    card.others = 5 * GIB
    assert assert_close(models, batch()) == (LAYERS, 2, 2, 0)
    card.others = int(7.75 * GIB)
    assert assert_close(models, batch()) == (LAYERS, LAYERS, 0, LAYERS - 1)
    card.others = int(8.42 * GIB)
    with pytest.warns(UserWarning, match="memory=8 cannot be met. The least so far is 8.5 GiB"):
        assert_close(models, batch())
    card.others = int(8.2 * GIB)
    assert_close(models, batch())
    assert not reasons()


@pytest.mark.parametrize(
    ("value", "error"),
    [(value, ValueError) for value in ("24GB", "Auto", 0, -1, float("nan"), 24 * GIB)]
    + [(value, TypeError) for value in ([24], torch.tensor(24))],
)
def test_a_bad_policy_changes_nothing(value, error, tiny):
    model = tiny()
    with pytest.raises(error, match=r"^memory "):
        ck.patch(model, memory=value)
    assert type(model) is type(tiny())


def test_the_report_says_that_memory_is_traded_for_time(tiny):
    model = tiny()
    assert not ck.patch(model).notes
    model.gradient_checkpointing_enable()
    assert 'memory="stock"' in ck.patch(model).notes[0]
    effects = {None: ["recomputes what does not fit"], 7.5: ["stays within 7.5 GiB"], "stock": [], False: []}
    for memory, wanted in effects.items():
        assert [
            each.effect for each in ck.patch(model, memory=memory).applied if each.part == "memory"
        ] == wanted


def test_a_policy_that_was_asked_for_is_demanded_under_strict(tiny, card):
    model = tiny()
    model.model.forward = lambda *args, **kwargs: None
    assert "memory" in {each.part for each in ck.patch(model).skipped}
    for memory in ("least", 24, True):
        with pytest.raises(ck.PatchError, match="cannot patch the memory"):
            ck.patch(model, memory=memory)


@pytest.mark.parametrize("patch", [{}, {"attention": False, "unpad": False, "norm": False}])
@pytest.mark.parametrize(
    ("memory", "counts"), [("auto", (0, 0, 0)), (8.5, (0, 0, 0)), ("least", (LAYERS, 0, 3))]
)
def test_a_pickle_keeps_the_policy(memory, counts, patch, compared, card, batch):
    stock, model = compared(memory, patch=patch)
    model.disable_input_require_grads()  # Its hook is a local function.
    torch.save(model, file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert [assert_close((stock, model), batch()) for _ in range(2)][-1] == (LAYERS, *counts)


def test_a_bound_on_the_head_never_raises_its_estimate():
    costs = Costs()
    costs.note_head(100, Usage(10, 0, 90, 0), Usage(10, 0, 90, 500))
    assert (costs.head(50), costs.head(1000)) == (80, 800)
    costs.note_head(100, Usage(5, 0, 90, 0), Usage(5, 0, 90, 500))
    assert costs.head(100) == 80
    costs.note_head(100, Usage(70, 0, 90, 0), Usage(70, 0, 100, 500))
    costs.note_head(100, Usage(90, 0, 100, 0), Usage(90, 0, 100, 500))
    assert costs.head(100) == 30


@pytest.mark.parametrize(
    ("group", "files", "spare"),
    [
        ("0::/", {"memory.max": "max", "memory.current": "5"}, 50),
        (
            "0::/job/step",
            {
                "job/memory.max": "40",
                "job/memory.current": "30",
                "job/memory.stat": "anon 9\ninactive_file 8",
            },
            14,
        ),
        (
            "3:cpu:/\n2:memory:/x",
            {"memory/memory.limit_in_bytes": "20", "memory/memory.usage_in_bytes": "10"},
            8,
        ),
    ],
)
def test_pinned_memory_is_bounded_by_the_host_and_the_container(group, files, spare, tmp_path, monkeypatch):
    files = {
        name: "\n".join(f"{line}000" if line[-1].isdigit() else line for line in text.split("\n"))
        for name, text in files.items()
    }
    files |= {"self/cgroup": group, "meminfo": "MemTotal:   100 kB\nMemFree: 1 kB\nMemAvailable:  60 kB"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(host, "_GROUPS", tmp_path)
    assert host.spare_bytes() == pytest.approx(1000 * spare, rel=0.03)
