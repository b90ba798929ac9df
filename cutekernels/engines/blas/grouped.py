"""Grouped matmuls, in which each run of rows is a matmul of its own."""

import functools
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels.core.operands import Lookup, Matrix, Operands, T, Write
from cutekernels.core.passes import Pass
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CUBLAS, TORCH
from cutekernels.dispatch.context import is_capturing
from cutekernels.dispatch.records import GroupedMatmul
from cutekernels.dispatch.signature import Signature
from cutekernels.engines.blas import multiplier
from cutekernels.replay.recording import Recording

MAX_GROUPS = 1023


class MultiplyGroups(Operands[T]):
    implementations, shown = dict.fromkeys((CUBLAS, TORCH), f"{__name__}:MATMUL"), ("a", "b")

    a: Matrix[T]
    b: Matrix[T]
    ends: Lookup[T]
    out: Write[T]


def multiply_groups(run: Pass, a: Tensor, b: Tensor, ends: Tensor, out: Tensor) -> None:
    """`ends` holds the int32 end of each group. Every size but that of the groups is a multiple of ALIGNMENT.

    With a matrix in `b` for each group, the groups are rows of `a` and of `out`. Rows of `out` past the last
    group then hold anything. With a matrix in `out` for each group, they divide the sum, and the result of an
    empty one is anything too. `out` must be new and no view: it may be given other memory.
    """
    run.launch(MultiplyGroups(a=a, b=b, ends=ends, out=out), run.why)


def is_transposed(matrices: Tensor) -> bool:
    """Whether their columns are contiguous. A grouped matmul takes that as it does contiguous rows."""
    return matrices.stride(-2) == 1


def _why_it_syncs(arch: Arch | None, dtype: torch.dtype, groups: int) -> str:
    """Empty where PyTorch has a kernel. Elsewhere it would loop on the host too, without saying so."""
    if arch is None or arch.major not in (9, 10) or dtype != torch.bfloat16:
        return "PyTorch has a kernel only for bf16 on sm_90 and sm_10x"
    return f"PyTorch's kernel takes at most {MAX_GROUPS} groups" if groups > MAX_GROUPS else ""


class _Implementation:
    def plan(self, signature: Signature, arch: Arch | None) -> GroupedMatmul:
        syncs = _why_it_syncs(arch, signature.operands.a.dtype, *signature.operands.ends.shape)
        return GroupedMatmul(accumulates=False, why=signature.options, syncs=syncs)

    def launch(self, plan: GroupedMatmul, signature: Signature, steps: Recording) -> None:
        problem = (
            f"{signature.op} cannot be captured in a CUDA graph: it syncs with the host, as {plan.syncs}"
        )
        loop = functools.partial(_in_a_loop, multiplier(signature), problem)
        steps.add(loop if plan.syncs else _in_one_kernel, **signature.tensors)


MATMUL = _Implementation()


def _in_one_kernel(a: Tensor, b: Tensor, ends: Tensor, out: Tensor) -> None:
    """It has no `out=`, so `out` takes over the result's memory. A copy would move all the gradients."""
    if out.dtype != a.dtype:
        out.copy_(F.grouped_mm(a, b, offs=ends))
        return
    turns = is_transposed(out)
    out.data = out.new_empty(0)  # The result can then take the memory that this frees.
    out.data = F.grouped_mm(b.mT, a.mT, offs=ends).mT if turns else F.grouped_mm(a, b, offs=ends)


def _in_a_loop(
    multiply: Callable[..., None], problem: str, a: Tensor, b: Tensor, ends: Tensor, out: Tensor
) -> None:
    if is_capturing(a.device):
        raise RuntimeError(problem)
    bounds = [0] if a.is_meta else [0, *ends.tolist()]
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        if start < end and b.ndim == 3:
            multiply(a[start:end], b[group], None, out[start:end])
        elif start < end:
            multiply(a[:, start:end], b[start:end], None, out[group])
