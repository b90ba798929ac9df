"""Spreads jobs over processes, each of which may fault the GPU or hang without harm to the others."""

import contextlib
import multiprocessing
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnProcess
from typing import Generic, NamedTuple, TypeVar

import torch

from cutekernels._terminal import in_one_line, progress

PATIENCE_SECONDS = 600
_JOBS_FOR_A_WORKER = 3  # Fewer would not repay its start.
Job = TypeVar("Job")
Result = TypeVar("Result")


class Failure(NamedTuple):
    problem: str


def run_all(
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    workers: int,
    description: str,
    notify: Callable[[Job, Result | Failure], None] = lambda job, result: None,
) -> list[Result | Failure]:
    """For each job in order, its result or a Failure. `notify` sees each as it comes."""

    def noted(job: Job, result: Result | Failure) -> Result | Failure:
        notify(job, result)
        return result

    workers = min(workers, len(jobs) // _JOBS_FOR_A_WORKER)
    if workers <= 1:  # This process is that one.
        return [noted(job, _attempt(function, job)) for job in progress(jobs, description, len(jobs))]
    idle: queue.SimpleQueue[Worker[Job, Result]] = queue.SimpleQueue()
    for worker in (crew := [Worker(function) for _ in range(workers)]):
        idle.put(worker)

    def hand_over(job: Job) -> Result | Failure:
        worker = idle.get()
        try:
            return noted(job, worker.run(job))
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
            closers.map(Worker.stop, crew)


def run_apart(
    function: Callable[[Job], Result], jobs: Sequence[Job], description: str, seconds: float | None = None
) -> list[Result | Failure]:
    """The results of jobs that may hang, from one other process. The first Failure is the last of them."""
    worker, results = Worker(function, seconds), []
    try:
        for job in progress(jobs, description, len(jobs)):
            results.append(worker.run(job))
            if isinstance(results[-1], Failure):
                break
    finally:
        worker.stop()
    return results


def end_with_parent() -> None:
    """For a worker to call first. Nothing else ends it if its parent is terminated or killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _attempt(function: Callable[[Job], Result], job: Job) -> Result | Failure:
    try:
        return function(job)
    except Exception as error:
        return Failure(in_one_line(error))


def _serve(function: Callable[[Job], Result], jobs: Connection) -> None:
    end_with_parent()
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        jobs.send(None)
        while True:
            jobs.send(_attempt(function, jobs.recv()))


class Worker(Generic[Job, Result]):
    """A process of its own, which is replaced after a failure: a GPU fault would spoil all its later jobs."""

    def __init__(self, function: Callable[[Job], Result], seconds: float | None = None) -> None:
        self._function, self._seconds, self._is_busy = function, seconds or PATIENCE_SECONDS, False
        self._running: tuple[SpawnProcess, Connection] | None = None

    def run(self, job: Job) -> Result | Failure:
        is_new, self._is_busy = self._running is None, True
        _, pipe = self._running = self._running or self._start()
        try:
            if is_new:
                pipe.recv()  # Its start counts against no job.
            pipe.send(job)
            hung = Failure(f"no result in {self._seconds} s, so a kernel may have hung")
            result = pipe.recv() if pipe.poll(self._seconds) else hung
        except (EOFError, OSError):
            result = Failure("its process died")
        if isinstance(result, Failure):
            self.stop()
        self._is_busy = False
        return result

    def stop(self, at_once: bool = False) -> None:
        """An idle process otherwise ends by itself, which lets a sanitizer around it write its report."""
        running, self._running = self._running, None
        if running is not None:
            process, pipe = running
            if self._is_busy or at_once:
                process.kill()
            else:
                pipe.close()
            process.join()

    def _start(self) -> tuple[SpawnProcess, Connection]:
        pipe, far_end = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(self._function, far_end))
        with far_end:
            process.start()
        return process, pipe
