"""Runs the tests in ranks/ in two real processes, which talk through gloo. On a GPU, both share it."""

import pytest
import torch


@pytest.mark.parametrize(
    ("suite", "target"),
    [
        ("dtensors", "torch"),
        ("models", "torch"),
        pytest.param("dtensors", "cutedsl", marks=pytest.mark.gpu),
        pytest.param("dtensors", "triton", marks=pytest.mark.gpu),
        pytest.param("models", "cutedsl", marks=pytest.mark.gpu),
        pytest.param("dtensors", "(interpreter and masked)", marks=pytest.mark.interpreter),
    ],
)
def test_two_ranks(suite, target, python):
    if not torch.distributed.is_available():
        pytest.skip("this PyTorch has no torch.distributed")
    if suite == "models":
        pytest.importorskip("transformers")
    arguments = [
        *("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "pytest"),
        *(
            f"test/integrations/ranks/{suite}.py",
            "-k",
            target,
            "-xq",
            "--tb=short",
            "--show-capture=no",
            "-p",
            "no:cacheprovider",
        ),
    ]
    output = python(f"from torch.distributed.run import main; main({arguments})", OMP_NUM_THREADS="1")()
    assert output.count(" passed, ") == 2
    assert "skipped" not in output
