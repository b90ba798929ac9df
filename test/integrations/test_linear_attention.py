"""Gated DeltaNet layers give the stock results on our ops, and each token sees just what it does in stock."""

import copy
import io
import itertools
import sys
import types

import pytest
import torch
from replays import EAGER_PASSES, wait_for_the_host
from torch import nn

import cutekernels as ck
from cutekernels.cli import peaks
from cutekernels.integrations.hf.bindings import stock_function
from cutekernels.integrations.hf.delta_nets import CACHED, prove_delta_net
from cutekernels.ops.delta_gates import delta_gates

transformers = pytest.importorskip("transformers")

FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
OPS = {"causal_conv1d", "delta_gates", "gated_delta_rule", "gated_rms_norm"}
SIZES = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "use_cache": False,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
ON_A_GPU = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# Each row's real tokens, of 80. Some cross a chunk's end, and one is shorter than the convolution.
ROWS = {
    "full": [range(80)] * 3,
    "right": [range(80), range(2), range(66)],
    "left": [range(80), range(77, 80), range(9, 75)],
    "empty": [range(80), range(0), range(30)],
    "holes": [range(80), [*range(10), *range(14, 70)], range(5, 80)],
}


@pytest.fixture
def device(model_target):
    return model_target.device


@pytest.fixture
def hybrid(tiny, device):
    """A stock model whose states last for tens of tokens."""

    def build(family="qwen3_5_text", lora=None, **settings):
        sizes = SIZES | (ON_A_GPU if device == "cuda" else {}) | (EXPERTS if family in FAMILIES[1:] else {})
        model = tiny(family, device, **sizes | settings)
        for name, parameter in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):
                parameter.data.uniform_(-2, 0)
            elif "conv1d" in name:
                parameter.data.normal_()
        model = model.bfloat16() if device == "cuda" else model
        if lora is None:
            return model
        peft = pytest.importorskip("peft")
        options = {"r": 16, "target_modules": r".*attn\.\w*proj\w*", "init_lora_weights": False} | lora
        return peft.get_peft_model(model, peft.LoraConfig(**options), autocast_adapter_dtype=False).train()

    return build


@pytest.fixture
def rows(batch, device):
    def take(kind="right", index=0):
        ids = batch(index, rows=3, length=80)["input_ids"]
        mask = torch.tensor([[at in real for at in range(80)] for real in ROWS[kind]]).long()
        labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
        inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        return {name: each.to(device) for name, each in inputs.items()}

    return take


@pytest.fixture
def packed_row(batch, device):
    positions = torch.cat([torch.arange(length) for length in (30, 2, 48)])[None]
    return batch(device=device, rows=1, length=80) | {"position_ids": positions.to(device)}


@pytest.fixture
def alike(assert_alike, device):
    def check(stock, model, inputs):
        ck.reset_summary()
        return assert_alike(stock, model, inputs, tolerance=0.05 if device == "cuda" else 1e-4)

    return check


def patched(stock, **options):
    ck.patch(model := copy.deepcopy(stock), **options)
    return model


def net_of(model):
    return next(module for name, module in model.named_modules() if name.endswith("linear_attn"))


def reasons(op):
    return " ".join(each.reason for each in ck.summary().lost if each.op == op)


def skips(report):
    return " ".join(each.reason for each in report.skipped if each.part == "linear_attention")


def source_of(model):
    return sys.modules[type(net_of(model)).__module__]


@pytest.mark.parametrize("family", [*FAMILIES, "olmo_hybrid"])
def test_a_family_is_verified_under_strict(family, hybrid, rows, lost_fusions):
    model = hybrid(family)
    report = ck.patch(model, linear_attention=True, attention=True, unpad=True, projections=True)
    assert not report.skipped
    result = ck.verify(model, rows("left"))
    assert result.passed, result
    gated = {"qk_norm", "sigmoid_gate"} if family in FAMILIES else set()
    assert {call.op.partition(".")[0] for call in result.calls} >= OPS | gated | {"linears", "attention"}
    assert ck.summary().tokens.padding == 91
    assert not lost_fusions(but="graphs")  # They step aside for what `verify` watches.


def with_strong_decay(model):
    net_of(model).A_log.data.fill_(2.7)
    net_of(model).dt_bias.data.fill_(1)
    return model


@pytest.mark.parametrize("trained", ["", "A_log"])
@pytest.mark.parametrize("on_ours", [True, False])
def test_verify_allows_for_what_stock_loses_of_a_strong_decays_gradient(trained, on_ours, hybrid, rows):
    ck.patch(model := with_strong_decay(hybrid()))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith(trained))
    if not on_ours:
        net_of(model).activation = "swish"
    result = ck.verify(model, rows())
    assert all(each.agrees for each in (result.loss, *result.gradients, *result.activations)), result


@pytest.mark.parametrize("is_strong", [False, True])
def test_verify_finds_a_wrong_gradient_of_the_decay(is_strong, hybrid, rows, monkeypatch):
    def wrong(a, b, a_log, dt_bias):
        return delta_gates(a, b, 2 * a_log - a_log.detach(), dt_bias)

    monkeypatch.setattr("cutekernels.integrations.fusions.linear_attention.delta_gates", wrong)
    result = ck.verify(patched(with_strong_decay(hybrid()) if is_strong else hybrid()), rows())
    assert [each.name for each in result.gradients if not each.agrees] == ["model.layers.0.linear_attn.A_log"]


@pytest.mark.parametrize("unpad", [True, False])
@pytest.mark.parametrize("kind", ROWS)
def test_padding_has_the_effect_that_it_has_in_stock(kind, unpad, hybrid, rows, alike):
    stock = hybrid()
    assert alike(stock, patched(stock, unpad=unpad), rows(kind)) >= OPS
    assert bool(ck.summary().tokens.padding) == (unpad and kind not in ("full", "holes"))
    assert ("padding within a row" in reasons("attention")) == (kind == "holes")


@pytest.mark.parametrize("biased", ["conv1d", "in_proj_qkv"])
def test_a_bias_carries_left_padding_into_the_state(biased, hybrid, rows, alike):
    child = net_of(stock := hybrid()).get_submodule(biased)
    child.bias = nn.Parameter(torch.randn_like(child.weight.flatten(1)[:, 0]))
    model = patched(stock)
    assert alike(stock, model, rows("left")) >= OPS
    assert "left padding" in reasons("unpad")
    alike(stock, model, rows("right"))
    assert ck.summary().tokens.padding


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_separate_projections_are_convolved_where_they_lie(
    lora, hybrid, rows, packed_row, alike, monkeypatch
):
    def convolve(x, *args, **kwargs):
        makers.append(x.grad_fn)
        return ck.causal_conv1d(x, *args, **kwargs)

    monkeypatch.setattr("cutekernels.integrations.fusions.linear_attention.causal_conv1d", convolve)
    stock, makers = hybrid("olmo_hybrid", lora), []
    model = patched(stock, projections=True, graphs=False)
    for inputs in (rows("left"), rows("holes"), packed_row):
        makers.clear()
        assert alike(stock, model, inputs) >= OPS
        assert makers[:3] == makers[:1] * 3  # The op that projects them all.


def test_separate_projections_share_out_the_convolutions_bias(hybrid, rows, alike):
    convolution = net_of(stock := hybrid("olmo_hybrid")).conv1d
    convolution.bias = nn.Parameter(torch.randn_like(convolution.weight[:, 0, 0]))
    assert alike(stock, patched(stock), rows()) >= OPS


def test_a_mask_that_numbers_its_samples_scales_them(hybrid, rows, alike):
    stock, inputs = hybrid(), rows()
    inputs["attention_mask"][0, 40:] = 2
    assert alike(stock, patched(stock), inputs) >= OPS
    assert "zeros and ones" in reasons("unpad")


def test_no_prefix_is_shared(hybrid, rows, alike):
    stock, inputs = hybrid(), rows()
    inputs["input_ids"][2, :60] = inputs["input_ids"][0, :60]
    alike(stock, patched(stock), inputs)
    assert ck.summary().tokens[2:] == (92, 0)


def test_the_state_runs_across_samples_that_only_positions_set_apart(hybrid, packed_row, alike):
    stock = hybrid()
    assert alike(stock, patched(stock), packed_row) >= OPS


@pytest.mark.parametrize("keyword", ["cu_seq_lens_q", "seq_idx"])
def test_boundaries_do_what_they_do_in_stock(keyword, hybrid, packed_row, alike, device):
    """Without another package's kernels, one version of transformers ignores them and another refuses."""
    given = {"cu_seq_lens_q": [0, 30, 32, 80], "seq_idx": [[0] * 30 + [1] * 2 + [2] * 48]}[keyword]
    stock, inputs = hybrid(), packed_row | {keyword: torch.tensor(given, dtype=torch.int32, device=device)}
    try:
        stock(**inputs)
    except ValueError:
        with pytest.raises(ValueError, match="packed sequences"):
            patched(stock)(**inputs)
    else:
        assert alike(stock, patched(stock), inputs) >= OPS


def test_the_proof_runs_no_kernel_of_another_package(hybrid, rows, monkeypatch):
    def kernel(q, k, v, g, beta, scale=None, cu_seqlens=None):
        pytest.fail("the package's kernel ran")

    kernel.__module__, source = "fla.ops", source_of(model := hybrid())
    rules = types.SimpleNamespace(chunk_gated_delta_rule=kernel)
    monkeypatch.setitem(
        sys.modules, "fla", types.SimpleNamespace(ops=types.SimpleNamespace(gated_delta_rule=rules))
    )
    wrap = source.use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")
    plain = stock_function(source.torch_chunk_gated_delta_rule).__wrapped__
    monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", wrap(plain))
    assert not skips(ck.patch(model, linear_attention=True))
    model(**rows()).loss.backward()
    proof = prove_delta_net(net_of(model))
    assert proof.boundaries == "keeps"
    assert "scale" in proof.unserved


@pytest.mark.parametrize(
    ("family", "reentrant"),
    [*itertools.product(["qwen3_5_text", "qwen3_next"], [None, True, False]), ("olmo_hybrid", False)],
)
def test_adapters_and_checkpoints(family, reentrant, hybrid, rows, alike, lost_fusions):
    stock = hybrid(family, lora={})
    if reentrant is not None:
        stock.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = copy.deepcopy(stock)
    assert not ck.patch(model, lora=True, linear_attention=True).skipped
    with ck.trace() as calls:
        alike(stock, model, rows("left"))
    assert {call.op for call in calls if call.module.endswith("linear_attn")} >= {
        "linears.adapter",
        "linear.adapter",
    }
    assert not lost_fusions(but="memory")  # Other tests may share the card.


def test_adapters_that_come_later_are_fused_with_their_dropout(hybrid, rows, lost_fusions):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False)
    model = peft.get_peft_model(patched(hybrid()), config, autocast_adapter_dtype=False).train()
    with ck.trace() as calls:
        assert model(**rows()).loss != model(**rows()).loss
    assert "linears.adapter" in {call.op for call in calls if call.module.endswith("linear_attn")}
    assert not lost_fusions()


def test_a_quantised_base_is_fused(hybrid, rows, device, tmp_path, lost_fusions):
    pytest.importorskip("bitsandbytes")
    hybrid().save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map={"": device}, dtype=torch.bfloat16
    )
    ck.patch(model.train(), linear_attention=True)
    result = ck.verify(model, rows("left"))
    assert result.passed, result
    assert {call.op for call in result.calls if call.module.endswith("linear_attn")} >= {"linears.output"}
    assert not lost_fusions()


def test_only_the_wide_projections_get_8_bits(hybrid, rows):
    ck.patch(model := hybrid(), precision="fp8")
    result = ck.verify(model, rows())
    assert result.passed, result
    made = (
        call for call in result.calls if call.op.endswith(".output") and call.module.endswith("linear_attn")
    )
    assert [call.precision for call in made] == ["fp8", "fp8", None, None, "fp8"]


def test_generation_is_stock(hybrid, rows):
    stock, inputs = hybrid().eval(), rows("left")
    model = patched(stock, norm=False, mlp=False, rope=False)
    options = {"max_new_tokens": 3, "do_sample": False, "use_cache": True}
    with ck.trace() as calls:
        found = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **options)
    assert found.equal(
        stock.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **options)
    )
    assert OPS.isdisjoint(call.op.partition(".")[0] for call in calls)
    assert not reasons("linear_attention")


def test_a_cache_that_the_model_makes_keeps_the_stock_path(hybrid, rows, alike):
    stock = hybrid(use_cache=True)
    assert OPS.isdisjoint(alike(stock, patched(stock), rows()))
    assert reasons("linear_attention") == reasons("unpad") == CACHED


def double(module, inputs, output):
    return 2 * output


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda net: net.norm.register_forward_hook(double), "its norm has a hook"),
        (lambda net: net.conv1d.register_forward_hook(double), "its convolution has a hook"),
        (lambda net: setattr(net.norm, "activation", "sigmoid"), "its norm.activation was changed"),
        (lambda net: setattr(net.norm, "variance_epsilon", 1.0), "its norm.variance_epsilon was changed"),
        (lambda net: setattr(net, "activation", "relu"), "its activation was changed"),
        (lambda net: net.in_proj_a.register_forward_hook(double), ""),
    ],
)
def test_an_edit_after_patching_has_its_stock_effect(edit, reason, hybrid, rows, alike):
    model = patched(stock := hybrid())
    model(**rows())
    for each in (stock, model):
        edit(net_of(each))
    assert OPS.isdisjoint(alike(stock, model, rows())) == bool(reason)
    assert reason in reasons("linear_attention")


def test_a_layer_that_steps_aside_in_the_packed_row_is_padded_again(hybrid, rows, alike, monkeypatch):
    def refuse(*args, **kwargs):
        raise ValueError("weight is too wide")

    monkeypatch.setattr("cutekernels.integrations.fusions.linear_attention.causal_conv1d", refuse)
    stock = hybrid()
    alike(stock, patched(stock), rows("left"))
    assert ck.summary().tokens.padding
    assert reasons("linear_attention") == "the op does not take its weight"


def test_a_layer_that_steps_aside_late_calls_each_projection_once(hybrid, rows, alike):
    model, calls = patched(stock := hybrid()), []
    for net in map(net_of, (stock, model)):
        net.dt_bias = nn.Parameter(net.dt_bias.detach().mean())
    net_of(model).in_proj_a.register_forward_hook(lambda *given: calls.append(given))
    alike(stock, model, rows("left"))
    assert "dt_bias" in reasons("linear_attention")
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["in_proj_a", "out_proj", "norm"])
def test_a_function_may_take_a_childs_place(name, hybrid, rows, alike):
    model = patched(stock := hybrid())
    for net in map(net_of, (stock, model)):
        net.kept = child = getattr(net, name)
        delattr(net, name)
        setattr(net, name, lambda *args, child=child: 2 * child(*args))
    assert OPS.isdisjoint(alike(stock, model, rows("left")))


@pytest.mark.parametrize(
    "member",
    [
        {"activation": "silu"},
        {"activation": property(lambda net: vars(net).get("activation", "silu"))},
        {
            "__getattr__": lambda net, name: (
                "silu" if name == "activation" else nn.Module.__getattr__(net, name)
            )
        },
    ],
)
def test_a_setting_that_the_class_holds_may_change(member, hybrid, rows, alike):
    net = net_of(stock := hybrid())
    del net.activation
    net.__class__ = type("Net", (type(net),), member)
    model = patched(stock, norm=None)
    for each in (stock, model):
        vars(net_of(each))["activation"] = "relu"
    assert OPS.isdisjoint(alike(stock, model, rows()))


def test_a_gradient_may_be_given_a_graph(hybrid, device):
    stock = hybrid("qwen3_next")
    x = torch.randn(2, 9, stock.config.hidden_size, device=device, dtype=stock.dtype, requires_grad=True)
    losses = (net_of(each)(x).square().sum() for each in (stock, patched(stock)))
    wanted, found = (torch.autograd.grad(each, x, create_graph=True)[0] for each in losses)
    assert (found - wanted).norm() <= (0.05 if device == "cuda" else 1e-4) * wanted.norm()


def test_code_that_is_replaced_runs(hybrid, rows, alike, monkeypatch):
    model = patched(stock := hybrid())
    monkeypatch.setattr(source_of(stock), "l2norm", lambda x, dim, eps: x)
    assert OPS.isdisjoint(alike(stock, model, rows()))
    assert "l2norm was changed" in reasons("linear_attention")
    assert "is not transformers' own" in skips(ck.patch(model, norm=None))


def test_the_three_values(hybrid, rows, alike):
    stock = hybrid(hidden_act="relu")
    with pytest.raises(ck.PatchError, match="Pass linear_attention=False"):
        patched(stock, linear_attention=True, norm=None, mlp=None)
    assert "in any of the styles" in skips(ck.patch(stock, norm=None, mlp=None))
    report = ck.patch(model := copy.deepcopy(stock := hybrid()), linear_attention=False, norm=None)
    assert "linear_attention" not in {each.part for each in (*report.applied, *report.skipped)}
    assert alike(stock, model, rows()).isdisjoint({*OPS, "sigmoid_gate"})
    with pytest.raises(TypeError, match="linear_attention"):
        ck.patch(model, linear_attention="yes")


def test_a_wrapped_convolution_is_skipped(hybrid, rows, alike):
    channels = net_of(hybrid()).conv1d.groups  # PEFT's rank must be a multiple of them.
    stock = hybrid(lora={"target_modules": ["conv1d", "out_proj"], "rank_pattern": {"conv1d": channels}})
    net_of(stock).conv1d.requires_grad_(False)  # The stock layer never calls it.
    model = copy.deepcopy(stock)
    assert "one plain convolution" in skips(ck.patch(model, norm=None))
    assert OPS.isdisjoint(alike(stock, model, rows()))


def test_a_pickle_stays_patched_until_unpatch(hybrid, rows, alike):
    torch.save(patched(stock := hybrid()), file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert alike(stock, model, rows()) >= OPS | {"sigmoid_gate"}
    assert ck.summary().tokens.padding
    ck.unpatch(model)
    assert [*map(type, model.modules())] == [*map(type, stock.modules())]
    assert not alike(stock, model, rows())


@pytest.mark.parametrize("family", ["qwen3_next", "olmo_hybrid"])
def test_a_compiled_layer_is_one_graph(family, hybrid, device):
    stock = hybrid(family)
    nets = net_of(stock), torch.compile(net_of(patched(stock)), backend="aot_eager", fullgraph=True)
    x = torch.randn(2, 9, stock.config.hidden_size, device=device, dtype=stock.dtype, requires_grad=True)
    wanted, found = (torch.autograd.grad(net(x).square().sum(), x)[0] for net in nets)
    assert (found - wanted).norm() <= (0.05 if device == "cuda" else 1e-4) * wanted.norm()
    assert "gated_delta_rule.solve" in {path.op for path in ck.summary()}


def test_a_graph_serves_any_rows(hybrid, rows, alike, device, monkeypatch):
    wait_for_the_host(monkeypatch, device)
    model = patched(stock := hybrid(lora={}))
    for _ in range(EAGER_PASSES + 2):
        model(**rows("full")).loss.backward()
    for index, kind in enumerate(["full", "right", "left", "empty"]):
        alike(stock, model, rows(kind, index))
        assert ck.summary().passes.replayed, reasons("graphs")
    alike(stock, model, rows("holes"))
    assert not ck.summary().passes.replayed


def test_a_graph_lets_the_state_run_across_a_packed_row(hybrid, packed_row, alike, device, monkeypatch):
    wait_for_the_host(monkeypatch, device)
    model = patched(stock := hybrid(lora={}))
    for _ in range(EAGER_PASSES + 2):
        model(**packed_row).loss.backward()
    alike(stock, model, packed_row)
    assert ck.summary().passes.replayed, reasons("graphs")


def test_the_estimate_of_the_peak_counts_the_rules_states(tiny):
    ids = torch.zeros(1, 4096, dtype=torch.int64, device="meta")
    models = (tiny("qwen3_5_text", "meta", **SIZES | {"linear_key_head_dim": size}) for size in (16, 128))
    small, large = (peaks.estimate(each, {"input_ids": ids, "labels": ids})["auto"] for each in models)
    assert 0 < small < large
