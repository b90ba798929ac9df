"""What `patch` changes, what it leaves alone, and what a patched model survives."""

import copy
import functools
import inspect
import io
import pickle
import sys
import types

import pytest
import torch

import cutekernels as ck


def expected_ops(family, attends=True):
    """On a GPU, attention stays stock in fp32."""
    shared = set() if family == "phi3" else {"linears"}  # Its q, k and v are one layer.
    rotation = "qk_norm" if family in ("qwen3", "gemma3_text") else "rope"
    always = {"rms_norm", "fused_add_rms_norm", "gated_mlp", rotation, "fused_linear_cross_entropy"}
    return always | shared | {"attention"} if attends else always | shared


def classes(model):
    return [type(module) for module in model.modules()]


def test_each_family_gives_the_stock_loss_and_gradients(family, pair, batch, assert_alike, model_target):
    stock, patched = pair(family, model_target.device)
    ops = assert_alike(stock, patched, batch(device=model_target.device))
    assert ops == expected_ops(family, model_target.device == "cpu")


def test_bf16_autocast_over_fp32_weights(family, pair, batch, assert_alike, model_target):
    stock, patched = pair(family, model_target.device)
    for model in (stock, patched):
        model.forward = torch.autocast(model_target.device, torch.bfloat16)(model.forward)
    assert assert_alike(stock, patched, batch(device=model_target.device), tolerance=0.03) == expected_ops(
        family
    )


def test_gemma3_with_its_vision_tower(tiny, batch, assert_alike):
    import transformers

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny("gemma3_text").config.to_dict()
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 8, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=260,
    )
    stock = transformers.Gemma3ForConditionalGeneration(config).train()
    torch.nn.init.normal_(stock.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    patched = copy.deepcopy(stock)
    assert not ck.patch(patched).skipped
    inputs = batch() | {"pixel_values": torch.randn(2, 3, 8, 8)}
    inputs["input_ids"][:, :4] = 260
    inputs["token_type_ids"] = (inputs["input_ids"] == 260).long()
    assert assert_alike(stock, patched, inputs, tolerance=1e-4) == expected_ops("gemma3_text", False) | {
        "layer_norm"
    }


@pytest.mark.parametrize(
    ("part", "ops"),
    [
        ("norm", {"rms_norm", "fused_add_rms_norm"}),
        ("mlp", {"gated_mlp"}),
        ("projections", {"linears"}),
        ("rope", {"rope"}),
        ("loss", {"fused_linear_cross_entropy"}),
        ("attention", {"attention"}),
        ("unpad", set()),
    ],
)
def test_one_part_alone_replaces_the_earlier_choices(part, ops, pair, batch, assert_alike):
    stock, patched = pair()
    parts = "norm", "mlp", "rope", "projections", "loss", "attention", "unpad", "memory"
    report = ck.patch(patched, **{name: name == part for name in parts})
    assert {entry.part for entry in report.applied} == {part} | ({"graphs"} if part == "attention" else set())
    assert assert_alike(stock, patched, batch()) == ops


def test_it_changes_one_instance_and_is_idempotent_and_reversible(family, tiny, batch):
    model, other = tiny(family), tiny(family)
    before, attributes = classes(model), [set(vars(module)) for module in model.modules()]
    parameters, signature = model.state_dict(keep_vars=True), inspect.signature(model.forward)
    random_state = torch.get_rng_state()
    report = ck.patch(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not ck.summary()
    once = classes(model)
    assert (ck.patch(model), classes(model), report.skipped) == (report, once, ())
    assert [kind.__name__ for kind in once] == [kind.__name__ for kind in before]
    assert inspect.signature(model.forward) == signature
    assert list(map(id, model.state_dict(keep_vars=True).values())) == list(map(id, parameters.values()))
    assert model.state_dict().keys() == parameters.keys()
    model(**batch())

    ck.unpatch(model)
    assert classes(model) == classes(other) == before
    assert [set(vars(module)) for module in model.modules()] == attributes
    with ck.trace() as calls:
        assert torch.equal(model(**batch()).loss, other(**batch()).loss)
    assert not calls


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "treat", [copy.deepcopy, saved_and_loaded, lambda model: model.eval().double().float().train()]
)
def test_it_survives(treat, pair, batch, assert_alike):
    stock, patched = pair("llama")
    treated = treat(patched)
    assert classes(treated) == classes(patched)
    assert treated.lm_head.weight is treated.model.embed_tokens.weight
    assert assert_alike(stock, treated, batch()) == expected_ops("llama")


def test_a_pickle_of_format_1_opens():
    start = (
        b"ccutekernels.integrations\nrevive\n(ctorch.nn.modules.normalization\nLayerNorm\nVlayer_norm\ntR."
    )
    module = pickle.loads(start)
    module.__setstate__(vars(torch.nn.LayerNorm(8)))
    with ck.testing.expect_native("torch"), ck.use_backend("torch"):
        module(torch.randn(2, 8))


def test_the_names_in_pickles_stay(pair):
    names = {m.__reduce_ex__(2)[1][-1] for f in ("llama", "gemma2") for m in pair(f)[1].modules()}
    assert names >= {"llama_norm", "gemma_norm", "layer", "language_model", "head"}
    assert names >= {"gated_mlp+lora", "attention+projections+lora+boundaries"}
    assert "decoder+attention+unpad+labelled+unlabelled+graphs+memory=auto" in names
    assert vars(pair()[1])["_cutekernels_loss"] == {
        "logits": "lazy",
        "chunk_size": None,
        "skip_ignored": False,
        "lora": True,
    }


def test_a_checkpoint_opens_as_the_stock_model(pair, batch, tmp_path):
    import transformers

    stock, patched = pair("llama")
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (classes(loaded), loaded.config.architectures) == (classes(stock), ["LlamaForCausalLM"])
    assert torch.equal(loaded(**batch()).loss, stock(**batch()).loss)


def test_generate(family, pair, batch, model_target):
    prompt = batch(device=model_target.device)["input_ids"][:, :9]
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    wanted, found = (model.eval().generate(prompt, **options) for model in pair(family, model_target.device))
    assert torch.equal(found.sequences, wanted.sequences)
    torch.testing.assert_close(found.logits, wanted.logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, pair, batch, assert_alike, model_target):
    stock, patched = pair(device=model_target.device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ops = assert_alike(stock, patched, batch(device=model_target.device))
    assert ops == expected_ops("qwen3", model_target.device == "cpu")


@pytest.mark.filterwarnings("ignore:cutekernels does not run")
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "phi3"])
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward"])
def test_hooks_added_later_see_what_they_see_in_the_stock_model(kind, family, pair, batch, assert_alike):
    seen = [{}, {}]
    models = pair(family)
    for model, log in zip(models, seen, strict=True):
        for name, module in model.model.layers.named_modules():
            if name.endswith(("norm", "_fn")):
                hook = functools.partial(
                    lambda log, name, module, *values: log.update({name: values}), log, name
                )
                getattr(module, f"register_{kind}_hook")(hook)
    ops = assert_alike(*models, batch())
    assert ops - {"linear", "linears"} == {"attention", "rms_norm", "rope", "fused_linear_cross_entropy"}
    torch.testing.assert_close(seen[1], seen[0])
    assert len(seen[0]) >= 6


def test_hidden_states_are_those_of_the_stock_model(pair, batch):
    wanted, found = (model(**batch(), output_hidden_states=True).hidden_states for model in pair())
    torch.testing.assert_close(found, wanted)


def test_a_wider_norm_weight_widens_the_result_as_in_the_stock_model(pair):
    x = torch.randn(2, 64).bfloat16()
    wanted, found = (model.model.norm(x) for model in pair())
    torch.testing.assert_close(found, wanted, rtol=2**-7, atol=0)


@pytest.mark.filterwarnings("ignore:cutekernels does not run")
def test_modules_under_accelerates_device_hooks(tiny, batch, assert_alike):
    hooks = pytest.importorskip("accelerate.hooks")
    stock, model = tiny("llama"), tiny("llama")
    for module in model.model.modules():
        if module.state_dict():
            hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    skips = {(each.kind, "hook" in each.reason) for each in ck.patch(model).skipped}
    assert skips == {("Linear", True), ("LlamaModel", True)}
    assert assert_alike(stock, model, batch()) == {
        "attention",
        "rms_norm",
        "rope",
        "swiglu",
        "fused_linear_cross_entropy",
    }
    ck.unpatch(model)
    assert not assert_alike(stock, model, batch())


def test_torch_norms_in_any_model(assert_alike, model_target):
    class Net(torch.nn.ModuleList):
        def forward(self, x):
            return sum(norm(x) for norm in self)

    norms = torch.nn.GroupNorm(2, 4), torch.nn.LayerNorm((3, 8)), torch.nn.RMSNorm(8), ck.nn.RMSNorm(8)
    stock = Net(norms).to(model_target.device)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    patched = copy.deepcopy(stock)
    report = ck.patch(patched)
    assert [(entry.module, entry.effect) for entry in report.applied] == [
        ("0", "group_norm"),
        ("1", "layer_norm"),
        ("2", "rms_norm"),
    ]
    x = torch.randn(2, 4, 3, 8, device=model_target.device)
    ops = assert_alike(stock, patched, {"x": x}, lambda y: y.square().sum())
    assert ops == {"group_norm", "layer_norm", "rms_norm"}


def with_instance_forward(model, monkeypatch):
    mlp = model.model.layers[0].mlp
    mlp.forward = types.MethodType(lambda self, x: 2 * type(self).forward(self, x), mlp)


def with_subclassed_norm(model, monkeypatch):
    class DoubledRMSNorm(type(model.model.norm)):
        def forward(self, x):
            return 2 * super().forward(x)

    model.model.norm.__class__ = DoubledRMSNorm


def with_other_rotation(model, monkeypatch):
    monkeypatch.setattr(sys.modules[type(model).__module__], "rotate_half", lambda x: -x)


def with_relu(model, monkeypatch):
    model.model.layers[1].mlp.act_fn = torch.nn.ReLU()


def with_own_loss(model, monkeypatch):
    model.loss_function = lambda logits, **_: logits.square().mean()


def without_source(model, monkeypatch):
    def getsource(function):
        raise OSError

    monkeypatch.setattr(inspect, "getsource", getsource)


def with_unknown_source(model, monkeypatch):
    getsource = inspect.getsource
    monkeypatch.setattr(
        inspect, "getsource", lambda f: getsource(f).replace("* self.up_proj", "+ self.up_proj")
    )


@pytest.mark.parametrize(
    ("alter", "parts", "reason"),
    [
        (with_instance_forward, {"mlp"}, "replaced on the instance"),
        (with_subclassed_norm, {"norm"}, "neither an RMSNorm nor"),
        (with_other_rotation, {"rope"}, "not the usual rotation"),
        (with_relu, {"mlp"}, "ReLU, is neither"),
        (with_own_loss, {"loss"}, "loss_function of its own"),
        (without_source, {"norm", "mlp", "rope"}, "source of its forward is not installed"),
        (with_unknown_source, {"mlp"}, "not written in a way"),
    ],
)
def test_what_is_not_proved_safe_is_left_alone(alter, parts, reason, tiny, batch, assert_alike, monkeypatch):
    stock = tiny("llama")
    alter(stock, monkeypatch)
    model = copy.deepcopy(stock)
    with ck.use_backend("torch", strict=True), pytest.raises(ck.PatchError, match=reason):
        ck.patch(model)
    assert classes(model) == classes(stock)
    ck.patch(model)
    assert assert_alike(stock, model, batch())
    report = ck.patch(model, attention=False, unpad=False)
    assert {entry.part for entry in report.skipped} == parts
    assert all(reason in entry.reason for entry in report.skipped)
    assert assert_alike(stock, model, batch())


def test_a_patch_that_changes_nothing_warns():
    with pytest.warns(UserWarning, match="changed nothing in this Linear"):
        assert str(ck.patch(torch.nn.Linear(2, 2))) == "nothing to patch"


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("model", "llama", TypeError),
        ("norm", "yes", TypeError),
        ("logits", "sometimes", ValueError),
        ("chunk_size", 0, ValueError),
        ("skip_ignored", None, TypeError),
        ("experts", "all", TypeError),
        ("projections", "qkv", TypeError),
        ("lora", 16, TypeError),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(name, value, error):
    model = torch.nn.LayerNorm(4)
    with pytest.raises(error, match=f"^{name} must"):
        ck.patch(**{"model": model, name: value})
    assert type(model) is torch.nn.LayerNorm


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning", "ignore:`torch.jit:FutureWarning")
@pytest.mark.parametrize(
    "compile_", [torch.jit.script, lambda module: torch.jit.trace(module, torch.ones(8))]
)
def test_torchscript_modules_are_left_alone(compile_, assert_alike):
    stock = torch.nn.Sequential(
        torch.nn.LayerNorm(8),
        compile_(torch.nn.GELU()),
        compile_(torch.nn.LayerNorm(8, elementwise_affine=False)),
    )
    model = copy.deepcopy(stock)
    report = ck.patch(model)
    assert [entry.module for entry in report.applied] == ["0"]
    assert list(map(str, report.skipped)) == ["norm of 2 (LayerNorm): it is compiled by TorchScript"]
    assert assert_alike(stock, model, {"input": torch.randn(3, 8)}, lambda y: y[:, 0].sum()) == {"layer_norm"}
    ck.unpatch(model)
    assert type(model[0]) is torch.nn.LayerNorm
