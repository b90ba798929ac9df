"""Which module of a patched model is making calls."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

caller: ContextVar[str | None] = ContextVar("caller", default=None)  # Its qualified name.


def call_as(module: str | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and record its calls as those of `module`."""
    token = caller.set(module)
    try:
        return function(*args, **kwargs)
    finally:
        caller.reset(token)


def in_module(module: str | None) -> str:
    """The end of a phrase that says what happened."""
    return "" if module is None else f" in {module or 'the model'}"
