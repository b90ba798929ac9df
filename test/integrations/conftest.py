"""Tiny Hugging Face models, and real text for them."""

import copy
import functools
import gc
from pathlib import Path

import pytest
import torch

import cutekernels as ck
from cutekernels.core.dropout import threshold_of
from cutekernels.integrations.lm_head.projection import Projection
from cutekernels.ops.lora.operands import AdapterOptions
from cutekernels.ops.lora.reference import dropped

SIZES = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 256,
    "bos_token_id": 257,
    "eos_token_id": 258,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "gemma2": {"final_logit_softcapping": 3.0},
    "gemma3_text": {},
    "phi3": {"partial_rotary_factor": 0.5},
}


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def tiny():
    transformers = pytest.importorskip("transformers")

    def build(family="qwen3", device="cpu", **settings):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            if "norm" in name:  # Weights of 1 would hide a norm that takes another's.
                parameter.data += 0.2 * torch.randn_like(parameter)
        return model.to(device).train()

    return build


@pytest.fixture
def pair(tiny):
    """A stock model and a patched copy."""

    def build(*args, patch=None, **settings):
        stock = tiny(*args, **settings)
        patched = copy.deepcopy(stock)
        ck.patch(patched, **patch or {})
        return stock, patched

    return build


@pytest.fixture
def lost_fusions():
    """But for attention in fp32, which stays stock on a GPU."""

    def find(but=None):
        lost = (each for each in ck.summary().lost if each.op != but)
        return [each for each in lost if "the model computes in fp32" not in each.reason]

    return find


@pytest.fixture
def same_masks(monkeypatch):
    """Gives a stock model's adapters the dropout masks that a patched model then draws on every call."""
    places = {"k_proj": 1, "v_proj": 2, "up_proj": 1, "down_proj": 2}  # In their op, if not the first.

    def seeds_for(x):
        return torch.arange(x[..., 0].numel(), device=x.device).view(x.shape[:-1])

    def forward(dropout, place, x):
        options = AdapterOptions(1.0, place, threshold_of(dropout.p))
        return dropped(x, seeds_for(x), options) / (1 - dropout.p) if dropout.training else x

    def give(stock):
        for name, module in stock.named_modules():
            if isinstance(module, torch.nn.Dropout) and ".lora_dropout." in name:
                module.forward = functools.partial(forward, module, places.get(name.split(".")[-3], 0))

    monkeypatch.setattr("cutekernels.ops.linear.op.draw_seeds", seeds_for)
    return give


@pytest.fixture
def no_logits(monkeypatch):
    monkeypatch.setattr(Projection, "compute", lambda self: pytest.fail("the full logits were built"))


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def settings(tmp_path, model_target):
    """Of a short run of any trainer."""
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
def tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<pad>", "<s>", "</s>"]
    bytewise = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=bytewise, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


@pytest.fixture(scope="session")
def prose():
    return " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())


@pytest.fixture
def batch(prose):
    """Bytes of text, with the first few labels of each row ignored."""

    def take(index=0, device="cpu", rows=2, length=24):
        tokens = torch.tensor(list(prose.encode()))[index * rows * length :][: rows * length].view(
            rows, length
        )
        labels = tokens.masked_fill(torch.arange(length) < 3 * torch.arange(1, rows + 1)[:, None], -100)
        return {"input_ids": tokens.to(device), "labels": labels.to(device)}

    return take


@pytest.fixture
def assert_alike():
    """Two models give the same loss and gradients. Returns the names of the ops that the second called."""

    def check(stock, patched, inputs, objective=lambda outputs: outputs.loss, tolerance=1e-5):
        results = []
        for model in (stock, patched):
            model.zero_grad()
            with ck.trace() as calls:
                loss = objective(model(**inputs))
                loss.backward()
            results.append([loss, *(p.grad for p in model.parameters() if p.requires_grad)])
        for wanted, found in zip(*results, strict=True):
            assert (found - wanted).norm() <= tolerance * wanted.norm() + 1e-8
        return {call.op.partition(".")[0] for call in calls}

    return check
