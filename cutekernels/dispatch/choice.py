"""Which backend the process asks for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

AUTO = "auto"
CUTEDSL = "nvidia-cutedsl"
TRITON = "nvidia-triton"
TORCH = "torch"
CUBLAS = "cublas"  # Where a fused op's matrix products run. It cannot be asked for.
CHAIN = (CUTEDSL, TRITON, TORCH)


class Request(NamedTuple):
    """What a call asks for. Its backward pass asks for the same."""

    backend: str
    strict: bool

    @property
    def chain(self) -> tuple[str, ...]:
        """The backends to try, in order."""
        return CHAIN if self.backend == AUTO else CHAIN[CHAIN.index(self.backend) :]


def check_backend(name: str, argument: str, valid: tuple[str, ...] = (AUTO, *CHAIN)) -> str:
    if name not in valid:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, valid))}; got {name!r}")
    return name


def _request_from_environment() -> Request:
    name = os.environ.get("CUTEKERNELS_BACKEND") or AUTO
    strict = os.environ.get("CUTEKERNELS_STRICT") or "0"
    if strict not in ("0", "1"):
        raise ValueError(f"CUTEKERNELS_STRICT must be 0 or 1; got {strict!r}")
    return Request(check_backend(name, "CUTEKERNELS_BACKEND"), strict == "1")


class _Choice:
    request = _request_from_environment()


# Process-wide, because autograd runs backward passes and checkpoint recomputation on other threads.
current = _Choice()


def set_backend(name: str, *, strict: bool = False) -> None:
    """Start every later call at `name`: "auto", "nvidia-cutedsl", "nvidia-triton" or "torch".

    A named backend warns when a call falls back to another. With `strict=True` the call raises instead.
    """
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False; got {strict!r}")
    current.request = Request(check_backend(name, "name"), strict)


def get_backend() -> str:
    """The name that calls start at."""
    return current.request.backend


@contextmanager
def use_backend(name: str, *, strict: bool = False) -> Iterator[None]:
    """`set_backend` for the length of a `with` block, on every thread."""
    previous = current.request
    set_backend(name, strict=strict)
    try:
        yield
    finally:
        current.request = previous
