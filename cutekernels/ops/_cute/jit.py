"""From the plans of one launch to a callable kernel, by way of the disk cache."""

import contextlib
import os
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cutlass
import cutlass.cute as cute
import tvm_ffi

from cutekernels.dispatch.arch import Arch
from cutekernels.ops._cute import cache
from cutekernels.ops._cute.plan import RowPlan
from cutekernels.ops._cute.program import RowProgram
from cutekernels.ops._source import SOURCE_HASH

_SYMBOL = "launch"
_FAIL_ON_SPILLS = "--ptxas-options '--warn-on-spills --warning-as-error'"

_loaded: dict[str, Callable[..., None]] = {}
_lock = threading.Lock()  # The compiler keeps global state.


def load(plans: Sequence[RowPlan], arch: Arch) -> Callable[..., None]:
    """The compiled kernel, from this process, else from the disk cache, else from the compiler."""
    key = cache_key(plans, arch)
    with _lock:
        if key not in _loaded:
            with _memory_file() as path:
                path.write_bytes(fetch(plans, arch))
                _loaded[key] = cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]
        return _loaded[key]


def fetch(plans: Sequence[RowPlan], arch: Arch) -> bytes:
    """The object code, which is in the disk cache afterwards. Needs no GPU."""
    return cache.fetch(cache_key(plans, arch), lambda: _object_code(plans, arch))


def cache_key(plans: Sequence[RowPlan], arch: Arch) -> str:
    versions = (cutlass.__version__, cutlass.CUDA_VERSION, tvm_ffi.__version__)
    return repr((SOURCE_HASH, *plans, arch.target, versions, platform.machine()))


def compile_plans(plans: Sequence[RowPlan], arch: Arch, options: str = "") -> Any:
    """Compile for any architecture. Needs no GPU, and caches nothing.

    A cap on registers gives way before it makes the kernel spill. That changes no result.
    """

    def attempt(min_blocks: int, checks: str = "") -> Any:
        program = RowProgram(plans, arch, min_blocks)
        flags = f"--enable-tvm-ffi --gpu-arch {arch.target} {options} {checks}"
        return cute.compile(program.launch, *program.placeholders(), options=flags)

    min_blocks = plans[0].min_blocks
    if plans[0].tile.resident:  # Its grid counts on that many blocks.
        return attempt(min_blocks)
    for blocks in (blocks for blocks in (min_blocks, 3 * min_blocks // 4) if blocks > 1):
        try:
            return attempt(blocks, _FAIL_ON_SPILLS)
        except Exception as error:  # The compiler has no public class for this.
            if "spilled" not in str(error):
                raise
    return attempt(1)


def _object_code(plans: Sequence[RowPlan], arch: Arch) -> bytes:
    with _memory_file() as path:
        compile_plans(plans, arch).export_to_c(str(path), function_name=_SYMBOL)
        return path.read_bytes()


@contextlib.contextmanager
def _memory_file() -> Iterator[Path]:
    """The compiler wants paths. This one works on a full or read-only disk."""
    descriptor = os.memfd_create("cutekernels")
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
