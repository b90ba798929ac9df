"""Which tests run in this process, the backends that they run on, and the closing counts."""

import collections
import functools
import gc
import multiprocessing
import os
import runpy
import textwrap
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

import cutekernels as ck
from cutekernels.dispatch import backends, task
from cutekernels.dispatch.arch import Arch, arch_of
from cutekernels.dispatch.signature import Refusal
from cutekernels.engines.cute import tuning
from cutekernels.replay.programs import forget_programs
from cutekernels.testing import borrowed_plans
from cutekernels.testing.table import ATTENTION, GATED_DELTA_RULE

LEFT_OUT = pytest.StashKey[int]()
BORROWED = "on the plans of another architecture (no result for that one)"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


class Target(NamedTuple):
    backend: str
    device: str


TARGETS = [
    pytest.param(Target("torch", "cpu"), id="torch"),
    pytest.param(Target("nvidia-triton", "cpu"), id="interpreter", marks=pytest.mark.interpreter),
    pytest.param(Target("nvidia-triton", "cuda"), id="triton", marks=pytest.mark.gpu),
    pytest.param(Target("nvidia-cutedsl", "cuda"), id="cutedsl", marks=pytest.mark.gpu),
]


def _strictly(target):
    with ck.use_backend(target.backend, strict=True):
        yield target


@pytest.fixture(params=TARGETS)
def target(request):
    """Each backend in turn, strictly, so that no other can stand in for it."""
    yield from _strictly(request.param)


@pytest.fixture(params=TARGETS[1:])
def kernel_target(request):
    yield from _strictly(request.param)


@pytest.fixture(params=[TARGETS[0], TARGETS[3]])
def model_target(request):
    """For whole models, whose kernels the other suites compare."""
    yield from _strictly(request.param)


@pytest.fixture(params=TARGETS[2:])
def gpu_target(request):
    yield from _strictly(request.param)


@pytest.fixture(autouse=True)
def _fresh_state(request):
    if request.node.get_closest_marker("interpreter"):  # Only for these does Triton take CPU tensors.
        request.getfixturevalue("monkeypatch").setenv("TRITON_INTERPRET", "1")
        request.getfixturevalue("fresh_routes")
    ck.reset_summary()
    planned = request.config.getoption("--plans-for") if request.node.get_closest_marker("gpu") else None
    with ck.use_backend("auto"), borrowed_plans.plans_for(planned), ck.trace() as calls:
        request.node.calls = calls
        yield


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each trainer collects garbage as it starts, and would go through all that earlier tests imported."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def fresh_accelerate():
    state = pytest.importorskip("accelerate.state")
    state.GradientState._reset_state()  # It may hold an earlier test's loader, which cannot be pickled.
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def fresh_routes():
    """For tests that change what plans depend on."""
    forget_programs()
    yield
    forget_programs()


@pytest.fixture
def pretend_gpu(monkeypatch, fresh_routes):
    """Route CPU tensors as if they were on the given GPU. The real plans are made, but PyTorch computes."""
    find = task.Task._implementation

    def stand_in(self, backend):
        return SimpleNamespace(plan=find(self, backend).plan, launch=find(self, "torch").launch)

    def pretend(arch):
        monkeypatch.setattr(task, "arch_of", lambda device: Arch.parse(arch))
        monkeypatch.setattr(task.Task, "_implementation", stand_in)

    return pretend


@pytest.fixture
def plant(monkeypatch, fresh_routes):
    """Change one pass of one backend: refuse its calls, or tamper with its operands after the launch."""

    def plant(backend, phase, *, refuse=False, tamper=None):
        find = task.Task._implementation

        def implementation(self, name):
            real = find(self, name)

            def launch(plan, signature, steps):
                real.launch(plan, signature, steps)
                if tamper:
                    steps.add(tamper, signature.operands)

            plan = (lambda *args: Refusal(ck.Reason.SHAPE, "planted")) if refuse else real.plan
            return (
                SimpleNamespace(plan=plan, launch=launch)
                if (name, self.signature.phase) == (backend, phase)
                else real
            )

        monkeypatch.setattr(task.Task, "_implementation", implementation)

    return plant


@pytest.fixture
def memory_of_nans():
    """PyTorch then fills each new tensor with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def tuning_file(tmp_path, monkeypatch, fresh_routes):
    monkeypatch.setenv("CUTEKERNELS_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(tuning, "_reported", set())
    return tmp_path / "tuning.json"


@pytest.fixture(autouse=True)
def _spare_gpu_memory():
    """What one worker's allocator keeps, the others lack."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def most_of_the_gpu(tmp_path_factory):
    """Parallel workers take turns."""
    import fcntl  # Not on Windows, where the other tests still run.

    if torch.cuda.get_device_properties().total_memory < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    with (tmp_path_factory.getbasetemp().parent / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


PRELUDE = """
import os, sys
os.environ.clear(), os.environ.update(environment), os.chdir(root), sys.path.insert(0, root)
os.dup2(pipe.fileno(), 1), os.dup2(pipe.fileno(), 2)
sys.stdout = sys.stderr = open(1, "w", 1, environment.get("PYTHONIOENCODING", "utf-8"), closefd=False)
exec(script, {"__name__": "__main__"})
"""


@pytest.fixture
def python():
    """Start a script in a new process that can import this checkout. Returns a function that waits for it.

    The process is forked from one that has imported PyTorch and nothing else, which saves seconds.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])

    def start(script, **environment):
        output, pipe = context.Pipe(duplex=False)
        given = {"script": textwrap.dedent(script), "environment": os.environ | environment, "pipe": pipe}
        with pipe:
            process = context.Process(
                target=exec, args=(PRELUDE, given | {"root": str(Path(__file__).parent.parent)})
            )
            process.start()

        def finish(status=0):
            """It waits until the process's children have ended too."""
            text = b""
            while output.poll(300) and (more := os.read(output.fileno(), 2**16)):
                text += more
            has_ended = output.poll()
            process.join(60 * has_ended)
            process.kill()
            assert (has_ended, process.exitcode) == (True, status), text.decode()
            return text.decode()

        return finish

    return start


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail any test that would skip")
    parser.addoption("--interpret", action="store_true", help="run Triton in its interpreter, as with no GPU")
    parser.addoption("--plans-for", type=Arch.parse, help="run this architecture's plans in the GPU tests")


def pytest_configure(config):
    asked = config.getoption("--interpret") or os.environ.pop("TRITON_INTERPRET", None) == "1"
    if asked and config.getoption("--require-gpu"):
        raise pytest.UsageError("--require-gpu runs Triton on the GPU, not in its interpreter")
    config.option.interpret = asked or (bool(_gpu_problem()) and not config.getoption("--require-gpu"))
    if (planned := config.getoption("--plans-for")) and (
        problem := _gpu_problem() or borrowed_plans.plans_problem(planned, arch_of(torch.device("cuda")))
    ):
        raise pytest.UsageError(f"--plans-for: {problem}")
    os.environ["CUTEKERNELS_TUNING_FILE"] = os.path.join(os.devnull, "none")  # Test the built-in plans.
    gc.set_threshold(50_000)
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
    if config.option.interpret:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):  # Triton reads this as it is imported.
            if not backends.import_problem("nvidia-triton"):
                runpy.run_path(Path(__file__).with_name("interpreter.py"))["hurry"](config.add_cleanup)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Triton is interpreted or compiled for a whole process, so a run has its tests or those for a GPU.

    Tests for a GPU that are left out are counted. As skips, they would hide the ones that matter.
    """

    def belongs(item):
        if item.get_closest_marker("interpreter"):
            given = item.callspec.params.values() if hasattr(item, "callspec") else ()
            has_no_triton = any(getattr(each, "op", each) is ATTENTION for each in given)
            # The rule's cases and its own tests cover its kernels, which take seconds a call here.
            is_slow = any(each is GATED_DELTA_RULE for each in given)
            is_slow = is_slow or item.get_closest_marker("native_speed")
            return config.option.interpret and not (has_no_triton or is_slow)
        return not item.get_closest_marker("two_gpus") or torch.cuda.device_count() > 1

    def can_run(item):
        return not (item.get_closest_marker("gpu") and config.option.interpret)

    result = yield  # After -k and -m have had their say.
    ours = list(filter(belongs, items))
    kept = list(filter(can_run, ours))
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:], config.stash[LEFT_OUT] = kept, len(ours) - len(kept)
    getattr(config, "workeroutput", {})["left_out"] = config.stash[LEFT_OUT]
    gc.freeze()  # Or each collection of garbage would go through all these items, and all of PyTorch.
    config.add_cleanup(gc.unfreeze)
    return result


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    node.config.stash[LEFT_OUT] = getattr(node, "workeroutput", {}).get("left_out", 0)


@functools.cache
def _gpu_problem():
    arch = arch_of(torch.device("cuda")) if torch.cuda.is_available() else None
    if arch is None:
        return "no NVIDIA GPU"
    refusal = backends.arch_refusal("nvidia-cutedsl", arch)
    return refusal and f"nvidia-cutedsl cannot run here: {refusal.detail}"


def pytest_runtest_setup(item):
    problems = {
        "gpu": _gpu_problem,  # Under --require-gpu.
        "compiler": lambda: backends.import_problem("nvidia-cutedsl"),
        "interpreter": lambda: backends.import_problem("nvidia-triton"),
    }
    for marker, find in problems.items():
        if item.get_closest_marker(marker) and (problem := find()):
            pytest.skip(problem)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--require-gpu") and not item.get_closest_marker("optional"):
        report.outcome, report.longrepr = "failed", f"--require-gpu forbids a skip. {report.longrepr[2]}"
    if report.when == "call":
        report.kind = _kind(item)
    return report


def _kind(item):
    if not item.get_closest_marker("gpu"):
        return "interpreted" if item.get_closest_marker("interpreter") else "CPU"
    if any(call.fallbacks for call in item.calls):
        return "fallback"
    if any(call.planned_for for call in item.calls):
        return BORROWED
    return "native" if any(call.backend == "nvidia-cutedsl" for call in item.calls) else "other GPU"


def pytest_terminal_summary(terminalreporter):
    passed = collections.Counter(getattr(r, "kind", None) for r in terminalreporter.stats.get("passed", []))
    counts = ", ".join(
        f"{passed[kind]} {kind}" for kind in ("native", "fallback", "other GPU", "CPU", "interpreted")
    )
    if passed[BORROWED]:
        counts += f", {passed[BORROWED]} {BORROWED}"
    place = _gpu_problem() or torch.cuda.get_device_name()
    terminalreporter.write_line(f"cases passed: {counts} ({place})")
    if left_out := terminalreporter.config.stash.get(LEFT_OUT, 0):
        terminalreporter.write_line(f"{left_out:,} cases that need a GPU were left out")
