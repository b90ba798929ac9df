"""Compiled kernels on disk.

An entry is one file: the SHA-256 of its key and contents, then the contents. It appears by an atomic
rename, so processes need no lock: at worst several build the same entry, and the last one wins.
"""

import contextlib
import hashlib
import os
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = 32

_unwritable: set[str] = set()


def directory() -> Path:
    if chosen := os.environ.get("CUTEKERNELS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cutekernels")


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry for `key`, built and stored if it is missing or damaged."""
    path = directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == _digest(key, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    contents = build()
    _store(path, _digest(key, contents) + contents)
    return contents


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _store(path: Path, entry: bytes) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(entry)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if (folder := str(path.parent)) not in _unwritable:
            _unwritable.add(folder)
            warnings.warn(
                f"cutekernels cannot write its kernel cache in {folder} ({error.strerror}), so each process "
                "will compile again. Set CUTEKERNELS_CACHE_DIR to a writable folder.",
                RuntimeWarning,
                stacklevel=1,
            )
