"""Loads FlashAttention-4, which compiles and caches its own kernels."""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cutekernels import _compat
from cutekernels._versions import installed_version
from cutekernels.dispatch import compilers
from cutekernels.dispatch.arch import Arch, arch_of
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.engines.cute import cache

NAME, REQUIREMENT = "FlashAttention-4", "flash-attn-4==4.0.0b43"
_IS_ON, _FOLDER = "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"
_NEWEST_KEYWORDS = {"learnable_sink", "config"}  # Other releases lack them, as does flash-attn 2's own copy.


class Target(NamedTuple):
    """The card that its kernels are compiled for."""

    arch: Arch
    sms: int = 148  # A B200's. Only on sm_10x and sm_11x does their number shape a kernel.

    @classmethod
    def of_this_gpu(cls) -> "Target | None":
        if not torch.cuda.is_available() or not (arch := arch_of(device := torch.device("cuda"))):
            return None
        return cls(arch, torch.cuda.get_device_properties(device).multi_processor_count)

    def __str__(self) -> str:
        return f"{self.arch}x{self.sms}" if self.arch.major in (10, 11) else str(self.arch)


_pretended: Target | None = None


def pretend(target: Target) -> None:
    """Make this process one that only compiles, and for this target alone. It can use no GPU afterwards."""
    global _pretended
    if target == _pretended:
        return
    if "flash_attn.cute" in sys.modules or _pretended or torch.cuda.is_initialized():
        raise RuntimeError(f"{NAME} compiles for {target.arch} only in a new process that uses no GPU")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A fake tensor would make a context on a GPU that it saw.
    os.environ.update(FLASH_ATTENTION_ARCH=str(target.arch), FLASH_ATTENTION_NUM_SMS=str(target.sms))
    if problem := compilers.import_problem(CUTEDSL):
        raise RuntimeError(problem)
    from cutlass.utils import HardwareInfo

    _compat.cute_dsl().envar.arch = target.arch.target
    # Its persistent kernels would ask the driver for the size of their grid.
    HardwareInfo.__init__ = lambda self: None
    HardwareInfo.get_device_multiprocessor_count = lambda self: target.sms
    torch.cuda.current_device = lambda: 0  # DLPack compares it with a tensor's device.
    with _compat.FakeTensorMode(), warnings.catch_warnings(action="ignore"):
        torch.empty(1).data_ptr()  # PyTorch warns of this once, and from TVM FFI no filter would hide that.
    _pretended = target


@functools.cache
def import_problem() -> str | None:
    """Import it, and say what went wrong if that fails."""
    if problem := compilers.import_problem(CUTEDSL):  # First, since its own warning filters would hide ours.
        return problem
    # It may compile during any call. These filters match only what CuTe DSL says of its code.
    warnings.filterwarnings("ignore", r"Argument aux_data .* for function '\w*flash_attncute", UserWarning)
    warnings.filterwarnings("ignore", ".*deprecated", module=r"(flash_attn\.cute|quack)\.")
    try:
        with _cache_variables():
            kernels = _compat.flash_forward, _compat.flash_backward
    except Exception as error:  # A broken install can raise anything.
        problem = f"importing {NAME} failed: {type(error).__name__}: {error}"
    else:
        if all(inspect.signature(each).parameters.keys() >= _NEWEST_KEYWORDS for each in kernels):
            return None
        problem = f"flash_attn.cute is not that of {REQUIREMENT}"
    older = installed_version("flash-attn")
    return f"{problem}; flash-attn {older} is installed too, and shares its folder" if older else problem


def fix() -> str:
    """For an `import_problem`. Removing flash-attn 2 takes some of FlashAttention-4's files with it."""
    if installed_version("flash-attn"):
        return f"pip uninstall flash-attn flash-attn-4, and then pip install {REQUIREMENT}"
    return f"pip uninstall flash-attn-4, and then pip install {REQUIREMENT}"


def cache_folder(target: Target | None = None) -> Path | None:
    """Its cache keys hold neither the GPU of every kernel nor the CPU of their host code, so this does."""
    if not (target := target or _pretended or Target.of_this_gpu()):
        return None
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    cpu = hashlib.sha256(features.encode()).hexdigest()[:8]
    return cache.directory() / "flash-attn-4" / f"{target}-{cpu}"


@contextlib.contextmanager
def _cache_variables() -> Iterator[None]:
    """It reads them as it is imported. Those that the user has set stay."""
    folder = cache_folder()
    wanted = {_IS_ON: "1", _FOLDER: str(folder)} if folder and not cache.write_problem(folder) else {}
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@functools.cache
def softcap_functions(softcap: float) -> tuple[Any, Any]:
    """The cap and its derivative. Given only the number, it would build and hash them in each call."""
    from flash_attn.cute import utils

    return utils.create_softcap_scoremod(softcap), utils.create_softcap_scoremod_bwd(softcap)


def launcher(function: Callable[..., None], device: torch.device) -> Callable[..., None]:
    """`function` on this device. Only this needs a CUDA build of PyTorch."""
    from cutekernels._compat import current_device
    from cutekernels.engines.cute import jit

    index, has_run = device.index, False

    def launch(**operands: torch.Tensor) -> None:
        nonlocal has_run
        if has_run and current_device() == index:
            return function(**operands)
        with torch.cuda.device(index), contextlib.nullcontext() if has_run else jit.first_launch:
            function(**operands)
        has_run = True

    return launch
