"""How much memory this process may still take on the host."""

import re
from collections.abc import Iterator
from pathlib import Path

_PROC, _GROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_LEFT_FREE = 0.1  # Of each limit, for data loaders and for saving checkpoints.
# A control group's limit, its usage and the count of its idle file cache, in versions 2 and 1.
_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def spare_bytes() -> int:
    """Pinned memory cannot be swapped out, so taking more would get a process killed."""
    if not (_PROC / "meminfo").exists():
        return 0
    total, available = (1024 * _count(_PROC / "meminfo", name) for name in ("MemTotal", "MemAvailable"))
    return int(min(free - _LEFT_FREE * limit for limit, free in ((total, available), *_container_limits())))


def _container_limits() -> Iterator[tuple[int, int]]:
    """Each with what is free under it. A job's limit may be set on any group above its own."""
    for controller, own in re.findall(r"(?m)^\d+:(|memory):/(.*)$", _text_of(_PROC / "self/cgroup")):
        limit_file, usage_file, cache = _NAMES[controller]
        for group in (_GROUPS / controller / each for each in (own, *Path(own).parents)):
            limit, usage = _text_of(group / limit_file), _text_of(group / usage_file)
            if limit.isdecimal() and usage.isdecimal():
                yield int(limit), int(limit) - int(usage) + _count(group / "memory.stat", cache)


def _text_of(file: Path) -> str:
    return file.read_text().strip() if file.exists() else ""


def _count(file: Path, name: str) -> int:
    return sum(map(int, re.findall(rf"(?m)^{name}:? +(\d+)", _text_of(file))))
