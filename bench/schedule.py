"""Compiles all entries in parallel processes, then times each alone in the process that compiled it."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from typing import Any

from rich.console import Console
from rich.progress import track
from rich.text import Text

from bench import entries
from bench.cases import HOST_RACE, Race


def run_races(races: Sequence[Race], names: Sequence[str], workers: int, repeats: int) -> dict[str, Any]:
    """Microseconds for each entry, or the error that stopped it, or None if it lacks the op."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    console, spawn = Console(stderr=True), multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:

        def worker() -> ProcessPoolExecutor:
            return stack.enter_context(ProcessPoolExecutor(1, mp_context=spawn))

        # No two contenders share a process, so one that faults the GPU harms only itself.
        pools = {name: [worker() for _ in range(max(1, (workers - 1) // len(names)))] for name in names}
        places = {
            (name, race): pool[i % len(pool)] for name, pool in pools.items() for i, race in enumerate(races)
        }
        referee = worker()
        warm_ups = [place.submit(_attempt, entries.warm_up, *entry) for entry, place in places.items()]
        host_warm_ups = {name: referee.submit(_attempt, entries.warm_up, name, HOST_RACE) for name in names}
        warm_ups += host_warm_ups.values()
        for _ in track(as_completed(warm_ups), "compiling", len(warm_ups), console=console, transient=True):
            pass

        results = []
        for race in track(races, "timing", console=console, transient=True):
            floor = referee.submit(entries.time_floor, race, repeats).result()
            times = {
                name: _outcome(places[name, race], entries.time_entry, name, race, repeats) for name in names
            }
            results.append({**race._asdict(), "floor": floor, "times": times})
        # Idle workers still wake the host's cores.
        with ThreadPoolExecutor(len(places)) as closers:
            closers.map(ProcessPoolExecutor.shutdown, set(places.values()))
        working = [name for name, warm_up in host_warm_ups.items() if warm_up.result() is True]
        return {"races": results, "host": referee.submit(entries.time_host, working).result()}


def _attempt(function: Callable[..., Any], *args: Any) -> Any:
    """The result, or the error as text: a peer may refuse a shape in any way it likes."""
    try:
        return function(*args)
    except Exception as error:
        message = Text.from_ansi(str(error)).plain.strip().partition("\n")[0]
        return f"{type(error).__name__}: {message[:200]}"


def _outcome(place: ProcessPoolExecutor, function: Callable[..., Any], *args: Any) -> Any:
    return _attempt(lambda: place.submit(_attempt, function, *args).result())
