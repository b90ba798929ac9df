"""Show the card, the versions, the usable backends and the cache, with the fix for each problem."""

import argparse
import importlib.util
import pkgutil
import shutil
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from cutekernels import ops
from cutekernels.cli.reports import Outcome, current_card, table, versions
from cutekernels.dispatch import backends
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CHAIN, CUTEDSL, TORCH, TRITON, current
from cutekernels.dispatch.compilers import import_problem
from cutekernels.dispatch.records import dtype_name
from cutekernels.ops._checks import FLOATS
from cutekernels.ops._cute import cache, tuning
from cutekernels.ops._cute.backend import KERNELS
from cutekernels.ops._cute.legality import fault

_INSTALL = {
    CUTEDSL: "pip install --upgrade 'nvidia-cutlass-dsl[cu13]>=4.7.1,<4.10' apache-tvm-ffi cuda-python",
    TRITON: "pip install --upgrade torch, which brings the Triton that it needs",
}


class Problem(NamedTuple):
    problem: str
    fix: str


def declare(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments of its own."""


def run(args: argparse.Namespace) -> Outcome:
    card, found = current_card(), versions()
    arch = card.arch if card else None
    unusable = {backend: _why_not(backend, arch) for backend in CHAIN}
    entries, stored = cache.entry_sizes(), tuning.read(tuning.path())
    problems = [*_gpu_problems(arch, found), *_backend_problems(arch), *_tuning_problems(stored)]
    if problem := cache.write_problem():
        problems.append(Problem(problem, "set CUTEKERNELS_CACHE_DIR to a writable folder"))
    tuned = sum(owner == card for owner, _ in stored.tiles)

    lines = table("", "")
    lines.show_header = False
    lines.add_row("card", f"{card.name} ({card.arch})" if card else "PyTorch sees no NVIDIA GPU")
    for name, version in found.items():
        lines.add_row(name, version or "none")
    for backend, why in unusable.items():
        lines.add_row(f"backend {backend}", f"not usable: {why}" if why else "usable")
    lines.add_row("cache", f"{cache.directory()}: {len(entries)} kernels, {sum(entries) / 2**20:.1f} MiB")
    lines.add_row("tuning", f"{tuning.path()}: {len(stored.tiles)} plans, {tuned} of them for this card")
    facts: dict[str, Any] = {
        "backends": {backend: {"usable": not why, "detail": why} for backend, why in unusable.items()},
        "cache": {"folder": str(cache.directory()), "kernels": len(entries), "bytes": sum(entries)},
        "tuning": {"file": str(tuning.path()), "plans": len(stored.tiles), "for_this_card": tuned},
        "problems": [problem._asdict() for problem in problems],
    }
    chosen = next(backend for backend in current.request.chain if not unusable[backend])
    verdict = f"Problems: {len(problems) or 'none'}. Calls will run on {chosen}."
    advice = [f"\n{each.problem}\n  Fix: {each.fix}" for each in problems]
    return Outcome(not problems, verdict, facts, [lines, *advice, ""])


def _why_not(backend: str, arch: Arch | None) -> str | None:
    if backend == TORCH:
        return None
    if arch is None:
        return "it needs an NVIDIA GPU"
    refusal = backends.arch_refusal(backend, arch)
    return refusal and refusal.detail


def _gpu_problems(arch: Arch | None, found: dict[str, str | None]) -> Iterator[Problem]:
    driver, built = found["driver-cuda"], found["torch-cuda"]
    if arch is None and (driver or shutil.which("nvidia-smi")):
        if not built:
            fix = "install a CUDA build of PyTorch"
        elif driver and int(float(driver)) < int(float(built)):
            fix = f"upgrade the driver: it runs CUDA {driver}, and PyTorch needs {built}"
        else:
            fix = "check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it"
        yield Problem("an NVIDIA driver is installed, but PyTorch sees no GPU", fix)
    if arch is not None:
        builds = [Arch.parse(name.replace("compute", "sm")) for name in torch.cuda.get_arch_list()]
        if builds and arch.major > max(builds).major:
            yield Problem(f"this PyTorch has no kernels for {arch}", "install a build for a newer CUDA")


def _backend_problems(arch: Arch | None) -> Iterator[Problem]:
    """A card that is too old for a backend has no fix, and is no problem. Nor is another system."""
    if sys.platform != "linux":
        return
    for backend, fix in _INSTALL.items():
        if arch is None:
            if torch.version.cuda and (problem := import_problem(backend)):
                yield Problem(f"{backend}: {problem}", fix)
        elif arch >= backends.OLDEST[backend] and (refusal := backends.arch_refusal(backend, arch)):
            yield Problem(f"{backend}: {refusal.detail}", fix)


def _tuning_problems(stored: tuning.Stored) -> Iterator[Problem]:
    for problem in stored.problems:
        yield Problem(problem, "repair or remove it, and run `cutekernels tune`")
    for family in pkgutil.iter_modules(ops.__path__):
        module = f"{ops.__name__}.{family.name}.nvidia_cutedsl"
        if family.ispkg and importlib.util.find_spec(module):
            importlib.import_module(module)
    dtypes = {dtype_name(dtype): dtype for dtype in FLOATS}
    for (card, key), tile in stored.tiles.items():
        if key.kernel not in KERNELS or key.dtype not in dtypes:
            broken: str | None = "there is no such kernel"
        else:
            broken = fault(KERNELS[key.kernel], key.width, dtypes[key.dtype], card.arch, tile)
        if broken:
            yield Problem(tuning.describe_illegal(card, key, broken), "remove it, or tune that op again")
