"""Matmuls of 8-bit operands, which are PyTorch's scaled ones."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cutekernels._compat import scaled_mm
from cutekernels.core.operands import ABSENT, Lookup, Matrix, Operands, Parameter, T, Write
from cutekernels.core.passes import Pass
from cutekernels.core.precision import FP8, MXFP8, Quantized
from cutekernels.dispatch.arch import Arch, arch_of
from cutekernels.dispatch.choice import CUBLAS, TORCH, Request
from cutekernels.dispatch.context import is_capturing
from cutekernels.dispatch.explain import rehearsal
from cutekernels.dispatch.records import Reason, ScaledMatmul
from cutekernels.dispatch.signature import Refusal, Signature
from cutekernels.dispatch.task import place, planning
from cutekernels.engines.blas import multiply_widened
from cutekernels.replay.programs import mark_provisional
from cutekernels.replay.recording import Recording

_ADA = Arch(8, 9)
_OLDEST = {FP8: _ADA, MXFP8: Arch(10, 0)}
_TRIAL_SIZES = 200, 272, 384  # Several squares of scales each way, with a padded last one.
_TRIAL_ERROR = 2**-6

_Matmul = Callable[..., None]  # It takes whether to hurry, and then the operands.

_faults: dict[tuple[torch.device, str], str] = {}  # What each trial found; empty for a pass.


class MultiplyScaled(Operands[T]):
    implementations, shown = {CUBLAS: f"{__name__}:MATMUL", TORCH: f"{__name__}:DEQUANTISED"}, ("a", "b")

    a: Matrix[T]
    b: Matrix[T]
    a_scales: Lookup[T]
    b_scales: Lookup[T]
    bias: Parameter[T] = ABSENT
    out: Write[T]


class PrecisionError(ValueError):
    """The card lacks the precision's matmul."""


def precisions_of(arch: Arch) -> list[str | None]:
    return [None, *(precision for precision, oldest in _OLDEST.items() if arch >= oldest)]


def must_dequantise(precision: str, request: Request, device: torch.device) -> bool:
    """Whether the operands are widened again to be multiplied. Raises if the card lacks the precision."""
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
    run: Pass, a: Quantized, b: Quantized, out: Tensor, dequantises: bool, bias: Tensor | None = None
) -> None:
    """Write `a @ b.T + bias` to `out`. It is rounded to bf16 first, which is all that every card gives."""
    scales = {"a_scales": a.scales, "b_scales": b.scales}
    kernel = MultiplyScaled(a=a.values, b=b.values.t(), **scales, bias=bias, out=out)
    run.launch(kernel, ScaledMatmul(False, precision=a.precision, dequantised=dequantises))


class _Dequantised:
    def plan(self, signature: Signature, arch: Arch | None) -> ScaledMatmul:
        return dataclasses.replace(signature.options, dequantised=True)

    def launch(self, plan: ScaledMatmul, signature: Signature, steps: Recording) -> None:
        steps.add(_dequantised, *vars(signature.operands).values())


class _Scaled:
    def plan(self, signature: Signature, arch: Arch) -> ScaledMatmul | Refusal:
        plan = signature.options
        fault = "" if plan.dequantised else _fault(signature.device, arch, plan.precision)
        return Refusal(Reason.ARCHITECTURE, f"PyTorch's {plan.precision} matmul {fault}") if fault else plan

    def launch(self, plan: ScaledMatmul, signature: Signature, steps: Recording) -> None:
        a, b, *others, out = vars(signature.operands).values()
        if plan.dequantised or not a.numel() or not b.numel():
            return DEQUANTISED.launch(plan, signature, steps)
        is_direct = out.dtype == torch.bfloat16 and out.is_contiguous()  # sm_89's kernel ignores the strides.
        rounded = out if is_direct else out.new_empty(out.shape, dtype=torch.bfloat16)
        matmul = _on_any_stream if place(signature.device)[1] == _ADA else _scaled
        # Hopper adds 8-bit matmuls in fewer bits than fp32 has, unless it pauses to widen the sum.
        steps.add(matmul, plan.precision == FP8 and signature.phase == "forward", a, b, *others, rounded)
        if not is_direct:
            steps.add(Tensor.copy_, out, rounded)


MATMUL, DEQUANTISED = _Scaled(), _Dequantised()


def _scaled(
    hurries: bool, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    if a_scales.dtype == torch.uint8:
        scales = a_scales.view(torch.float8_e8m0fnu), b_scales.view(torch.float8_e8m0fnu)
    else:
        scales = a_scales.unsqueeze(1), b_scales.unsqueeze(0)
    scaled_mm(a, b, *scales, bias, None, torch.bfloat16, hurries, out=out)


def _on_any_stream(hurries: bool, a: Tensor, *others: Any) -> None:
    """sm_89's row-wise kernel may clear its workspace on the default stream, whichever it then runs on."""
    (_scaled if _is_on_default_stream(a.device) else _scaled_afterwards)(hurries, a, *others)


def _is_on_default_stream(device: torch.device) -> bool:
    return torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


def _scaled_afterwards(
    hurries: bool, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    """With one scale for each operand, the matmul is cuBLAS's. Powers of two then scale bf16 exactly."""
    one = a_scales.new_ones(())
    scaled_mm(a, b, one, one, None, None, torch.bfloat16, hurries, out=out)
    out.mul_(a_scales.unsqueeze(1))
    if bias is None:
        out.mul_(b_scales)
    else:
        torch.addcmul(bias, out, b_scales, out=out)


def _dequantised(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    left, right = Quantized(a, a_scales).dequantised(), Quantized(b.t(), b_scales).dequantised().t()
    rounded = torch.empty_like(out, dtype=torch.bfloat16)
    multiply_widened(False, 1.0, left, right, bias, rounded)
    out.copy_(rounded)


def _fault(device: torch.device, arch: Arch, precision: str) -> str:
    """PyTorch has another kernel for each kind of card, so each device tries its own, once."""
    if rehearsal.get() and arch != arch_of(device):
        return ""
    if (device, precision) not in _faults and not rehearsal.get():
        if is_capturing(device):  # That forbids the trial's wait.
            mark_provisional()
        else:
            matmuls = (_scaled, _scaled_afterwards) if arch == _ADA else (_scaled,)
            with _fit_for_a_trial(device):
                _faults[device, precision] = _try(matmuls, device, precision)
    return _faults.get((device, precision), "")


@contextlib.contextmanager
def _fit_for_a_trial(device: torch.device) -> Iterator[None]:
    """On the default stream, and free to wait for it."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(device)))
            if mode := torch.cuda.get_sync_debug_mode():
                torch.cuda.set_sync_debug_mode(0)
                stack.callback(torch.cuda.set_sync_debug_mode, mode)
        yield


def _trial_operands(device: torch.device, precision: str) -> list[Tensor]:
    """The tensors of a matmul, but for its result."""
    (m, n, k), generator = _TRIAL_SIZES, torch.Generator().manual_seed(0)
    new = functools.partial(torch.empty, device="cpu")

    def drawn(lines: int) -> Quantized:
        values, scales = Quantized.empty(new, precision, lines, k)
        values.copy_(new(values.shape, dtype=torch.float32).normal_(generator=generator))
        exponents = new(scales.shape, dtype=torch.uint8).random_(124, 130, generator=generator)
        scales.copy_(exponents if precision == MXFP8 else 2.0 ** (exponents - 127.0))
        return Quantized(values, scales)

    a, b, bias = drawn(m), drawn(n), new(n, dtype=torch.bfloat16).normal_(0, k**0.5, generator=generator)
    return [each.to(device) for each in (a.values, b.values.t(), a.scales, b.scales, bias)]


def _try(matmuls: Sequence[_Matmul], device: torch.device, precision: str) -> str:
    """What is wrong with any of them, in the forward pass's use or in the backward pass's."""
    a, b, a_scales, b_scales, bias = _trial_operands(device, precision)
    for matmul, (hurries, addend) in itertools.product(matmuls, [(precision == FP8, bias), (False, None)]):
        found, wanted = (bias.new_full(_TRIAL_SIZES[:2], torch.nan) for _ in range(2))
        try:
            matmul(hurries, a, b, a_scales, b_scales, addend, found)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            return f"raised {error!r} in a trial"
        _dequantised(a, b, a_scales, b_scales, addend, wanted)
        if not (gap := float((found - wanted).float().norm() / wanted.float().norm())) <= _TRIAL_ERROR:
            return f"differed in a trial from that of the dequantised operands, by {gap:.2g} of its norm"
    return ""
