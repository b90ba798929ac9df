"""`cutekernels bench`. With no GPU, it trains on the CPU for a pretend card."""

import pytest

from cutekernels.cli import bench
from cutekernels.cli.processes import attempt

pytestmark = pytest.mark.optional


@pytest.fixture
def line(model_folder, card, monkeypatch, fresh_accelerate):
    """Both runs are short, and in this process."""
    for module in ("trl", "peft"):
        pytest.importorskip(module)
    for name in ("SETTLING_STEPS", "TIMED_STEPS"):
        monkeypatch.setattr(bench, name, 1)
    monkeypatch.setattr(bench, "measure_apart", lambda _, runs: [attempt(run.measure) for run in runs])
    return f"bench --model {model_folder} --shape 2x12"


def test_it_reports_both_runs(line, command):
    report = command(f"{line} --lora 8 --json")
    stock, patched = report["runs"].values()
    assert stock["tokens"] == patched["tokens"] == [24, 24]
    assert "fused_linear_logprob" in patched["summary"]
    assert f"{patched['tokens_per_second'] / stock['tokens_per_second']:.2f} times" in report["verdict"]
    assert (report["job"]["lora"]["rank"], report["libraries"]["trl"]) == (8, stock["trl"])


def test_a_wrong_kernel_fails_it(line, command, plant, card):
    plant("nvidia-cutedsl", "backward", tamper=lambda t: getattr(t, "dx", None) is None or t.dx.mul_(2))
    shown = command(line, status=1).out
    assert "does NOT train as stock does: first gradient norm" in shown
    assert "tokens a second" in shown


def test_a_run_that_fails_leaves_the_others_figures(line, command, monkeypatch):
    monkeypatch.setattr(bench._Patched, "prepare", lambda *args: 1 / 0)
    shown = command(line, status=1).out
    assert "the patched run failed: ZeroDivisionError" in shown
    assert "peak GiB" in shown


def test_with_no_gpu_it_fails(command, model_folder, no_gpu):
    pytest.importorskip("trl")
    assert "no NVIDIA GPU" in command(f"bench --model {model_folder}", status=1).out
