"""Patched models under Trainer, Accelerate and PEFT."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import cutekernels as ck

FUSED = "fused_linear_cross_entropy.loss"
LAYER_OPS = {"rms_norm", "fused_add_rms_norm", "qk_norm", "linears.output", "gated_mlp.swiglu"}

pytestmark = pytest.mark.usefixtures("fresh_accelerate")
when = pytest.mark.parametrize("moment", ["before", "after"])


@pytest.fixture
def rows(batch):
    """Their counts of labels differ, so that a mean of means would show."""
    tokens = batch(rows=12)["input_ids"]
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(24) < 2 * i, -100)}
        for i, row in enumerate(tokens)
    ]


def compare_runs(make_model, make_trainer, moment, tolerance=1e-4):
    """Asserts that the logged losses and gradient norms agree. Returns the patched run's ops."""
    logs = []
    for patches in (False, True):
        model = make_model()
        if patches and moment == "before":
            ck.patch(model)
        trainer = make_trainer(model)
        if patches and moment == "after":
            ck.patch(trainer.model)
        with ck.trace() as calls:
            trainer.train()
        logs.append(
            torch.tensor([(e["loss"], e["grad_norm"]) for e in trainer.state.log_history if "loss" in e])
        )
    assert logs[0][:, 1].all()
    torch.testing.assert_close(logs[1], logs[0], rtol=tolerance, atol=1e-6)
    return {call.op for call in calls}


@when
@pytest.mark.parametrize("extra", [{}, {"bf16": True, "gradient_checkpointing": True}], ids=["fp32", "bf16"])
@pytest.mark.usefixtures("no_logits")
def test_trainer_with_gradient_accumulation(extra, moment, tiny, rows, settings):
    from transformers import Trainer, TrainingArguments

    def trainer(model):
        return Trainer(model, TrainingArguments(**settings | extra), train_dataset=rows)

    assert compare_runs(tiny, trainer, moment, 0.02 if extra else 1e-4) >= {FUSED, *LAYER_OPS}


def test_trainer_evaluates_with_real_logits(pair, rows, settings):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(**settings)
    wanted, found = (Trainer(model, arguments).predict(rows) for model in pair())
    torch.testing.assert_close(found.predictions, wanted.predictions)
    assert found.metrics["test_loss"] == pytest.approx(wanted.metrics["test_loss"], rel=1e-5)


@when
def test_lora(moment, tiny, rows, settings):
    from transformers import Trainer, TrainingArguments

    peft = pytest.importorskip("peft")

    def trainer(model):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        )
        return Trainer(adapted, TrainingArguments(**settings), train_dataset=rows)

    ops = compare_runs(tiny, trainer, moment)
    assert ops >= {FUSED, *LAYER_OPS}
    assert "fused_linear_cross_entropy.weight_grad" not in ops


@when
def test_accelerate_prepare_and_unpatch(moment, tiny, batch, assert_alike):
    from accelerate import Accelerator

    accelerator, model = Accelerator(mixed_precision="bf16", cpu=True), tiny()
    if moment == "before":
        ck.patch(model)
    stock, model = accelerator.prepare(tiny(), model)
    if moment == "after":
        ck.patch(model)
    assert "fused_linear_cross_entropy" in assert_alike(stock, model, batch(), tolerance=0.03)
    ck.unpatch(model)
    assert not assert_alike(stock, model, batch(), tolerance=0)
    assert not assert_alike(
        tiny(), accelerator.unwrap_model(model, keep_fp32_wrapper=False), batch(), tolerance=0
    )


@pytest.mark.parametrize("loss_only", [True, False])
def test_an_evaluation_that_wants_only_the_loss_builds_no_logits(
    loss_only, tiny, rows, settings, lost_fusions
):
    from transformers import Trainer, TrainingArguments

    metrics = None if loss_only else lambda prediction: {"top": prediction.predictions.max()}
    stock, patched = (
        Trainer(tiny(), TrainingArguments(**settings), compute_metrics=metrics) for _ in range(2)
    )
    attributes = set(vars(patched))
    ck.patch(patched)
    ck.patch(patched)
    with ck.trace() as calls:
        found = patched.evaluate(rows)
    wanted = stock.evaluate(rows)
    for name in ("eval_loss", *["eval_top"] * (not loss_only)):
        assert found[name] == pytest.approx(wanted[name], rel=1e-5)
    assert (FUSED in {call.op for call in calls}) == loss_only
    assert not lost_fusions()
    ck.unpatch(patched)
    assert not {"prediction_step", "call_model_init"} & (set(vars(patched)) | attributes)
    with ck.trace() as calls:
        patched.evaluate(rows)
    assert not calls


def test_a_model_that_the_trainer_makes_later_is_patched_too(tiny, rows, settings):
    from transformers import Trainer, TrainingArguments

    trainer = Trainer(model_init=lambda: tiny(), args=TrainingArguments(**settings), train_dataset=rows)
    ck.patch(trainer)
    with ck.trace() as calls:
        trainer.train()
    assert FUSED in {call.op for call in calls}


COPIES = {
    "shallow": copy.copy,
    "deep": copy.deepcopy,
    "pickled": lambda trainer: pickle.loads(pickle.dumps(trainer)),
    "pickled with its method": lambda trainer: pickle.loads(pickle.dumps((trainer.train, trainer)))[1],
}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_of_a_trainer_trains_its_own_model(way, tiny, rows, settings):
    from transformers import Trainer, TrainingArguments

    def new():
        return Trainer(tiny(), TrainingArguments(**settings), train_dataset=rows)

    ck.patch(original := new())
    copied = COPIES[way](original)
    if way == "shallow":
        copied.model = copied.model_wrapped = copy.deepcopy(original.model)
    with ck.trace() as calls:
        loss = copied.train().training_loss
    assert loss == pytest.approx(new().train().training_loss, rel=1e-5)
    assert {call.op for call in calls} >= {FUSED, "adamw.step"}
    assert original.optimizer is None
    torch.testing.assert_close(original.model.state_dict(), tiny().state_dict(), rtol=0, atol=0)
    original = weakref.ref(original)
    gc.collect()
    assert original() is None
    ck.unpatch(copied)
    assert not {"train", "__reduce_ex__", "__setstate__"} & vars(copied).keys()


def test_the_report_says_when_the_trainer_needs_the_logits(tiny, settings):
    from transformers import Trainer, TrainingArguments

    [note] = ck.patch(Trainer(tiny(), TrainingArguments(**settings, label_smoothing_factor=0.1))).notes
    assert "builds the full logits" in note


def test_a_leftover_use_liger_kernel_gives_way_and_says_so(tiny, rows, settings, monkeypatch):
    import transformers

    monkeypatch.setattr(
        transformers.trainer, "apply_liger_kernel", lambda *args: pytest.fail("it was applied")
    )
    trainer = transformers.Trainer(
        tiny(), transformers.TrainingArguments(**settings, use_liger_kernel=True), train_dataset=rows
    )
    with pytest.warns(UserWarning, match="use_liger_kernel=True is ignored"):
        assert "use_liger_kernel" in ck.patch(trainer).notes[0]
    with ck.trace() as calls:
        trainer.train()
    assert {call.op for call in calls} >= {FUSED, *LAYER_OPS}
    assert trainer.args.use_liger_kernel


@pytest.mark.parametrize("extra", [{}, {"bf16": True}, {"label_smoothing_factor": 0.1}], ids=str)
def test_verify_takes_a_trainer(extra, tiny, rows, settings):
    from transformers import Trainer, TrainingArguments

    ck.patch(trainer := Trainer(tiny(), TrainingArguments(**settings | extra), train_dataset=rows))
    result = ck.verify(trainer)
    assert result.passed, result
    assert (FUSED in {call.op for call in result.calls}) == ("label_smoothing_factor" not in extra)
    assert (torch.bfloat16 in {call.dtypes[0] for call in result.calls}) == ("bf16" in extra)
    with pytest.raises(TypeError, match=r"^loss must be None"):
        ck.verify(trainer, loss=sum)
