"""`explain --model` and `check --model`."""

import json

import pytest

from cutekernels import cli

transformers = pytest.importorskip("transformers")


@pytest.fixture
def folder(tmp_path):
    """With a config and no weights. Every third layer is of another kind."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 300, "head_dim": 16}
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 4
    transformers.Gemma3TextConfig(**sizes, num_hidden_layers=12, layer_types=kinds).save_pretrained(tmp_path)
    return str(tmp_path)


def report(capsys, *words, status=0):
    assert cli.main([*words, "--json"]) == status
    return json.loads(capsys.readouterr().out)


@pytest.mark.compiler
def test_explain_shows_the_patch_and_each_path_with_no_gpu(folder, capsys):
    found = report(capsys, "explain", "--model", folder, "--arch", "sm_100", "--shape", "2x64")
    assert {call["backend"] for call in found["calls"]} == {"nvidia-cutedsl", "cublas"}
    assert {call["phase"] for call in found["calls"] if call["module"] == "model.layers.11.mlp"} == {
        "forward",
        "backward",
    }
    assert {entry["part"] for entry in found["patch"]["applied"]} >= {"loss", "norm", "mlp", "rope"}
    assert cli.main(["explain", "--model", folder, "--arch", "sm_80"]) == 0
    output = capsys.readouterr().out
    assert output.count("model.layers.*.mlp") == 1
    assert "nvidia-cutedsl refused (architecture)" in " ".join(output.split())


def test_explain_estimates_each_policys_peak(folder, capsys):
    pytest.importorskip("peft")
    words = "explain", "--model", folder, "--arch", "sm_80", "--shape", "2x2048"
    full, lora = report(capsys, *words), report(capsys, *words, "--lora", "8")
    for peaks in (full["peaks"], lora["peaks"]):
        assert peaks["auto"] > peaks["stock"] > peaks["least"] > 0
    assert "lora" in {entry["part"] for entry in lora["patch"]["applied"]}


def test_check_verifies_the_first_layers_of_each_kind(folder, capsys, model_target):
    found = report(capsys, "check", "--model", folder, "--backend", model_target.backend)
    layers = {each["name"].split(".")[2] for each in found["differences"] if ".mlp." in each["name"]}
    assert (layers, found["missing"], found["fallbacks"]) == ({"0", "1", "2"}, [], {})


def test_check_fails_on_a_wrong_kernel(folder, capsys, plant):
    plant("torch", "backward", tamper=lambda t: getattr(t, "da", None) is None or t.da.mul_(1.05))
    assert not report(capsys, "check", "--model", folder, "--backend", "torch", status=1)["passed"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("explain", "required: --op, --shape; or --model"),
        ("explain --model {0}/..", "cannot read the config"),
        ("explain --model {0} --op rope", "--op: cannot be given with --model"),
        ("explain --model {0} --shape 4", "--shape: with --model"),
        ("explain --op rope --shape 1x4x8x64 --lora 8", "--lora: needs --model"),
        ("tune --lora 8", "--lora: needs --model"),
        ("compile --model {0} --op rope", "--op: cannot be given with --model"),
        ("bench --model {0} --shape 1x200000", "--shape: the model has 131072 positions"),
        ("bench", "required: --model"),
        ("check --model {0} --dtype bf16 fp16", "--dtype: with --model"),
    ],
)
def test_mistakes_get_one_line(words, message, folder, capsys):
    assert cli.main(words.format(folder).split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("command", ["explain", "check"])
def test_a_configs_fault_is_told_whole(command, tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "hidden_size": "wide"}')
    assert cli.main([command, "--model", str(tmp_path)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "hidden_size" in line
    assert "'wide'" in line


@pytest.mark.parametrize("command", ["explain", "check --backend torch"])
@pytest.mark.parametrize(("method", "status"), [("__init__", 2), ("forward", 1)])
def test_a_models_own_error_is_told_whole(method, status, command, folder, capsys, monkeypatch):
    def fail(*args, **kwargs):
        raise ValueError("It needs this:\n\n  a library")

    monkeypatch.setattr(transformers.Gemma3TextModel, method, fail)
    assert cli.main([*command.split(), "--model", folder]) == status
    assert "ValueError: It needs this: a library" in "".join(capsys.readouterr())
