"""The refusals that hold for every op: device, dtype, architecture and a missing compiler."""

import functools
import os
import re
import subprocess

import torch

from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CUBLAS, CUTEDSL, TORCH, TRITON
from cutekernels.dispatch.compilers import import_problem
from cutekernels.dispatch.records import Reason
from cutekernels.dispatch.signature import Refusal, Signature

OLDEST = {CUTEDSL: Arch(9, 0), TRITON: Arch(8, 0)}


def refusal(backend: str, signature: Signature, arch: Arch | None) -> Refusal | None:
    """Why `backend` can run nothing with these dtypes on this device, if that is so."""
    if backend in (TORCH, CUBLAS):
        return None
    if arch is None and not (backend == TRITON and signature.device.type == "cpu" and _interpreting()):
        return Refusal(Reason.DEVICE, f"the tensors are on {signature.device}, not on an NVIDIA GPU")
    for name, spec in signature.tensors.items():
        if spec.dtype == torch.float64:
            return Refusal(Reason.DTYPE, f"{name} is float64; the kernels take float32, float16 and bfloat16")
    return None if arch is None else arch_refusal(backend, arch)


def arch_refusal(backend: str, arch: Arch) -> Refusal | None:
    """Why `backend` can run nothing on this architecture, if that is so."""
    if arch < OLDEST[backend]:
        return Refusal(Reason.ARCHITECTURE, f"{arch} is older than {OLDEST[backend]}, the oldest it supports")
    if problem := import_problem(backend):
        return Refusal(Reason.NOT_INSTALLED, problem)
    known = _known_targets(backend, arch)
    if str(arch) not in known:
        newest = max(map(Arch.parse, known))
        return Refusal(Reason.ARCHITECTURE, f"the installed compiler lacks {arch}; its newest is {newest}")
    return None


@functools.cache
def _known_targets(backend: str, arch: Arch) -> frozenset[str]:
    if backend == CUTEDSL:
        import cutlass

        return frozenset(cutlass.Arch.__members__)
    from triton.backends.nvidia.compiler import get_ptxas

    ptxas = get_ptxas(10 * arch.major + arch.minor).path
    return frozenset(re.findall(r"\bsm_\d+\b", subprocess.check_output([ptxas, "--help"], text=True)))


def _interpreting() -> bool:
    # Asking the environment first spares every other CPU user the import.
    if "TRITON_INTERPRET" not in os.environ or import_problem(TRITON):
        return False
    import triton

    return bool(triton.knobs.runtime.interpret)
