import json
import shlex
from types import SimpleNamespace

import pytest
import torch

from cutekernels import cli
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import tuning


@pytest.fixture
def command(capsys):
    """Run a command line in this process."""

    def run(line, status=0):
        assert cli.main(shlex.split(line)) == status, capsys.readouterr()
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line else SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.compiler), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def card(request):
    """The real GPU, or a pretend one on which PyTorch computes."""
    if request.param == "cpu":
        return request.getfixturevalue("pretend_card")()
    return tuning.card_of(torch.device("cuda"))


@pytest.fixture
def pretend_card(pretend_gpu, no_gpu, monkeypatch):
    def pretend(arch="sm_100"):
        found = tuning.Card("Pretend GPU", Arch.parse(arch))
        pretend_gpu(arch)
        monkeypatch.setattr(tuning, "card_of", lambda device: found)
        for module in (cli.reports, *cli.COMMANDS.values()):
            monkeypatch.setattr(module, "current_card", lambda: found, raising=False)
        return found

    return pretend


@pytest.fixture
def model_folder(tmp_path):
    """With a config and no weights."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 304, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    config = pytest.importorskip("transformers").Qwen3Config(**sizes, **heads, num_hidden_layers=3)
    config.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
