"""The matrix products of a linear layer, each recorded as a stage of its own."""

import functools
from typing import Any

import torch
from torch import Tensor

from cutekernels.dispatch.records import Product
from cutekernels.dispatch.stage import ProductStage
from cutekernels.ops._composite import Pass
from cutekernels.ops._plan import round_up
from cutekernels.ops._routes import run_stage

# cuBLAS takes six times as long unless each contiguous dimension and stride is a multiple of this.
ALIGNMENT = 8


def empty_logits(like: Tensor, tokens: int, classes: int, dtype: torch.dtype) -> Tensor:
    """Memory for `logits_in`."""
    return like.new_empty(tokens * round_up(classes, ALIGNMENT), dtype=dtype)


def logits_in(memory: Tensor, tokens: int, classes: int) -> Tensor:
    return memory.as_strided((tokens, classes), (round_up(classes, ALIGNMENT), 1))


def project(run: Pass, x: Tensor, weight: Tensor, bias: Tensor | None, logits: Tensor) -> None:
    for piece in _pieces(len(weight)):
        _product(run, False, x, weight[piece].T, None if bias is None else bias[piece], logits[:, piece])


def input_gradient(run: Pass, dlogits: Tensor, weight: Tensor, dx: Tensor, accumulates: bool) -> None:
    for index, piece in enumerate(_pieces(len(weight))):
        _product(
            run.stage("input_grad"), accumulates or index > 0, dlogits[:, piece], weight[piece], None, dx
        )


def weight_gradient(run: Pass, dlogits: Tensor, x: Tensor, dweight: Tensor, accumulates: bool) -> None:
    for piece in _pieces(len(dweight)):
        _product(run.stage("weight_grad"), accumulates, dlogits[:, piece].T, x, None, dweight[piece])


def _pieces(classes: int) -> list[slice]:
    """The last few classes of a large odd vocabulary get products of their own."""
    whole = classes - classes % ALIGNMENT if classes > 1024 else classes
    return [slice(start, stop) for start, stop in ((0, whole), (whole, classes)) if stop > start]


def _product(run: Pass, accumulates: bool, *tensors: Tensor | None) -> None:
    run_stage(_stage(run.op, run.phase), run.request, Product(accumulates), tensors)


@functools.cache
def _stage(op: str, phase: str) -> ProductStage:
    return ProductStage(op, phase, _multiply)


def _multiply(plan: Product, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`out` has the factors' dtype, or is fp32. Autocast leaves alone what is written to `out=`."""
    addend = out if plan.accumulates else bias
    if not out.is_cuda:  # Only CUDA has a wider output, and most CPUs are far slower in 16 bits.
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
