"""Fills the disk caches in parallel processes, and then takes each measurement alone, in a new process."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from cutekernels._terminal import first_line, progress
from cutekernels.cli.workers import Failure, Worker

T = TypeVar("T")
Task = Callable[[], object]

_ERROR_CHARACTERS = 400


@dataclass(frozen=True)
class Run(Generic[T]):
    load: Task  # Its process does this while the caches are filled.
    measure: Callable[[], T]


def measure_apart(
    warm_ups: Sequence[Sequence[Task]], runs: Sequence[Run[T]], seconds: float | None = None
) -> Iterator[T | str]:
    """Each run's result, or why it failed, died or took more than `seconds`.

    Each sequence of warm-ups has a process. One that fails only leaves its run more to compile.
    """
    warming, timing = ([Worker[Task, Any](_call, seconds) for _ in each] for each in (warm_ups, runs))

    def warm_up(worker: Worker[Task, Any], tasks: Sequence[Task]) -> None:
        for task in tasks:
            worker.run(task)
        worker.stop(at_once=True)

    threads = ThreadPoolExecutor(len(warming) + len(timing))
    try:
        warmed = [threads.submit(warm_up, *each) for each in zip(warming, warm_ups, strict=True)]
        loads = [threads.submit(worker.run, run.load) for worker, run in zip(timing, runs, strict=True)]
        wait(warmed)
        wait(loads)
        for worker, load, run in progress(zip(timing, loads, runs, strict=True), "timing", len(runs)):
            found = load.result() if isinstance(load.result(), Failure) else worker.run(run.measure)
            worker.stop(at_once=True)
            yield found.problem[:_ERROR_CHARACTERS] if isinstance(found, Failure) else found
    finally:
        for worker in (*warming, *timing):
            worker.stop(at_once=True)
        threads.shutdown()


def attempt(function: Callable[..., T], *args: object) -> T | str:
    """The result, or the error as text: a peer may refuse a shape in any way it likes."""
    try:
        return function(*args)
    except Exception as error:
        return first_line(error, most=200)


def _call(task: Task) -> object:
    try:
        return task()
    except Exception:
        traceback.print_exc()  # The report keeps only the message.
        raise
