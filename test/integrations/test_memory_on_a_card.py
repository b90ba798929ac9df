"""`patch(memory=...)` against a real allocator. A memory fraction makes the card small."""

import contextlib
import gc

import pytest
import torch

import cutekernels as ck
from cutekernels.integrations.memory import budget, card
from cutekernels.integrations.memory.policy import GIB

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*determinis")]

LAYERS = 12
SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "head_dim": 128}


@pytest.fixture(autouse=True)
def _alone_and_deterministic(monkeypatch, most_of_the_gpu):
    """The other workers are no neighbours, since these tests stay within their fraction."""
    monkeypatch.setattr(card, "_OWN_BYTES", 2**50)
    monkeypatch.setattr(budget, "budgets", {})
    torch.use_deterministic_algorithms(True, warn_only=True)
    with ck.use_backend("nvidia-cutedsl", strict=True):
        yield
    torch.use_deterministic_algorithms(False)
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def train(tiny):
    """Returns each step's loss and gradient, and its counts of layers."""
    peft = pytest.importorskip("peft")

    def train(memory, lengths, reentrant=False, between=lambda model, step: None):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        model = tiny("llama", num_hidden_layers=LAYERS, **SIZES).to("cuda", torch.bfloat16)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        config = peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
        model = peft.get_peft_model(model, config).train()
        ck.patch(model, memory=memory)
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer, results, counts = torch.optim.AdamW(trained, 1e-6), [], []
        for step, length in enumerate(lengths):
            ids = torch.randint(256, (8, length), device="cuda")
            mask = torch.arange(length, device="cuda") < length - 3 * torch.arange(8, device="cuda")[:, None]
            ck.reset_summary()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100)).loss
            loss.backward()
            results.append((loss.item(), torch.cat([each.grad.flatten() for each in trained]).cpu()))
            counts.append(ck.summary().layers)
            optimizer.step()
            optimizer.zero_grad()
            between(model, step)
        return results, counts

    return train


def allow(size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])


def assert_close(found, wanted):
    for (loss, gradient), (stock_loss, stock_gradient) in zip(found, wanted, strict=True):
        assert loss == pytest.approx(stock_loss, rel=1e-3)
        assert (gradient - stock_gradient).norm() < 0.02 * stock_gradient.norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_run_that_fits_as_stock_fits_with_the_same_bits(reentrant, train):
    """With a batch ten times longer, with evaluation and generation, and with a card that fills up."""
    lengths, ballast = (400, 400, 4000, 400, 1500, 4000, 1500, 400), []

    def between(model, step):
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16), contextlib.ExitStack() as later:
            later.callback(model.train)
            ids = torch.ones(8, 2000, dtype=torch.int64, device="cuda")
            model.eval()(input_ids=ids, labels=ids)
            model.generate(input_ids=ids[:, :50], max_new_tokens=2, do_sample=False)
        ballast[:] = [torch.empty(GIB, dtype=torch.uint8, device="cuda")] if step in (4, 5) else []

    wanted, _ = train("stock", lengths, reentrant, between)
    allow(torch.cuda.max_memory_reserved())
    found, counts = train("auto", lengths, reentrant, between)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert [each.recomputed for each in counts[:4:3]] == [LAYERS, 0]
    assert counts[2].recomputed


def test_a_second_process_is_noticed(python):
    ballast = torch.empty(3 * GIB, dtype=torch.uint8, device="cuda")
    script = """
        import torch
        from cutekernels.integrations.memory.card import Card
        print(Card(torch.device("cuda", 0)).capacity().is_shared)
    """
    assert python(script)().endswith("True\n")
    del ballast


@pytest.mark.parametrize("reentrant", [False, True])
def test_least_takes_far_less_and_gives_the_same_results(reentrant, train):
    wanted, _ = train("stock", (4000, 3000), reentrant)
    peak = torch.cuda.max_memory_allocated()
    found, counts = train("least", (4000, 3000), reentrant)
    assert torch.cuda.max_memory_allocated() < 0.6 * peak
    assert counts == [(LAYERS, LAYERS, 0, LAYERS - 1)] * 2
    assert_close(found, wanted)


def test_each_limit_is_met_and_a_higher_one_recomputes_less(train):
    lengths, recomputed = (2000, 2000, 4000, 3000), []
    wanted, _ = train("stock", lengths)
    for limit in (2, 4, 8, 16):
        found, counts = train(limit, lengths)
        assert torch.cuda.max_memory_allocated() <= limit * GIB
        assert_close(found, wanted)
        recomputed.append(sum(each.recomputed for each in counts[1:]))
    assert recomputed == sorted(set(recomputed), reverse=True)
    assert not recomputed[-1]


def test_a_limit_below_the_weights_is_refused(train):
    with pytest.raises(ValueError, match=r"memory=0.1 cannot be met: the weights alone take 0.3"):
        train(0.1, ())


def test_a_limit_that_cannot_be_met_names_the_least(train):
    with pytest.warns(UserWarning, match=r"memory=0.5 cannot be met") as caught:
        train(0.5, (4000, 4000))
    least = float([str(each.message) for each in caught if "least" in str(each.message)][-1].split()[-2])
    train(least, (4000, 4000))
    assert least - 0.2 < torch.cuda.max_memory_allocated() / GIB <= least
