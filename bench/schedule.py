"""Compiles all entries in parallel processes, then times each alone in the process that compiled it."""

import collections
import contextlib
import gc
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track

from bench import entries
from bench.cases import HOST_RACE, Race
from bench.contenders import CONTENDERS
from bench.stored import RaceResult, Report
from cutekernels.cli.processes import attempt
from cutekernels.cli.workers import end_with_parent
from cutekernels.core.sizes import ceil_div

ROUNDS = 3

T = TypeVar("T")


def run_races(races: Sequence[Race], names: Sequence[str], workers: int, repeats: int) -> Iterator[Report]:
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
            (name, race): place.submit(_tidily, attempt, entries.warm_up, name, race)
            for (name, race), place in places.items()
        }
        hosted = names if any(race.op == HOST_RACE.op for race in races) else ()
        host_warm_ups = {name: referee.submit(attempt, entries.warm_up, name, HOST_RACE) for name in hosted}
        pending = [*warm_ups.values(), *host_warm_ups.values()]
        for _ in track(as_completed(pending), "compiling", len(pending), console=console, transient=True):
            pass

        results = []
        for race in track(races, "timing", console=console, transient=True):
            entrants = {
                name: places[name, race]
                for name in names
                if attempt(warm_ups[name, race].result) is not False
            }
            found = _run_race(race, entrants, referee, repeats)
            facts = RaceResult(op=race.op, shape=race.shape, passes=race.passes)
            results.append(facts | found | {"times": dict.fromkeys(names) | found["times"]})
            yield {"races": results, "host": {}}
        # Idle workers still wake the host's cores.
        with ThreadPoolExecutor(len(places)) as closers:
            closers.map(ProcessPoolExecutor.shutdown, set(places.values()))
        working = [name for name, warm_up in host_warm_ups.items() if warm_up.result() is True]
        yield {"races": results, "host": referee.submit(entries.time_host, working).result()}


def _run_race(
    race: Race, entrants: dict[str, ProcessPoolExecutor], referee: ProcessPoolExecutor, repeats: int
) -> RaceResult:
    """Matmuls heat the card until it slows, so with them the floor and the entrants take turns."""
    op = race.case.op
    rounds = ROUNDS if op.is_projection or op.is_fused_linear else 1
    repeats = ceil_div(entries.FUSED_REPEATS if op.is_fused_linear else repeats, rounds)
    checked = {name: _outcome(place, entries.check_entry, name, race) for name, place in entrants.items()}
    errors = {name: each for name, each in checked.items() if isinstance(each, str)}
    floors, times = [], collections.defaultdict(list)
    for _ in range(rounds):
        floors.append(referee.submit(_tidily, entries.time_floor, race, repeats).result())
        for name in [name for name in entrants if name not in errors]:
            time = _outcome(entrants[name], entries.time_entry, name, race, repeats)
            if isinstance(time, str):
                errors[name] = time
            else:
                times[name].append(time)
    return {
        "floor": statistics.median(floors),
        "times": {name: errors.get(name) or statistics.median(times[name]) for name in entrants},
        "memory": {name: float(each) for name, each in checked.items() if name not in errors},
    }


def _workers_for(name: str, names: Sequence[str], workers: int) -> int:
    spare, efforts = max(workers - 1 - len(names), 0), sum(CONTENDERS[each].effort for each in names)
    return 1 + spare * CONTENDERS[name].effort // efforts


def _tidily(function: Callable[..., T], *args: object) -> T:
    """Leaves the GPU's memory to the other workers."""
    result = function(*args)
    gc.collect()
    gc.freeze()  # Or each collection would go through all that the compilers hold.
    torch.cuda.empty_cache()
    return result


def _outcome(place: ProcessPoolExecutor, function: Callable[..., float], *args: object) -> float | str:
    return attempt(lambda: place.submit(_tidily, attempt, function, *args).result())
