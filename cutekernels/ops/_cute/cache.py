"""Compiled kernels on disk.

An entry is one file: the SHA-256 of its key and contents, then the contents. It appears by an atomic
rename, so processes need no lock: at worst several build the same entry, and the last one wins.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path

from cutekernels import _source

_DIGEST_BYTES = 32


def directory() -> Path:
    if chosen := os.environ.get("CUTEKERNELS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cutekernels")


def find(key: str) -> bytes | None:
    """The entry for `key`, unless it is missing or damaged."""
    with contextlib.suppress(OSError):
        entry = _path(key).read_bytes()
        if entry[:_DIGEST_BYTES] == _digest(key, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    return None


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry for `key`, built and stored if it is missing or damaged.

    A key stands for the source as it was at import, but kernel modules are read when they are first needed.
    So once the source has changed on disk, no entry is read or written.
    """
    if not _source_is_as_imported():
        return build()
    if (contents := find(key)) is None:
        contents = build()
        if _source_is_as_imported():
            _store(_path(key), _digest(key, contents) + contents)
    return contents


def entry_sizes() -> list[int]:
    with contextlib.suppress(OSError):
        return [entry.stat().st_size for entry in directory().glob("*.kernel")]
    return []


def write_problem(folder: Path | None = None) -> str | None:
    """Why no file can be made in a folder, by default the cache's. Asking creates nothing."""
    folder = (folder or directory()).absolute()
    try:
        with tempfile.TemporaryFile(dir=next(each for each in (folder, *folder.parents) if each.exists())):
            return None
    except OSError as error:
        return f"{folder} cannot be written ({error.strerror})"


def write_atomically(path: Path, contents: bytes) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(contents)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def _path(key: str) -> Path:
    return directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _source_is_as_imported() -> bool:
    if changed := _source.changed_file():
        _warn_once(f"does not use its kernel cache, because {changed} has changed since it was imported")
    return not changed


def _store(path: Path, entry: bytes) -> None:
    try:
        write_atomically(path, entry)
    except OSError as error:
        _warn_once(
            f"cannot write its kernel cache in {path.parent} ({error.strerror}), so each process will "
            "compile again. Set CUTEKERNELS_CACHE_DIR to a writable folder"
        )


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"cutekernels {problem}.", RuntimeWarning, stacklevel=1)
