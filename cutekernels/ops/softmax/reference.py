"""The softmaxes in PyTorch: the `torch` backend, and the specification of the kernels."""

from torch import Tensor

from cutekernels.core.tensors import working_dtype
from cutekernels.engines.reference import Formula, widen
from cutekernels.ops.softmax.operands import SoftmaxOptions


@Formula
def forward(options: SoftmaxOptions, x: Tensor, y: Tensor) -> None:
    values = widen(x, working_dtype(x))
    y.copy_(values.log_softmax(options.dim) if options.log else values.softmax(options.dim))


@Formula
def backward(options: SoftmaxOptions, x: Tensor, dy: Tensor, dx: Tensor) -> None:
    dtype, dim = working_dtype(x), options.dim
    p, upstream = widen(x, dtype).softmax(dim), widen(dy, dtype)
    if options.log:
        dx.copy_(upstream - p * upstream.sum(dim, keepdim=True))
    else:
        centred = upstream - (p * upstream).sum(dim, keepdim=True)
        # That cancels in a confident row. The second mean is what the rounding of the first left over.
        dx.copy_(p * (centred - (p * centred).sum(dim, keepdim=True)))
