"""`cutekernels compile`."""

import subprocess
import sys

import pytest
import torch

import cutekernels as ck
from cutekernels import cli
from cutekernels._compiling import launches_in
from cutekernels._terminal import progress
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import cache
from cutekernels.testing.builds import explained
from cutekernels.testing.table import GATED_DELTA_RULE, KERNEL_OPS
from cutekernels.testing.typical import typical_case, usual_shapes, variants

pytestmark = pytest.mark.compiler


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEKERNELS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def calls_of_a_script(device):
    """Other row counts than the command's, with and without gradients."""

    def new(*shape, trains=True):
        return torch.ones(shape, dtype=torch.bfloat16, device=device, requires_grad=trains)

    yield lambda x, w: ck.rms_norm(x, w), new(3, 5, 256), new(256)
    yield lambda x, w: ck.rms_norm(x, w, casting_mode="llama"), new(700, 256), new(256, trains=False)
    yield lambda x, w: ck.rms_norm(x), new(9, 256, trains=False), None


def test_it_fills_the_cache_with_no_gpu(command, no_gpu):
    from cutekernels.engines.cute import jit

    line = "compile --op rms_norm --shape 64x256 --arch sm_100 --workers 1 --json"
    first, again = command(line), command(line)
    assert (first["cached"], again["compiled"], again["cached"]) == (0, 0, first["compiled"])
    for function, *tensors in calls_of_a_script("meta"):
        found = launches_in(ck.explain(function, *tensors, arch="sm_100"))
        assert found
        assert all(cache.find(jit.cache_key(launch, Arch(10, 0))) for launch in found)


@pytest.mark.gpu
def test_afterwards_a_process_compiles_nothing(command, monkeypatch, fresh_routes):
    from cutekernels.engines.cute import jit

    command("compile --op rms_norm --shape 64x256 --workers 1")
    monkeypatch.setattr(jit, "compile_plans", lambda *args: pytest.fail("compiled"))
    monkeypatch.setattr(jit, "_loaded", {})
    with ck.testing.expect_native():
        for function, *tensors in calls_of_a_script("cuda"):
            if (y := function(*tensors)).requires_grad:
                y.sum().backward()


@pytest.mark.parametrize("op", [*KERNEL_OPS, GATED_DELTA_RULE], ids=lambda op: op.name)
def test_every_op_has_a_usual_call_and_all_its_variants_are_native(op):
    for case in variants(typical_case(op, usual_shapes(op)[0])):
        calls = explained(case, "sm_100")
        assert launches_in(calls), case
        assert not any(call.fallbacks for call in calls), case


def test_the_process_that_forks_the_workers_has_no_compiler():
    code = "import sys, cutekernels._compiling; sys.exit('cutlass' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0


def test_workers_report_each_failure_and_need_no_main_guard(tmp_path):
    (script := tmp_path / "script.py").write_text(
        """
import dataclasses
from cutekernels._compiling import Arch, compile_all, is_cached
from cutekernels.testing.builds import launches
from cutekernels.testing.table import SWIGLU

print("once")
good = [each for width in (64, 128, 256) for each in launches(SWIGLU.case(2, width), "sm_100")]
bad = (dataclasses.replace(good[0][0], kernel="nowhere:body"),)
print(compile_all([bad, *good], Arch(10, 0), 2), all(is_cached(each, Arch(10, 0)) for each in good))
"""
    )
    problems = ["ModuleNotFoundError: No module named 'nowhere'", *[None] * 6]
    assert subprocess.check_output([sys.executable, script], text=True) == f"once\n{problems} True\n"


@pytest.mark.parametrize("lora", ["", "--lora 8"])
def test_a_model_gets_every_kernel_of_its_step(lora, command, model_folder, monkeypatch):
    pytest.importorskip("peft")
    asked = []

    def note(launches, arch, workers, passes):
        asked.extend([*(plan.key.op for plan, *_ in launches), *(each.phase for each in passes)])
        return ["it is only a test"] * (len(launches) + len(passes))

    monkeypatch.setattr(cli.compile, "compile_all", note)
    assert "only a test" in command(f"compile --model {model_folder} {lora} --arch sm_90", status=1).out
    heads = "fused_linear_cross_entropy.measure", "fused_linear_logprob.measure"
    assert {*asked} >= {"qk_norm", "gated_mlp.swiglu", *heads, "adamw.step", "forward", "backward"}
    assert ("linears.adapter" in asked) == bool(lora)


def test_what_it_cannot_compile_is_a_failure(command, folder):
    assert "older than sm_90" in command("compile --arch sm_80", status=1).out
    assert "exceeds" in command("compile --op rms_norm --shape 2x600000 --arch sm_100", status=1).out
    folder.touch()
    assert "cannot be written" in command("compile --arch sm_100", status=1).out


@pytest.mark.parametrize(
    ("terminal", "rank", "is_shown"), [("1", "0", True), ("1", "1", False), ("0", "0", False)]
)
def test_progress_is_for_rank_0_on_a_terminal(terminal, rank, is_shown, monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": terminal, "TERM": "xterm", "RANK": rank}.items():
        monkeypatch.setenv(name, value)
    for each in progress("ab", "compiling", 2):
        print(each)
    out, err = capsys.readouterr()
    assert (out, "compiling" in err, bool(err)) == ("a\nb\n", is_shown, is_shown)
