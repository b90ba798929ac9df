"""TRL's trainers, with their heads on `fused_linear_logprob`."""

import functools
import inspect
import math
import warnings

import pytest
import torch

import cutekernels as ck
from cutekernels.integrations.hf.trl import log_probabilities
from cutekernels.integrations.rewrite.subclasses import change_of
from cutekernels.testing.timing import extra_mebibytes

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
pytestmark = [pytest.mark.optional, pytest.mark.usefixtures("fresh_accelerate")]

HEAD = "fused_linear_logprob.loss"


@pytest.fixture
def make(tiny, tokenizer, prose, settings):
    """A trainer of some kind, on a new model."""
    texts = [prose[40 * index :][: 12 + index] for index in range(12)]
    answers = [" " + text.strip() for text in texts]
    columns = {
        "SFT": {"text": texts},
        "DPO": {"prompt": texts, "chosen": answers[::-1], "rejected": answers[5:] + answers[:5]},
        "KTO": {"prompt": texts, "completion": answers[::-1], "label": [True, False] * 6},
    }

    def reward(completion_ids, **_):
        return [sum(tokens) / 1000 for tokens in completion_ids]

    def build(kind, lora=False, model=None, dtype=torch.float32, **options):
        def new():
            return tiny(**model or {}).to(dtype)

        given = {"model": new(), "processing_class": tokenizer}
        given["train_dataset"] = datasets.Dataset.from_dict(columns.get(kind, {"prompt": texts}))
        if kind not in columns:
            given["reward_funcs"] = reward
            options = {
                "num_generations": 2,
                "max_completion_length": 5,
                "temperature": 0.7,
                "beta": 0.0,
            } | options
        if lora:
            targets = "all-linear" if lora is True else lora
            given["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets)
        elif kind in ("DPO", "KTO"):
            given["ref_model"] = new().requires_grad_(False)
        config = getattr(trl, f"{kind}Config")(**settings | {"max_steps": 2} | options)
        return getattr(trl, f"{kind}Trainer")(args=config, **given)

    return build


def logged(trainer):
    """Each step's metrics, and the calls that training made."""
    with ck.trace() as calls:
        trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [{name: v for name, v in step.items() if "time" not in name} for step in steps], calls


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SFT", {}),
        ("SFT", {"packing": True, "max_length": 48, "loss_type": "dft"}),
        ("SFT", {"padding_free": True, "max_length": None}),
        ("SFT", {"lora": True}),
        ("SFT", {"model": {"family": "gemma2"}}),
        ("SFT", {"model": {"family": "granitemoe", "logits_scaling": 0.5, "output_router_logits": True}}),
        ("DPO", {"use_weighting": True}),
        ("DPO", {"lora": True}),
        ("KTO", {}),
        ("GRPO", {}),
        ("GRPO", {"gradient_accumulation_steps": 1}),  # Or TRL would shuffle a group over two batches.
        ("GRPO", {"cast_lm_head_to_fp32": True}),
        ("GRPO", {"lora": True, "beta": 0.1}),
        ("RLOO", {}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error:cutekernels")
def test_losses_gradients_and_metrics_are_the_stock_trainers(kind, options, make):
    wanted, _ = logged(make(kind, **options))
    report = ck.patch(trainer := make(kind, **options))
    assert {entry.effect for entry in report.applied if entry.part == "loss"} == {
        "fused_linear_logprob for TRL"
    }
    found, calls = logged(trainer)
    assert wanted[0]["grad_norm"]
    assert found == [pytest.approx(step, rel=2e-3, abs=2e-5) for step in wanted]
    assert found[0] == pytest.approx(wanted[0], rel=1e-4, abs=2e-6)
    assert {HEAD, "rms_norm"} <= {call.op for call in calls}
    assert {call.module for call in calls if call.op == HEAD} <= {"lm_head", "base_model.model.lm_head"}
    tokens, is_packed = ck.summary().tokens, "max_length" in options
    assert tokens.padding or tokens.shared or is_packed
    assert not [each for each in ck.summary().lost if each.op == "unpad"]
    assert tokens.shared or not (kind == "DPO" or "gradient_accumulation_steps" in options)


@pytest.mark.parametrize("wrap", ["compiled", "wrapped"])
def test_code_before_trls_forward_gets_the_callers_labels(wrap, make, batch):
    trainer = make("SFT")
    inputs, inner = batch(device=trainer.model.device), trainer.model.forward
    wanted = inner(**inputs, fused_lm_head=True).loss

    @functools.wraps(inner)
    def wrapped(**given):
        assert given["labels"] is inputs["labels"]
        return inner(**given)

    trainer.model.forward = torch.compile(inner, backend="eager") if wrap == "compiled" else wrapped
    ck.patch(trainer)
    torch.testing.assert_close(trainer.model(**inputs, fused_lm_head=True).loss, wanted)


@pytest.mark.parametrize("name", ["labels", "shift_labels"])
def test_the_labelled_tokens_are_picked_with_no_sync(name, make, batch, monkeypatch):
    ck.patch(trainer := make("SFT", bf16=name == "labels"))
    trainer.accelerator.prepare_model(trainer.model)
    inputs, model = batch(device=trainer.model.device), trainer.model
    inputs[name] = inputs.pop("labels")
    wanted = model(**inputs, fused_lm_head=True)
    monkeypatch.setattr(trl.trainer.utils, "_use_triton", lambda device: True, raising=False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = model(**inputs, fused_lm_head=True)
    names = [each.name for each in profile.events()]
    assert "aten::masked_scatter" in names
    assert "aten::index" not in names
    assert {type(each) for each in found.values()} == {torch.Tensor}
    torch.testing.assert_close(dict(found), dict(wanted))


@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "GRPO", "RLOO"])
def test_trl_itself_refuses_an_adapter_on_the_head(kind, make):
    """A release that admits one needs the adapter in our head too."""
    with pytest.raises(ValueError, match="lm_head"):
        make(kind, lora=["q_proj", "lm_head"])


def test_an_adapter_that_reaches_the_head_later_is_left_out_as_in_trl(make):
    stock, trainer = (make("SFT", lora=True, max_steps=1) for _ in range(2))
    for each in (stock, trainer):
        each.model.add_adapter("head", peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
        each.model.base_model.set_adapter(["default", "head"])
    ck.patch(trainer)
    ([wanted], _), ([found], calls) = logged(stock), logged(trainer)
    assert found == pytest.approx(wanted, rel=1e-4, abs=2e-6)
    assert HEAD in {call.op for call in calls}


def weigh_by_position(trainer):
    """Behind the back of the trainer's loss."""

    def hook(model, args, outputs):
        outputs.log_probs = outputs.log_probs * torch.arange(outputs.log_probs.shape[1]).to(model.device)

    trainer.model.register_forward_hook(hook)


def subclass(trainer):
    class Own(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    trainer.__class__ = Own


@pytest.mark.parametrize(
    ("options", "change", "matmuls"),
    [
        ({}, id, 3),
        ({"lora": True}, id, 2),
        ({"loss_type": "dft"}, id, 4),
        ({}, subclass, 4),
        ({}, weigh_by_position, 5),
    ],
)
def test_sfts_matmuls_take_only_labelled_tokens(options, change, matmuls, make, monkeypatch):
    monkeypatch.setattr(trl.trainer.utils, "_use_triton", lambda device: True, raising=False)  # As on a GPU.
    stock, trainer = make("SFT", max_steps=1, **options), make("SFT", max_steps=1, **options)
    for each in (stock, trainer):
        change(each)
    ck.patch(trainer, chunk_size=16)
    ([wanted], _), ([found], calls) = logged(stock), logged(trainer)
    assert found == pytest.approx(wanted, rel=1e-4, abs=2e-6)
    shapes = [c.shapes for c in calls if c.is_product and c.op.startswith("fused_linear_logprob")]
    labelled = found["num_tokens"] - 4  # All but the first token of each sample.
    weight = trainer.model.get_output_embeddings().weight
    assert sum(m * k * n for (m, k), (_, n) in shapes) == matmuls * labelled * weight.numel()
    ck.unpatch(trainer)
    assert "compute_loss" not in vars(trainer)


@pytest.mark.parametrize("shape", [(2048, 2048, 128256), (3000, 2560, 151936), (8192, 1024, 151936)], ids=str)
def test_a_frozen_head_needs_no_more_memory_than_trls(shape, gpu_target):
    from bench import heads

    steps = heads.steps(heads.USES["SFT with LoRA"], shape, "cuda")
    for step in steps.values():
        step()  # cuBLAS takes its workspace.
    assert extra_mebibytes(steps["cutekernels"]) <= extra_mebibytes(steps["trl"])


@pytest.mark.parametrize(("tokens", "chunk"), [(300, 256), (2048, 384), (4096, 768), (32768, 1152)])
def test_a_frozen_heads_chunks_grow_with_trls_memory(tokens, chunk):
    hidden, weight = torch.empty(tokens, 2048, device="meta"), torch.empty(151936, 2048, device="meta")
    head = functools.partial(log_probabilities, is_summed=True, chunk_size=None, outputs=())
    settings = {"temperature": 1.0, "softcap": None, "logit_scale": 1.0}
    calls = ck.explain(
        head, hidden.requires_grad_(), weight, hidden[:, 0].long(), None, arch="sm_90", **settings
    )
    assert max(call.shapes[0][0] for call in calls if call.op.endswith(".input_grad")) == chunk


@pytest.mark.parametrize("chunk_size", [None, 16])
def test_a_reference_rounds_as_its_policy(chunk_size, make):
    trainer = make("DPO", dtype=torch.bfloat16, bf16=True, max_steps=1)
    report = ck.patch(trainer, chunk_size=chunk_size)
    assert {entry.module for entry in report.applied if entry.part == "loss"} == {"", "ref_model"}
    [step], _ = logged(trainer)
    assert step["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert step["rewards/chosen"] == step["rewards/rejected"] == 0


@pytest.mark.parametrize("moment", ["before", "after"])
def test_patching_only_the_model_warns_once(moment, make, monkeypatch):
    if moment == "before":
        add = trl.trainer.sft_trainer.add_fused_lm_head
        monkeypatch.setattr(
            trl.trainer.sft_trainer,
            "add_fused_lm_head",
            lambda model, **k: (ck.patch(model), add(model, **k)),
        )
    trainer = make("SFT")
    if moment == "after":
        ck.patch(trainer.model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, calls = logged(trainer)
    assert sum("cutekernels.patch(trainer)" in str(each.message) for each in caught) == 1
    assert {call.op for call in calls} & {HEAD, "rms_norm"} == {"rms_norm"}


def head_calls(trainer, **keywords):
    tokens = torch.arange(40, 52, device=trainer.model.device).view(2, 6)
    with ck.trace() as calls:
        outputs = trainer.model(tokens, labels=tokens, fused_lm_head=True, **keywords)
    return outputs, sum(call.op == HEAD for call in calls)


def test_no_other_trainer_changes_and_unpatch_undoes_all(make):
    one, other, function = make("SFT"), make("SFT"), trl.trainer.utils._ChunkedLogProbFunction
    forward, code = one.model.forward, one.model.forward.__code__
    ck.patch(one)
    assert (head_calls(one)[1], head_calls(other)[1]) == (1, 0)
    assert trl.trainer.utils._ChunkedLogProbFunction is function
    tokens = torch.arange(40, 52, device=one.model.device).view(2, 6)
    assert ck.verify(one.model, {"input_ids": tokens, "labels": tokens, "fused_lm_head": True}).passed
    assert head_calls(one)[1] == 1
    ck.unpatch(one)
    assert (one.model.forward, one.model.forward.__code__, head_calls(one)[1]) == (forward, code, 0)


def test_an_option_that_we_lack_leaves_trls_head_running(make):
    ck.patch(trainer := make("SFT"))
    scores = torch.ones(2, 6, 3, dtype=torch.long, device=trainer.model.device)
    with pytest.warns(UserWarning, match="takes no score_ids"):
        outputs, count = head_calls(trainer, score_ids=scores)
    assert (outputs.score_log_probs.shape, count) == ((2, 5, 3), 0)


@pytest.mark.parametrize("change", ["arguments", "results", "gradients"])
def test_a_head_that_has_changed_is_left_running(change, make, monkeypatch):
    stock = trl.trainer.utils._ChunkedLogProbFunction

    class Changed:
        forward = (lambda ctx, *arguments: None) if change == "arguments" else stock.forward

        def apply(*arguments):
            logprobs, *others = stock.apply(*arguments)
            return 2 * logprobs - logprobs.detach() * (change == "gradients"), *others

    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", Changed)
    wanted, _ = head_calls(trainer := make("SFT"))
    with pytest.raises(ck.PatchError, match="this version of TRL"):
        ck.patch(trainer)
    assert not change_of(trainer.model)
    report = ck.patch(trainer, loss=None)
    assert ["this version of TRL" in each.reason for each in report.skipped] == [True]
    assert "loss" not in {each.part for each in report.applied}
    with pytest.warns(UserWarning, match="itself, because this version of TRL"):
        found, count = head_calls(trainer)
    torch.testing.assert_close((found.log_probs, count), (wanted.log_probs, 0))
    assert not ck.verify(trainer).passed


@pytest.fixture
def other_release(monkeypatch):
    """Edits the source of TRL's head and of the code that calls it."""

    def edit(head=(), caller=()):
        utils, scopes = trl.trainer.utils, []
        for thing, edits in ((utils._ChunkedLogProbFunction, head), (utils.add_fused_lm_head, caller)):
            source = inspect.getsource(thing)
            for old, new in edits:
                assert old in source
                source = source.replace(old, new)
            scopes.append(
                vars(inspect.getmodule(thing))
                | dict.fromkeys(HEAD_NAMES, scopes and scopes[0]["ChunkedLogProbFunction"])
            )
            exec(source, scopes[-1])
        monkeypatch.setattr(trl.trainer.sft_trainer, "add_fused_lm_head", scopes[1]["add_fused_lm_head"])

    return edit


HEAD_NAMES = "_ChunkedLogProbFunction", "RenamedFunction"
BOOSTED = [
    ("vocab_size: int | None = None,", "vocab_size: int | None = None, boost: float = 1.0,"),
    (
        "device = hidden.device\n        N =",
        "logit_scale *= boost\n        device = hidden.device\n        N =",
    ),
    (
        "def backward(ctx, grad_logprobs",
        "def backward(ctx, *grads):\n        return *ChunkedLogProbFunction.old(ctx, *grads), None\n"
        "    @staticmethod\n    def old(ctx, grad_logprobs",
    ),
]


@pytest.mark.parametrize("passed", ["", "1.0,", "2.0,"])
def test_a_later_release_with_one_more_argument_and_another_name(passed, other_release, make):
    other_release(BOOSTED, [("    vocab_size,\n", f"    vocab_size, {passed}\n"), HEAD_NAMES])
    wanted, _ = head_calls(trainer := make("SFT"))
    assert not ck.patch(trainer).skipped
    if passed == "2.0,":
        with pytest.raises(ck.FallbackError, match="takes no boost"):
            head_calls(trainer)
        ck.patch(trainer, loss=None)
    with warnings.catch_warnings(action="ignore"):
        found, count = head_calls(trainer)
    torch.testing.assert_close((found.log_probs, count), (wanted.log_probs, int(passed != "2.0,")))


def test_only_the_rows_within_vocab_size_are_scored(make):
    stock, trainer = (make("SFT", model={"unpadded_vocab_size": 260}) for _ in range(2))
    ck.patch(trainer)
    (wanted, _), (found, count) = head_calls(stock), head_calls(trainer)
    torch.autograd.backward([wanted.loss, found.loss])
    torch.testing.assert_close((found.log_probs, found.entropy, count), (wanted.log_probs, wanted.entropy, 1))
    torch.testing.assert_close(trainer.model.lm_head.weight.grad, stock.model.lm_head.weight.grad)
    assert not trainer.model.lm_head.weight.grad[260:].any()


@pytest.mark.parametrize(("kind", "lora"), [("SFT", False), ("DPO", False), ("KTO", True), ("GRPO", True)])
def test_verify_checks_the_head_that_trl_trains_on_and_leaves_no_trace(kind, lora, make):
    ck.patch(unverified := make(kind, lora))
    wanted, _ = logged(unverified)
    ck.patch(trainer := make(kind, lora))
    result = ck.verify(trainer)
    assert result.passed, result
    assert HEAD in {call.op for call in result.calls}
    assert logged(trainer)[0] == [pytest.approx(step, rel=1e-5) for step in wanted]


def test_verify_takes_the_models_own_loss_in_place_of_trls_head(make):
    trainer = make("SFT")
    trainer.compute_loss = lambda model, inputs, **_: model(**inputs).loss
    ck.patch(trainer)
    result = ck.verify(trainer)
    assert result.passed, result
    assert "fused_linear_cross_entropy.loss" in {call.op for call in result.calls}


@pytest.mark.filterwarnings("ignore:cutekernels does not run")
def test_verify_fails_a_model_whose_trainer_is_not_patched(make, batch, model_target):
    trainer, inputs = make("SFT"), batch(device=model_target.device)
    assert "cutekernels.patch(trainer)" in ck.patch(trainer.model).notes[0]
    [missing] = ck.verify(trainer.model, inputs).missing
    assert (missing.op, "patch(trainer)" in missing.reason) == ("fused_linear_logprob", True)
    ck.patch(trainer)
    assert ck.verify(trainer.model, inputs).passed


@pytest.mark.filterwarnings("error:cutekernels")
def test_a_trainer_with_bf16_is_not_advised_to_use_it(make):
    trainer = make("GRPO", lora=True, dtype=torch.bfloat16, bf16=True, max_steps=1)
    [note] = ck.patch(trainer).notes
    assert "trades memory for time" in note
    assert "gated_mlp.adapter" in {call.op for call in logged(trainer)[1]}


@pytest.mark.filterwarnings("ignore::cutekernels.FallbackWarning")
def test_the_grpo_example(tiny, tokenizer, tmp_path, capsys):
    from examples import grpo

    tiny().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for flags, message in {"--steps=0": "at least 1", f"--model={tmp_path}": "no chat template"}.items():
        with pytest.raises(SystemExit, match="2"):
            grpo.main([flags])
        assert message in capsys.readouterr().err
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    assert grpo.main([f"--model={tmp_path}", "--steps=1"]) == 0
    assert "The reward went from" in capsys.readouterr().out
    assert (HEAD, "forward") in {key[:2] for key in ck.summary()}


@pytest.mark.parametrize("use", ["SFT", "GRPO with LoRA"])
def test_the_benchmarks_two_heads_agree(use, model_target):
    from bench import heads

    ours, theirs = heads.steps(heads.USES[use], (16, 32, 200), model_target.device).values()
    for found, wanted in zip(ours(), theirs(), strict=True):
        heads.check_agreement(use, found, wanted.detach().float())


@pytest.mark.parametrize("disabled", [0, 1], ids=["enabled", "irregular"])
def test_peft_draws_up_no_report_to_disable_adapters_that_are_enabled(disabled, make, monkeypatch):
    reports, report = [], peft.peft_model.get_model_status
    monkeypatch.setattr(peft.peft_model, "get_model_status", lambda model: reports.append(1) or report(model))
    options = {"max_steps": 1, "gradient_accumulation_steps": 1, "gradient_checkpointing": False}
    ck.patch(trainer := make("DPO", lora=True, **options))
    layers = [each for each in trainer.model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]
    for layer in layers[:disabled]:
        layer.enable_adapters(False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.train()
    assert len(reports) == sum("others that are disabled" in str(each.message) for each in caught) == disabled
    assert trainer.model.get_model_status().enabled is True
    assert "get_model_status" not in vars(trainer.model)
