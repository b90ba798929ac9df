"""The quickest proofs and faults of `make verify`."""

import pytest

from cutekernels.dispatch.arch import Arch
from cutekernels.testing.table.loss_ops import FUSED_LINEAR_CROSS_ENTROPY

pytestmark = [pytest.mark.compiler, pytest.mark.optional]


@pytest.fixture
def proofs():
    """Late, since it imports CuTe DSL."""
    pytest.importorskip("sentryward")
    import proofs.command

    return proofs


@pytest.mark.parametrize("kind", ["gemm", "row", "window"])
def test_a_sample_is_proved(kind, proofs, tmp_path):
    verdict = proofs.verifier.verify(proofs.faults.sample(kind), tmp_path, 600)
    assert (verdict.outcome, verdict.evidence) == ("proved", "")


@pytest.mark.parametrize("fault", ["gemm-releases-for-other-lanes", "window-reads-a-stage-early"])
def test_a_planted_fault_fails_the_command(fault, proofs, capsys):
    assert proofs.command.main(["--plant", fault]) == 1
    assert "races with" in capsys.readouterr().out


def test_a_timeout_fails_the_command(proofs, monkeypatch, capsys):
    monkeypatch.setattr(proofs.command, "subjects", dict)
    monkeypatch.setattr(proofs.verifier.cache, "find", lambda key: None)
    assert proofs.command.main(["window-without-a-fault", "--seconds", "0.001"]) == 1
    assert "0 proved, 0 failed, 1 timed out" in capsys.readouterr().out


def test_the_verifier_cannot_read_hoppers_gemm(proofs, tmp_path):
    call, *_ = proofs.calls.kernel_calls(FUSED_LINEAR_CROSS_ENTROPY.case(1, 64), Arch(9, 0))
    verdict = proofs.verifier.verify(call, tmp_path, 600)
    assert verdict.outcome == "unreadable"
    assert "wgmma" in verdict.evidence
