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

_loaded: dict[str, Callable[..., None]] = {}
_lock = threading.Lock()  # The compiler keeps global state.


def load(plans: Sequence[RowPlan], arch: Arch) -> Callable[..., None]:
    """The compiled kernel, from this process, else from the disk cache, else from the compiler."""
    key = cache_key(plans, arch)
    with _lock:
        if key not in _loaded:
            with _memory_file() as path:
                path.write_bytes(cache.fetch(key, lambda: _object_code(plans, arch)))
                _loaded[key] = cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]
        return _loaded[key]


def cache_key(plans: Sequence[RowPlan], arch: Arch) -> str:
    versions = (cutlass.__version__, cutlass.CUDA_VERSION, tvm_ffi.__version__)
    return repr((SOURCE_HASH, *plans, arch.target, versions, platform.machine()))


def compile_plans(plans: Sequence[RowPlan], arch: Arch, options: str = "") -> Any:
    """Compile for any architecture. Needs no GPU, and caches nothing."""
    program = RowProgram(plans, arch)
    options = f"--enable-tvm-ffi --gpu-arch {arch.target} {options}"
    return cute.compile(program.launch, *program.placeholders(), options=options)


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
