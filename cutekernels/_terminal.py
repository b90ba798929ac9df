"""Progress and errors, as a terminal shows them."""

import os
from collections.abc import Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")


def is_rank_zero() -> bool:
    """As torchrun and Accelerate tell a process."""
    return os.environ.get("RANK", "0") == "0"


def progress(items: Iterable[_T], description: str, total: int) -> Iterator[_T]:
    """With a bar on standard error. Standard output stays the report's, or a training script's."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if not (console.is_terminal and is_rank_zero()):
        yield from items
        return
    console.show_cursor = lambda show=True: False  # type: ignore[method-assign]  # A script may end first.
    with Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        yield from bar.track(items, total, description=description)


def first_line(error: BaseException, most: int | None = None) -> str:
    message = _plain(error).partition("\n")[0]
    return f"{type(error).__name__}: {message[:most]}"


def in_one_line(error: BaseException) -> str:
    """The whole message, whose first line may be only a heading."""
    return f"{type(error).__name__}: {' '.join(_plain(error).split())}"


def _plain(error: BaseException) -> str:
    """Without the colours that the compiler puts in its messages."""
    from rich.text import Text

    return Text.from_ansi(str(error)).plain.strip()
