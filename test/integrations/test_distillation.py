"""TRL's `DistillationTrainer`, with its loss on `fused_linear_jsd`; and the trainers that keep their own."""

import copy
import functools
import gc
import importlib
import inspect
import pickle
import weakref

import pytest
import torch
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

import cutekernels as ck
from cutekernels.integrations.hf.trl_losses import head_kind

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
stock_module = pytest.importorskip("trl.trainer.distillation_trainer")
pytestmark = [
    pytest.mark.optional,
    pytest.mark.usefixtures("fresh_accelerate"),
    pytest.mark.filterwarnings("error:cutekernels does not run fused_linear_jsd"),
]

OP, LOSS = "fused_linear_jsd", "fused_linear_jsd.loss"
ALONE = dict.fromkeys(("norm", "mlp", "rope", "lora", "attention", "unpad", "memory", "optimizer"), False)
NARROW = {"family": "llama", "hidden_size": 32}


@pytest.fixture
def make(tiny, tokenizer, prose, settings):
    """`teachers` holds the settings of each, as `student` does."""

    def new(dtype=torch.float32, **given):
        return tiny(num_hidden_layers=1, initializer_range=0.2, **given).to(dtype)

    def build(student=(), teachers=(NARROW,), lora=None, kind=None, **options):
        columns = {"prompt": [prose[40 * index :][: 8 + index] for index in range(8)]}
        models = {str(index): new(**each) for index, each in enumerate(teachers)}
        if len(models) > 1:
            columns["teacher_id"] = ["0", "1", "1", "0"] * 2
        prompts = datasets.Dataset.from_dict(columns)
        config = trl.DistillationConfig(**settings | {"max_steps": 2, "max_completion_length": 3} | options)
        return (kind or trl.DistillationTrainer)(
            new(**dict(student)),
            teacher_model=models if len(models) > 1 else models["0"],
            args=config,
            train_dataset=prompts,
            eval_dataset=prompts.take(2),
            processing_class=tokenizer,
            peft_config=lora and peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **lora),
        )

    return build


def one_pass(trainer, mask=((1, 1, 1), (1, 0, 1)), count=None):
    """The loss, the entropy and the gradients on fixed tokens; and the calls."""
    tokens, model = torch.arange(40, 54, device=trainer.model.device).view(2, 7), trainer.model
    inputs = {"prompt_ids": tokens[:, :4], "completion_ids": tokens[:, 4:]}
    inputs |= {name.replace("ids", "mask"): torch.ones_like(each) for name, each in inputs.items()}
    model.train().zero_grad()
    with ck.trace() as calls:
        loss = trainer.compute_loss(model, inputs | {"tool_mask": tokens.new_tensor(mask)}, False, count)
        loss.backward()
    assert all(p.grad is None for each in trainer.teacher_models.values() for p in each.parameters())
    results = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return results | {"loss": loss, "entropy": torch.tensor(trainer._metrics["train"]["entropy"][-1])}, calls


def assert_agree(found, wanted, tolerance=1e-5):
    assert found.keys() == wanted.keys()
    for name, truth in wanted.items():
        assert found[name].dtype == truth.dtype, name
        assert (found[name] - truth).norm() <= tolerance * truth.norm(), name


def is_fused(calls):
    return LOSS in {call.op for call in calls}


def granite(scaling):
    return {"family": "granite", "logits_scaling": scaling}


@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0.0},
        {"beta": 0.2, "temperature": 2.0},
        {"beta": 0.5, "student": {"family": "llama"}},  # Its weights are tied.
        {"beta": 1.0, "temperature": 0.7},
        {"student": {"unpadded_vocab_size": 260}},
        {"student": granite(0.5), "teachers": [granite(3.0)]},
        {"teachers": [NARROW | {"dtype": torch.bfloat16}]},
        {"lora": {"target_modules": "all-linear"}},
        {"lora": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}},
    ],
    ids=str,
)
def test_the_loss_its_gradients_and_the_entropy_are_trls(options, make):
    trainer = make(**options)
    batches = [{}, {"count": 11}, {"count": torch.tensor(7.5)}, {"mask": [[0] * 3] * 2}]
    wanted = [one_pass(trainer, **each)[0] for each in batches]
    assert wanted[0]["loss"] > 0.01
    ck.patch(trainer, **ALONE)
    for batch, truth in zip(batches, wanted, strict=True):
        found, calls = one_pass(trainer, **batch)
        assert_agree(found, truth)
        assert is_fused(calls)


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, False), (torch.float32, True)], ids=str)
def test_in_bf16_only_the_roundings_of_the_gradients_differ(dtype, autocast, make):
    trainer = make({"dtype": dtype}, beta=0.3)
    with torch.autocast(trainer.model.device.type, torch.bfloat16, enabled=autocast):
        wanted, _ = one_pass(trainer, count=7)
        ck.patch(trainer, **ALONE)
        found, calls = one_pass(trainer, count=7)
    assert_agree(*({name: each[name] for name in ("loss", "entropy")} for each in (found, wanted)))
    assert_agree(found, wanted, 2 * torch.finfo(torch.bfloat16).eps)
    assert {call.dtypes[0] for call in calls if call.op == f"{OP}.logits"} == {torch.bfloat16}


@pytest.mark.parametrize(("lora", "matmuls"), [(None, 4), ({"target_modules": ["q_proj"]}, 3)])
def test_the_matmuls_take_only_scored_tokens(lora, matmuls, make):
    ck.patch(trainer := make(teachers=[{}], lora=lora), chunk_size=2)
    calls = [call for call in one_pass(trainer)[1] if call.op.startswith(OP)]
    work = sum(m * k * n for (m, k), (_, n) in (call.shapes for call in calls if call.is_product))
    assert work == matmuls * 5 * trainer.model.lm_head.weight.numel()
    assert [call.shapes[0][0] for call in calls if call.op == LOSS] == [2, 2, 1]
    assert {call.module for call in calls} == {"base_model.model.lm_head" if lora else "lm_head"}


def logged(trainer):
    with ck.trace() as calls:
        trainer.train()
        trainer.evaluate()
    steps = (each for each in trainer.state.log_history if "loss" in each or "eval_loss" in each)
    return [{k: v for k, v in each.items() if "time" not in k and "second" not in k} for each in steps], calls


def test_training_and_evaluation_with_two_teachers_log_what_stock_does(make):
    build = functools.partial(make, teachers=[NARROW, {"family": "qwen2"}], beta=0.4, learning_rate=1e-4)
    wanted, _ = logged(build())
    report = ck.patch(trainer := build())
    assert [each[1::2] for each in report.applied if each.part == "loss"] == [("", f"{OP} for TRL")]
    assert not any("keeps its own" in note for note in report.notes)
    found, calls = logged(trainer)
    assert {"entropy", "teacher/1/jsd", "teacher/1/token_frac", "grad_norm"} <= wanted[0].keys()
    assert "eval_entropy" in wanted[-1]
    assert found == [pytest.approx(step, rel=1e-4, abs=2e-6) for step in wanted]
    assert {LOSS, "qk_norm", "rope"} <= {call.op for call in calls}


def test_verify_takes_the_matmuls_that_training_does_and_leaves_the_patch(make):
    ck.patch(trainer := make(bf16=True, max_steps=1))
    result = ck.verify(trainer)
    assert result.passed, result
    _, calls = logged(trainer)
    dtypes = [{call.dtypes for call in each if call.op == f"{OP}.logits"} for each in (result.calls, calls)]
    assert dtypes == [{(torch.float32, torch.float32)}] * 2


def test_verify_fails_a_wrong_loss_and_one_that_is_not_fused(make, monkeypatch):
    ck.patch((trainer := make()).model)
    assert [each.op for each in ck.verify(trainer).missing] == [OP]
    ck.patch(trainer)
    monkeypatch.setattr(
        "cutekernels.integrations.hf.trl_distillation.fused_linear_jsd",
        lambda *layers, jsd_beta, **given: ck.fused_linear_jsd(*layers, jsd_beta=1 - jsd_beta, **given),
    )
    result = ck.verify(trainer)
    assert result.loss.error > result.loss.bound


def test_no_other_trainer_changes_and_unpatch_undoes_all(make):
    one, other, alone = make(), make(), make().model
    code, function = type(one)._compute_loss.__code__, stock_module._chunked_divergence_loss
    attributes = {*vars(one)}
    for each in (one, one, alone):
        ck.patch(each)
    assert [is_fused(one_pass(each)[1]) for each in (one, other)] == [True, False]
    assert (type(one)._compute_loss.__code__, stock_module._chunked_divergence_loss) == (code, function)
    reopened = pickle.loads(pickle.dumps(one.model))
    assert reopened._cutekernels_loss == alone._cutekernels_loss
    assert reopened.state_dict().keys() == other.model.state_dict().keys()
    ck.unpatch(one)
    assert {*vars(one)} == attributes
    assert not one_pass(one)[1]
    ck.patch(one, loss=False)
    assert not is_fused(one_pass(one)[1])


def test_sharded_heads_are_gathered(make, tmp_path):
    """As FSDP2 leaves a head that is never called."""
    wanted, _ = one_pass(trainer := make(teachers=[{"family": "qwen2"}], use_cpu=True))
    ck.patch(trainer, **ALONE)
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        for model in (trainer.model, *trainer.teacher_models.values()):
            weight = distribute_tensor(model.lm_head.weight.detach(), DeviceMesh("cpu", [0]), [Shard(0)])
            model.lm_head.weight = torch.nn.Parameter(weight)
        with ck.use_backend("torch"):
            found, calls = one_pass(trainer)
        assert_agree(found | {"lm_head.weight": found["lm_head.weight"].full_tensor()}, wanted)
    finally:
        torch.distributed.destroy_process_group()
    assert is_fused(calls)


def assert_runs_as_stock(trainer, wanted, reason):
    with pytest.warns(UserWarning, match=reason):
        found, calls = one_pass(trainer)
    assert_agree(found, wanted)
    assert not is_fused(calls)
    assert [each[:2] for each in ck.summary().lost] == [(OP, "lm_head")]


def give_bias(model):
    model.lm_head.bias = torch.nn.Parameter(torch.randn_like(model.lm_head.weight[:, 0]))


@pytest.mark.parametrize("whose", ["student", "teacher"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (give_bias, "takes no {}_lm_head_bias"),
        (lambda model: model.config.update({"final_logit_softcapping": 2.0}), "no {}_final_logit_softcap"),
        (lambda model: model.config.update({"logit_scale": -1.0}), "scale is not positive"),
        (lambda model: vars(model.lm_head.weight).update(ds_id=0), "ZeRO-3"),
    ],
    ids=["bias", "softcap", "scale", "zero"],
)
def test_a_call_that_we_cannot_serve_is_trls(whose, change, reason, make):
    stock, trainer = make(), make()
    ck.patch(trainer, **ALONE)
    for each in (stock, trainer):
        torch.manual_seed(0)
        change(each.model if whose == "student" else each.teacher_models[None])
    assert_runs_as_stock(trainer, one_pass(stock)[0], reason.format(whose))


@pytest.mark.parametrize("beta", [1e-7, 1 - 1e-9])
def test_a_beta_that_is_almost_0_or_1_is_trls(beta, make):
    """As near the end of a schedule."""
    wanted, _ = one_pass(trainer := make(beta=beta, temperature=0.1))
    ck.patch(trainer, **ALONE)
    assert_runs_as_stock(trainer, wanted, "beta is not")


@pytest.mark.parametrize(("family", "obstacle"), [("gemma2", "softcap"), ("phi", "bias")])
def test_the_report_skips_a_loss_that_would_never_be_fused(family, obstacle, make):
    unserved = {"family": family}
    for whose, trainer in (("student", make(unserved)), ("teacher", make(teachers=[unserved]))):
        with pytest.raises(ck.PatchError, match=f"the {whose}'s head has a {obstacle}"):
            ck.patch(trainer, **ALONE, loss=True)
    report = ck.patch(make(teachers=[unserved, NARROW]), **ALONE, loss=True)
    assert "loss" in {each.part for each in report.applied}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_the_trainer_has_its_own_settings(duplicate, make):
    wanted, _ = one_pass(make(beta=0.1))
    ck.patch(trainer := make(), **ALONE)
    (twin := duplicate(trainer)).beta = 0.1
    found, calls = one_pass(twin)
    assert_agree(found, wanted)
    assert is_fused(calls)


def test_a_student_that_model_init_replaces_is_freed(make, tiny):
    ck.patch(trainer := make(max_steps=1), **ALONE)
    first, trainer.model_init = weakref.ref(trainer.model), lambda: tiny(num_hidden_layers=1)
    assert is_fused(logged(trainer)[1])
    gc.collect()
    assert first() is None


def test_a_second_patch_around_a_scripts_wrapper_loses_nothing(make):
    ck.patch(trainer := make(), **ALONE)
    first = trainer.compute_loss
    trainer.compute_loss = lambda *args: 2 * first(*args)
    ck.patch(trainer, **ALONE)
    assert is_fused(one_pass(trainer)[1])
    assert not ck.summary().lost


@pytest.fixture
def edit(monkeypatch):
    """Puts an edited copy in the place of a function of TRL's, or of a method."""

    def replace(holder, name, *edits):
        source, made = inspect.cleandoc("\n" + inspect.getsource(getattr(holder, name))), {}
        for old, new in edits:
            assert old in source
            source = source.replace(old, new)
        exec(source, vars(stock_module), made)
        monkeypatch.setattr(holder, name, made[name])

    return replace


FUNCTION, METHOD = (stock_module, "_chunked_divergence_loss"), (trl.DistillationTrainer, "_compute_loss")
OTHER_RESULTS = {
    "beta": ("        beta,\n", "        1 - beta,\n"),
    "temperature": ("return loss,", "return loss * temperature**2,"),
    "entropy": ("entropy.sum()", "entropy.mean()"),
    "gradients": ("return loss,", "return 2 * loss - loss.detach(),"),
}


@pytest.mark.parametrize("change", OTHER_RESULTS)
def test_a_release_with_other_results_is_skipped(change, edit, make):
    edit(*FUNCTION, OTHER_RESULTS[change])
    wanted, _ = one_pass(trainer := make())
    with pytest.raises(ck.PatchError, match="this version of TRL"):
        ck.patch(trainer)
    report = ck.patch(trainer, **ALONE | {"loss": None, "optimizer": None})
    assert [each.part for each in report.skipped] == ["loss"]
    assert "loss" not in {each.part for each in report.applied}
    assert_runs_as_stock(trainer, wanted, "itself, because this version of TRL")


def test_a_new_argument_is_served_while_it_has_its_default(edit, make):
    last = "temperature: float = 1.0,"
    edit(*FUNCTION, (last, f"{last} boost=1.0,"), ("return loss,", "return loss * boost,"))
    edit(*METHOD, ("self.beta,", "self.beta, boost=self.boost,"))
    (trainer := make()).boost = 2.0
    wanted, _ = one_pass(trainer)
    ck.patch(trainer, **ALONE)
    with pytest.raises(ck.FallbackError, match="takes no boost"):
        one_pass(trainer)
    ck.patch(trainer, **ALONE, loss=None)
    assert_runs_as_stock(trainer, wanted, "takes no boost")
    trainer.boost = 1.0
    assert is_fused(one_pass(trainer)[1])


@pytest.mark.parametrize("what", ["function", "kernel", "method"])
def test_code_that_is_replaced_after_the_patch_runs(what, edit, make, monkeypatch):
    stock, demanding, trainer = make(), make(), make()
    ck.patch(demanding, **ALONE)
    ck.patch(trainer, **ALONE, loss=None)
    if what == "method":
        edit(*METHOD, ("self.beta,", "0.25,"))
    else:
        kernel = stock_module.ChunkedDivergenceFunction
        if what == "function":
            edit(*FUNCTION, OTHER_RESULTS["gradients"])
        else:
            backward = kernel.backward
            monkeypatch.setattr(kernel, "backward", lambda ctx, grad, other: backward(ctx, -grad, other))
        with pytest.raises(ck.FallbackError, match="changed after"):
            one_pass(demanding)
    assert_runs_as_stock(trainer, one_pass(stock)[0], "goes round" if what == "method" else "changed after")
    ck.unpatch(trainer)
    assert not {"compute_loss", "_compute_loss"} & vars(trainer).keys()


def test_a_subclass_is_served_unless_it_overrides_the_method_that_calls_the_head(make):
    class Doubled(trl.DistillationTrainer):
        def compute_loss(self, *args):
            return 2 * super().compute_loss(*args)

    class Inner(trl.DistillationTrainer):
        def _compute_loss(self, *args):
            return super()._compute_loss(*args)

    wanted, _ = one_pass(trainer := make(kind=Doubled))
    ck.patch(trainer, **ALONE)
    found, calls = one_pass(trainer)
    assert_agree(found, wanted)
    assert is_fused(calls)
    with pytest.raises(ck.PatchError, match="_compute_loss is overridden"):
        ck.patch(make(kind=Inner))


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize(
    ("path", "op"),
    [
        ("distillation.Distillation", OP),
        ("gmpo.GMPO", "fused_linear_logprob"),
        *((each, None) for each in ("gkd.GKD", "gold.GOLD", "iw_opd.IWOPD", "sdft.SDFT", "sdpo.SDPO")),
        ("server_distillation.ServerDistillation", None),
        ("async_distillation.AsyncDistillation", None),
    ],
)
def test_which_head_an_experimental_trainer_reads(path, op):
    module, name = path.split(".")
    kind = getattr(importlib.import_module(f"trl.experimental.{module}"), f"{name}Trainer")
    assert getattr(head_kind(object.__new__(kind)), "op", None) == op


def nameless(method):
    """A decorator with no `functools.wraps`."""
    return lambda *args: method(*args)


def helper(trainer, *args):
    return trl.DPOTrainer._compute_loss(trainer, *args)


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_which_head_a_scripts_own_loss_reads(monkeypatch):
    from trl.experimental.gkd import GKDTrainer

    def op_of(base, **methods):
        return getattr(head_kind(object.__new__(type("Own", (base,), methods))), "op", None)

    def extended(self, *args):
        return super(type(self), self).compute_loss(*args)

    def with_sft(self, *args):
        return extended(self, *args) + trl.SFTTrainer.compute_loss(self, *args)

    logprob = "fused_linear_logprob"
    assert op_of(trl.DistillationTrainer, compute_loss=nameless(extended)) == OP
    assert op_of(GKDTrainer, compute_loss=nameless(extended)) is None
    assert op_of(GKDTrainer, compute_loss=with_sft) == logprob
    assert op_of(trl.GRPOTrainer, _compute_loss=nameless(trl.GRPOTrainer._compute_loss)) == logprob
    assert op_of(trl.DPOTrainer, _compute_loss=lambda *args: helper(*args, None)) == logprob
    trainer = object.__new__(trl.DistillationTrainer)
    trainer.compute_loss = lambda model, inputs: model(**inputs).loss
    assert head_kind(trainer).op == logprob
    monkeypatch.setattr(type(trainer), "compute_loss", nameless(type(trainer).compute_loss))
    assert op_of(type(trainer)) == OP


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_the_report_says_that_gkd_keeps_its_loss(tiny, tokenizer, prose, settings):
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    talk = [{"role": "user", "content": prose[:12]}, {"role": "assistant", "content": prose[12:20]}]
    given = {"train_dataset": datasets.Dataset.from_dict({"messages": [talk] * 2})}
    trainer = GKDTrainer(tiny(), tiny("llama"), GKDConfig(**settings), processing_class=tokenizer, **given)
    report = ck.patch(trainer)
    assert "GKDTrainer keeps its own loss, which is not fused with the head." in report.notes
    assert "loss" not in {each.part for each in report.applied}
    result = ck.verify(trainer)
    assert result.passed, result
    assert not any(call.op.startswith("fused_linear") for call in result.calls)
