"""Fills the disk cache with many kernels at once. The compiler uses one core, and keeps global state.

A new process imports PyTorch once, and forks a worker for each core. `multiprocessing` could not start that
process, since it would run a training script's top level again. Only the workers import the compiler: it
calls CUDA's driver, which crashes in a process that was forked after that.
"""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing.connection import Connection

from cutekernels._terminal import in_one_line, progress
from cutekernels.core.sizes import ceil_div
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.dispatch.compilers import import_problem
from cutekernels.dispatch.records import Call
from cutekernels.engines.cute import cache, flash
from cutekernels.engines.cute.plan import Launch, Plan
from cutekernels.engines.sequence import CopyPlan, SequencePlan
from cutekernels.ops.attention.ahead import FlashPass, compile_pass
from cutekernels.ops.attention.library import LibraryPlan

Build = Callable[[], object]  # It can go to another process.

FEWEST_FOR_WORKERS = 6  # Fewer builds would not repay their start.
_MOST_WORKERS, _BUILDS_FOR_A_WORKER = 16, 3
_DIED = "its process died"


def usual_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_WORKERS)


def launches_in(calls: Iterable[Call]) -> list[Launch]:
    """Those of our CuTe kernels, each once."""
    found: list[Launch] = []
    for call in calls:
        if call.backend != CUTEDSL or isinstance(call.plan, LibraryPlan):  # A library compiles its own.
            continue
        sequence = call.plan if isinstance(call.plan, SequencePlan) else SequencePlan((call.plan,), False)
        if strays := [plan for plan in sequence.plans if not isinstance(plan, (Plan, CopyPlan))]:
            raise TypeError(f"{call} has a {type(strays[0]).__name__}, which nothing would compile or test")
        plans = tuple(plan for plan in sequence.plans if isinstance(plan, Plan) and plan.traits is not None)
        found += [plans] if sequence.side_by_side and plans else [(plan,) for plan in plans]
    return list({repr(plans): plans for plans in found}.values())


def is_cached(launch: Launch, arch: Arch) -> bool:
    from cutekernels.engines.cute import jit

    return cache.find(jit.cache_key(launch, arch)) is not None


def compile_all(
    launches: Sequence[Launch], arch: Arch, workers: int, passes: Sequence[FlashPass] = ()
) -> list[str | None]:
    """For each pass of FlashAttention-4 and then each launch: why it failed, if it did."""
    here = flash.Target.of_this_gpu()
    target = here if here and here.arch == arch else flash.Target(arch)
    builds: list[Build] = [functools.partial(compile_pass, target, each) for each in passes]  # The longest.
    builds += [functools.partial(_fetch, launch, arch) for launch in launches]
    is_apart = passes or (workers > 1 and len(builds) >= FEWEST_FOR_WORKERS)
    ended = _in_workers(builds, workers) if is_apart else enumerate(map(_attempt, builds))
    problems = dict(progress(ended, "cutekernels: compiling", len(builds)))
    return [problems.get(at, _DIED) for at in range(len(builds))]


def _fetch(launch: Launch, arch: Arch) -> None:
    import_problem(CUTEDSL)  # The quick way to import it.
    from cutekernels.engines.cute import jit

    jit.fetch(launch, arch)


def _attempt(build: Build) -> str | None:
    try:
        build()
    except Exception as error:  # The compiler has no public class for its errors.
        return in_one_line(error)
    return None


def _in_workers(builds: Sequence[Build], workers: int) -> Iterator[tuple[int, str | None]]:
    pipe, far_end = multiprocessing.Pipe()
    with far_end:
        server = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({far_end.fileno()})"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "CUDA_VISIBLE_DEVICES": ""},
            pass_fds=[far_end.fileno()],
            process_group=0,
        )
    try:
        with pipe, contextlib.suppress(EOFError, ConnectionError):
            pipe.send(
                ([*map(pickle.dumps, builds)], min(workers, ceil_div(len(builds), _BUILDS_FOR_A_WORKER)))
            )
            for _ in builds:
                yield pipe.recv()
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def serve(descriptor: int) -> None:
    """It ends with its workers, also if the caller has been killed and so gets no more results."""
    try:
        builds, workers = (pipe := Connection(descriptor)).recv()
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
        places = {pool.submit(_attempt_pickled, build): at for at, build in enumerate(builds)}
        for done in as_completed(places):
            pipe.send((places[done], _DIED if done.exception() else done.result()))
    finally:
        os.killpg(0, signal.SIGKILL)


def _attempt_pickled(build: bytes) -> str | None:
    import_problem(CUTEDSL)
    return _attempt(pickle.loads(build))
