"""What surrounds a call. Code that runs for each op or layer does without these, to save host time."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

import torch

T = TypeVar("T")


@contextlib.contextmanager
def set_to(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def is_capturing(device: torch.device) -> bool:
    """Whether its work goes into a CUDA graph, which forbids the host to wait for it."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
