"""Patched models with PEFT's DoRA, against the same models unpatched."""

import contextlib
import copy
import inspect
import pkgutil
import textwrap

import pytest
import torch

import cutekernels as ck
from cutekernels.integrations.hf.adapters import DORA_WITHOUT_WEIGHT

peft = pytest.importorskip("peft")

FUSED = {"linear", "linears", "gated_mlp"}
either_rate = pytest.mark.parametrize("rate", [0.0, 0.3])
steps_aside = pytest.mark.filterwarnings("ignore:cutekernels does not run")


def config(**settings):
    usual = {"target_modules": "all-linear", "init_lora_weights": False, "use_dora": True, "lora_alpha": 12}
    return peft.LoraConfig(**usual | settings)


def layers_of(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, peft.tuners.lora.LoraLayer)}


@pytest.fixture
def adapted(tiny, same_masks):
    """A stock model with DoRA, and a patched one. Both draw the same masks, on every call."""

    def build(
        family="qwen3", device="cpu", rate=0.0, first=False, prepare=lambda m: m, patch=ck.patch, **settings
    ):
        models = []
        for patches in (False, True):
            model = prepare(tiny(family, device, attention_bias=True))
            if patches and first:
                patch(model)
            torch.manual_seed(1)
            models.append(model := peft.get_peft_model(model, config(lora_dropout=rate, **settings)).train())
            for name, parameter in model.named_parameters():
                if "magnitude" in name or name.endswith("bias"):
                    parameter.data += 0.1 * torch.randn_like(parameter)
        same_masks(models[0])
        if not first:
            patch(models[1])
        return models

    return build


def is_fused(model, inputs):
    with ck.trace() as calls, torch.no_grad():
        model(**inputs)
    return any(call.op.endswith(".direction") for call in calls)


@pytest.mark.parametrize(
    ("family", "rate", "first"), [("qwen3", 0.0, True), ("qwen3", 0.3, False), ("phi3", 0.0, False)]
)
def test_every_parameter_trains(
    family, rate, first, adapted, batch, assert_alike, model_target, lost_fusions
):
    stock, model = (each.requires_grad_() for each in adapted(family, model_target.device, rate, first))
    for layer in layers_of(model).values():
        layer._compiled_call_impl = lambda *args: pytest.fail("PEFT's forward pass ran")
    with ck.testing.expect_native(model_target.backend):
        assert assert_alike(stock, model, batch(device=model_target.device)) >= FUSED - {"linears"}
    assert not lost_fusions(but="graphs")  # The layers look compiled.


def test_some_projections_have_it_and_the_report_has_no_skip(adapted, batch, assert_alike):
    stock, model = adapted(target_modules=["q_proj", "v_proj", "up_proj"], use_rslora=True, patch=id)
    assert not ck.patch(model).skipped
    assert assert_alike(stock, model, batch()) >= FUSED - {"linear"}
    assert ck.verify(model, batch()).passed
    foretold = ck.explain(model, **batch())
    assert {"linears.direction", "gated_mlp.norm"} <= {call.op for call in foretold}


@pytest.mark.parametrize(("trains", "drops"), [(False, False), (False, True), (True, False)])
def test_dropout_needs_both_modules_in_training(trains, drops, adapted, batch, assert_alike):
    for model in (models := adapted(rate=0.3)):
        for layer in layers_of(model).values():
            layer.train(trains).lora_dropout.train(drops)
    assert assert_alike(*models, batch()) >= FUSED


@either_rate
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, rate, adapted, batch, assert_alike):
    stock, model = adapted(rate=rate)
    model.enable_input_require_grads()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert assert_alike(stock, model, batch()) >= FUSED


@either_rate
@pytest.mark.parametrize("autocasts", [True, False], ids=["autocast", "bf16-adapters"])
def test_bf16_rounds_no_worse_than_pefts(autocasts, rate, adapted, batch, model_target):
    """Against float64, since either model's worst gradient is some 3% off, each in its own direction."""
    device = model_target.device
    stock, model = adapted(device=device, rate=rate, prepare=lambda model: model.bfloat16())
    if not autocasts:
        stock, model = stock.bfloat16(), model.bfloat16()

    def results(model):
        with torch.autocast(device, torch.bfloat16, autocasts):
            loss = model(**batch(device=device)).loss
        return loss, *torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])

    def errors(model):
        return torch.stack([(x - y).norm() / y.norm() for x, y in zip(results(model), exact, strict=True)])

    exact = results(copy.deepcopy(stock).double())
    pefts = errors(stock)
    with ck.trace() as calls:
        ours = errors(model)
    assert {f"{op}.direction" for op in FUSED} <= {call.op for call in calls}
    assert ours.mean() <= 1.25 * pefts.mean()
    assert ours.max() <= 1.5 * pefts.max() <= 0.12


@steps_aside
def test_each_call_follows_the_state_of_the_adapters(adapted, batch):
    for model in (models := adapted()):
        torch.manual_seed(2)
        model.add_adapter("other", config(r=4, use_dora=False))

    def compare(change, context=lambda model: contextlib.nullcontext()):
        losses = []
        for model in models:
            change(model)
            with context(model):
                losses.append(model(**batch()).loss)
                fuses = is_fused(model, batch())
        torch.testing.assert_close(losses[1], losses[0])
        return fuses

    assert not compare(id, lambda model: model.disable_adapter())
    assert not compare(lambda model: model.merge_adapter())
    assert not compare(id, lambda model: model.disable_adapter())  # That unmerges them.
    assert compare(lambda model: [layer.scale_layer(0.5) for layer in layers_of(model).values()])
    assert not compare(lambda model: model.set_adapter("other"))
    assert not ck.summary().lost
    assert not compare(lambda model: model.base_model.set_adapter(["other", "default"]))
    assert all("another is active" in each.reason for each in ck.summary().lost)
    assert compare(lambda model: model.set_adapter("default"))


def test_identical_layers_share_one_graph(adapted, batch, assert_alike):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    for model in (models := adapted(rate=0.3)):
        model.enable_input_require_grads()
    for layer in model.model.model.layers:
        layer.compile(backend=counter, fullgraph=True)
    assert assert_alike(*models, batch() | {"use_cache": False}) >= FUSED
    assert counter.frame_count == 1


def test_a_precision_is_left_out_and_says_so(adapted, batch, assert_alike):
    stock, model = adapted(prepare=lambda model: model.bfloat16(), patch=id)
    skipped = ck.patch(model.bfloat16(), precision="fp8").skipped
    assert {(each.part, "DoRA" in each.reason) for each in skipped} == {("precision", True)}
    with pytest.warns(UserWarning, match="does not run fp8.*DoRA"):
        assert assert_alike(stock.bfloat16(), model, batch(), tolerance=0.05) >= FUSED


@pytest.fixture
def quantised(tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    def prepare(model, bits=4):
        model.save_pretrained(tmp_path)
        settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
        return AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings, device_map="cpu")

    return prepare


@either_rate
@pytest.mark.optional
def test_a_base_in_4_bits(rate, quantised, adapted, batch, assert_alike):
    assert assert_alike(*adapted("llama", rate=rate, prepare=quantised), batch()) >= FUSED
    assert not ck.summary().lost


@pytest.mark.optional
def test_a_base_in_4_bits_leaves_out_padding(quantised, adapted, batch, assert_alike):
    stock, model = adapted("llama", prepare=quantised, patch=id)
    assert not ck.patch(model).skipped
    inputs = batch() | {"attention_mask": (torch.arange(24) < torch.tensor([[24], [15]])).long()}
    inputs["labels"][1, 15:] = -100
    assert assert_alike(stock, model, inputs) >= FUSED
    assert ck.summary().tokens.padding == 9
    assert not ck.summary().lost


@pytest.mark.optional
def test_a_base_in_4_bits_gives_pefts_dtype_under_autocast(quantised, adapted):
    """PEFT asks whether CUDA's autocast is on, whatever the device."""
    mlps = [model.model.model.layers[0].mlp for model in adapted("llama", prepare=quantised)]
    x = torch.randn(2, 5, mlps[0].up_proj.in_features).bfloat16()
    for is_on in (False, True):
        with torch.autocast("cpu", torch.bfloat16), ck.trace() as calls:
            torch.set_autocast_enabled("cuda", is_on)
            try:
                assert len({mlp(x).dtype for mlp in mlps}) == 1
            finally:
                torch.set_autocast_enabled("cuda", False)
        assert "gated_mlp.direction" in {call.op for call in calls}


@pytest.mark.optional
@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
def test_a_base_with_its_own_matmul_steps_aside(quantised, adapted, batch, assert_alike):
    stock, model = adapted("llama", prepare=lambda model: quantised(model, 8), patch=id)
    assert {each.reason for each in ck.patch(model).skipped} == {DORA_WITHOUT_WEIGHT}
    assert not assert_alike(stock, model, batch(), tolerance=0.02) & FUSED


@steps_aside
@pytest.mark.parametrize(
    "change",
    [
        lambda holder: holder.register_forward_hook(lambda module, inputs, result: 2 * result),
        lambda holder: setattr(holder, "get_weight_norm", lambda **given: torch.ones(())),
    ],
    ids=["hook", "method"],
)
def test_a_magnitudes_module_that_is_changed_is_called(change, adapted, batch, assert_alike):
    for model in (models := adapted()):
        for layer in layers_of(model).values():
            change(layer.lora_magnitude_vector["default"])
    assert not assert_alike(*models, batch()) & FUSED


@steps_aside
@pytest.mark.parametrize(
    ("old", "new"),
    [("(mag_norm_scale - 1)", "mag_norm_scale"), (".detach()", ""), (" - bias", "")],
    ids=["result", "gradient", "bias"],
)
def test_a_later_peft_that_computes_otherwise(old, new, adapted, batch, assert_alike, monkeypatch):
    models, dora, defined = adapted(), peft.tuners.lora.dora, {}
    source = textwrap.dedent(inspect.getsource(dora.DoraLinearLayer.forward))
    assert old in source
    exec(source.replace(old, new), vars(dora), defined)
    monkeypatch.setattr(dora.DoraLinearLayer, "forward", defined["forward"])
    assert not assert_alike(*models, batch()) & FUSED
    assert all("version of PEFT" in each.reason for each in ck.summary().lost)


@steps_aside
@pytest.mark.parametrize(
    "method", ["dora.DoraLinearLayer.get_weight_norm", "layer.Linear._cast_input_dtype"], ids=["dora", "lora"]
)
def test_a_method_that_is_put_back_is_fused_again(method, adapted, batch, assert_alike, monkeypatch):
    models, stock = adapted(), pkgutil.resolve_name(name := f"peft.tuners.lora.{method}")
    with monkeypatch.context() as changed:
        changed.setattr(name, lambda *args, **kwargs: 2 * stock(*args, **kwargs))
        assert not assert_alike(*models, batch()) & FUSED
    assert assert_alike(*models, batch()) >= FUSED


def test_a_head_with_it_is_called_and_the_rest_is_fused(adapted, batch, assert_alike):
    stock, model = adapted(target_modules=["lm_head", "up_proj"])
    with pytest.warns(UserWarning, match="builds the full logits.*DoRA"):
        ops = assert_alike(stock, copy.deepcopy(model), batch())
    assert ops & {"gated_mlp", "fused_linear_cross_entropy"} == {"gated_mlp"}


@pytest.mark.filterwarnings("ignore:cutekernels", "ignore:.*tie")
def test_a_head_whose_adapter_becomes_dora_after_the_patch(adapted, batch, assert_alike):
    def with_both(model):
        torch.manual_seed(2)
        model.add_adapter("other", config(target_modules=["lm_head"]))
        model.set_adapter("other")
        return model

    models = adapted(target_modules=["lm_head"], use_dora=False)
    assert "fused_linear_cross_entropy" in assert_alike(*models, batch())
    assert "fused_linear_cross_entropy" not in assert_alike(*map(with_both, models), batch())
