"""`cutekernels check`."""

import signal

import pytest

import cutekernels as ck
from cutekernels._source import SOURCE_HASH
from cutekernels.cli import cells, workers
from cutekernels.testing.table import ALL_CASES

ONE_CELL = "check --op fused_add_rms_norm --shape 33x1024 --check-grad"


def test_it_passes_and_reports_paths_and_errors(command, card):
    report = command(f"{ONE_CELL} --json")
    assert (report["format"], report["card"], report["source"]) == (1, card.name, SOURCE_HASH)
    assert report["versions"]["nvidia-cutlass-dsl"]
    assert (report["passed"], report["counts"]) == (True, {"native": 1, "fallback": 0, "failed": 0})
    [cell] = report["cells"]
    assert [(path["phase"], path["backend"]) for path in cell["paths"]] == [
        ("forward", "nvidia-cutedsl"),
        ("backward", "nvidia-cutedsl"),
    ]
    assert cell["errors"].keys() == {"y", "s", "dx", "dresidual", "dweight"}
    y = cell["errors"]["y"]
    assert y.keys() == {"float64", "triton"}
    assert 0 < y["float64"]["mean_abs"] < y["float64"]["max_abs"]
    assert 2**-10 < y["float64"]["max_rel"] < 2**-7
    assert "backward: nvidia-cutedsl" in command(ONE_CELL).out
    assert "backward" not in command(f"{ONE_CELL} --no-check-grad").out


@pytest.mark.parametrize(
    ("backend", "phase", "fault", "message"),
    [
        ("nvidia-cutedsl", "forward", {"tamper": lambda t: t.y.mul_(1.03)}, "y on nvidia-cutedsl against"),
        ("nvidia-cutedsl", "forward", {"tamper": lambda t: t.y.div_(0)}, "y on nvidia-cutedsl against"),
        ("nvidia-cutedsl", "backward", {"tamper": lambda t: t.dweight.zero_()}, "all zeros"),
        ("nvidia-cutedsl", "backward", {"tamper": lambda t: 1 / 0}, "ZeroDivisionError"),
        ("nvidia-triton", "forward", {"tamper": lambda t: t.y.mul_(1.03)}, "y on nvidia-triton against"),
        ("nvidia-cutedsl", "forward", {"refuse": True}, "planted"),
        ("nvidia-cutedsl", "backward", {"refuse": True}, "planted"),
    ],
)
def test_a_wrong_kernel_or_a_forced_fallback_exits_1(command, card, plant, backend, phase, fault, message):
    plant(backend, phase, **fault)
    report = command(f"{ONE_CELL} --json", status=1)
    assert (report["passed"], report["counts"]["failed"]) == (False, 1)
    assert message in report["cells"][0]["problem"]
    shown = command(ONE_CELL, status=1)
    assert message in shown.out
    assert "33x1024-bfloat16 failed" in shown.err


def test_it_shares_the_suites_cells_and_their_declared_fallbacks(command, card):
    report = command("check --op rope --dtype bf16 --workers 1 --json")
    assert {cell["case"] for cell in report["cells"]} < set(map(str, ALL_CASES))
    assert (report["counts"]["fallback"], report["counts"]["failed"]) == (1, 0)


def test_it_prints_totals_by_op_and_cells_only_on_request(command, card):
    line = "check --op geglu swiglu --dtype fp16 --workers 1"
    brief = command(line).out.splitlines()
    assert [row.split()[0] for row in brief if row.strip("- ")][:3] == ["op", "swiglu", "geglu"]
    assert len(brief) == 6
    assert "max abs" in command(f"{line} --verbose").out


def test_only_the_users_own_shape_warns_that_it_keeps_its_precision(command, no_gpu, recwarn):
    unfit = next(
        index
        for index, case in enumerate(ALL_CASES)
        if (case.op.name, case.shape, case.options.get("precision")) == ("linears", (37, 96), "fp8")
    )
    assert not cells.examine(cells.Setting("torch", "cpu", True, None), unfit)["problem"]
    assert [each.op for each in ck.summary().lost] == ["fp8"]
    assert not recwarn
    ck.reset_summary()
    with pytest.warns(UserWarning, match="does not run fp8"):
        command("check --backend torch --op linear --shape 8x24x24 --option precision=fp8")


def test_it_fails_where_nothing_can_run_on_the_backend(command, no_gpu):
    assert "nothing ran on nvidia-cutedsl" in command("check", status=1).out
    assert not command("check --backend nvidia-triton --json", status=1)["passed"]


@pytest.mark.compiler
def test_an_old_card_and_plans_too_large_for_a_card_are_named(command, pretend_card):
    pretend_card("sm_86")
    assert "sm_86 is older" in command("check", status=1).out
    pretend_card("sm_120")
    assert "more shared memory" in command("check --plans-for sm_100", status=1).out


@pytest.mark.compiler
def test_another_architectures_plans_are_labelled(command, pretend_card):
    pretend_card("sm_90")
    report = command(f"{ONE_CELL} --plans-for sm_100 --json")
    assert (report["arch"], report["planned_for"]) == ("sm_90", "sm_100")
    assert "these are not sm_100 results" in report["verdict"]
    path = report["cells"][0]["paths"][0]
    assert path["planned_for"] == "sm_100"
    assert path["plan"].startswith("vector=16")


def test_as_a_module_with_several_workers(python):
    script = """
        import runpy, sys
        sys.argv = "cutekernels check --backend torch --op geglu --workers 2".split()
        runpy.run_module("cutekernels", run_name="__main__")
    """
    assert "and 0 failed" in python(script)()


def test_a_job_that_kills_its_process_or_hangs_fails_alone(monkeypatch):
    monkeypatch.setattr(workers, "PATIENCE_SECONDS", 2)
    jobs = ["__import__('os')._exit(1)", "__import__('time').sleep(600)", "1", "2", "3", "4"]
    died, hung, *others = workers.run_all(eval, jobs, 2, "failing")
    assert ("died" in died.problem, "hung" in hung.problem, others) == (True, True, [1, 2, 3, 4])


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_workers_end_with_their_parent(name, python):
    script = f"""
        from cutekernels.cli import workers
        job = "import os, signal, time; os.kill(os.getppid(), signal.{name}); time.sleep(900)"
        workers.run_all(exec, [job, *["import time; time.sleep(900)"] * 5], 2, "waiting")
    """
    python(script)(status=-signal.Signals[name])
