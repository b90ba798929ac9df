"""Only labelled tokens reach the head of a patched model."""

import functools

import pytest
import torch

import cutekernels as ck
from cutekernels.integrations.lm_head.labelled import count_of, counting
from cutekernels.integrations.lm_head.mirrors import mirrored


def rows_in_the_head(calls):
    return {call.shapes[0][0] for call in calls if call.op.endswith(("entropy.logits", "entropy.measure"))}


@pytest.mark.parametrize(
    ("change", "rows"),
    [
        (lambda labels: {}, 39),
        (lambda labels: {"num_items_in_batch": 100}, 39),
        (lambda labels: {"shift_labels": labels.masked_fill(labels > 0, -100).fill_diagonal_(7)}, 2),
        (lambda labels: {"shift_labels": labels.clamp(min=0)}, 48),
        (lambda labels: {"labels": labels.clamp(min=0), "ignore_index": 0}, 48),
        (lambda labels: {"labels": torch.full_like(labels, -100), "num_items_in_batch": 1}, 0),
    ],
)
def test_the_loss_and_gradients_stay_stock(change, rows, pair, batch, model_target):
    stock, model = pair("llama", model_target.device)
    inputs = batch(device=model_target.device)
    inputs |= change(inputs["labels"])
    (wanted := stock(**inputs).loss).backward()
    with ck.trace() as calls:
        (found := model(**inputs).loss).backward()
    assert rows_in_the_head(calls) == {rows}
    torch.testing.assert_close(found, wanted)
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_the_logits_keep_every_row(pair, batch):
    stock, model = pair()
    torch.testing.assert_close(model(**batch()).logits, stock(**batch()).logits)


def test_labels_that_the_model_has_changed_have_no_count(batch):
    labels = batch()["labels"]
    assert counting(lambda: count_of(labels, None, -100), labels, None) == 39
    assert count_of(labels, None, -100) is None
    assert counting(lambda: count_of(labels.clone(), None, -100), labels, None) is None
    assert counting(lambda: count_of(labels, labels, -100), labels, None) == (labels != -100).sum()
    assert counting(lambda: count_of(labels.clamp_(min=0), None, -100), labels, None) is None


def test_a_compiled_graph_takes_every_row(pair, batch):
    stock, model = pair()
    torch.compiler.reset()
    loss = torch.compile(lambda **inputs: model(**inputs).loss, fullgraph=True, backend="aot_eager")
    with ck.trace() as calls:
        torch.testing.assert_close(loss(**batch(), use_cache=False), stock(**batch()).loss)
    assert rows_in_the_head(calls) == {48}


def test_counting_does_not_drain_the_stream_and_a_cuda_graph_has_no_count(batch, gpu_target):
    labels = batch(device="cuda")["labels"]
    count = functools.partial(counting, lambda: count_of(labels, None, -100), labels, None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert count() == 39
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        labels.clone()
        assert count() is None


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "mask_of",
    [
        lambda labels: labels[:, 1:] != -100,
        lambda labels: labels[..., :-1].to(labels.device).ne(0),
        lambda labels: labels[:, 0] != -100,
        lambda labels: labels[:, 1:] != labels[:, :-1],
        lambda labels: (labels[:, 1:] != -100).logical_not_(),
        lambda labels: labels.clamp_(min=0)[:, 1:] != -100,
        lambda labels: labels[labels[:, 0].argsort(stable=True), 1:] != -100,
    ],
)
def test_a_mirrored_mask_picks_what_a_plain_one_does(mask_of, seed, model_target):
    torch.manual_seed(seed)
    labels = torch.randint(3, (1 + seed % 3, 9)).masked_fill(torch.rand(9) < seed / 5, -100)
    labels, hidden = labels.to(model_target.device), torch.randn(len(labels), 9, 4).to(model_target.device)
    wanted = hidden.requires_grad_()[:, :-1][mask_of(labels.clone())]
    with mirrored(labels) as mirror:
        found = hidden[:, :-1][mask := mask_of(mirror)]
    assert {type(found), type(mask), type(mirror)} == {torch.Tensor}
    assert found.equal(wanted)
    assert torch.equal(*(torch.autograd.grad(each.square().sum(), hidden)[0] for each in (found, wanted)))


def test_a_mirror_shows_a_change_to_its_source_and_keeps_pytorchs_errors(batch):
    labels = batch()["labels"]
    with mirrored(labels) as mirror:
        mask = mirror != -100
        with pytest.raises(IndexError, match="shape of the mask"):
            labels.T[mask]
        with torch.inference_mode():
            assert labels[mirror[:, :] != -100].equal(labels[labels != -100])
        labels.fill_(-100)
        assert not len(labels[mirror != -100])
