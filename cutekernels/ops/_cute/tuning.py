"""Tiles that were timed on a card, and the file that keeps them. docs/cli.md has its format."""

import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import torch

from cutekernels._json import read_json
from cutekernels.dispatch.arch import Arch, arch_of
from cutekernels.ops._cute import cache
from cutekernels.ops._plan import Tile
from cutekernels.ops._routes import routes

FORMAT = 1
MAX_WIDTH = 2**31 - 1


class Key(NamedTuple):
    """What a tile is tuned for on one card. It holds no row count, so results stay batch invariant."""

    op: str
    kernel: str
    width: int
    dtype: str

    def __str__(self) -> str:
        return f"{self.op} ({self.kernel}) at width {self.width} in {self.dtype}"


class Card(NamedTuple):
    name: str
    arch: Arch


class Stored(NamedTuple):
    tiles: dict[tuple[Card, Key], Tile]
    problems: list[str]


class TuningFileError(Exception):
    """The file cannot be read as a whole, so nothing in it is used and nothing may replace it."""


_on_trial: dict[Key, Tile] = {}
_reported: set[str] = set()


def path() -> Path:
    if chosen := os.environ.get("CUTEKERNELS_TUNING_FILE"):
        return Path(os.path.expanduser(chosen))
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(home, "cutekernels", "tuning.json")


def card_of(device: torch.device) -> Card | None:
    arch = arch_of(device)
    return Card(torch.cuda.get_device_name(device), arch) if arch else None


def tile_for(key: Key, device: torch.device, arch: Arch, fault: Callable[[Tile], str | None]) -> Tile | None:
    """The tuned tile, if there is one in which `fault` finds nothing."""
    if key in _on_trial:
        return _on_trial[key]
    tiles = _loaded(path())
    card = card_of(device) if tiles else None
    if card is None or card.arch != arch or (tile := tiles.get((card, key))) is None:
        return None
    if problem := fault(tile):
        _report(describe_illegal(card, key, problem))
        return None
    return tile


def describe_illegal(card: Card, key: Key, problem: str) -> str:
    return f"{path()}: the plan for {key} on {card.name} is illegal: {problem}"


@contextlib.contextmanager
def trying(tiles: Mapping[Key, Tile]) -> Iterator[None]:
    """Use these legal tiles, whatever is stored."""
    _on_trial.update(tiles)
    routes.clear()
    try:
        yield
    finally:
        _on_trial.clear()
        routes.clear()


def read(file: Path) -> Stored:
    try:
        entries = _entries(file)
    except TuningFileError as error:
        return Stored({}, [str(error)])
    stored = Stored({}, [])
    for number, entry in enumerate(entries, 1):
        try:
            place = _place(entry)
            stored.tiles[place] = Tile(**_checked(entry.get("tile"), Tile))
        except ValueError as error:
            stored.problems.append(f"{file}: plan {number} is damaged: {error}")
    return stored


def write_problem() -> str | None:
    """Why `store` would fail."""
    try:
        _entries(path())
    except TuningFileError as error:
        return f"{error}; it was left as it is"
    return cache.write_problem(path().resolve().parent)


def store(card: Card, key: Key, tile: Tile) -> None:
    """Replace the entry for this card and key. All others stay, damaged ones too."""
    import fcntl  # Not on Windows, where plans can still be explained.

    def is_replaced(entry: Any) -> bool:
        with contextlib.suppress(ValueError):
            return _place(entry) == (card, key)
        return False

    file = path().resolve()  # A link to a shared file stays a link.
    new = {"card": card.name, "arch": str(card.arch), **key._asdict(), "tile": dataclasses.asdict(tile)}
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.with_name(f"{file.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        entries = [*(entry for entry in _entries(file) if not is_replaced(entry)), new]
        lines = ",\n".join(map(json.dumps, entries))
        cache.write_atomically(file, f'{{"format": {FORMAT}, "plans": [\n{lines}\n]}}\n'.encode())
    _loaded.cache_clear()
    routes.clear()


@functools.cache
def _loaded(file: Path) -> dict[tuple[Card, Key], Tile]:
    """Read once, so that a running process keeps its bits while another tunes."""
    tiles, problems = read(file)
    for problem in problems:
        _report(problem)
    return tiles


def _entries(file: Path) -> list[Any]:
    try:
        document = read_json(file)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError) as error:
        raise TuningFileError(f"{file} cannot be read: {error}") from error
    if not isinstance(document, dict) or "format" not in document:
        raise TuningFileError(f"{file} is not a tuning file")
    if document["format"] != FORMAT:
        raise TuningFileError(f"{file} has format {document['format']!r}, and this release reads {FORMAT}")
    if not isinstance(document.get("plans"), list):
        raise TuningFileError(f"{file} has no list of plans")
    return document["plans"]


def _report(problem: str) -> None:
    if problem not in _reported:
        _reported.add(problem)
        warnings.warn(
            f"{problem}. cutekernels uses its built-in plans instead.", RuntimeWarning, stacklevel=1
        )


def _place(entry: Any) -> tuple[Card, Key]:
    key = Key(**_checked(entry, Key))
    if not 1 <= key.width <= MAX_WIDTH:
        raise ValueError(f"width must be from 1 to {MAX_WIDTH:,}; got {key.width}")
    if not isinstance(entry.get("card"), str):
        raise ValueError(f"card must be of type str; got {entry.get('card')!r}")
    return Card(entry["card"], Arch.parse(entry.get("arch"))), key


def _checked(given: Any, record: type) -> dict[str, Any]:
    """The fields of `record`, from an object in the file."""
    if not isinstance(given, dict):
        raise ValueError(f"expected an object; got {given!r}")
    fields = get_type_hints(record)
    for name, kind in fields.items():
        if type(given.get(name)) is not kind:
            raise ValueError(f"{name} must be of type {kind.__name__}; got {given.get(name)!r}")
    return {name: given[name] for name in fields}
