"""A trainer's fp32 weights are cast once for each step, and no pass reads an old copy."""

import copy

import pytest
import torch
from replays import wait_for_the_host

import cutekernels as ck
from cutekernels.core import casts
from cutekernels.integrations.memory import budget

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("fresh_accelerate")
STEPS, MATRICES = 5, 2 * 6 + 1  # Attention's output projection is left to autocast.


@pytest.fixture
def card(model_target, monkeypatch):
    return wait_for_the_host(monkeypatch, model_target.device)


@pytest.fixture
def made(monkeypatch):
    """The copies that have been filled."""
    filled, fill = [], casts.copy_each
    monkeypatch.setattr(
        casts, "copy_each", lambda new, given: (filled.extend(map(id, new)), fill(new, given))
    )
    return filled


@pytest.fixture
def train(tiny, settings, batch, model_target, card, monkeypatch):
    """Returns the logged losses and norms, and the weights."""
    model = tiny(device=model_target.device, hidden_size=128, head_dim=64)
    rows = [{name: each[0] for name, each in batch(at).items()} for at in range(32)]

    def run(change=id, kind=transformers.Trainer, keeps=True, **options):
        given = settings | {"bf16": True, "max_steps": STEPS, "gradient_accumulation_steps": 3}
        trainer = kind(copy.deepcopy(model), transformers.TrainingArguments(**given), train_dataset=rows)
        change(trainer)
        ck.patch(trainer, **{"graphs": False} | options)
        with monkeypatch.context() as context:
            if not keeps:
                context.setattr(casts.Casts, "copy_of", lambda *args, **kwargs: None)
            trainer.train()
        logs = [(each["loss"], each["grad_norm"]) for each in trainer.state.log_history[:-1]]
        return torch.tensor(logs), trainer.model.state_dict()

    return run


def shrink(model):
    """Autograd cannot see this."""
    model.model.layers[0].mlp.down_proj.weight.data.mul_(0.5)


def on(event, act):
    def listen(self, *args, model, **kwargs):
        act(model)

    return lambda trainer: trainer.add_callback(type("On", (transformers.TrainerCallback,), {event: listen}))


def move(model):
    weight = model.lm_head.weight
    weight.data = 0.5 * weight.data


def reasons():
    return " ".join(each.reason for each in ck.summary().lost if each.op == "optimizer")


@pytest.mark.parametrize("graphs", [False, None])
@pytest.mark.parametrize(
    "change", [id, on("on_step_end", shrink), on("on_step_begin", shrink), on("on_log", move)]
)
def test_each_step_casts_once_and_sees_any_change_before_it(change, graphs, train, made):
    found = train(change, graphs=graphs)
    assert len(made) == STEPS * MATRICES, reasons()
    assert bool(ck.summary().passes.replayed) == (graphs is None)
    assert not any(each.pools for each in budget.budgets.values())
    torch.testing.assert_close(found, train(change, keeps=False, graphs=graphs))


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, *args, **kwargs):
        shrink(model)
        return super().compute_loss(model, *args, **kwargs)


class OwnContext(transformers.Trainer):
    def compute_loss_context_manager(self):
        shrink(self.model)
        return super().compute_loss_context_manager()


def own_loss_function(trainer):
    loss = trainer.model.loss_function
    trainer.model.loss_function = lambda *args, **kwargs: (shrink(trainer.model), loss(*args, **kwargs))[1]


def own_step(trainer):
    step = trainer.training_step
    trainer.training_step = lambda model, *args: (shrink(model), step(model, *args))[1]


def own_forward(trainer):
    forward = (embedding := trainer.model.model.embed_tokens).forward
    embedding.forward = lambda ids: (shrink(trainer.model), forward(ids))[1]


def own_module(trainer):
    class Embedding(torch.nn.Sequential):
        def forward(self, ids):
            shrink(trainer.model)
            return super().forward(ids)

    trainer.model.model.embed_tokens = Embedding(trainer.model.model.embed_tokens)


@pytest.mark.parametrize(
    "given",
    [
        {"kind": OwnLoss},
        {"kind": OwnContext},
        {"change": own_loss_function, "loss": None},
        {"change": own_step},
        {"change": own_forward},
        {"change": own_module},
        {"change": on("on_substep_end", shrink)},
        {"change": lambda t: t.model.register_forward_pre_hook(lambda model, _: shrink(model))},
        {"change": lambda t: t.model.lm_head.weight.register_hook(lambda _: shrink(t.model))},
    ],
)
def test_code_that_could_change_a_weight_among_the_passes_gets_fresh_casts(given, train, made):
    train(**given)
    assert not made
    assert "code of your own" in reasons()


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_train_end"])
def test_a_pass_that_the_trainers_loop_does_not_bring_gets_fresh_casts(event, train, batch):
    def probe(trainer):
        def act(model):
            for _ in range(2):
                shrink(model)
                losses.append(trainer.training_step(model, batch()))

        on(event, act)(trainer)

    losses = []
    torch.testing.assert_close(train(probe), train(probe, keeps=False))
    torch.testing.assert_close(*torch.stack(losses).chunk(2))


@pytest.mark.parametrize("options", [{"optimizer": False}, {"memory": "least"}, {"memory": "stock"}])
def test_other_choices_keep_no_copies(options, train, made):
    train(**options)
    assert not made


def test_the_copies_give_way_when_the_card_fills(train, made, card):
    if card is None:
        pytest.skip("it needs the pretend card")

    def fill(model):
        if made:
            card.is_shared = True

    train(on("on_step_end", fill))
    assert len(made) == MATRICES
    assert "no room" in reasons()


def test_a_copy_is_trusted_only_while_its_weight_is_vouched_for(model_target):
    weight, kept = torch.nn.Parameter(torch.ones(4, 8, device=model_target.device)), casts.Casts()
    kept.vouch_for([weight])
    with kept.in_use(weight.device), torch.no_grad():
        first = casts.cast(weight, torch.bfloat16)
        assert casts.cast(weight.detach(), torch.bfloat16) is first
        assert casts.cast(weight[:2], torch.bfloat16).shape == (2, 8)
        assert casts.cast(weight.add_(1), torch.bfloat16).unique().tolist() == [2]
        with casts.baking(baked := set()):
            assert casts.cast(weight, torch.bfloat16) is first
    weight.data.add_(1)
    assert casts.cast(weight, torch.bfloat16).unique().tolist() == [3]
    casts.renew(baked)
    assert first.unique().tolist() == [3]
