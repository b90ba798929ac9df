"""The two gates of a Gated DeltaNet layer, from their projections. A row holds one token's heads."""

from typing import NamedTuple

from torch import Tensor

from cutekernels.core.checks import check_beside, check_rows
from cutekernels.core.definition import Context, Cut
from cutekernels.core.op import Op
from cutekernels.core.passes import Pass
from cutekernels.core.tensors import Tensors, empty_like, working_dtype
from cutekernels.ops.delta_gates.operands import Backward, Forward


def delta_gates(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """`(log_decay, beta)`: `-exp(a_log) * softplus(a + dt_bias)` and `sigmoid(b)`.

    `a` and `b` have shape `[..., heads]`, and the parameters `[heads]`. `log_decay` is fp32, or float64 if
    `a` is; `beta` has `b`'s dtype.
    """
    log_decay, beta = _DELTA_GATES(_Inputs(a, b, a_log, dt_bias), ())
    return log_decay, beta


class _Inputs(NamedTuple):
    a: Tensor
    b: Tensor
    a_log: Tensor
    dt_bias: Tensor


class _Outputs(NamedTuple):
    log_decay: Tensor
    beta: Tensor


class _Options(NamedTuple):
    pass


class _DeltaGates(Op[_Inputs, _Outputs, _Options]):
    def check(self, inputs: _Inputs) -> _Options:
        a, b, a_log, dt_bias = inputs
        check_rows("a", a)
        check_beside("b", b, a, a.shape)
        check_beside("a_log", a_log, a, a.shape[-1:])
        check_beside("dt_bias", dt_bias, a, a.shape[-1:])
        return _Options()

    def allocate(self, inputs: _Inputs, options: _Options) -> _Outputs:
        return _Outputs(empty_like(inputs.a, working_dtype(inputs.a)), empty_like(inputs.b))

    def forward(self, run: Pass, options: _Options, inputs: _Inputs, outputs: _Outputs) -> None:
        run.launch(Forward(**inputs._asdict(), **outputs._asdict()), options)

    def allocate_gradients(self, ctx: Context[_Inputs, _Outputs]) -> Tensors:
        """The inputs of an unused result get none."""
        dlog_decay, dbeta = ctx.upstream
        pairs = zip(ctx.inputs, (dlog_decay, dbeta, dlog_decay, dlog_decay), strict=True)
        return tuple(None if upstream is None else empty_like(each) for each, upstream in pairs)

    def backward(self, run: Pass, options: _Options, ctx: Context[_Inputs, _Outputs], grad: _Inputs) -> None:
        gradients = {f"d{name}": each for name, each in (ctx.upstream._asdict() | grad._asdict()).items()}
        if (kernel := Backward(**ctx.inputs._asdict(), **gradients)).has_outputs():
            run.launch(kernel, options)

    def cuts(self, inputs: _Inputs, options: _Options) -> list[Cut]:
        return [Cut((dim, dim, None, None), dim) for dim in range(inputs.a.ndim - 1)]


_DELTA_GATES = _DeltaGates("delta_gates")
