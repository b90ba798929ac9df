"""Spreads jobs over processes, because the compilers use one core each."""

import functools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from typing import Any, NamedTuple

import torch

from cutekernels.cli.reports import first_line, progress
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.dispatch.compilers import import_problem
from cutekernels.testing.builds import Launch

PATIENCE_SECONDS = 600  # With no job finished in this time, a kernel has hung.
_JOBS_FOR_A_WORKER = 3  # Fewer would not repay its start.


class Failure(NamedTuple):
    problem: str


def run_all(function: Callable[[Any], Any], jobs: Sequence[Any], workers: int, description: str) -> list[Any]:
    """For each job in order, its result or a Failure. One worker is this process."""
    workers = min(workers, len(jobs) // _JOBS_FOR_A_WORKER)
    attempt = functools.partial(_attempt, function)
    finished = enumerate(map(attempt, jobs)) if workers <= 1 else _in_processes(attempt, jobs, workers)
    results = dict(progress(finished, description, len(jobs)))
    hung = Failure(f"no job finished in {PATIENCE_SECONDS} s, so a kernel may have hung")
    return [results.get(index, hung) for index in range(len(jobs))]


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


def _in_processes(
    function: Callable[[Any], Any], jobs: Sequence[Any], workers: int
) -> Iterator[tuple[int, Any]]:
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
    pending = {pool.submit(function, job): index for index, job in enumerate(jobs)}
    try:
        while done := wait(pending, PATIENCE_SECONDS, FIRST_COMPLETED).done:
            for future in done:
                error = future.exception()  # A worker that dies breaks the pool.
                yield pending.pop(future), Failure(first_line(error)) if error else future.result()
    finally:
        if pending:
            for process in set(multiprocessing.active_children()) - others:
                process.kill()
        pool.shutdown(cancel_futures=True)
