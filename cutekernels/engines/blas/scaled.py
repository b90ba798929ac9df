"""Products of 8-bit factors, which are PyTorch's scaled ones."""

import functools
from typing import Any

import torch
from torch import Tensor

from cutekernels._compat import scaled_mm
from cutekernels.core.composite import Pass
from cutekernels.core.precision import FP8, MXFP8, Factor
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import TORCH, Request
from cutekernels.dispatch.records import ScaledProduct
from cutekernels.dispatch.signature import Launcher, Signature
from cutekernels.dispatch.task import place, planning
from cutekernels.engines.blas import multiply_widened, product_task

_OLDEST = {FP8: Arch(8, 9), MXFP8: Arch(10, 0)}
_TRIAL_SIZES = 200, 272, 384  # Several squares of scales each way, with a padded last one.
_TRIAL_ERROR = 2**-6


class PrecisionError(ValueError):
    """The card lacks the precision's product."""


def precisions_of(arch: Arch) -> list[str | None]:
    return [None, *(precision for precision, oldest in _OLDEST.items() if arch >= oldest)]


def must_dequantise(precision: str, request: Request, device: torch.device) -> bool:
    """Whether the factors are widened again to be multiplied. Raises if the card lacks the precision."""
    _, arch, _ = place(device)
    if arch is None or request.backend == TORCH:
        return True
    if precision not in (has := precisions_of(planned := planning.arch or arch)):
        raise PrecisionError(
            f"precision={precision!r} needs {_OLDEST[precision]} or later, "
            f"and {planned} has only {' and '.join(map(repr, has))}"
        )
    return precision not in precisions_of(arch)


def multiply_scaled(
    run: Pass, a: Factor, b: Factor, out: Tensor, dequantises: bool, bias: Tensor | None = None
) -> None:
    """Write `a @ b.T + bias` to `out`. It is rounded to bf16 first, which is all that every card gives."""
    task = product_task(run.op, run.phase, run.form, __name__, "a_scales", "b_scales", "bias")
    tensors = a.values, b.values.t(), a.scales, b.scales, bias, out
    run.ready_task(task, tensors, ScaledProduct(False, precision=a.precision, dequantised=dequantises))()


class _Implementation:
    def plan(self, signature: Signature, arch: Arch | None) -> ScaledProduct:
        return signature.options

    def build(self, plan: ScaledProduct, signature: Signature) -> Launcher:
        if plan.dequantised:
            return _dequantised
        # A trial waits for the device, which a graph's capture forbids.
        if plan.precision == MXFP8 and not torch.cuda.is_current_stream_capturing():
            try_mxfp8(signature.device)
        # Hopper adds 8-bit products in fewer bits than fp32 has, unless it pauses to widen the sum.
        return functools.partial(_scaled, plan.precision == FP8 and signature.phase == "forward")


PRODUCT = _Implementation()


def _scaled(
    hurries: bool, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Any, out: Tensor
) -> None:
    if a_scales.dtype == torch.uint8:
        scales = a_scales.view(torch.float8_e8m0fnu), b_scales.view(torch.float8_e8m0fnu)
    else:
        scales = a_scales.unsqueeze(1), b_scales.unsqueeze(0)
    if not a.numel() or not b.numel():
        _dequantised(a, b, a_scales, b_scales, bias, out)
    elif out.dtype == torch.bfloat16:
        scaled_mm(a, b, *scales, bias, None, torch.bfloat16, hurries, out=out)
    else:
        out.copy_(scaled_mm(a, b, *scales, bias, None, torch.bfloat16, hurries))


def _dequantised(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Any, out: Tensor) -> None:
    left, right = Factor(a, a_scales).dequantised(), Factor(b.t(), b_scales).dequantised().t()
    rounded = torch.empty_like(out, dtype=torch.bfloat16)
    multiply_widened(False, 1.0, left, right, bias, rounded)
    out.copy_(rounded)


@functools.cache
def try_mxfp8(device: torch.device) -> None:
    """No card with this product has run our tests, so each compares one with the dequantised product."""
    (m, n, k), generator = _TRIAL_SIZES, torch.Generator().manual_seed(0)

    def drawn(lines: int) -> list[Tensor]:
        values, scales = Factor.empty(functools.partial(torch.empty, device="cpu"), MXFP8, lines, k)
        values.copy_(torch.empty_like(values, dtype=torch.float32).normal_(generator=generator))
        return [values.to(device), scales.random_(124, 130, generator=generator).to(device)]

    (a, a_scales), (b, b_scales) = drawn(m), drawn(n)
    found, wanted = torch.empty((2, m, n), dtype=torch.bfloat16, device=device)
    _scaled(False, a, b.t(), a_scales, b_scales, None, found)
    _dequantised(a, b.t(), a_scales, b_scales, None, wanted)
    if not (error := float((found - wanted).float().norm() / wanted.float().norm())) <= _TRIAL_ERROR:
        raise RuntimeError(
            f"precision='mxfp8' cannot be used on {device}: its product differs from that of the dequantised "
            f"factors by {error:.2g} of their norm. Use 'fp8', and please report this."
        )
