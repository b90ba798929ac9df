"""`patch` on transformers' mixtures of experts."""

import copy
import io
import types
import warnings

import pytest
import torch

import cutekernels as ck
from bench.census.small import small_model

MIXTURES = ["qwen3_moe", "qwen3_5_moe_text", "mixtral", "deepseek_v3", "glm4_moe", "olmoe", "gpt_oss"]

pytest.importorskip("transformers")


@pytest.fixture
def mixture():
    """A stock model whose experts reach gpt-oss's limits, and whose biases are not zero."""

    def build(family="qwen3_moe", device="cpu", implementation=None):
        model = small_model(family, torch.float32, device)
        for name, parameter in model.named_parameters():
            if ".experts." in name:
                parameter.data.normal_(std=0.5 if "gate_up" in name else 0.02)
            elif name.endswith("A_log"):  # Stock loses the gradient of a strong decay.
                parameter.data.uniform_(-2, 0)
        if implementation:
            model.set_experts_implementation(implementation)
        return model

    return build


@pytest.fixture
def both(mixture):
    def build(*args, **kwargs):
        stock = mixture(*args, **kwargs)
        ck.patch(model := copy.deepcopy(stock))
        return stock, model

    return build


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def skips(report):
    return {each.reason for each in report.skipped if each.part == "experts"}


@pytest.mark.parametrize("family", MIXTURES)
def test_a_family_keeps_its_loss_and_gradients(
    family, mixture, batch, assert_alike, model_target, lost_fusions
):
    stock = mixture(family, model_target.device)
    report = ck.patch(model := copy.deepcopy(stock), experts=True, norm=False)
    routed = [each.module for each in report.applied if each.effect == "moe_mlp"]
    assert [model.get_submodule(name) for name in routed] == experts_of(model) != []
    inputs = batch(device=model_target.device) | {"output_router_logits": True}  # For the auxiliary loss.
    inputs |= {"use_cache": False} if family == "qwen3_5_moe_text" else {}  # For its linear attention.
    with ck.trace() as calls:
        assert "moe_mlp" in assert_alike(stock, model, inputs, tolerance=1e-4)
    assert {call.module for call in calls if call.op.startswith("moe_mlp")} == set(routed)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert not lost_fusions()


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_each_of_transformers_own_implementations(family, implementation, both, batch, assert_alike):
    assert "moe_mlp" in assert_alike(*both(family, implementation=implementation), batch(), tolerance=1e-4)


def test_no_other_model_changes_and_unpatch_undoes_it(mixture, batch, assert_alike):
    model = mixture()
    other = type(model)(model.config)  # They share the configuration.
    other.load_state_dict(model.state_dict())
    stored = model.config.to_dict(), model.config._experts_implementation
    ck.patch(model)
    assert (model.config.to_dict(), model.config._experts_implementation) == stored
    assert not assert_alike(model, other, batch())
    ck.unpatch(model)
    assert not assert_alike(other, model, batch())
    assert all(each.config is model.config for each in experts_of(model))


def test_their_config_reads_writes_and_copies_as_the_models(both):
    _, model = both()
    experts = experts_of(model)[0]
    experts.config.router_aux_loss_coef = 0.5
    assert experts.config.router_aux_loss_coef == model.config.router_aux_loss_coef == 0.5
    assert copy.deepcopy(experts.config) == model.config
    experts.config = experts.config
    assert vars(experts)["config"] is model.config


def test_our_name_for_the_implementation_is_no_way_to_patch(both, batch):
    stock, _ = both()
    stock.set_experts_implementation("cutekernels.patch")
    with pytest.raises(ValueError, match=r"^experts_implementation .* call cutekernels\.patch"):
        stock(**batch())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, both, batch, assert_alike):
    stock, model = both("gpt_oss")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert "moe_mlp" in assert_alike(stock, model, batch() | {"use_cache": False}, tolerance=1e-4)


def test_frozen_experts_cost_no_products(both, batch, assert_alike):
    stock, model = both("gpt_oss")
    for experts in (*experts_of(stock), *experts_of(model)):
        experts.requires_grad_(False)
    with ck.trace() as calls:
        assert_alike(stock, model, batch(), tolerance=1e-4)
    assert {call.op for call in calls if call.op.startswith("moe_mlp") and call.op.endswith("_grad")} == {
        "moe_mlp.input_grad"
    }


def test_fp32_weights_under_autocast(both, batch, model_target):
    _, model = both("mixtral", model_target.device, "eager")
    with torch.autocast(model_target.device, torch.bfloat16):
        result = ck.verify(model, batch(device=model_target.device))
    assert result.passed, result
    assert {call.dtypes[0] for call in result.calls if call.op == "moe_mlp.down"} == {torch.bfloat16}


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_layers_share_one_graph_whatever_the_routing(family, both, batch, assert_alike, model_target):
    torch.compiler.reset()
    stock, model = both(family, model_target.device)
    for layer in model.model.layers:
        layer.mlp.compile(
            fullgraph=True, backend="inductor" if model_target.device == "cuda" else "aot_eager"
        )
    model.model.layers[0].mlp(torch.ones(2, 24, 64, device=model_target.device, requires_grad=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        for index in range(2):
            assert "moe_mlp" in assert_alike(stock, model, batch(index, model_target.device), tolerance=1e-4)


@pytest.mark.optional
def test_a_hub_kernel_for_the_whole_block_gives_way(mixture, batch, assert_alike, monkeypatch):
    kernels, stock, model = pytest.importorskip("kernels"), mixture(), mixture()
    monkeypatch.setattr(type(model.model.layers[0].mlp), "kernel_layer_name", "Block", raising=False)
    layer = type("Layer", (torch.nn.Module,), {"forward": lambda block, hidden_states: 0 * hidden_states})
    with kernels.use_kernel_mapping(
        {"Block": {"cpu": type("Repository", (), {"load": lambda self: layer})()}}
    ):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")
    assert not torch.equal(model(**batch()).loss, stock(**batch()).loss)
    assert "Qwen3MoeSparseMoeBlock" in "".join(ck.patch(model).notes)
    assert "moe_mlp" in assert_alike(stock, model, batch(), tolerance=1e-4)


def test_generation_gives_the_stock_tokens(both, batch):
    prompts = batch()["input_ids"]
    wanted, found = (each.eval().generate(prompts, max_new_tokens=8, do_sample=False) for each in both())
    assert torch.equal(found, wanted)


def test_the_whole_model_is_one_graph(both, batch, assert_alike):
    torch.compiler.reset()
    stock, model = both("mixtral")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert "moe_mlp" in assert_alike(stock, compiled, batch() | {"use_cache": False}, tolerance=1e-4)


def test_a_pickle_stays_patched(both, batch, assert_alike):
    stock, model = both("gpt_oss")
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert "moe_mlp" in assert_alike(stock, loaded, batch(), tolerance=1e-4)


def quantise(experts):
    experts.down_proj = torch.nn.Parameter(experts.down_proj.to(torch.float8_e4m3fn), requires_grad=False)


def rewrite(name, function):
    def change(experts):
        experts.__class__ = type("ChangedExperts", (type(experts),), {name: function})

    return change


def clamps_late(self, both):
    gate, up = both.chunk(2, -1)
    return self.act_fn(gate).clamp(max=3.0) * up


def clamps_one_half(self, both):
    gate, up = both.chunk(2, -1)
    return self.act_fn(gate) * up.clamp(-1e6, 1e6)


def drops_out(self, both):
    gate, up = both.chunk(2, -1)
    return torch.nn.functional.dropout(self.act_fn(gate) * up, 1e-9)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (quantise, "quantised"),
        (lambda experts: setattr(experts, "act_fn", torch.nn.ReLU()), "ReLU, is neither"),
        (lambda experts: setattr(experts, "has_gate", False), "no gate"),
        (lambda experts: setattr(experts, "has_post_expert_norm", True), "a norm of its own"),
        (lambda experts: setattr(experts, "_apply_gate", print), "gate was replaced"),
        (lambda experts: setattr(experts, "forward", print), "forward was replaced"),
        (lambda experts: setattr(experts.config, "_experts_implementation", "sonicmoe"), "'sonicmoe'"),
        (rewrite("forward", lambda self, x, index, weights: x), "common interface"),
        (rewrite("_apply_gate", clamps_late), "Gate can describe"),
        (rewrite("_apply_gate", clamps_one_half), "Gate can describe"),
        (rewrite("_apply_gate", drops_out), "it calls dropout"),
    ],
)
def test_other_experts_are_reported_and_are_an_error_only_on_demand(change, reason, mixture):
    model = mixture("mixtral")
    for experts in experts_of(model):
        change(experts)
    with ck.use_backend("torch", strict=True):
        with pytest.raises(ck.PatchError, match="Pass experts=False"):
            ck.patch(model, experts=True)
        assert not ck.patch(model, experts=False, attention=False, unpad=False).skipped
        report = ck.patch(model, attention=False, unpad=False)
    [found] = skips(report)
    assert reason in found
    row = ["experts", type(experts).__name__, "2", "skipped", "[1]"]
    assert row in map(str.split, str(report).splitlines())


def test_an_implementation_that_another_library_replaced_fails_the_probe(mixture, monkeypatch):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as functions

    usual = functions["grouped_mm"]
    monkeypatch.setitem(type(functions)._global_mapping, "grouped_mm", lambda *args: 1.01 * usual(*args))
    report = ck.patch(mixture(implementation="grouped_mm"))
    assert skips(report) == {"their forward is not a weighted sum of gated MLPs"}


@pytest.mark.parametrize(
    ("family", "change", "reason"),
    [
        ("gpt_oss", lambda experts: setattr(experts, "limit", 0.5), "gate was changed"),
        ("mixtral", lambda experts: setattr(experts, "act_fn", torch.nn.ReLU()), "activation was replaced"),
        (
            "mixtral",
            lambda experts: experts.act_fn.register_forward_hook(lambda *call: 2 * call[2]),
            "a hook",
        ),
        (
            "mixtral",
            lambda experts: setattr(experts.config, "_experts_implementation", "batched_mm"),
            "batched",
        ),
    ],
)
def test_it_steps_aside_from_a_later_change(family, change, reason, both, batch, assert_alike):
    stock, model = both(family)
    for experts in (*experts_of(stock), *experts_of(model)):
        change(experts)
    with pytest.warns(UserWarning, match=f"does not run moe_mlp in model.layers.0.mlp.experts: .*{reason}"):
        assert "moe_mlp" not in assert_alike(stock, model, batch(), tolerance=1e-4)


def test_it_steps_aside_from_an_input_of_another_dtype(both):
    stock, model = (experts_of(each)[0] for each in both("mixtral", implementation="grouped_mm"))
    weights, index = torch.rand(5, 8).topk(2)
    x = torch.randn(5, 64, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="differ in dtype"):
        assert torch.equal(model(x, top_k_index=index, top_k_weights=weights), stock(x, index, weights))


def test_decoding_with_batched_mm_is_counted_and_is_no_cause_for_a_warning(both, batch):
    stock, model = both()
    model.set_experts_implementation("batched_mm")
    with torch.no_grad(), warnings.catch_warnings(action="error", category=UserWarning):
        found, wanted = (each(batch()["input_ids"]).logits for each in (model, stock))
    torch.testing.assert_close(found, wanted)
    assert {(each.op, "decode" in each.reason) for each in ck.summary().lost} == {("moe_mlp", True)}


def test_explain_needs_no_values(both, batch):
    _, model = both()
    calls = ck.explain(model.bfloat16(), arch="sm_100", **batch())
    ours = [call for call in calls if call.op.startswith("moe_mlp")]
    assert {call.backend for call in ours} == {"nvidia-cutedsl", "cublas"}
    assert {call.phase for call in ours} == {"forward", "backward"}
    assert not any(call.syncs for call in ours)


TARGETS = ["experts.gate_up_proj", "experts.down_proj"]


def with_lora(model, targets=TARGETS):
    """A second adapter, of another rank and scale, is not active."""
    peft = pytest.importorskip("peft")

    def config(**options):
        return peft.LoraConfig(
            target_modules=[], target_parameters=targets, init_lora_weights=False, **options
        )

    torch.manual_seed(0)
    model = peft.get_peft_model(model, config(r=4, lora_alpha=6))
    model.add_adapter("other", config(r=3, use_rslora=True))
    return model


@pytest.fixture
def adapted(mixture):
    def build(*args, targets=TARGETS, **patch):
        stock = with_lora(mixture(*args), targets)
        ck.patch(model := copy.deepcopy(stock), **patch)
        return stock, model

    return build


@pytest.fixture
def fuses(batch, assert_alike):
    """Whether adapters reach `moe_mlp`. In either case, the loss and the gradients must be PEFT's."""

    def check(stock, model, device="cpu"):
        with ck.trace() as calls:
            assert_alike(stock, model, batch(device=device) | {"use_cache": False}, tolerance=1e-4)
        return "moe_mlp.adapter" in {call.op for call in calls}

    return check


def wrappers_of(model):
    return [each for each in model.modules() if type(each).__name__ == "ParamWrapper"]


@pytest.mark.parametrize(
    ("family", "targets"),
    [("qwen3_moe", TARGETS), ("gpt_oss", TARGETS), ("mixtral", TARGETS[:1]), ("mixtral", TARGETS[1:])],
)
def test_pefts_adapters_reach_moe_mlp_and_no_update_is_formed(
    family, targets, mixture, batch, fuses, model_target, lost_fusions, monkeypatch
):
    stock = with_lora(mixture(family, model_target.device), targets)
    report = ck.patch(model := copy.deepcopy(stock), lora=True, norm=False)
    assert [
        model.get_submodule(each.module) for each in report.applied if each.part == "lora"
    ] == wrappers_of(model)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert fuses(stock, model, model_target.device)
    assert not lost_fusions()
    monkeypatch.delattr(torch.nn.utils.parametrize, "ParametrizationList")  # PEFT adds an update with one.
    assert model(**batch(device=model_target.device)).loss.isfinite()
    assert not lost_fusions(but="graphs")  # Their proof runs PEFT's code.


@pytest.mark.parametrize("autocasts", [False, True])
def test_fp32_adapters_on_bf16_experts_round_no_worse_than_pefts(autocasts, mixture, batch, model_target):
    """PEFT rounds each sum of a weight and its update, so `verify` measures both against fp32."""
    model = with_lora(mixture("qwen3_moe", model_target.device).bfloat16())
    assert not ck.patch(model).notes
    with torch.autocast(model_target.device, torch.bfloat16, autocasts):
        result = ck.verify(model, batch(device=model_target.device))
    assert result.passed, result
    assert "moe_mlp.adapter_grad" in {call.op for call in result.calls}


def test_the_patch_follows_the_adapters_state(adapted, fuses, batch, lost_fusions):
    stock, model = both = adapted()
    for active in (["other"], ["default", "other"]):
        for each in both:
            each.base_model.set_adapter(active)
        assert fuses(stock, model)
    with stock.disable_adapter(), model.disable_adapter(), ck.trace() as calls:
        torch.testing.assert_close(model(**batch()).loss, stock(**batch()).loss)
    for each in both:
        each.merge_adapter()
    with ck.trace() as merged:
        torch.testing.assert_close(model(**batch()).loss, stock(**batch()).loss)
    assert {"moe_mlp.down", "moe_mlp.adapter"} & {call.op for call in (*calls, *merged)} == {"moe_mlp.down"}
    for each in both:  # The inner wrappers must then take out what they had merged.
        for outer in experts_of(each):
            outer.unmerge()
            outer.base_layer.enable_adapters(False)
    stock, model = (experts_of(each)[0] for each in both)
    weights, index = torch.rand(5, 8).topk(2)
    torch.testing.assert_close(model(x := torch.randn(5, 64), index, weights), stock(x, index, weights))
    assert not model.base_layer.merged
    assert not lost_fusions()


@pytest.mark.parametrize("reentrant", [False, True])
def test_adapters_under_checkpointing(reentrant, adapted, fuses):
    stock, model = adapted()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert fuses(stock, model)


def test_adapters_in_one_graph(adapted, fuses):
    torch.compiler.reset()
    stock, model = adapted()
    for layer in model.get_base_model().model.layers:
        layer.mlp.compile(fullgraph=True, backend="aot_eager")
    assert fuses(stock, model)


def test_adapters_in_a_pickle_and_after_unpatch_and_unloading(adapted, fuses, batch):
    stock, model = adapted()
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert fuses(stock, loaded)
    torch.testing.assert_close(loaded.merge_and_unload()(**batch()).loss, stock(**batch()).loss)
    ck.unpatch(model)
    assert not fuses(stock, model)
    assert list(map(type, wrappers_of(model))) == list(map(type, wrappers_of(stock)))


def test_peft_adds_the_update_itself_with_lora_off_or_after_the_patch(
    adapted, mixture, batch, fuses, assert_alike
):
    stock, unasked = adapted(lora=False)
    ck.patch(early := mixture())
    for model in (unasked, with_lora(early)):
        assert not fuses(stock, model)
        assert "moe_mlp" in assert_alike(stock, model, batch(), tolerance=1e-4)


@pytest.mark.parametrize(
    ("targets", "patch", "reason"),
    [(TARGETS, {"experts": False}, "are not patched"), (["mlp.gate.weight"], {}, "another kind")],
)
def test_other_wrappers_are_reported(targets, patch, reason, mixture, fuses):
    stock = with_lora(mixture(), targets)
    report = ck.patch(model := copy.deepcopy(stock), **patch)
    assert [reason in each.reason for each in report.skipped if each.part == "lora"] == [True] * 2 * len(
        targets
    )
    assert not fuses(stock, model)


def test_a_peft_that_lays_its_factors_out_otherwise_fails_the_probe(mixture, fuses, monkeypatch):
    stock = with_lora(mixture())
    usual = (kind := type(wrappers_of(stock)[0])).get_delta_factors

    def reversed_experts(wrapper, name):
        left, right, scale = usual(wrapper, name)
        return left.flip(0), right, scale

    monkeypatch.setattr(
        kind,
        "get_delta_factors",
        types.FunctionType(
            reversed_experts.__code__, kind.forward.__globals__, closure=reversed_experts.__closure__
        ),
    )
    report = ck.patch(model := copy.deepcopy(stock))
    assert {"this version of PEFT" in each.reason for each in report.skipped if each.part == "lora"} == {True}
    assert not fuses(stock, model)


def doubles(wrapper, name):
    left, right, scale = type(wrapper).get_delta_factors(wrapper, name)
    return left, right, 2 * scale


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda inner: inner.base_layer.register_forward_hook(lambda *call: 2 * call[2]), "has a hook"),
        (lambda inner: setattr(inner, "get_delta_factors", doubles.__get__(inner)), "get_delta_factors"),
        (lambda inner: setattr(inner.base_layer, "act_fn", torch.nn.ReLU()), "activation was replaced"),
    ],
)
@pytest.mark.filterwarnings("ignore:cutekernels does not run")
def test_adapters_step_aside_from_a_later_change(change, reason, adapted, fuses):
    stock, model = adapted()
    for outer in (*experts_of(stock), *experts_of(model)):
        change(outer.base_layer)
    assert not fuses(stock, model)
    assert {reason in each.reason for each in ck.summary().lost if each.op == "moe_mlp with adapters"} == {
        True
    }
