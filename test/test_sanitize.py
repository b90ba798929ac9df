"""The verdict that `make sanitize` draws from the sanitizer's output."""

import subprocess
from pathlib import Path

import pytest

START, END = "========= COMPUTE-SANITIZER\n", "========= RACECHECK SUMMARY: 1 hazard displayed\n"
RACE = (
    "========= Error: Race reported between Read access at {0}+0xaf0\n"
    "=========     and Write access at {0}+0x2800 [32 hazards]\n"
    "========= \n"
)


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        ("9 cells passed\n" + END, "clean"),
        (RACE.format("nvjet_sm90_tss") + END, "clean, apart from 1 reports within cuBLAS"),
        (RACE.format("cutekernels_softmax_forward_0") + END, "FAILED"),
        ("========= Warning: Detected overflow of tracked cuda::barrier structures.\n" + END, "FAILED"),
        ("9 cells passed\n", "did not finish"),
    ],
)
def test_only_a_finished_run_without_findings_of_ours_is_clean(output, verdict):
    command = ["awk", "-v", "tool=racecheck", "-f", Path(__file__).parent / "sanitize/findings.awk"]
    done = subprocess.run(command, input=START + output, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines()[-1] == f"racecheck: {verdict}"
    assert (done.returncode == 0) == verdict.startswith("clean")
