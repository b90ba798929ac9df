"""Runs the tests in ranks/ in two real processes, which talk through gloo. On a GPU, both use that one."""

import pytest
import torch


@pytest.mark.parametrize(
    ("suites", "target"),
    [
        ("dtensors models mixtures", "torch"),
        pytest.param("dtensors", "cutedsl", marks=pytest.mark.gpu),
        pytest.param("dtensors", "triton", marks=pytest.mark.gpu),
        pytest.param("models", "cutedsl", marks=pytest.mark.gpu),
        pytest.param("dtensors", "(interpreter and masked)", marks=pytest.mark.interpreter),
    ],
)
def test_two_ranks(suites, target, python, tmp_path):
    if not torch.distributed.is_available():
        pytest.skip("this PyTorch has no torch.distributed")
    if "models" in suites:
        pytest.importorskip("transformers")
    arguments = [f"test/integrations/ranks/{suite}.py" for suite in suites.split()]
    arguments += ["-k", target, "-xq", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    arguments += ["--interpret"] * ("interpreter" in target)
    script = f"import pytest; raise SystemExit(pytest.main({arguments}))"
    for finish in [
        python(script, RANK=str(rank), RENDEZVOUS=(tmp_path / "store").as_uri()) for rank in range(2)
    ]:
        output = finish()
        assert " passed, " in output
        assert "skipped" not in output
