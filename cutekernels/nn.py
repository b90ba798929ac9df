"""The ops as modules. The norms have the constructors and state dicts of their namesakes in `torch.nn`."""

from typing import Any

import torch
from torch import Tensor

from cutekernels.core.checks import check_casting_mode, check_number, check_tensor
from cutekernels.ops.cross_entropy import cross_entropy
from cutekernels.ops.divergence import jsd, kl_div
from cutekernels.ops.group_norm import group_norm
from cutekernels.ops.linear.arguments import Adapters
from cutekernels.ops.linear_loss import fused_linear_cross_entropy, fused_linear_jsd
from cutekernels.ops.norm import layer_norm, rms_norm

__all__ = [
    "CrossEntropyLoss",
    "FusedLinearCrossEntropyLoss",
    "FusedLinearJSDLoss",
    "GroupNorm",
    "JSDLoss",
    "KLDivLoss",
    "LayerNorm",
    "RMSNorm",
]


class RMSNorm(torch.nn.RMSNorm):
    """`offset` and `casting_mode` are those of `cutekernels.rms_norm`. The scale starts at 1 either way."""

    offset, casting_mode = 0.0, "fp32"  # For a pickle that has neither.

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        offset: float = 0.0,
        casting_mode: str = "fp32",
    ) -> None:
        check_casting_mode(casting_mode)
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self.offset, self.casting_mode = check_number("offset", offset), casting_mode
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.offset)

    def forward(self, x: Tensor) -> Tensor:
        return run_rms_norm(self, x, self.offset, self.casting_mode)


def run_rms_norm(
    module: torch.nn.RMSNorm, x: Tensor, offset: float = 0.0, casting_mode: str = "fp32"
) -> Tensor:
    """The forward pass of any `torch.nn.RMSNorm`."""
    rows, weight = _as_rows("x", module.normalized_shape, x, module.weight)
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if module.eps is None else module.eps
    return _shaped_like(x, rms_norm(rows, weight, eps, offset=offset, casting_mode=casting_mode))


class LayerNorm(torch.nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        rows, weight, bias = _as_rows("input", self.normalized_shape, input, self.weight, self.bias)
        return _shaped_like(input, layer_norm(rows, weight, bias, self.eps))


class GroupNorm(torch.nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


def _as_rows(name: str, shape: tuple[int, ...], x: Tensor, *parameters: Tensor | None) -> tuple[Any, ...]:
    """With the normalised dimensions merged into one."""
    check_tensor(name, x)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"{name} must end in the dimensions {shape}; got shape {tuple(x.shape)}")
    if len(shape) == 1:
        return x, *parameters
    return x.flatten(-len(shape)), *(None if each is None else each.flatten() for each in parameters)


def _shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    return rows if rows.ndim == x.ndim else rows.view(x.shape)


class _Loss(torch.nn.Module):
    """Keeps its function's keywords as attributes, which may be changed between calls."""

    def __init__(self, **keywords: object) -> None:
        super().__init__()
        self._keywords = tuple(keywords)
        for name, value in keywords.items():
            setattr(self, name, value)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._keywords}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())


class CrossEntropyLoss(_Loss):
    """`cutekernels.cross_entropy`. Unlike in `torch.nn`, the classes are the last dimension."""

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        lse_square_scale: float = 0.0,
        softcap: float | None = None,
        validate: bool = False,
        return_metrics: bool = False,
    ) -> None:
        super().__init__(
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            lse_square_scale=lse_square_scale,
            softcap=softcap,
            validate=validate,
            return_metrics=return_metrics,
        )
        self.register_buffer("weight", weight)

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return cross_entropy(input, target, self.weight, **self._settings())


class KLDivLoss(_Loss):
    """`cutekernels.kl_div`. Unlike in `torch.nn`, the default reduction is "batchmean"."""

    def __init__(self, *, reduction: str = "batchmean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction, log_target=log_target)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return kl_div(input, target, **self._settings())


class JSDLoss(_Loss):
    """`cutekernels.jsd`."""

    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__(beta=beta, ignore_index=ignore_index)

    def forward(self, input: Tensor, target: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return jsd(input, target, shift_labels, **self._settings())


class FusedLinearCrossEntropyLoss(_Loss):
    """`cutekernels.fused_linear_cross_entropy`. The head's parameters are arguments of each call."""

    ce_weight: Tensor | None

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        lse_square_scale: float = 0.0,
        softcap: float | None = None,
        validate: bool = False,
        return_metrics: bool = False,
        skip_ignored: bool = False,
        chunk_size: int | None = None,
        logit_scale: float = 1.0,
    ) -> None:
        super().__init__(
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            lse_square_scale=lse_square_scale,
            softcap=softcap,
            validate=validate,
            return_metrics=return_metrics,
            skip_ignored=skip_ignored,
            chunk_size=chunk_size,
            logit_scale=logit_scale,
        )
        self.register_buffer("ce_weight", ce_weight)

    def forward(
        self,
        input: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        *,
        adapter: Adapters = None,
    ) -> Any:
        settings: dict[str, Any] = self._settings() | {"adapter": adapter}
        return fused_linear_cross_entropy(input, weight, target, bias, ce_weight=self.ce_weight, **settings)


class FusedLinearJSDLoss(_Loss):
    """`cutekernels.fused_linear_jsd`."""

    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        *,
        chunk_size: int | None = None,
        logit_scale: float = 1.0,
        teacher_logit_scale: float | None = None,
        return_entropy: bool = False,
    ) -> None:
        super().__init__(
            jsd_beta=jsd_beta,
            ignore_index=ignore_index,
            temperature=temperature,
            chunk_size=chunk_size,
            logit_scale=logit_scale,
            teacher_logit_scale=teacher_logit_scale,
            return_entropy=return_entropy,
        )

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None = None,
        *,
        adapter: Adapters = None,
    ) -> Any:
        layers = student_input, student_weight, teacher_input, teacher_weight
        return fused_linear_jsd(*layers, shift_labels, adapter=adapter, **self._settings())
