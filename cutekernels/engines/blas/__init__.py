"""Bare matmuls. They run on cuBLAS and are recorded apart, so that no kernel gets their credit."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutekernels.core.casts import cast
from cutekernels.core.operands import ABSENT, Matrix, Operands, Parameter, T, Update
from cutekernels.core.passes import Pass
from cutekernels.core.tensors import working_dtype
from cutekernels.dispatch.arch import Arch, arch_of
from cutekernels.dispatch.choice import CUBLAS, TORCH
from cutekernels.dispatch.records import Matmul
from cutekernels.dispatch.signature import Signature
from cutekernels.replay.recording import Recording
from cutekernels.replay.specs import misalignment_of

# cuBLAS takes six to eight times as long unless each contiguous dimension and stride is a multiple of this.
ALIGNMENT = 8


class Multiply(Operands[T]):
    implementations, shown = dict.fromkeys((CUBLAS, TORCH), f"{__name__}:MATMUL"), ("a", "b")

    a: Matrix[T]
    b: Matrix[T]
    bias: Parameter[T] = ABSENT
    out: Update[T]


def multiply(
    run: Pass,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    *,
    bias: Tensor | None = None,
    adds: bool = False,
    scale: float = 1.0,
) -> None:
    """Write `scale * a @ b + bias` to `out`, or add the scaled matmul to it.

    That is fast if `out` has the operands' dtype, or is fp32.
    """
    run.launch(Multiply(a=a, b=b, bias=bias, out=out), (adds, scale, run.why))


def is_operand(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether it has `dtype`, and is laid out so that cuBLAS always adds in the same order."""
    return tensor.dtype == dtype and tensor.is_contiguous() and not misalignment_of(tensor) % 16


def operand(run: Pass, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor, or a copy that `is_operand`, in a pass that is being recorded."""
    return tensor if is_operand(tensor, dtype) else run.cast(tensor, dtype)


def as_operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The same for a real tensor."""
    return tensor if is_operand(tensor, dtype) else cast(tensor, dtype)


class _Implementation:
    def plan(self, signature: Signature, arch: Arch | None) -> Matmul:
        adds, _, why = signature.options
        return Matmul(accumulates=adds, why=why)

    def launch(self, plan: Matmul, signature: Signature, steps: Recording) -> None:
        (adds, scale, _), t = signature.options, signature.operands
        steps.add(multiplier(signature, adds, scale), t.a, t.b, t.bias, t.out)


MATMUL = _Implementation()


def multiplier(signature: Signature, adds: bool = False, scale: float = 1.0) -> Callable[..., None]:
    """A function of `a`, `b`, a bias and `out`, for any matrices with the signature's dtypes."""
    operand_dtype, out = signature.operands.a.dtype, signature.operands.out.dtype
    # Most CPUs are far slower in 16 bits.
    widens = out == torch.float32 and _has_fp32_output(signature, operand_dtype)
    is_possible = out == operand_dtype or widens
    is_direct = is_possible and signature.device.type == "cuda"
    return functools.partial(_direct if is_direct else multiply_widened, adds, scale)


def _has_fp32_output(signature: Signature, operand_dtype: torch.dtype) -> bool:
    """Whether PyTorch takes `out_dtype`: only on NVIDIA's GPUs, and for bf16 not on a T4 or V100."""
    arch = arch_of(signature.device)
    oldest = {torch.float16: Arch(0, 0), torch.bfloat16: Arch(8, 0)}.get(operand_dtype)
    return arch is not None and oldest is not None and arch >= oldest


# Autocast leaves alone what is written to `out=`.


def _direct(adds: bool, scale: float, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    wider: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    if bias is None and scale == 1 and not adds:
        torch.mm(a, b, **wider, out=out)
    elif bias is None:
        torch.addmm(out, a, b, **wider, beta=int(adds), alpha=scale, out=out)
    elif out.is_contiguous():
        torch.addmm(bias, a, b, **wider, alpha=scale, out=out)
    else:  # In place, the bias would cost a second rounding.
        out.copy_(torch.addmm(bias, a, b, alpha=scale))


def multiply_widened(
    adds: bool, scale: float, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    wide, addend = working_dtype(a, out), out if adds else bias
    result = torch.mm(a.to(wide), b.to(wide), out=out.new_empty(out.shape, dtype=wide))
    if scale != 1:
        result *= scale
    out.copy_(result if addend is None else result.add_(addend))
