"""The delta rule's gates in PyTorch: the `torch` backend, and the specification of the kernels."""

import torch
from torch import Tensor

from cutekernels.core.tensors import working_dtype
from cutekernels.engines.reference import Formula, sum_rows, widen, write_rows
from cutekernels.ops.delta_gates.operands import Backward, Forward


def _rate_and_argument(t: Forward[Tensor] | Backward[Tensor]) -> tuple[Tensor, Tensor]:
    """The logarithm of the decay is `rate * softplus(argument)`."""
    dtype = working_dtype(t.a, t.a_log, t.dt_bias)
    return -t.a_log.to(dtype).exp(), widen(t.a, dtype) + t.dt_bias


def _softplus(x: Tensor) -> Tensor:
    return x.clamp(min=0.0) + torch.exp(-x.abs()).log1p()


@Formula
def forward(options: object, t: Forward[Tensor]) -> None:
    rate, argument = _rate_and_argument(t)
    t.log_decay.copy_(rate * _softplus(argument))
    t.beta.copy_(widen(t.b, working_dtype(t.b)).sigmoid())


@Formula
def backward(options: object, t: Backward[Tensor]) -> None:
    if t.db is not None:
        b = widen(t.b, working_dtype(t.b))
        t.db.copy_(t.dbeta * b.sigmoid() * (-b).sigmoid())
    if t.dlog_decay is not None:
        rate, argument = _rate_and_argument(t)
        dsoftplus = widen(t.dlog_decay, rate.dtype) * rate
        da, da_log = dsoftplus * argument.sigmoid(), dsoftplus * _softplus(argument)
        write_rows(None, (t.da, da), (t.da_log, sum_rows(da_log)), (t.ddt_bias, sum_rows(da)))
