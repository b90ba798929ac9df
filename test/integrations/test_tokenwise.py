"""A decoder is unpadded only while its layers are proved to treat tokens apart."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F

import cutekernels as ck
from cutekernels.integrations.probes.tokenwise import prove_tokenwise
from cutekernels.integrations.rewrite import UnsafeError

KEPT = []


def table(*shape):
    return torch.empty(shape, device="meta")


def positions(x):
    return torch.arange(x.shape[1], device=x.device)[:, None]


def prove(function):
    return prove_tokenwise(lambda tokens: (function(table(1, tokens, 8)), None))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.gelu(x @ table(8, 6)) * x[..., 2:],
        lambda x: (table(4, 8) @ x.mT).mT.softmax(-1),
        lambda x: F.layer_norm(x.view(-1, 4), (4,)).view_as(x),
        lambda x: torch.cat([x.flip(-1), F.pad(x, (1, 2))], -1),
        lambda x: table(8, 5)[x.topk(2).indices].sum(2),
        lambda x: x.new_zeros(x.shape).scatter_(2, x.argmax(2, keepdim=True), 1.0),
        lambda x: (positions(x), x.clone())[1],
    ],
)
def test_what_treats_tokens_apart_is_admitted(function):
    assert not prove(function).is_random


def test_dropout_is_noticed():
    assert prove(F.dropout).is_random


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x / x.amax(),
        lambda x: x.cumsum(1),
        lambda x: x.roll(1, 1),
        lambda x: x.roll(8),
        lambda x: x.flip(1),
        lambda x: x.softmax(1),
        lambda x: F.pad(x, (0, 0, 1, -1)),
        lambda x: torch.cat([x[:, :1], x[:, :-1]], 1),
        lambda x: x + x[:, :1],
        lambda x: x.view(1, 8, -1).mT,
        lambda x: x.mT.reshape(x.shape),
        lambda x: x @ (x.mT @ x),
        lambda x: (x @ x.mT) @ x,
        lambda x: F.conv1d(x.mT, table(8, 8, 3), padding=1).mT,
        lambda x: F.layer_norm(x, x.shape[1:]),
        lambda x: x[:, x[0, :, 0].argsort()],
        lambda x: x[:, x[0].argmax(1)],
        lambda x: x + positions(x),
        lambda x: x + positions(x).float().log1p(),
        lambda x: x * x.new_ones(x.shape).cumsum(1),
        lambda x: x * x.new_ones(1).expand(x.shape).cumsum(1),
        lambda x: x / x.shape[1],
        lambda x: x * 2 if x.shape[1] > 4096 else x + 0,
        lambda x: x * 2 if x.sum(-1).any() else x,
        lambda x: torch.stack([each * 2 for each in x.unbind(1)], 1),
        lambda x: KEPT.append(y := x * 2) or y,
    ],
)
def test_all_else_is_refused(function):
    with pytest.raises(UnsafeError):
        prove(function)


class Smoothing(torch.nn.Module):
    def __init__(self, is_on=True):
        super().__init__()
        self.is_on = is_on

    def forward(self, x):
        return x + x.roll(1, 1) if self.is_on else x


@pytest.fixture
def inputs(batch):
    given = batch()
    given["attention_mask"] = (torch.arange(24) < torch.tensor([[24], [15]])).long()
    given["labels"][1, 15:] = -100
    return given


def with_smoothing(model, is_on=True):
    layer = model.model.layers[1]
    layer.mlp = torch.nn.Sequential(layer.mlp, Smoothing(is_on))
    return model


def test_a_layer_that_mixes_tokens_is_reported_and_is_an_error_on_demand(tiny, inputs, batch, assert_alike):
    model = copy.deepcopy(stock := with_smoothing(tiny()))
    with ck.use_backend("torch", strict=True):
        with pytest.raises(ck.PatchError, match=r"unpad of model .* its roll may mix tokens"):
            ck.patch(model, unpad=True)
        assert [each.part for each in ck.patch(model, attention=True).skipped] == ["unpad", "graphs"]
    assert "attention" not in assert_alike(stock, model, inputs)
    assert "attention" in assert_alike(stock, model, batch())


def test_a_decoder_with_a_forward_of_its_own_promises_nothing(tiny):
    model = tiny()
    model.model.forward = functools.partial(model.model.forward)
    report = ck.patch(model)
    assert {each.part for each in report.skipped} == {"attention", "unpad", "memory", "graphs"}
    assert not {each.part for each in report.applied} & {"attention", "unpad", "memory", "graphs"}


def hooked(model, monkeypatch):
    model.model.layers[0].register_forward_hook(lambda module, args, output: output - output.mean(1, True))


def switched_on(model, monkeypatch):
    model.model.layers[1].mlp[1].is_on = True


def with_new_forward(model, monkeypatch):
    monkeypatch.setattr(Smoothing, "forward", lambda self, x: x.flip(1))


def with_new_global(model, monkeypatch):
    from transformers.models.llama import modeling_llama

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k.cumsum(2)))


def with_new_attention(model, monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def attend(module, query, key, value, mask, **kwargs):
        return value.cumsum(2).repeat(1, 2, 1, 1).transpose(1, 2) + query.mean() + key.mean(), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)


def with_new_masks(model, monkeypatch):
    from transformers.models.llama import modeling_llama

    monkeypatch.setattr(
        modeling_llama, "create_causal_mask", lambda **given: torch.eye(24).bool()[None, None]
    )


def with_edited_mask(model, monkeypatch):
    def hide_first(module, args, kwargs):
        kwargs["attention_mask"][..., 1:, 0] = False

    model.model.layers[1].register_forward_pre_hook(hide_first, with_kwargs=True)


@pytest.mark.filterwarnings("ignore:cutekernels does not run")
@pytest.mark.parametrize(
    "change",
    [
        hooked,
        switched_on,
        with_new_forward,
        with_new_global,
        with_new_attention,
        with_new_masks,
        with_edited_mask,
    ],
)
def test_a_later_change_is_noticed(change, tiny, inputs, assert_alike, monkeypatch):
    ck.patch(model := copy.deepcopy(stock := with_smoothing(tiny("llama"), is_on=False)))
    assert_alike(stock, model, inputs)
    for each in (stock, model):
        change(each, monkeypatch)
    assert_alike(stock, model, inputs)
    assert ck.summary().tokens.passes == 1


def test_a_hook_that_reads_the_mask_gets_the_stock_one(pair, batch, assert_alike):
    seen = []
    stock, model = pair("mistral", sliding_window=5)
    for each in (stock, model):
        each.model.layers[0].register_forward_pre_hook(
            lambda module, args, kwargs: seen.append(kwargs["attention_mask"].sum(-1)), with_kwargs=True
        )
    assert_alike(stock, model, batch())
    torch.testing.assert_close(*seen)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.script(torch.nn.ReLU()),
        lambda: torch.nn.LazyLinear(3),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    ],
)
def test_a_layer_that_cannot_be_copied_stays_padded(make, tiny, batch):
    model = tiny()
    wanted = model(**batch()).loss
    model.model.layers[0].extra = make()
    assert "unpad" in {each.part for each in ck.patch(model).skipped}
    torch.testing.assert_close(model(**batch()).loss, wanted)
