"""The matrix products of a linear layer, each recorded as a stage of its own."""

import functools
from typing import Any

import torch
from torch import Tensor

from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import Product
from cutekernels.dispatch.stage import ProductStage
from cutekernels.ops._composite import Pass
from cutekernels.ops._plan import round_up
from cutekernels.ops._routes import run_stage
from cutekernels.ops._tensors import Tensors

# cuBLAS takes six times as long unless each contiguous dimension and stride is a multiple of this.
ALIGNMENT = 8


def empty_logits(like: Tensor, tokens: int, classes: int, dtype: torch.dtype) -> Tensor:
    """Memory for `logits_in`."""
    return like.new_empty(tokens * round_up(classes, ALIGNMENT), dtype=dtype)


def logits_in(memory: Tensor, tokens: int, classes: int) -> Tensor:
    return memory.as_strided((tokens, classes), (round_up(classes, ALIGNMENT), 1))


def project(run: Pass, x: Tensor, weight: Tensor, bias: Tensor | None, logits: Tensor) -> None:
    for columns, rows, addend in _pieces(logits, weight, bias):
        _product(run, False, x, rows.t(), addend, columns)


def input_gradient(run: Pass, dlogits: Tensor, weight: Tensor, dx: Tensor, accumulates: bool) -> None:
    for index, (columns, rows, _) in enumerate(_pieces(dlogits, weight)):
        _product(run.stage("input_grad"), accumulates or index > 0, columns, rows, None, dx)


def weight_gradient(run: Pass, dlogits: Tensor, x: Tensor, dweight: Tensor, accumulates: bool) -> None:
    for columns, rows, _ in _pieces(dlogits, dweight):
        _product(run.stage("weight_grad"), accumulates, columns.t(), x, None, rows)


def _pieces(logits: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Tensors]:
    """The last few classes of a large odd vocabulary get products of their own."""
    classes = weight.shape[0]
    whole = classes - classes % ALIGNMENT
    if classes <= 1024 or whole == classes:
        return [(logits, weight, bias)]
    pieces = slice(whole), slice(whole, None)
    return [(logits[:, piece], weight[piece], None if bias is None else bias[piece]) for piece in pieces]


def _product(run: Pass, accumulates: bool, *tensors: Tensor | None) -> None:
    run_stage(_stage(run.op, run.phase), run.request, Product(accumulates), tensors)


@functools.cache
def _stage(op: str, phase: str) -> ProductStage:
    return ProductStage(op, phase, _multiply)


def _multiply(
    plan: Product, arch: Arch | None, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    """`out` has the factors' dtype, or is fp32. Autocast leaves alone what is written to `out=`."""
    addend = out if plan.accumulates else bias
    # Most CPUs are far slower in 16 bits.
    if not out.is_cuda or (out.dtype != a.dtype and not has_fp32_output(arch, a.dtype)):
        wide = torch.promote_types(out.dtype, torch.float32)
        result = torch.mm(a.to(wide), b.to(wide), out=out.new_empty(out.shape, dtype=wide))
        out.copy_(result if addend is None else result.add_(addend))
        return
    wider: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    if addend is None:
        torch.mm(a, b, **wider, out=out)
    elif bias is not None and not out.is_contiguous():  # In place, the bias would cost a second rounding.
        out.copy_(torch.addmm(bias, a, b))
    else:
        torch.addmm(addend, a, b, **wider, out=out)


def has_fp32_output(arch: Arch | None, factors: torch.dtype) -> bool:
    """Whether PyTorch takes `out_dtype`: only on NVIDIA's GPUs, and for bf16 not on a T4 or V100."""
    return arch is not None and (factors != torch.bfloat16 or arch >= Arch(8, 0))
