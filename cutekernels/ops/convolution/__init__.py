"""The short causal convolution of linear attention layers."""

from typing import NamedTuple

from torch import Tensor

from cutekernels.core.checks import (
    FLOATS,
    check_boundaries,
    check_choice,
    check_parameters,
    check_sizes,
    check_tensor,
)
from cutekernels.core.definition import Context, Cut, Result
from cutekernels.core.op import Op
from cutekernels.core.passes import Pass
from cutekernels.core.tensors import as_autocast
from cutekernels.ops.convolution.operands import Backward, ConvOptions, Forward


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Convolve each channel of `input`, which is `[batch, tokens, channels]`, over its latest tokens.

    `weight` is `[channels, width]`, with the token's own factor last, and `bias` is `[channels]`.
    `activation` is None or "silu". With `cu_seqlens`, a batch of one holds samples end to end, and each
    sees zeros before its first token. Under autocast, the input and the result take its dtype.
    """
    return _CAUSAL_CONV1D(_Inputs(as_autocast(input)[0], weight, bias, cu_seqlens), (activation,))[0]


class _Inputs(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    cu_seqlens: Tensor | None


class _CausalConv1d(Op[_Inputs, Result, ConvOptions]):
    def check(self, inputs: _Inputs, activation: str | None) -> ConvOptions:
        x, weight, bias, cu_seqlens = inputs
        check_tensor("input", x)
        if x.ndim != 3:
            raise ValueError(f"input must be [batch, tokens, channels]; got shape {tuple(x.shape)}")
        check_sizes("weight", weight, x, FLOATS, channels=x.shape[2], width=None)
        if not weight.shape[1]:
            raise ValueError(f"weight must have a width of at least 1; got shape {tuple(weight.shape)}")
        check_parameters(x, x.shape[2], bias=bias)
        check_choice("activation", activation, (None, "silu"))
        if cu_seqlens is not None:
            check_boundaries(cu_seqlens, x)
        return ConvOptions(int(weight.shape[1]), silu=activation == "silu")

    def forward(self, run: Pass, options: ConvOptions, inputs: _Inputs, outputs: Result) -> None:
        run.launch(Forward(x=inputs.input, **_shared_by_tokens(run, inputs), y=outputs.y), options)

    def backward(self, run: Pass, options: ConvOptions, ctx: Context[_Inputs, Result], grad: _Inputs) -> None:
        dweight = None if grad.weight is None else _flattened(run, grad.weight)
        x = ctx.inputs.input if options.silu or dweight is not None else None
        gradients = {"dy": ctx.upstream.y, "dx": grad.input, "dweight": dweight, "dbias": grad.bias}
        run.launch(Backward(x=x, **_shared_by_tokens(run, ctx.inputs), **gradients), options)

    def cuts(self, inputs: _Inputs, options: ConvOptions) -> list[Cut]:
        by_samples = [Cut((0, None, None, None), 0)] if inputs.cu_seqlens is None else []
        return [*by_samples, Cut((2, 0, 0, None), 2)]


def _shared_by_tokens(run: Pass, inputs: _Inputs) -> dict[str, Tensor | None]:
    return {"weight": _flattened(run, inputs.weight), "bias": inputs.bias, "cu_seqlens": inputs.cu_seqlens}


def _flattened(run: Pass, weight: Tensor) -> Tensor:
    return (weight if weight.is_contiguous() else run.copy(weight, weight.dtype)).view((weight.numel(),))


_CAUSAL_CONV1D = _CausalConv1d("causal_conv1d")
