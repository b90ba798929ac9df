"""The causal convolution in PyTorch: the `torch` backend, and the specification of the kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cutekernels.core.tensors import working_dtype
from cutekernels.engines.reference import Formula, sum_rows, widen
from cutekernels.ops.convolution.operands import Backward, ConvOptions, Forward
from cutekernels.ops.glu.operands import GluOptions
from cutekernels.ops.glu.reference import Gated


class _Convolution:
    def __init__(self, options: ConvOptions, t: Forward[Tensor] | Backward[Tensor], like: Tensor) -> None:
        self.dtype, self._t = working_dtype(like, t.weight, t.bias), t
        weight = t.weight.to(self.dtype).view(like.shape[2], options.width)
        self._taps = weight.unbind(1)[::-1]  # By how many tokens each looks back.
        self._tokens = torch.arange(like.shape[1], device=like.device)
        bounds = self._tokens[:0] if t.cu_seqlens is None else t.cu_seqlens.contiguous()
        self._samples = torch.searchsorted(bounds, self._tokens, right=True)

    def shifted(self, values: Tensor, direction: int) -> Iterator[Tensor]:
        """For each tap, the values of an earlier (-1) or a later (1) token, or zeros outside the sample."""
        for distance in range(len(self._taps)):
            wanted = self._tokens + direction * distance
            found = wanted.clamp(0, len(wanted) - 1)
            is_inside = (found == wanted) & (self._samples[found] == self._samples)
            yield values[:, found].where(is_inside[:, None], 0.0)

    def mixed(self, values: Tensor, direction: int) -> Tensor:
        total = torch.zeros_like(values)
        for tap, each in zip(self._taps, self.shifted(values, direction), strict=True):
            total += tap * each
        return total

    def before_activation(self) -> Tensor:
        total = self.mixed(widen(self._t.x, self.dtype), -1)
        return total if self._t.bias is None else total + self._t.bias


@Formula
def forward(options: ConvOptions, t: Forward[Tensor]) -> None:
    z = _Convolution(options, t, t.x).before_activation()
    t.y.copy_(z * z.sigmoid() if options.silu else z)


@Formula
def backward(options: ConvOptions, t: Backward[Tensor]) -> None:
    convolution = _Convolution(options, t, t.dy)
    dz = widen(t.dy, convolution.dtype)
    if options.silu:
        z = convolution.before_activation()
        dz = dz * Gated(GluOptions(), z, z).gate_slope
    if t.dx is not None:
        t.dx.copy_(convolution.mixed(dz, 1))
    if t.dweight is not None:
        sums = [sum_rows(dz * earlier) for earlier in convolution.shifted(widen(t.x, dz.dtype), -1)]
        t.dweight.copy_(torch.stack(sums[::-1], 1).flatten())
    if t.dbias is not None:
        t.dbias.copy_(sum_rows(dz))
