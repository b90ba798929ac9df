"""A fingerprint of the package, for caches that must notice an edit or an upgrade."""

import hashlib
from pathlib import Path


def hash_sources(root: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()[:16]


SOURCE_HASH = hash_sources(Path(__file__).parent.parent)
