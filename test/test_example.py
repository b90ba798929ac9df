"""The scripts in examples/."""

import json
import re

import pytest
import torch

import cutekernels as ck
from examples import distill, train

TEXT = "Grüße aus Köln, où l'on boit un café.\n" * 10


def losses(tmp_path, *flags):
    assert train.main([*flags, "--losses", str(tmp_path / "losses.json")]) == 0
    return torch.tensor(json.loads((tmp_path / "losses.json").read_text()))


@pytest.mark.filterwarnings("error::cutekernels.FallbackWarning")
def test_without_a_gpu_it_learns_and_says_once_why_pytorch_ran(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("COLUMNS", "80")
    curve = losses(tmp_path, "--steps", "30")
    assert curve[-1] < 0.7 * curve[0]
    output = capsys.readouterr().out
    assert "tokens/s" in output
    assert re.search(r"Left out [\d,]+ tokens of padding, 4\d%", output)
    assert ["rms_norm", "30", "30", "torch", "fallback", "[1]"] in map(str.split, output.splitlines())
    assert all(f"{op}." in output for op in ("linear", "linears", "gated_mlp", "moe_mlp"))
    assert output.count("fallback (device): the tensors are not on an NVIDIA GPU") == 1
    assert train.main(["--strict"]) == 1
    assert "refused (device)" in capsys.readouterr().err


@pytest.mark.gpu
def test_on_a_gpu_it_is_native_and_follows_the_torch_backend(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with ck.testing.expect_native() as calls:
        ours = losses(tmp_path, "--steps", "100", "--strict")
    ops = {"rms_norm", "fused_add_rms_norm", "qk_norm", "rope", "fused_linear_cross_entropy"}
    ops |= {"linear", "linears", "gated_mlp", "moe_mlp", "attention"}
    assert {call.op.partition(".")[0] for call in calls} == ops
    assert ["rms_norm", "100", "100", "nvidia-cutedsl", "native"] in map(
        str.split, capsys.readouterr().out.splitlines()
    )
    reference = losses(tmp_path, "--steps", "100", "--backend", "torch")
    assert ours[-10:].mean() < 0.5 * ours[0]
    torch.testing.assert_close(ours, reference, rtol=0.02, atol=0)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_in_any_encoding(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert train.read_text(tmp_path / "text", None) == TEXT


def test_a_named_encoding_is_obeyed(tmp_path):
    (tmp_path / "text").write_text(TEXT, "cp1252")
    assert train.read_text(tmp_path / "text", "cp1252") == TEXT
    assert train.read_text(tmp_path / "text", "cp437") == TEXT.encode("cp1252").decode("cp437")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text absent.txt", "cannot read absent.txt: No such file"),
        ("--text .", "Is a directory"),
        ("--text short.txt", "short.txt is too short: it has 4 characters"),
        ("--text short.txt --encoding ascii", "cannot read short.txt as ascii"),
        ("--text short.txt --encoding klingon", "unknown encoding"),
        ("--steps 0", "--steps must be at least 1"),
        ("--backend cuda", "--backend: name must be one of"),
        ("--losses absent/losses.json", "--losses: cannot write"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("café", "utf-8")
    with pytest.raises(SystemExit, match="2"):
        train.main(flags.split())
    assert message in capsys.readouterr().err


DEVICES = [
    pytest.param("cpu", "torch"),
    pytest.param("cuda", "nvidia-cutedsl", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("device", "backend"), DEVICES)
def test_the_student_approaches_its_teacher(device, backend):
    with ck.use_backend(backend, strict=True), ck.testing.expect_native(backend):
        losses = distill.train(device, steps=60)
    assert losses[-1] < 0.5 * losses[0]


def test_the_distillation_script_runs_and_shows_its_paths(capsys):
    distill.main(3)
    assert "backward" in capsys.readouterr().out
