"""From the plans of one launch to a callable kernel, by way of the disk cache."""

import contextlib
import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cutlass
import cutlass.cute as cute
import tvm_ffi
from cutlass._mlir import ir

from cutekernels import _source
from cutekernels.dispatch.arch import Arch
from cutekernels.ops._cute import cache
from cutekernels.ops._cute.plan import RowPlan
from cutekernels.ops._cute.program import RowProgram

_SYMBOL = "launch"
_FAIL_ON_SPILLS = "--ptxas-options '--warn-on-spills --warning-as-error'"
_CLOSE_ON_EXEC = 1
_ANY_CPU = "x86-64" if platform.machine() == "x86_64" else "generic"

_loaded: dict[str, Callable[..., None]] = {}
_lock = threading.Lock()  # The compiler keeps global state.

# Hold this during a kernel's first launch, which loads it onto the GPU. In CuTe DSL 4.7.1, a thread that
# finds another doing that returns with the loader's spin lock held, and every later first launch hangs.
first_launch = threading.Lock()


def load(plans: Sequence[RowPlan], arch: Arch) -> Callable[..., None]:
    """The compiled kernel, from this process, else from the disk cache, else from the compiler."""
    key = cache_key(plans, arch)
    with _lock:
        if key not in _loaded:
            _loaded[key] = link(fetch(plans, arch))
        return _loaded[key]


def link(code: bytes) -> Callable[..., None]:
    with _memory_file() as path:
        path.write_bytes(code)
        return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]


def fetch(plans: Sequence[RowPlan], arch: Arch) -> bytes:
    """The object code, which is in the disk cache afterwards. Needs no GPU."""
    return cache.fetch(cache_key(plans, arch), lambda: object_code(plans, arch))


def cache_key(plans: Sequence[RowPlan], arch: Arch) -> str:
    versions = (cutlass.__version__, cutlass.CUDA_VERSION, tvm_ffi.__version__)
    return repr((_source.SOURCE_HASH, *plans, arch.target, versions, platform.machine()))


def compile_plans(plans: Sequence[RowPlan], arch: Arch, options: str = "") -> Any:
    """Compile for any architecture. Needs no GPU, and caches nothing.

    A cap on registers gives way before it makes the kernel spill. That changes no result.
    """

    def attempt(min_blocks: int, checks: str = "") -> Any:
        program = RowProgram(plans, arch, min_blocks)
        flags = f"--enable-tvm-ffi --gpu-arch {arch.target} {options} {checks}"
        return cute.compile(program.launch, *program.placeholders(), options=flags)

    min_blocks = min(plans[0].min_blocks, arch.max_blocks(plans[0].tile.threads))
    if plans[0].tile.resident:  # Its grid counts on that many blocks.
        return attempt(min_blocks)
    for blocks in (blocks for blocks in (min_blocks, 3 * min_blocks // 4) if blocks > 1):
        try:
            return attempt(blocks, _FAIL_ON_SPILLS)
        except Exception as error:  # The compiler has no public class for this.
            if "spilled" not in str(error):
                raise
    return attempt(1)


def object_code(plans: Sequence[RowPlan], arch: Arch) -> bytes:
    """The kernel, with host code that runs on any CPU of this kind: a cache may be shared or moved."""
    compiled = compile_plans(plans, arch)
    with compiled.ir_module.context:  # Only CuTe DSL 4.9 has an argument for this.
        for function in (
            each for each in compiled.ir_module.body.operations if each.operation.name == "llvm.func"
        ):
            function.attributes["target_cpu"] = ir.StringAttr.get(_ANY_CPU)
            function.attributes["target_features"] = ir.Attribute.parse("#llvm.target_features<[]>")
    with _memory_file() as path:
        compiled.export_to_c(str(path), function_name=_SYMBOL)
        return path.read_bytes()


@contextlib.contextmanager
def _memory_file() -> Iterator[Path]:
    """The compiler wants paths. This one works on a full or read-only disk."""
    # From the C library, because conda's and uv's builds of Python have no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"cutekernels", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
