"""Patched models with PEFT's adapters, against the same models unpatched."""

import contextlib
import copy
import io

import pytest
import torch

import cutekernels as ck

peft = pytest.importorskip("peft")

FUSED = {"linear", "linears", "gated_mlp"}
VARIANT = {"init_lora_weights": "mica"}
either_order = pytest.mark.parametrize("patched_first", [True, False], ids=["patch-wrap", "wrap-patch"])
steps_aside = pytest.mark.filterwarnings("ignore:cutekernels does not run")


def config(**settings):
    return peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | settings)


@pytest.fixture
def adapted(tiny):
    """A stock model with adapters, a patched one, and its report."""

    def build(family="qwen3", device="cpu", patched_first=False, prepare=lambda model: model, **settings):
        models = []
        for patches in (False, True):
            model = prepare(tiny(family, device, attention_bias=True))
            report = ck.patch(model) if patches and patched_first else None
            torch.manual_seed(1)
            model = peft.get_peft_model(model, config(**settings))
            report = ck.patch(model) if patches and not patched_first else report
            models.append(model.train())
        return *models, report

    return build


def under_autocast(*models):
    for model in models:
        model.forward = torch.autocast(model.device.type, torch.bfloat16)(model.forward)


def adapter_calls(model, inputs):
    with ck.trace() as calls, torch.no_grad():
        model(**inputs)
    return sum(call.op.endswith(".adapter") for call in calls)


@either_order
def test_each_family(family, patched_first, adapted, batch, assert_alike, model_target, lost_fusions):
    stock, model, report = adapted(family, model_target.device, patched_first)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer._compiled_call_impl = lambda *args: pytest.fail("PEFT's forward pass ran")
    with ck.testing.expect_native(model_target.backend):
        assert assert_alike(stock, model, batch(device=model_target.device)) >= FUSED - {"linears"}
    assert not report.skipped
    assert not lost_fusions(but="graphs")  # The layers look compiled.
    assert ("lora" in {each.part for each in report.applied}) == (not patched_first)
    assert model.state_dict().keys() == stock.state_dict().keys()


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "lora_alpha": 24},
        {"rank_pattern": {"k_proj": 3, r"layers\.1\.mlp\.up_proj": 16}, "alpha_pattern": {"v_proj": 1}},
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["up_proj"], "layers_to_transform": [1]},
        {"target_modules": ["down_proj", "o_proj"]},
        {"bias": "all"},
        {"lora_bias": True, "init_lora_weights": True},
    ],
    ids=lambda settings: "-".join(settings),
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
def test_settings(settings, adapted, batch, assert_alike, model_target):
    stock, model, _ = adapted(device=model_target.device, **settings)
    for each in (stock, model):
        torch.manual_seed(2)
        for name, parameter in each.named_parameters():
            if "lora_B" in name or name.endswith("bias"):
                torch.nn.init.normal_(parameter, std=0.1)
    assert "gated_mlp" in assert_alike(stock, model, batch(device=model_target.device))
    assert adapter_calls(model, batch(device=model_target.device))


def test_each_call_follows_the_state_of_the_adapters(adapted, batch):
    *models, _ = adapted()
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", config(r=4, target_modules=["k_proj", "gate_proj", "o_proj"]))

    def compare(change, context=lambda model: contextlib.nullcontext()):
        results = []
        for model in models:
            change(model)
            with context(model):
                results.append(model(**batch()).loss)
                count = adapter_calls(model, batch())
        torch.testing.assert_close(results[1], results[0])
        return results[0].item(), count

    found = [
        compare(lambda model: None),
        compare(lambda model: None, lambda model: model.disable_adapter()),
        compare(lambda model: model.set_adapter("other")),
        compare(lambda model: model.base_model.set_adapter(["default", "other"])),
        compare(lambda model: model.merge_adapter()),
        compare(lambda model: None, lambda model: model.disable_adapter()),  # That unmerges them.
        compare(lambda model: None),
        compare(lambda model: [m.scale_layer(0.5) for m in model.modules() if hasattr(m, "scale_layer")]),
    ]
    losses, counts = zip(*found, strict=True)
    assert counts == (22, 0, 12, 28, 0, 0, 28, 28)
    assert len({round(loss, 4) for loss in losses}) == 5


def test_several_active_adapters_all_train(adapted, batch, assert_alike):
    *models, _ = adapted()
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", config(r=5, lora_alpha=20))
        model.base_model.set_adapter(["default", "other"])
    assert assert_alike(*models, batch()) >= FUSED


@steps_aside
def test_a_batch_with_an_adapter_for_each_row(adapted, batch):
    *models, _ = adapted()
    wanted, found = (m.eval()(**batch(), adapter_names=["default", "__base__"]).logits for m in models)
    torch.testing.assert_close(found, wanted)


def test_a_new_adapter_gives_the_bits_of_the_reference(adapted, batch, model_target):
    _, model, _ = adapted(device=model_target.device, prepare=lambda m: m.bfloat16(), init_lora_weights=True)
    under_autocast(model)
    tokens = batch(device=model_target.device)["input_ids"]
    policy = model(tokens).logits
    with torch.no_grad(), model.disable_adapter():
        assert torch.equal(model(tokens).logits, policy)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_dropout_is_pefts_but_for_its_masks(reentrant, adapted, same_masks, batch, assert_alike):
    stock, model, _ = adapted(lora_dropout=0.3)
    same_masks(stock)
    for each in (stock, model):
        each.enable_input_require_grads()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert assert_alike(stock, model, batch()) >= FUSED
    dropped = model(**batch()).loss
    assert_alike(stock.eval(), model.eval(), batch())
    assert model(**batch()).loss != dropped


def test_compiled_calls_on_one_input_have_their_own_masks():
    torch.compiler.reset()
    x, eye = torch.ones(4, 64, requires_grad=True), torch.eye(64)
    adapter = ck.Adapter(eye, eye, 1.0, 0.5)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice(x):
        return [ck.linear(x, 0 * eye, adapter=adapter) for _ in range(2)]

    first, second = twice(x)
    assert not torch.equal(first, second)
    assert torch.equal(*torch.autograd.grad((first + 3 * second).sum(), x), first + 3 * second)


def test_checkpointing_repeats_the_dropout(adapted, batch, assert_alike, model_target):
    _, model, _ = adapted(device=model_target.device, lora_dropout=0.3)
    model.register_forward_pre_hook(lambda *args: torch.manual_seed(3) and None)
    checkpointed = copy.deepcopy(model)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": False})
    assert assert_alike(model, checkpointed, batch(device=model_target.device), tolerance=0) >= FUSED


@either_order
def test_adapters_save_load_and_merge(patched_first, adapted, tiny, batch, assert_alike, tmp_path):
    stock, model, _ = adapted(patched_first=patched_first)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(tiny(attention_bias=True), tmp_path)
    assert torch.equal(loaded(**batch()).loss, stock(**batch()).loss)
    torch.save(model, file := io.BytesIO())
    assert assert_alike(stock, torch.load(io.BytesIO(file.getvalue()), weights_only=False), batch()) >= FUSED
    merged = [each.merge_and_unload().requires_grad_() for each in (stock, model)]
    assert assert_alike(*merged, batch()) & FUSED == {"linears", "gated_mlp"}


def test_fp32_adapters_are_fused_under_autocast_alone(adapted, batch, assert_alike, model_target):
    stock, model, report = adapted(device=model_target.device, prepare=lambda model: model.bfloat16())
    inputs = batch(device=model_target.device)
    assert "autocast, as in Trainer(bf16=True), or bf16 adapters" in report.notes[0]
    with pytest.warns(UserWarning, match="fast way is autocast"):
        ops = assert_alike(stock, model, inputs, tolerance=0.05)
    assert ops & (FUSED | {"swiglu", "qk_norm"}) == {"swiglu", "qk_norm"}
    assert ck.verify(model, inputs).passed
    under_autocast(stock, model)
    assert assert_alike(stock, model, inputs, tolerance=0.05) >= FUSED
    assert {p.grad.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    assert ck.verify(model, inputs).passed


def test_bf16_adapters_need_no_autocast(adapted, batch, assert_alike):
    stock, model = (each.bfloat16() for each in adapted()[:2])
    assert not ck.patch(model).notes
    assert assert_alike(stock, model, batch(), tolerance=0.05) >= FUSED


@either_order
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.optional
def test_qlora(bits, patched_first, adapted, batch, assert_alike, tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    def quantised(model):
        model.save_pretrained(tmp_path)
        settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
        return AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings, device_map="cpu")

    stock, model, report = adapted("llama", patched_first=patched_first, prepare=quantised)
    assert type(model.model.model.layers[0].mlp.up_proj.base_layer).__module__.startswith("bitsandbytes")
    assert patched_first or not report.skipped
    ops = assert_alike(stock, model, batch(), tolerance=1e-5 if bits == 4 else 0.02)
    assert ops & (FUSED | {"swiglu"}) == (FUSED if bits == 4 else {"linears", "swiglu"})
    assert adapter_calls(model, batch()) == 22
    assert not ck.summary().lost


def hook_adapters(model):
    for name, module in model.named_modules():
        if name.endswith(("lora_A.default", "base_layer")):
            module.register_forward_hook(lambda module, inputs, output: 2 * output)


@steps_aside
@either_order
@pytest.mark.parametrize(
    ("settings", "reason"), [(VARIANT, "another kind"), ({}, "hook")], ids=["variant", "hook"]
)
def test_what_cannot_be_fused_is_called_and_reported(
    settings, reason, patched_first, adapted, batch, assert_alike
):
    stock, model, _ = adapted(patched_first=patched_first, **settings)
    with ck.use_backend("torch", strict=True):
        for each in () if settings else (stock, model):
            hook_adapters(each)
        report = None if patched_first else ck.patch(model, mlp=None)
        ops = assert_alike(stock, model, batch())
    assert ops & (FUSED | {"swiglu", "qk_norm"}) == {"swiglu", "qk_norm"}
    assert bool(ck.summary().lost) == patched_first
    told = ck.summary().lost if patched_first else report.skipped
    assert told
    assert all(reason in each.reason for each in told)
    assert ck.verify(model, batch()).passed == (bool(settings) or not patched_first)


@steps_aside
def test_a_hook_on_one_projection_leaves_the_others_fused(pair, batch, assert_alike):
    models = pair()
    for model in models:
        for projection in (model.model.layers[0].self_attn.k_proj, model.model.layers[0].mlp.up_proj):
            projection.register_forward_hook(lambda module, inputs, output: 3 * output)
    assert assert_alike(*models, batch()) >= {"linears", "swiglu", "gated_mlp"}
    assert [each.op for each in ck.summary().lost] == ["linears", "gated_mlp"]


@pytest.mark.parametrize("part", ["lora", "projections", "mlp"])
def test_a_skip_is_an_error_only_on_demand(part, adapted):
    model = adapted(**VARIANT)[0]
    with ck.use_backend("torch", strict=True):
        with pytest.raises(ck.PatchError, match=f"another kind.*Pass {part}=False"):
            ck.patch(model, **{"mlp": None, part: True})
        assert part in {each.part for each in ck.patch(model, mlp=None).skipped}
        assert part not in {each.part for each in ck.patch(model, **{"mlp": None, part: False}).skipped}


@either_order
def test_adapters_that_are_prepared_for_a_hot_swap(patched_first, adapted, batch, assert_alike):
    from peft.utils.hotswap import prepare_model_for_compiled_hotswap

    *models, _ = adapted(patched_first=patched_first, lora_alpha=20)
    for model in models:
        prepare_model_for_compiled_hotswap(model, target_rank=16)
    assert isinstance(models[1].model.model.layers[0].mlp.up_proj.scaling["default"], torch.Tensor)
    assert assert_alike(*models, batch()) >= FUSED


@steps_aside
@either_order
def test_a_base_that_holds_e4m3_weights_under_autocast(patched_first, adapted, batch, assert_alike):
    stock, model, _ = adapted(patched_first=patched_first)
    for each in (stock, model):
        for name, layer in each.named_modules():
            if name.endswith("base_layer"):
                layer.weight.data = layer.weight.to(torch.float8_e4m3fn)
    if not patched_first:
        ck.patch(model)
    under_autocast(stock, model)
    assert assert_alike(stock, model, batch(), tolerance=0.05) & (FUSED | {"swiglu"}) == {"linears", "swiglu"}


@pytest.mark.parametrize(
    ("keywords", "ops", "adapts"),
    [
        ({"lora": False}, {"swiglu"}, False),
        ({"projections": False, "mlp": False}, {"linear", "linears"}, True),
        ({"rope": False, "lora": False, "mlp": False}, set(), False),
    ],
)
def test_each_part_can_be_left_alone(keywords, ops, adapts, adapted, batch, assert_alike):
    stock, model, _ = adapted()
    assert not ck.patch(model, **keywords).skipped
    assert assert_alike(stock, model, batch()) & (FUSED | {"swiglu"}) == ops
    assert bool(adapter_calls(model, batch())) == adapts
    assert not ck.summary().lost


def test_projections_follow_rope_unless_they_are_asked_for(tiny):
    for projections in (None, True):
        report = ck.patch(tiny(), rope=False, projections=projections)
        assert ("projections" in {each.part for each in report.applied}) == bool(projections)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_model_with_no_gated_mlp_and_transposed_weights(batch, assert_alike):
    from transformers import GPT2Config, GPT2LMHeadModel

    stock = GPT2LMHeadModel(GPT2Config(vocab_size=264, n_embd=32, n_layer=1, n_head=2))
    stock = peft.get_peft_model(stock, config()).eval()
    model = copy.deepcopy(stock)
    ck.patch(model)
    assert "linears" in assert_alike(stock, model, batch())


def test_another_release_of_peft_keeps_its_own_forward(adapted, batch, assert_alike, monkeypatch):
    stock_forward = peft.tuners.lora.Linear.forward
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda self, x: stock_forward(self, x).tanh())
    stock, model, report = adapted()
    assert "version of PEFT" in report.skipped[0].reason
    assert not assert_alike(stock, model, batch()) & FUSED


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_identical_layers_share_one_graph(dropout, adapted, batch, assert_alike, model_target):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    _, eager, _ = adapted(device=model_target.device, lora_dropout=dropout)
    eager.enable_input_require_grads()
    eager.register_forward_pre_hook(lambda *args: torch.manual_seed(3) and None)
    model, inputs = copy.deepcopy(eager), batch(device=model_target.device) | {"use_cache": False}
    counter = CompileCounterWithBackend(
        "inductor" if model_target.device == "cuda" and not dropout else "aot_eager"
    )
    for layer in model.model.model.layers:
        layer.compile(backend=counter, fullgraph=True)
    assert assert_alike(eager, model, inputs) >= FUSED
    assert counter.frame_count == 1
    with model.disable_adapter():
        assert not adapter_calls(model, inputs)


def test_explain_foretells_the_calls(adapted, batch):
    _, model, _ = adapted(lora_dropout=0.1)
    foretold = ck.explain(model, **batch())
    with ck.trace() as calls:
        model(**batch()).loss.backward()
    assert [(c.op, c.module) for c in foretold] == [(c.op, c.module) for c in calls]
    # Only the labels' values say how many rows reach the head.
    wanted, found = ([c.shapes for c in each if "lm_head" not in c.module] for each in (calls, foretold))
    assert found == wanted
