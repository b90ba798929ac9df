"""examples/finetune.py, and the pretrained model that it starts from."""

import copy

import pytest
import torch

import cutekernels as ck

transformers = pytest.importorskip("transformers")

from examples import finetune  # noqa: E402


@pytest.mark.optional
def test_patching_leaves_a_pretrained_model_as_it_was(prose, model_target):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(finetune.DEFAULT_MODEL)
        stock = transformers.AutoModelForCausalLM.from_pretrained(finetune.DEFAULT_MODEL, dtype=torch.float32)
    except OSError:
        pytest.skip(f"cannot download {finetune.DEFAULT_MODEL}")
    patched = copy.deepcopy(stock.to(model_target.device))
    assert not ck.patch(patched).skipped
    # On one row, rounding alone moves the stock model's bf16 loss by 0.4%.
    tokens = torch.tensor(tokenizer(prose)["input_ids"][:512], device=model_target.device).view(4, 128)

    wanted, found = (
        m.generate(tokens[:1, :24], max_new_tokens=20, do_sample=False) for m in (stock, patched)
    )
    assert found.tolist() == wanted.tolist()
    for dtype, error in [(torch.float32, 1e-5), (torch.bfloat16, 0.005)]:
        with ck.testing.expect_native(model_target.backend) as calls:
            wanted, found = (m.to(dtype).train()(tokens, labels=tokens).loss.item() for m in (stock, patched))
        assert "fused_linear_cross_entropy.loss" in {call.op for call in calls}
        assert wanted < 4  # It knows English.
        assert found == pytest.approx(wanted, rel=error)


@pytest.fixture
def folder(tmp_path, monkeypatch, tiny, tokenizer, prose):
    monkeypatch.chdir(tmp_path)
    tiny("llama").save_pretrained("model")
    tokenizer.save_pretrained("model")
    (tmp_path / "text").write_text(prose)
    (tmp_path / "empty").touch()


@pytest.mark.filterwarnings("ignore::cutekernels.FallbackWarning")
def test_it_learns_the_text_and_saves_a_stock_model(folder, tokenizer, prose, capsys, fresh_accelerate):
    flags = "text --model model --steps 20 --length 32 --learning-rate 3e-3"
    assert finetune.main(flags.split()) == 0
    assert "patched: fused_linear_cross_entropy" in capsys.readouterr().out
    tokens = tokenizer(prose[:200], return_tensors="pt")["input_ids"]
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(name)(tokens, labels=tokens).loss
        for name in ("model", "finetuned")
    )
    assert after < 0.85 * before


@pytest.mark.filterwarnings("ignore::cutekernels.FallbackWarning")
def test_lora_trains_as_stock_peft_does(folder, tokenizer, prose, capsys, fresh_accelerate, monkeypatch):
    peft = pytest.importorskip("peft")
    flags = "text --model model --lora --steps 30 --length 32 --learning-rate 5e-3 --output"
    assert finetune.main([*flags.split(), "ours"]) == 0
    assert "gated_mlp.adapter_grad" in capsys.readouterr().out
    monkeypatch.setattr(ck, "patch", lambda model: None)
    assert finetune.main([*flags.split(), "stock"]) == 0
    tokens = tokenizer(prose[:200], return_tensors="pt")["input_ids"]
    load = transformers.AutoModelForCausalLM.from_pretrained
    adapted = (peft.PeftModel.from_pretrained(load("model"), name) for name in ("ours", "stock"))
    before, ours, stock = (model(tokens, labels=tokens).loss.item() for model in (load("model"), *adapted))
    assert ours == pytest.approx(stock, rel=1e-3)
    assert ours < before - 0.2  # The head is frozen, and random.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("absent", "cannot read absent"),
        ("empty", "empty is too short"),
        ("model/model.safetensors", "--encoding: cannot read"),
        ("text --model ./absent", "--model: cannot load"),
        ("text --output model", "not an empty folder"),
        ("text --batch-size 0", "--batch-size must be at least 1"),
        ("text --lora --rank 0", "--rank must be at least 1"),
    ],
)
def test_mistakes_are_named(flags, message, folder, capsys):
    with pytest.raises(SystemExit, match="2"):
        finetune.main(["--model", "model", *flags.split()])
    assert message in capsys.readouterr().err
