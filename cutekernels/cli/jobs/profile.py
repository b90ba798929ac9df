"""Where the GPU's time goes."""

import collections
import re
import time
from collections.abc import Iterable
from typing import NamedTuple

import torch

from cutekernels._compat import sleep_on_gpu
from cutekernels.cli.jobs.results import Profile

_PATTERNS = {  # The first that matches a kernel's name decides.
    "our kernels": "cutekernels",
    "attention": "flash|fmha|sdpa|attention|attn",
    "library matmuls": "nvjet|gemm|gemv|cublas|cutlass|splitk",
    "optimiser": "multi_tensor_apply|lpnorm",
    "copies and casts": "memcpy|memset|copy",
    "other kernels": "",
}
KINDS = (*_PATTERNS, "idle")
_KERNELS, _NAME_CHARACTERS = 30, 200
_MARK = "spin_kernel"


class Launch(NamedTuple):
    start: int  # In nanoseconds.
    end: int
    name: str


class Profiler:
    """Starts at once. It leaves out the host's side, whose recording would add to the idle time."""

    def __init__(self) -> None:
        self._profile = torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True)
        self._profile.__enter__()
        self._start = time.perf_counter_ns()

    def mark(self) -> None:
        """At the start of each pass, and at its end."""
        sleep_on_gpu(1)

    def finish(self, steps: int) -> Profile:
        torch.cuda.synchronize()
        nanoseconds = time.perf_counter_ns() - self._start
        self._profile.__exit__(None, None, None)
        assert self._profile.kineto_results
        launches = [
            Launch(event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
            for event in self._profile.kineto_results.events()  # The parsed events would take seconds.
            if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
        ]
        if not launches:
            raise RuntimeError("the profiler saw no kernel")
        return divide(launches, nanoseconds, steps)


def divide(launches: Iterable[Launch], nanoseconds: int, steps: int) -> Profile:
    """Where two launches overlap, the time counts for the first."""
    by_name: collections.Counter[str] = collections.Counter()
    busy, busy_until, marks = 0, 0, []
    for start, end, name in sorted(launches):
        if _MARK in name:
            marks.append((start, busy))
            continue
        taken = max(end - max(start, busy_until), 0)
        by_name[name] += taken
        busy, busy_until = busy + taken, max(busy_until, end)
    kinds = dict.fromkeys(KINDS, 0) | {"idle": nanoseconds - busy}
    kernels: collections.Counter[str] = collections.Counter()
    for name, taken in by_name.items():
        kinds[next(kind for kind, words in _PATTERNS.items() if re.search(words, name.lower()))] += taken
        kernels[name[:_NAME_CHARACTERS]] += taken
    return {
        "kinds": {kind: taken / steps / 1e6 for kind, taken in kinds.items()},
        "kernels": {name: taken / steps / 1e6 for name, taken in kernels.most_common(_KERNELS)},
        "passes": [
            ((after - before) / 1e6, (end - start) / 1e6)
            for (start, before), (end, after) in zip(marks[::2], marks[1::2], strict=True)
        ],
    }


def busy_time(profile: Profile) -> float:
    """The milliseconds of a step in which the GPU runs a kernel or a copy."""
    return sum(taken for kind, taken in profile["kinds"].items() if kind != "idle")
