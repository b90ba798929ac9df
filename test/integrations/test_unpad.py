"""The parts `attention` and `unpad` give the stock result at real tokens, whatever the mask."""

import copy
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import cutekernels as ck

MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODELS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"attn_implementation": "eager"},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.2},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 4, **MIXTURE},
    "qwen3_moe": {"num_experts": 4, **MIXTURE},
}
MASKS = {
    "right": ["111111111111", "111111100000", "100000000000"],
    "left": ["000011111111", "111111111111", "000000000011"],
    "both": ["001111111000", "000000000000", "111111111111"],
}


def padded(rows, device="cpu", ids=None):
    """No label is read from a padded position."""
    mask = torch.tensor([[int(each) for each in row] for row in rows])
    ids = torch.randint(200, mask.shape, generator=torch.Generator().manual_seed(1)) if ids is None else ids
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device), "labels": labels.to(device)}


def with_prefixes(rows=("1111111111", "1111111100", "1111000000", "1111111111"), device="cpu"):
    """The second row shares six tokens, the third is all prefix, and the fourth equals the first."""
    ids = torch.arange(10).repeat(4, 1)
    ids[1, 6:] += 50
    return padded(rows, device, ids)


def reasons():
    return " ".join(each.reason for each in ck.summary().lost)


def rows_in_norms(calls):
    return {call.shapes[0][:2] for call in calls if call.op == "rms_norm"}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("family", MODELS)
def test_only_real_tokens_are_computed(family, mask, pair, assert_alike):
    stock, patched = pair(family, **MODELS[family])
    inputs = padded(MASKS[mask])
    with ck.trace() as calls:
        assert "attention" in assert_alike(stock, patched, inputs)
    real = inputs["attention_mask"].bool()
    assert rows_in_norms(calls) == {(1, int(real.sum()))}
    assert ck.summary().tokens == (1, real.sum(), (~real).sum(), 0)
    assert not ck.summary().lost
    wanted, found = (model(**inputs).logits for model in (stock, patched))
    torch.testing.assert_close(found[real], wanted[real])
    assert not found[~real].any()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("make", [functools.partial(padded, MASKS["both"]), with_prefixes])
def test_on_a_gpu_in_16_bits(family, make, tiny):
    model = tiny(family, "cuda", **MODELS[family] | {"head_dim": 64}).bfloat16()
    with ck.use_backend("nvidia-cutedsl", strict=True):
        ck.patch(model, attention=True, unpad=True)
        result = ck.verify(model, make(device="cuda"))
    assert result.passed, result
    assert {call.backend for call in result.calls if call.op == "attention"} == {"nvidia-cutedsl"}
    assert ck.summary().tokens.passes == 1


@pytest.mark.gpu
def test_the_decoder_syncs_once(tiny):
    model, inputs = tiny("llama", "cuda", head_dim=64).bfloat16(), with_prefixes(device="cuda")
    del inputs["labels"]
    ck.patch(model)

    def step():
        (model.model(**inputs, use_cache=False)[0] * inputs["attention_mask"][..., None]).sum().backward()

    step()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_any_batch_gives_the_stock_result(family, pair, assert_alike):
    stock, patched = pair(family, **MODELS[family])

    @settings(max_examples=40)
    @given(st.data(), st.integers(1, 4), st.integers(2, 9), st.booleans(), st.booleans())
    def check(data, batch, length, is_masked, use_cache):
        def table(values):
            return torch.tensor(data.draw(st.lists(values, min_size=batch * length, max_size=batch * length)))

        ids = table(st.sampled_from([0, 0, 0, 50])).view(batch, length) + torch.arange(length)
        mask = table(st.sampled_from([1, 1, 0])).view(batch, length) if is_masked else torch.ones_like(ids)
        mask[0, :2] = 1
        inputs = padded(mask.tolist(), ids=ids) | ({} if use_cache else {"use_cache": False})
        if data.draw(st.booleans()):
            inputs["position_ids"] = (
                table(st.sampled_from([1, 1, 1, -2, 0, 3])).view(batch, length).cumsum(1) + 20
            )
        if not is_masked:
            del inputs["attention_mask"]
        assert_alike(stock, patched, inputs, tolerance=1e-4)

    check()
    assert min(ck.summary().tokens) > 10


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("more", [{"use_cache": False}, {}, {"attention_mask": 1, "use_cache": False}])
def test_packed_rows_let_a_token_see_what_stock_does(rows, more, pair, batch, assert_alike):
    """A cache or a mask keeps transformers from looking at the positions."""
    stock, patched = pair("mistral", sliding_window=5)
    inputs = batch(rows=rows, length=12) | {
        "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6, 0, 1]])
    }
    inputs |= more | ({"attention_mask": torch.ones(rows, 12)} if "attention_mask" in more else {})
    assert "attention" in assert_alike(stock, patched, inputs)
    assert not ck.summary().lost


def test_a_nan_in_one_sample_reaches_no_other(pair):
    inputs, embeddings = padded(MASKS["right"]), torch.randn(3, 12, 64)
    embeddings[1, 2] = embeddings[2, 5] = torch.nan
    logits = pair()[1](inputs_embeds=embeddings, attention_mask=inputs["attention_mask"]).logits
    assert logits.isfinite().all((1, 2)).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("family", "change", "reason"),
    [
        ("llama", lambda inputs: {"labels": inputs["input_ids"]}, "the loss reads a padded position"),
        ("llama", lambda inputs: {"output_hidden_states": True}, "hidden_states are asked for"),
        ("qwen3", lambda inputs: {"output_attentions": True}, "attention weights are asked for"),
        (
            "llama",
            lambda inputs: {"attention_mask": torch.rand(3, 1, 12, 12) < 0.9},
            "cannot be put as boundaries",
        ),
        ("llama", lambda inputs: {"use_cache": True}, "is given a cache"),
        ("llama", lambda inputs: {"is_causal": False}, "cannot be put as boundaries"),
        ("mistral", lambda inputs: padded(["110111011111"] * 3), "window counts the padding"),
    ],
)
def test_a_batch_stays_padded_and_the_summary_says_why(family, change, reason, pair, assert_alike):
    stock, patched = pair(family, **MODELS[family])
    inputs = padded(MASKS["left"]) | change(padded(MASKS["left"]))
    assert "attention" not in assert_alike(stock, patched, inputs)
    torch.testing.assert_close(patched(**inputs).logits, stock(**inputs).logits)
    assert reason in reasons()
    assert not ck.summary().tokens.passes


def test_labels_are_heeded_without_the_fused_loss(pair, assert_alike):
    stock, patched = pair(patch={"loss": False})
    inputs = padded(MASKS["right"])
    assert_alike(stock, patched, inputs | {"labels": inputs["input_ids"]})
    assert not ck.summary().tokens.passes
    assert_alike(stock, patched, inputs)
    assert ck.summary().tokens.passes == 1


@pytest.mark.parametrize(
    "loss",
    [
        lambda hidden, mask: hidden.log_softmax(-1)[..., 0].sum(),
        lambda hidden, mask: hidden.mul_(2).mean(1)[:, 0].sum(),
        lambda hidden, mask: (hidden / hidden.norm(dim=-1, keepdim=True) * mask[..., None])[..., 0].sum(),
    ],
)
def test_a_loss_of_ones_own_that_reads_padding_is_told_and_then_gets_the_stock_result(
    loss, pair, assert_alike
):
    (stock, patched), teacher = (each.model for each in pair()), pair()[1]
    inputs = padded(MASKS["right"])
    del inputs["labels"]

    def objective(outputs):
        return loss(outputs.last_hidden_state, inputs["attention_mask"])

    with pytest.warns(UserWarning, match="later batches stay padded"):
        objective(patched(**inputs)).backward()
    assert_alike(stock, patched, inputs, objective)
    with torch.no_grad():
        torch.testing.assert_close(teacher.model(**inputs)[0], stock(**inputs)[0])


def test_a_frozen_decoder_keeps_its_padding_for_a_loss_that_it_cannot_see(pair, assert_alike):
    stock, patched = pair()
    for model in (stock, patched):
        model.model.requires_grad_(False)
    inputs = padded(MASKS["right"]) | {"labels": None}
    assert_alike(stock, patched, inputs, lambda outputs: outputs.logits.log_softmax(-1)[..., 0].sum())


def test_a_head_that_may_pool_keeps_its_padding(tiny, assert_alike):
    """It takes the last token that is not the config's `pad_token_id`, which here is padding."""
    transformers = pytest.importorskip("transformers")
    stock = transformers.AutoModelForSequenceClassification.from_config(tiny("llama").config)
    [skip] = ck.patch(patched := copy.deepcopy(stock)).skipped
    assert (skip.part, "may read the padding" in skip.reason) == ("unpad", True)
    assert_alike(stock, patched, padded(MASKS["right"]) | {"labels": torch.tensor([0, 1, 1])})


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize(("smoothing", "passes"), [(0.0, 1), (0.1, 0)])
def test_a_trainer_is_unpadded_only_where_the_model_sees_the_labels(smoothing, passes, tiny, tmp_path):
    transformers, losses = pytest.importorskip("transformers"), []
    inputs = padded(MASKS["left"])
    inputs["labels"] = inputs["labels"] if passes else inputs["input_ids"]
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, label_smoothing_factor=smoothing)
    for patch in (id, ck.patch):
        patch(trainer := transformers.Trainer(tiny(), arguments))
        losses.append(trainer.compute_loss(trainer.model, dict(inputs)))
    torch.testing.assert_close(*losses)
    assert ck.summary().tokens.passes == passes


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_decoder_recomputes_as_it_ran(reentrant, pair, assert_alike):
    stock, patched = pair()
    forward = patched.model.forward

    def checkpointed(input_ids, attention_mask, **others):
        def run(embeddings):
            return forward(inputs_embeds=embeddings, attention_mask=attention_mask, use_cache=False)[0]

        hidden = checkpoint(run, patched.model.embed_tokens(input_ids), use_reentrant=reentrant)
        return type(forward(input_ids[:1, :1].detach()))(last_hidden_state=hidden)

    patched.model.forward = checkpointed
    inputs = padded(MASKS["right"])
    assert_alike(stock, patched, inputs | {"labels": inputs["input_ids"]})


def test_a_checkpoint_that_offloads_its_mask_recomputes_as_it_ran(pair, batch, assert_alike):
    """GPT-2 passes its mask by position."""
    stock, patched = pair("gpt2", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    with torch.autograd.graph.saved_tensors_hooks(lambda t: torch.empty_like(t).copy_(t), lambda t: t):
        assert_alike(stock, patched, batch(), tolerance=1e-4)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_a_routers_auxiliary_loss_is_the_stock_one(family, pair, assert_alike):
    stock, patched = pair(family, **MODELS[family], output_router_logits=True, router_aux_loss_coef=0.5)
    for _ in range(2):
        assert_alike(stock, patched, with_prefixes())
    assert ck.summary().tokens.passes == 1
    wanted, found = (model(**with_prefixes()) for model in (stock, patched))
    torch.testing.assert_close(found.aux_loss, wanted.aux_loss)
    assert [each.shape for each in found.router_logits] == [each.shape for each in wanted.router_logits]


def test_a_rotation_that_depends_on_the_length_sees_the_padded_one(pair, assert_alike):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    stock, patched = pair("llama", rope_parameters=rope, max_position_embeddings=8)
    assert_alike(stock, patched, padded(["111111000000", "111110000000"]))
    assert ck.summary().tokens.passes == 1


@pytest.mark.filterwarnings("ignore:.*past_key_values")  # Its new name is not in transformers 5.17.
def test_the_cache_that_a_model_makes_for_itself_is_padded(pair):
    stock, patched = pair("mistral", sliding_window=20)
    inputs = padded(MASKS["left"])
    step = {"input_ids": torch.ones(3, 1, dtype=torch.int64)}
    step["attention_mask"] = torch.cat([inputs["attention_mask"], step["input_ids"]], 1)
    wanted, found = (m(**step, past_key_values=m(**inputs).past_key_values).logits for m in (stock, patched))
    torch.testing.assert_close(found, wanted)
    assert ck.summary().tokens.passes == 1


@pytest.mark.parametrize("use_cache", [True, False])
def test_generation_is_left_alone(use_cache, pair):
    inputs = padded(MASKS["left"])
    del inputs["labels"]
    with ck.trace() as calls:
        wanted, found = (m.eval().generate(**inputs, max_new_tokens=3, use_cache=use_cache) for m in pair())
    assert torch.equal(found, wanted)
    assert "attention" not in {call.op for call in calls}
    assert not ck.summary().lost


@pytest.mark.parametrize("part", ["attention", "unpad"])
def test_each_part_works_without_the_other(part, pair, assert_alike):
    stock, patched = pair("gemma2", **MODELS["gemma2"], patch={part: False})
    assert ("attention" in assert_alike(stock, patched, with_prefixes())) == (part == "unpad")
    assert ck.summary().tokens.passes == (part == "attention")
    assert patched.config.to_dict() == stock.config.to_dict()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("patch", [{}, {"unpad": False}])
def test_checkpointing_with_two_batches_in_flight(reentrant, patch, pair):
    models = pair("mistral", sliding_window=5, patch=patch)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        (model(**with_prefixes()).loss + model(**padded(MASKS["both"])).loss).backward()
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in models))


def test_a_flash_implementation_is_handed_the_boundaries(tiny, monkeypatch, assert_alike):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def flash(module, query, key, value, mask, **given):
        assert mask is None
        boundaries = given["cu_seq_lens_q"], given["cu_seq_lens_k"]
        return ck.attention(query, key, value, is_causal=True, cu_seqlens=boundaries).transpose(1, 2), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_2", flash)
    stock, model = tiny(), tiny()
    model.config._attn_implementation = "flash_attention_2"
    assert [each.part for each in ck.patch(model).skipped] == ["attention", "graphs"]
    assert_alike(stock, model, with_prefixes())


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
def test_a_shared_prefix_is_computed_once(family, pair, assert_alike):
    stock, patched = pair(family, **MODELS[family])
    assert_alike(stock, patched, with_prefixes())
    assert ck.summary().tokens == (1, 12, 8, 20)
    assert ck.verify(patched, with_prefixes()).passed


def test_fp8_takes_the_packed_row(tiny):
    ck.patch(model := tiny().bfloat16(), precision="fp8")
    result = ck.verify(model, with_prefixes())
    assert (result.passed, result.precision) == (True, "fp8")
    assert ck.summary().tokens == (1, 12, 8, 20)


def test_equal_tokens_at_other_positions_are_not_shared(pair, assert_alike):
    ids = torch.tensor([[0, 0, 1, 2, 3, 4], [1, 2, 3, 4, 0, 0]])
    inputs = padded(["001111", "111100"], ids=ids)
    assert_alike(*pair(), inputs)
    assert not ck.summary().tokens.shared
    assert_alike(*pair(), inputs | {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)})
    assert ck.summary().tokens.shared == 4


def test_embeddings_that_are_given_get_their_own_gradients(pair):
    inputs = with_prefixes()
    ids, gradients = inputs.pop("input_ids"), []
    for model in pair():
        embeddings = model.get_input_embeddings()(ids)
        gradients.append(torch.autograd.grad(model(inputs_embeds=embeddings, **inputs).loss, embeddings))
    torch.testing.assert_close(*gradients)
    assert ck.summary().tokens == (1, 32, 8, 0)


@pytest.mark.parametrize(("lora", "attention"), [(0.1, 0.0), (0.0, 0.1)])
def test_nothing_is_shared_while_dropout_is_active(lora, attention, tiny):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=lora)
    ck.patch(model := peft.get_peft_model(tiny(attention_dropout=attention), config))
    model.train()(**with_prefixes()).loss.backward()
    assert ck.summary().tokens == (1, 32, 8, 0)
    model.eval()(**with_prefixes())
    assert ck.summary().tokens.shared == 20


def test_verify_finds_a_fault_in_the_unpadded_path(pair, plant):
    plant("torch", "backward", tamper=lambda t: hasattr(t, "dkey") and t.dkey.mul_(1.05))
    result = ck.verify(pair()[1], with_prefixes())
    assert not result.passed
    assert "k_" in result.gradients[0].name


def test_the_summary_shows_what_was_left_out(pair):
    pair()[1](**with_prefixes())
    assert "12 tokens computed; left out: 8 of padding, 20 shared" in " ".join(str(ck.summary()).split())


def test_layers_that_change_as_they_run_are_still_unpadded(tiny):
    peft = pytest.importorskip("peft")
    ck.patch(model := peft.get_peft_model(tiny(), peft.LoraConfig(target_modules="all-linear")))
    model.merge_adapter()
    tokens, mask = torch.ones(2, 6, dtype=torch.int64), torch.arange(6) < torch.tensor([[6], [3]])
    with model.disable_adapter(), ck.trace() as calls:  # Each layer's first call unmerges it.
        model(input_ids=tokens, attention_mask=mask.long(), labels=tokens.where(mask, -100))
    assert "attention" in {call.op for call in calls}
