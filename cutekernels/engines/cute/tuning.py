"""Tiles that were timed on a card, and the file that keeps them. docs/cli.md has its format."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import filelock
import torch

from cutekernels._json import read_json
from cutekernels.dispatch.arch import Arch, arch_of
from cutekernels.engines.cute import cache
from cutekernels.engines.cute.kernel import Kernel
from cutekernels.engines.cute.plan import Key
from cutekernels.replay.programs import forget_programs

FORMAT = 1
MAX_WIDTH = 2**31 - 1

Stamp = dict[str, str | None]  # What a kernel that must earn its use has passed with.


class Card(NamedTuple):
    name: str
    arch: Arch


class Stored(NamedTuple):
    tiles: dict[tuple[Card, Key], dict[str, Any]]  # Only its kernel knows what fields a tile has.
    problems: list[str]
    stamps: dict[tuple[Card, Key], Any]  # Of the entries that have one.


class TuningFileError(Exception):
    """The file cannot be read as a whole, so nothing in it is used and nothing may replace it."""


_on_trial: dict[Key, Any] = {}
_reported: set[str] = set()


def path() -> Path:
    if chosen := os.environ.get("CUTEKERNELS_TUNING_FILE"):
        return Path(os.path.expanduser(chosen))
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(home, "cutekernels", "tuning.json")


def card_of(device: torch.device) -> Card | None:
    arch = arch_of(device)
    return Card(torch.cuda.get_device_name(device), arch) if arch else None


def tile_on_trial(key: Key) -> Any:
    return _on_trial.get(key)


def tile_for(kernel: Kernel, key: Key, device: torch.device, arch: Arch, stamp: Stamp | None = None) -> Any:
    """The tuned tile, if there is a legal one, and it has any `stamp` that is given."""
    if key in _on_trial and not stamp:
        return _on_trial[key]
    tiles, _, stamps = _loaded(path())
    card = card_of(device) if tiles else None
    if card is None or (card := card._replace(arch=arch), key) not in tiles:
        return None
    if stamp and stamps.get((card, key)) != stamp:
        if (card, key) in stamps:
            _warn_once(f"cutekernels: {describe_lapse(card)}.")
        return None
    try:
        return legal_tile(kernel, key, arch, tiles[card, key])
    except ValueError as error:
        _report(describe_illegal(card, key, str(error)))
        return None


def legal_tile(kernel: Kernel, key: Key, arch: Arch, fields: dict[str, Any]) -> Any:
    """The tile with these stored fields. Raises ValueError if it breaks a rule."""
    tile = kernel.tile_type(**_checked(fields, kernel.tile_type))
    if problem := kernel.fault(key, arch, tile):
        raise ValueError(problem)
    return tile


def describe_illegal(card: Card, key: Key, problem: str) -> str:
    return f"{path()}: the plan for {key} on {card.name} is illegal: {problem}"


def describe_lapse(card: Card) -> str:
    return (
        f"Blackwell's main loop has changed since it passed on {card.name}, or its compiler has. "
        "It is off until `cutekernels tune --model NAME` passes it again"
    )


@contextlib.contextmanager
def trying(tiles: Mapping[Key, Any]) -> Iterator[None]:
    """Use these legal tiles, whatever is stored."""
    _on_trial.update(tiles)
    forget_programs()
    try:
        yield
    finally:
        _on_trial.clear()
        forget_programs()


def read(file: Path) -> Stored:
    try:
        entries = _entries(file)
    except TuningFileError as error:
        return Stored({}, [str(error)], {})
    stored = Stored({}, [], {})
    for number, entry in enumerate(entries, 1):
        try:
            place = _place(entry)
            stamps = {place: _field(entry, "stamp", dict)} if "stamp" in entry else {}
            stored.tiles[place] = _as_object(entry.get("tile"))
            stored.stamps.update(stamps)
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


def store(card: Card, key: Key, tile: Any, stamp: Stamp | None = None) -> None:
    new = {"card": card.name, "arch": str(card.arch), **key._asdict(), "tile": dataclasses.asdict(tile)}
    _replace({(card, key)}, new | ({"stamp": stamp} if stamp else {}))


def remove(card: Card, keys: Iterable[Key]) -> None:
    if places := {(card, key) for key in keys}:
        _replace(places)


def _replace(places: Collection[tuple[Card, Key]], *new: dict[str, Any]) -> None:
    """All other entries stay, damaged ones too."""

    def is_replaced(entry: Any) -> bool:
        with contextlib.suppress(ValueError):
            return _place(entry) in places
        return False

    file = path().resolve()  # A link to a shared file stays a link.
    file.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{file}.lock"):
        entries = [*(entry for entry in _entries(file) if not is_replaced(entry)), *new]
        lines = ",\n".join(map(json.dumps, entries))
        cache.drop_abandoned_drafts(file.parent, re.escape(file.stem))
        cache.write_atomically(file, f'{{"format": {FORMAT}, "plans": [\n{lines}\n]}}\n'.encode())
    _loaded.cache_clear()
    forget_programs()


@functools.cache
def _loaded(file: Path) -> Stored:
    """Read once, so that a running process keeps its bits while another tunes."""
    stored = read(file)
    for problem in stored.problems:
        _report(problem)
    return stored


def _entries(file: Path) -> list[Any]:
    try:
        document = read_json(file)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError) as error:
        raise TuningFileError(f"{file} cannot be read: {error}") from error
    if not isinstance(document, dict) or "format" not in document:
        raise TuningFileError(f"{file} is not a tuning file")
    if type(document["format"]) is not int or document["format"] != FORMAT:
        raise TuningFileError(f"{file} has format {document['format']!r}, and this release reads {FORMAT}")
    if not isinstance(document.get("plans"), list):
        raise TuningFileError(f"{file} has no list of plans")
    return document["plans"]


def _report(problem: str) -> None:
    _warn_once(f"{problem}. cutekernels uses its built-in plans instead.")


def _warn_once(message: str) -> None:
    if message not in _reported:
        _reported.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _place(entry: Any) -> tuple[Card, Key]:
    key = Key(**_checked(entry, Key))
    if not 1 <= key.width <= MAX_WIDTH:
        raise ValueError(f"width must be from 1 to {MAX_WIDTH:,}; got {key.width}")
    return Card(_field(entry, "card", str), Arch.parse(_field(entry, "arch", str))), key


def _checked(given: Any, record: type) -> dict[str, Any]:
    """The fields of `record`, from an object in the file."""
    return {name: _field(_as_object(given), name, kind) for name, kind in get_type_hints(record).items()}


def _field(given: dict[str, Any], name: str, kind: type) -> Any:
    if type(given.get(name)) is not kind:
        raise ValueError(f"{name} must be of type {kind.__name__}; got {given.get(name)!r}")
    return given[name]


def _as_object(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"expected an object; got {given!r}")
    return given
