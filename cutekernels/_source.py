"""The package's source as it was at import, for caches that must notice an edit or an upgrade."""

import hashlib
from pathlib import Path

_ROOT = Path(__file__).parent


def hash_sources(root: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()[:16]


def changed_file() -> Path | None:
    """A file that has been written or removed since the import, even if it has its old text again."""
    return next((path for path, stamp in _STAMPS.items() if _stamp(path) != stamp), None)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


_STAMPS = {path: _stamp(path) for path in _ROOT.rglob("*.py")}
SOURCE_HASH = hash_sources(_ROOT)
