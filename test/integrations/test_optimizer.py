"""A patched trainer's AdamW gives the stock run's logs, weights and checkpoints."""

import copy
import functools
import pickle

import pytest
import torch

import cutekernels as ck

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("fresh_accelerate")
ALONE = dict.fromkeys(("norm", "mlp", "rope", "loss", "lora", "attention", "unpad", "memory"), False)


@pytest.fixture
def trainer_for(tiny, settings, batch, model_target):
    model, rows = (
        tiny(device=model_target.device),
        [{k: v[0] for k, v in batch(at).items()} for at in range(16)],
    )

    def build(given=None, **changes):
        arguments = transformers.TrainingArguments(
            **settings | {"weight_decay": 0.1, "max_grad_norm": 0.5} | changes
        )
        return transformers.Trainer(copy.deepcopy(model), arguments, train_dataset=rows, **given or {})

    return build


def assert_same_run(found, wanted):
    for name in ("loss", "grad_norm", "learning_rate"):
        logs = ([each[name] for each in one.state.log_history if name in each] for one in (found, wanted))
        assert next(logs) == pytest.approx(next(logs), rel=1e-4)
    torch.testing.assert_close(found.model.state_dict(), wanted.model.state_dict(), rtol=1e-3, atol=2e-4)


def calls():
    return {path.op: count for path, count in ck.summary().items() if path.op.startswith("adamw")}


@pytest.mark.parametrize(
    "changes", [{}, {"optim": "adamw_torch"}, {"max_grad_norm": 0}, {"max_grad_norm": torch.inf}]
)
def test_the_run_is_stocks(changes, trainer_for):
    stock, trainer = trainer_for(**changes), trainer_for(**changes)
    assert [each.part for each in ck.patch(trainer, **ALONE, optimizer=True).applied] == ["optimizer"]
    for each in (stock, trainer):
        each.train()
    assert_same_run(trainer, stock)
    assert calls() == {"adamw.step": 6} | ({} if changes.get("max_grad_norm") == 0 else {"adamw.norm": 6})
    found, wanted = (each.optimizer.state_dict() for each in (trainer, stock))
    assert found["param_groups"] == wanted["param_groups"]
    assert found["state"][0].keys() == wanted["state"][0].keys()


@pytest.mark.parametrize("patched", [0, 1])
def test_a_run_resumes_across_the_patch(patched, trainer_for, settings):
    whole, *parts = (trainer_for(max_steps=4, save_strategy="steps", save_steps=2) for _ in range(3))
    whole.train()
    ck.patch(parts[patched], **ALONE)
    parts[0].train()
    parts[1].train(resume_from_checkpoint=str(settings["output_dir"] / "checkpoint-2"))
    assert_same_run(parts[1], whole)
    assert calls()["adamw.step"] == [8, 4][patched]


@pytest.mark.parametrize(
    "change", [ck.unpatch, lambda trainer: ck.patch(trainer, **ALONE)], ids=["unpatch", "patch"]
)
def test_the_patch_may_change_in_mid_run(change, trainer_for):
    stock, trainer = trainer_for(), trainer_for()

    class Changing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                change(trainer)

    ck.patch(trainer, **ALONE)
    trainer.add_callback(Changing())
    for each in (stock, trainer):
        each.train()
    assert_same_run(trainer, stock)
    assert calls()["adamw.step"] == (4 if change is ck.unpatch else 6)


def test_a_callback_sees_clipped_gradients_and_may_edit_them(trainer_for):
    class Editing(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **_):
            assert torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]) < 0.501
            model.model.norm.weight.grad.neg_()

    stock, trainer = (trainer_for({"callbacks": [Editing()]}) for _ in range(2))
    ck.patch(trainer, **ALONE)
    for each in (stock, trainer):
        each.train()
    assert_same_run(trainer, stock)
    assert calls() == {"adamw.step": 6}


def test_a_gradient_that_the_optimiser_lacks_counts_towards_the_norm(trainer_for):
    class Unfreezing(transformers.TrainerCallback):
        def on_step_end(self, *args, model, **_):
            model.requires_grad_()

    stock, trainer = (trainer_for({"callbacks": [Unfreezing()]}) for _ in range(2))
    ck.patch(trainer, **ALONE)
    for each in (stock, trainer):
        each.model.lm_head.requires_grad_(False)
        each.train()
    assert_same_run(trainer, stock)


@pytest.mark.parametrize("change", ["a parameter outside the model", "a wrapper on the step"])
def test_what_could_tell_gets_stocks_clipping(change, trainer_for):
    class Changing(transformers.TrainerCallback):
        def on_train_begin(self, *args, model, optimizer, **_):
            self.extra, inner = torch.nn.Parameter(torch.ones(3, device=model.device)), optimizer.optimizer
            if "wrapper" in change:
                inner.step = functools.wraps(inner.step)(lambda *args, step=inner.step: step(*args))
            else:
                self.extra.grad = torch.full_like(self.extra, 9.0)
                inner.param_groups[0]["params"].append(self.extra)

    stock, trainer = (trainer_for({"callbacks": [Changing()]}, optim="adamw_torch") for _ in range(2))
    ck.patch(trainer, **ALONE)
    for each in (stock, trainer):
        each.train()
    assert_same_run(trainer, stock)
    assert "adamw.norm" not in calls()
    assert type(pickle.loads(pickle.dumps(trainer.optimizer.optimizer))) is torch.optim.AdamW


@pytest.mark.filterwarnings("ignore:cutekernels.patch changed nothing")
def test_any_other_optimiser_is_left_alone(trainer_for):
    other, own, clipping = trainer_for(optim="sgd"), trainer_for(), trainer_for()
    clipping._clip_grad_norm = lambda model: 1.0
    own.optimizer = torch.optim.AdamW(own.model.parameters())
    for trainer in (other, own, clipping, own.model):
        with pytest.raises(ck.PatchError, match="optimizer=False"):
            ck.patch(trainer, optimizer=True)
    for trainer in (other, own):
        assert [each.part for each in ck.patch(trainer, **ALONE).skipped] == ["optimizer"]
        trainer.train()
    assert not calls()


def _halve_the_gradients(stock, trainer, *args, **kwargs):
    result = stock(trainer, *args, **kwargs)
    trainer.model.lm_head.weight.grad.mul_(0.5)
    return result


REPLACEMENTS = {
    "training_step": _halve_the_gradients,
    "_clip_grad_norm": _halve_the_gradients,
    "_get_grad_norm": lambda stock, trainer, model, **_: model.lm_head.weight.grad.norm(),
    "get_batch_samples": lambda stock, trainer, batches, *args: (
        next(batches) and stock(trainer, batches, *args)
    ),
    "create_optimizer": lambda stock, trainer, *_: vars(trainer).update(
        optimizer=torch.optim.AdamW(trainer.model.parameters(), 0.02)
    ),
    "floating_point_ops": lambda stock, trainer, inputs: 7,
}


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_a_method_that_is_replaced_in_the_class_after_the_patch_runs(name, trainer_for, monkeypatch):
    stock, trainer = trainer_for(max_steps=2), trainer_for(max_steps=2)
    ck.patch(trainer, **ALONE)
    replaced = functools.partial(REPLACEMENTS[name], getattr(transformers.Trainer, name))
    monkeypatch.setattr(transformers.Trainer, name, lambda *args, **kwargs: replaced(*args, **kwargs))
    for each in (stock, trainer):
        each.train()
    assert_same_run(trainer, stock)
    assert trainer.state.total_flos == stock.state.total_flos
    ck.unpatch(trainer)
    assert name not in vars(trainer)


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_method_that_a_script_has_read_stays_the_old_one(where, trainer_for, monkeypatch):
    def run(trainer):
        read = trainer.training_step

        def halved(*args):
            return _halve_the_gradients(lambda _, *rest: read(*rest), *args)

        with monkeypatch.context() as patches:
            patches.setattr(transformers.Trainer, "training_step", halved)
            if where == "instance":
                trainer.training_step = lambda *args: read(*args).clone()
            trainer.train()

    stock, trainer = trainer_for(max_steps=2), trainer_for(max_steps=2)
    ck.patch(trainer, **ALONE)
    for each in (stock, trainer):
        run(each)
    assert_same_run(trainer, stock)
