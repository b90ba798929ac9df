"""Compiles all entries in parallel processes, then times each alone in the process that compiled it."""

import contextlib
import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from bench import entries
from bench.cases import HOST_RACE, Race
from bench.contenders import CONTENDERS
from cutekernels.cli.reports import first_line
from cutekernels.cli.workers import end_with_parent


def run_races(
    races: Sequence[Race], names: Sequence[str], workers: int, repeats: int
) -> Iterator[dict[str, Any]]:
    """The results so far, after each race.

    An entry has its microseconds, or the error that stopped it, or None if it takes no part.
    """
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    console, spawn = Console(stderr=True), multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:

        def worker() -> ProcessPoolExecutor:
            return stack.enter_context(ProcessPoolExecutor(1, spawn, end_with_parent))

        # No two contenders share a process, so one that faults the GPU harms only itself.
        pools = {name: [worker() for _ in range(_workers_for(name, names, workers))] for name in names}
        places = {
            (name, race): pool[i % len(pool)] for name, pool in pools.items() for i, race in enumerate(races)
        }
        referee = worker()
        warm_ups = {
            entry: place.submit(_tidily, attempt, entries.warm_up, *entry) for entry, place in places.items()
        }
        hosted = names if any(race.op == HOST_RACE.op for race in races) else ()
        host_warm_ups = {name: referee.submit(attempt, entries.warm_up, name, HOST_RACE) for name in hosted}
        pending = [*warm_ups.values(), *host_warm_ups.values()]
        for _ in track(as_completed(pending), "compiling", len(pending), console=console, transient=True):
            pass

        results = []
        for race in track(races, "timing", console=console, transient=True):
            floor = referee.submit(_tidily, entries.time_floor, race, repeats).result()
            found = dict.fromkeys(names) | {
                name: _outcome(places[name, race], entries.time_entry, name, race, repeats)
                for name in names
                if attempt(warm_ups[name, race].result) is not False
            }
            times = {name: each[0] if isinstance(each, tuple) else each for name, each in found.items()}
            memory = {name: each[1] for name, each in found.items() if isinstance(each, tuple)}
            facts = {"op": race.op, "shape": race.shape, "passes": race.passes}
            results.append(facts | {"floor": floor, "times": times, "memory": memory})
            yield {"races": results, "host": {}}
        # Idle workers still wake the host's cores.
        with ThreadPoolExecutor(len(places)) as closers:
            closers.map(ProcessPoolExecutor.shutdown, set(places.values()))
        working = [name for name, warm_up in host_warm_ups.items() if warm_up.result() is True]
        yield {"races": results, "host": referee.submit(entries.time_host, working).result()}


def _workers_for(name: str, names: Sequence[str], workers: int) -> int:
    spare, efforts = max(workers - 1 - len(names), 0), sum(CONTENDERS[each].effort for each in names)
    return 1 + spare * CONTENDERS[name].effort // efforts


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """The result, or the error as text: a peer may refuse a shape in any way it likes."""
    try:
        return function(*args)
    except Exception as error:
        return first_line(error, most=200)


def _tidily(function: Callable[..., Any], *args: Any) -> Any:
    """Leaves the GPU's memory to the other workers."""
    result = function(*args)
    gc.collect()
    gc.freeze()  # Or each collection would go through all that the compilers hold.
    torch.cuda.empty_cache()
    return result


def _outcome(place: ProcessPoolExecutor, function: Callable[..., Any], *args: Any) -> Any:
    return attempt(lambda: place.submit(_tidily, attempt, function, *args).result())
