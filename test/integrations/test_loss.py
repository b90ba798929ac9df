"""The loss and the logits of a patched language model."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import cutekernels as ck

FUSED = "fused_linear_cross_entropy"


class Sizes(TorchDispatchMode):
    """The shapes of all results that PyTorch makes outside our ops."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        self.seen |= {tuple(t.shape) for t in tree_leaves(results) if isinstance(t, torch.Tensor)}
        return results


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_no_logits_are_built_until_they_are_read(family, pair, batch):
    _, model = pair(family)
    with Sizes() as sizes:
        logits = model(**batch()).logits.float()
        assert (logits.shape, logits.size(-1), logits.ndim, len(logits)) == ((2, 24, 264), 264, 3, 2)
        assert (logits.dtype, logits.device.type) == (torch.float32, "cpu")
        assert "LazyLogits(shape=(2, 24, 264)" in repr(logits)
        assert not hasattr(logits, "keys")
        assert not sizes.seen & {(2, 24, 264), (48, 264)}
        logits.sum()
        assert (2, 24, 264) in sizes.seen


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "use",
    [
        lambda logits: logits[:, 3:].logsumexp(-1),
        lambda logits: F.log_softmax(logits.float(), -1)[..., 0],
        lambda logits: torch.cat([logits, logits]) ** 2,
        lambda logits: (2 * logits - logits / 3) * torch.tanh(logits),
        lambda logits: torch.ones(264) * -logits,
        lambda logits: logits.mT.contiguous() * (logits > 0).any(),
        lambda logits: -ck.logprob(logits, torch.ones(2, 24, dtype=torch.long)),
    ],
)
def test_lazy_logits_are_differentiable(use, family, pair, batch, assert_alike):
    assert FUSED in assert_alike(*pair(family), batch(), lambda out: out.loss + use(out.logits).mean())


def test_a_first_reader_without_gradients_or_autocast_changes_nothing(pair, batch):
    with torch.autocast("cpu", torch.bfloat16):
        logits = pair()[1](**batch()).logits
    with torch.no_grad():
        logits.argmax(-1)
    assert logits.dtype == logits[0].dtype == torch.bfloat16
    assert logits[0].requires_grad


@pytest.mark.parametrize("compiled", [False, True])
def test_logits_must_be_first_read_before_the_backward_pass(compiled, pair, batch):
    stock, model = pair(num_hidden_layers=1)
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    early, late = call(**batch()), call(**batch())
    early.logits.sum()
    late.loss *= 2  # As Trainer does.
    (early.loss + late.loss).backward()
    torch.testing.assert_close(early.logits[:], stock(**batch()).logits)
    with pytest.raises(RuntimeError, match='logits="always"'):
        late.logits.sum()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", ["lazy", "always", "never"])
def test_each_mode_of_logits(mode, training, pair, batch, assert_alike):
    stock, model = (each.train(training) for each in pair("gemma2", patch={"logits": mode}))
    fused = mode == "never" or (mode == "lazy" and training)
    assert (FUSED if fused else "cross_entropy") in assert_alike(stock, model, batch())
    outputs, as_tuple = (
        model(**batch(), use_cache=False),
        model(**batch(), use_cache=False, return_dict=False),
    )
    assert isinstance(outputs.logits, torch.Tensor) == (not fused)
    assert (outputs.logits is None) == (mode == "never")
    assert len(as_tuple) == len(outputs) == (1 if mode == "never" else 2)
    assert isinstance(model(batch()["input_ids"]).logits, torch.Tensor)


@pytest.mark.parametrize(
    "patch", [{}, {"logits": "always"}, {"chunk_size": 7, "skip_ignored": True}], ids=str
)
@pytest.mark.parametrize(
    "extra",
    [
        lambda labels: {"num_items_in_batch": 100},
        lambda labels: {"num_items_in_batch": torch.tensor(100)},
        lambda labels: {"shift_labels": labels.flip(1)},
        lambda labels: {"logits_to_keep": 5, "labels": labels[:, -5:]},
        lambda labels: {"logits_to_keep": torch.tensor([9, 20]), "shift_labels": labels[:, [10, 21]]},
        lambda labels: {"ignore_index": 32, "labels": labels.clamp(min=0)},
    ],
)
def test_the_keywords_of_the_stock_loss(extra, patch, pair, batch, assert_alike):
    assert assert_alike(*pair("gemma2", patch=patch), batch() | extra(batch()["labels"]))


def test_labels_by_position(pair, batch):
    tokens, labels = batch().values()
    with ck.trace() as calls:
        wanted, found = (model(tokens, None, None, None, None, labels).loss for model in pair())
    torch.testing.assert_close(found, wanted)
    assert f"{FUSED}.loss" in {call.op for call in calls}


def test_labels_that_do_not_fit_are_named_and_leave_the_model_working(pair, batch):
    _, model = pair()
    with pytest.raises(ValueError, match=r"^labels must have one entry"):
        model(**batch(), logits_to_keep=3)
    assert isinstance(model(batch()["input_ids"]).logits, torch.Tensor)


def hook_head(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    return model


class Quantised(torch.nn.Parameter):
    pass


def quantise_head(model):
    model.lm_head.weight = Quantised(model.lm_head.weight.data)
    return model


def adapt_head(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("alter", [hook_head, adapt_head, quantise_head])
def test_a_hook_or_an_adapter_on_the_head_declines_the_fused_loss(alter, first, tiny, batch, assert_alike):
    stock, model = alter(tiny()), tiny()
    if first:
        model = alter(model)
        [skipped] = ck.patch(model).skipped
        assert skipped.reason.startswith("the fused loss, because the head")
    else:
        ck.patch(model)
        model = alter(model)
    with pytest.warns(UserWarning, match="builds the full logits"):
        ops = assert_alike(stock, model, batch())
    assert ops & {FUSED, "cross_entropy"} == {"cross_entropy"}


def test_a_loss_function_set_later_gets_the_logits(pair, batch, assert_alike):
    models = pair("gemma2")
    for model in models:
        model.loss_function = lambda logits, *args, **kwargs: (logits / 2).square().mean()
    with pytest.warns(UserWarning, match="has a loss of its own"):
        assert FUSED not in assert_alike(*models, batch())


def test_a_resized_vocabulary_stays_fused(pair, batch, assert_alike):
    models = pair()
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(301, mean_resizing=False)
    assert FUSED in assert_alike(*models, batch())


@pytest.mark.parametrize("count", [0, torch.tensor(0)], ids=["number", "tensor"])
@pytest.mark.parametrize("patch", [{}, {"logits": "always"}, {"chunk_size": 7}], ids=str)
def test_a_step_with_no_labels_has_zero_gradients(patch, count, pair, batch):
    _, model = pair(patch=patch)
    inputs = batch()
    loss = model(inputs["input_ids"], labels=inputs["labels"].fill_(-100), num_items_in_batch=count).loss
    loss.backward()
    assert loss == 0
    assert not any(parameter.grad.any() for parameter in model.parameters())


def z_loss(logits):
    return logits.logsumexp(-1).square().mean()


def checkpointed(logits):
    return checkpoint(z_loss, logits, use_reentrant=False)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_first_reader_without_gradients_costs_the_second_nothing(mode, family, pair, batch, assert_alike):
    def objective(outputs):
        logits = outputs.logits.float()
        with mode():
            logits.argmax(-1)
        return outputs.loss + z_loss(logits)

    assert FUSED in assert_alike(*pair(family), batch(), objective)


def test_a_first_reader_in_a_checkpoint(pair, batch, assert_alike):
    assert FUSED in assert_alike(*pair("gemma2"), batch(), lambda out: out.loss + checkpointed(out.logits))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: 2 * logits.float())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


reentrant = functools.partial(checkpoint, torch.square, use_reentrant=True)


@pytest.mark.parametrize("read_before", [False, True])
@pytest.mark.parametrize("through", [Doubled.apply, reentrant], ids=["own", "reentrant"])
def test_a_function_never_drops_the_gradient_in_silence(through, read_before, pair, batch, assert_alike):
    stock, model = pair()
    logits = model(**batch()).logits
    if read_before:
        logits.sum()
    with pytest.raises(RuntimeError, match='logits="always"'):
        through(logits)
    assert_alike(stock, model, batch(), lambda outputs: outputs.loss + through(outputs.logits[...]).mean())


def test_a_compiled_checkpoint_keeps_the_gradient(pair, batch):
    def objective(model):
        outputs = model(**inputs, use_cache=False)
        return outputs.loss + reentrant(outputs.logits).mean()

    (stock, model), inputs = pair(num_hidden_layers=1), batch()
    objective(stock).backward()
    torch.compile(objective, backend="aot_eager")(model).backward()
    torch.testing.assert_close(model.lm_head.weight.grad, stock.lm_head.weight.grad)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_function_may_read_the_logits_where_no_gradient_is_wanted(mode, pair, batch):
    wanted, found = (model(**batch()).logits for model in pair())
    with mode():
        torch.testing.assert_close(Doubled.apply(found), 2 * wanted)


def step_on_another_batch(model, inputs):
    model(**inputs).loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()  # It leaves the weights' versions alone.


@pytest.mark.parametrize(
    "change",
    [
        step_on_another_batch,
        lambda model, inputs: model.lm_head.weight.data.mul_(2),
        lambda model, inputs: model.lm_head.weight.detach()[5, 7].add_(1),
    ],
)
def test_logits_must_be_first_read_before_the_weight_changes(change, pair, batch):
    _, model = pair()
    logits = model(**batch()).logits
    change(model, batch(1))
    with pytest.raises(RuntimeError, match='logits="always"'):
        logits.sum()


def test_logits_come_from_the_weight_that_the_forward_pass_saw(pair, batch):
    results = []
    for model in pair():
        weight = (2 * model.lm_head.weight).detach().requires_grad_()
        logits = torch.func.functional_call(model, {"lm_head.weight": weight}, kwargs=batch()).logits
        results.append((logits[...], torch.autograd.grad(z_loss(logits), weight)))
    torch.testing.assert_close(results[1], results[0])


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_a_head_under_modules_to_save_keeps_the_fused_loss(first, tiny, batch, assert_alike):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False
        )
        model = peft.get_peft_model(model, config)
        model.lm_head.modules_to_save["default"].weight.data *= 2
        return model

    stock, model = adapted(tiny()), adapted(tiny()) if first else tiny()
    assert not ck.patch(model).skipped
    model = model if first else adapted(model)
    assert FUSED in assert_alike(stock, model, batch())
    assert ck.verify(model, batch()).passed
    with stock.disable_adapter(), model.disable_adapter():
        torch.testing.assert_close(model(**batch()).loss, stock(**batch()).loss)
    assert not ck.summary().lost


@pytest.mark.parametrize(
    ("family", "settings", "keywords"),
    [
        ("granite", {"logits_scaling": 0.125}, {}),
        ("cohere", {"logit_scale": 9.0}, {}),
        ("mixtral", {"router_aux_loss_coef": 0.5}, {"output_router_logits": True}),
    ],
)
def test_scales_and_extra_terms_are_kept(family, settings, keywords, pair, batch, assert_alike):
    assert FUSED in assert_alike(*pair(family, **settings), batch() | keywords | {"num_items_in_batch": 70})


@pytest.mark.parametrize(
    ("shape", "is_fused"),
    [
        (lambda z: 0.5 * F.tanh(3 * z.float().contiguous() / 0.1) / 0.2, True),
        (lambda z: z * -2.0, False),
        (lambda z: z.tanh().tanh(), False),
        (lambda z: z + 1, False),
    ],
)
@pytest.mark.filterwarnings("ignore:cutekernels does not run")
def test_what_a_model_does_to_its_logits_is_fused_or_said(shape, is_fused, tiny, batch, assert_alike):
    stock = tiny()

    class Shaped(type(stock)):
        def forward(self, input_ids, labels):
            logits = shape(self.lm_head(self.model(input_ids).last_hidden_state))
            return self.loss_function(logits, labels, self.vocab_size)

    stock.__class__ = Shaped
    ck.patch(model := copy.deepcopy(stock))
    assert (FUSED in assert_alike(stock, model, batch(), lambda loss: loss)) == is_fused
    assert [each[:2] for each in ck.summary().lost] == [(FUSED, "lm_head")] * (not is_fused)
