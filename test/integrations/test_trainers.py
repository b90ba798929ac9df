"""Patched models under Trainer, Accelerate, PEFT and TRL."""

import pytest
import torch

import cutekernels as ck

FUSED = "fused_linear_cross_entropy.loss"
LAYER_OPS = {"rms_norm", "fused_add_rms_norm", "qk_norm", "swiglu"}

pytestmark = pytest.mark.usefixtures("fresh_accelerate")
when = pytest.mark.parametrize("moment", ["before", "after"])


@pytest.fixture
def settings(tmp_path, model_target):
    return {
        "output_dir": tmp_path,
        "use_cpu": model_target.device == "cpu",
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "bf16": False,
    }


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
def test_trainer_with_gradient_accumulation(extra, moment, tiny, rows, settings, monkeypatch):
    from transformers import Trainer, TrainingArguments

    from cutekernels.integrations.projection import Projection

    monkeypatch.setattr(Projection, "compute", lambda self: pytest.fail("the full logits were built"))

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


@pytest.fixture
def snippets(prose):
    return [prose[40 * index :][: 12 + index] for index in range(12)]


@when
@pytest.mark.optional
def test_sft_trainer_keeps_its_own_loss(moment, tiny, tokenizer, snippets, settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def trainer(model):
        text = datasets.Dataset.from_dict({"text": snippets})
        return trl.SFTTrainer(
            model, trl.SFTConfig(**settings), train_dataset=text, processing_class=tokenizer
        )

    assert compare_runs(tiny, trainer, moment) == LAYER_OPS


@when
@pytest.mark.optional
def test_grpo_trainer_keeps_its_own_loss(moment, tiny, tokenizer, snippets, settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def reward(completion_ids, **_):
        return [sum(tokens) / 1000 for tokens in completion_ids]

    def trainer(model):
        prompts = datasets.Dataset.from_dict({"prompt": snippets})
        config = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=5)
        return trl.GRPOTrainer(model, reward, config, train_dataset=prompts, processing_class=tokenizer)

    assert compare_runs(tiny, trainer, moment) == LAYER_OPS
