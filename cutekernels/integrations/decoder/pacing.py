"""When a capture pays. Times are of forward passes, to which the backward ones are taken as proportional."""

import collections
import math
from collections.abc import Callable
from contextvars import ContextVar

from cutekernels.integrations.decoder.buckets import Bucket

_FIRST_WAITS = 3  # Passes that have waited for the host, before the first capture.
_LAG = 1.05  # Where the GPU ends later than this, it is the limit and not the host.
_CAPTURE = 1.25  # In eager passes.
_HORIZON = 100  # At most, a run is taken to go on for so many passes, or for as many as it has had.
_CREDIT = 4  # The captures that replays need not have paid for yet.
_HEADROOM = 2  # Of the largest bucket over the largest batch, where memory is ample.
_LEAST_GAIN = 0.95
_MOST_GRAPHS = 16

# A trainer knows when its run will end.
passes_left: ContextVar[Callable[[], float]] = ContextVar("passes_left", default=lambda: math.inf)


class Pacer:
    def __init__(self) -> None:
        self.largest: Bucket | None = None  # It is captured first, and the others fit in its memory.
        self._replay: dict[int, float] = {}  # Seconds for each captured size, or 0 until it is known.
        self._host = math.inf  # Seconds for an eager pass.
        self._waited: list[Bucket] = []
        self._seen = collections.Counter[int]()  # Batches, by their smallest bucket's size.
        self._saved = 0.0  # Less what the captures have cost.
        self._beyond = 0.0  # Lost to batches that exceed the largest.

    def note_eager(self, bucket: Bucket, on_host: float, on_gpu: float) -> None:
        self._host = min(self._host, on_host)
        if on_gpu < _LAG * on_host and self.largest is None:
            self._waited = [*self._waited[-_FIRST_WAITS:], bucket]

    def note_replay(self, bucket: Bucket, on_gpu: float) -> None:
        self._replay[bucket.tokens] = min(self._replay[bucket.tokens] or math.inf, on_gpu)

    def choose(self, needed: Bucket, ample: float) -> Bucket | None:
        """The bucket to replay, which may have to be captured; or None for an eager pass.

        The memory for `ample` tokens is of no account.
        """
        self._seen[needed.tokens] += 1
        if self.largest is None:
            if len(self._waited) < _FIRST_WAITS:
                return None
            largest = Bucket(*map(max, *self._waited))
            return self._start(largest, ample) if largest.joined(needed) == largest else None
        eager = _LEAST_GAIN * max(self._host, self._time_of(needed.tokens))
        if (larger := self.largest.joined(needed)) != self.largest:
            self._beyond += max(eager - self._time_of(larger.tokens), 0)
            return self._start(larger, ample) if self._pays(self._beyond, len(self._replay)) else None
        size = self._size_for(needed.tokens, eager)
        if self._time_of(size) >= eager:
            return None
        self._saved += eager - self._time_of(size)
        return self.largest._replace(tokens=size)

    def _size_for(self, tokens: int, eager: float) -> int:
        """A new one, if that pays: the one that would have saved the most so far."""
        below = max((each for each in self._replay if each < tokens), default=0)
        above = min(each for each in self._replay if each >= tokens)
        now = min(self._time_of(above), eager)

        def gain(size: int) -> float:
            served = sum(count for each, count in self._seen.items() if below < each <= size)
            return served * (now - self._time_of(size))

        best = max((each for each in self._seen if tokens <= each <= above), key=gain)
        if best == above or len(self._replay) == _MOST_GRAPHS or not self._pays(gain(best), 1):
            return above
        self._saved -= _CAPTURE * self._host
        self._replay[best] = 0.0
        return best

    def _time_of(self, tokens: int) -> float:
        """From the nearest size that has been timed."""
        timed = [size for size, seconds in self._replay.items() if seconds]
        nearest = min(timed, key=lambda size: abs(size - tokens), default=None)
        return self._replay[nearest] * tokens / nearest if nearest else 0.0

    def _pays(self, gain_so_far: float, captures: int) -> bool:
        ahead = min(max(_HORIZON, self._seen.total()), passes_left.get()())
        gain, cost = gain_so_far * ahead / self._seen.total(), _CAPTURE * self._host
        return min(gain, self._saved + _CREDIT * cost) > captures * cost

    def _start(self, needed: Bucket, ample: float) -> Bucket:
        self.largest = needed.widened(min(_HEADROOM * needed.tokens, ample))
        self._replay, self._beyond = {self.largest.tokens: 0.0}, 0.0
        self._saved -= _CAPTURE * self._host
        return self.largest
