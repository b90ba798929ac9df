"""The records of calls that were captured in a graph, which each of its replays makes again."""

import collections
import contextlib
from collections.abc import Iterator

from cutekernels.dispatch.counts import LostFusion, counter_for, lost_fusions
from cutekernels.dispatch.records import Call, listeners
from cutekernels.dispatch.signal import announce


class Tally:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.lost = collections.Counter[LostFusion]()
        self._counts: list[tuple[Call, int]] = []  # One call for each path.

    def repeat(self) -> None:
        for call, count in self._counts:
            counter_for(call).calls += count
            if call.fallbacks:
                announce(call, strict=False)  # A strict request has graphs of its own, with no fallback.
        lost_fusions.update(self.lost)
        for calls in listeners.lists:
            calls += self.calls

    def take_back(self) -> None:
        paths = collections.defaultdict(list)
        for call in self.calls:
            paths[call.op, call.phase, call.backend, call.reason].append(call)
        self._counts = [(calls[0], len(calls)) for calls in paths.values()]
        for call, count in self._counts:
            counter_for(call).calls -= count
        lost_fusions.subtract(self.lost)


@contextlib.contextmanager
def withheld() -> Iterator[Tally]:
    """The calls in the block are not run, so no trace and no count has them."""
    tally, lost = Tally(), lost_fusions.copy()
    with listeners.lock:
        others, listeners.lists = listeners.lists, (tally.calls,)
    try:
        yield tally
    finally:
        with listeners.lock:
            listeners.lists = others + tuple(each for each in listeners.lists if each is not tally.calls)
        tally.lost = lost_fusions - lost
        tally.take_back()
