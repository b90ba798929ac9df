"""Spreads jobs over processes, because the compilers use one core each."""

import functools
import multiprocessing
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import torch

from cutekernels.cli.reports import first_line, progress
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.dispatch.compilers import import_problem
from cutekernels.testing.builds import Launch

PATIENCE_SECONDS = 600
_JOBS_FOR_A_WORKER = 3  # Fewer would not repay its start.


class Failure(NamedTuple):
    problem: str


def run_all(
    function: Callable[[Any], Any],
    jobs: Sequence[Any],
    workers: int,
    description: str,
    notify: Callable[[Any, Any], None] = lambda job, result: None,
) -> list[Any]:
    """For each job in order, its result or a Failure. `notify` sees each as it comes."""

    def noted(job: Any, result: Any) -> Any:
        notify(job, result)
        return result

    workers = min(workers, len(jobs) // _JOBS_FOR_A_WORKER)
    if workers <= 1:  # This process is that one.
        return [noted(job, _attempt(function, job)) for job in progress(jobs, description, len(jobs))]
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    for worker in (crew := [_Worker() for _ in range(workers)]):
        idle.put(worker)

    def hand_over(job: Any) -> Any:
        worker = idle.get()
        try:
            return noted(job, worker.run(function, job))
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(workers)
    try:
        futures = [threads.submit(hand_over, job) for job in jobs]
        for _ in progress(as_completed(futures), description, len(jobs)):
            pass
        return [future.result() for future in futures]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        with ThreadPoolExecutor(workers) as closers:  # Each takes a second.
            closers.map(_Worker.stop, crew)


def compile_all(launches: Sequence[Launch], arch: Arch, workers: int) -> list[Failure | None]:
    """Fill the disk cache."""
    return run_all(functools.partial(_compile, arch), launches, workers, "compiling")


def _compile(arch: Arch, launch: Launch) -> None:
    import_problem(CUTEDSL)  # The quick way to import it.
    from cutekernels.ops._cute import jit

    jit.fetch(launch, arch)


def _attempt(function: Callable[[Any], Any], job: Any) -> Any:
    try:
        return function(job)
    except Exception as error:
        return Failure(first_line(error))


class _Worker:
    """A process of its own, which is replaced after a failure: a GPU fault would spoil all its later jobs."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def run(self, function: Callable[[Any], Any], job: Any) -> Any:
        spawn = multiprocessing.get_context("spawn")
        self._pool = self._pool or ProcessPoolExecutor(1, spawn, torch.set_num_threads, (1,))
        try:
            result = self._pool.submit(_attempt, function, job).result(PATIENCE_SECONDS)
        except TimeoutError:
            result = Failure(f"no result in {PATIENCE_SECONDS} s, so a kernel may have hung")
        except BrokenExecutor:
            result = Failure("its process died")
        if isinstance(result, Failure):
            self.stop(at_once=True)
        return result

    def stop(self, at_once: bool = False) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            if at_once or pool._pending_work_items:
                for process in pool._processes.values():
                    process.kill()
            pool.shutdown()
