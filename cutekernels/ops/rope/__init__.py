"""What attention does to its queries and keys first: rotary position embedding, and a norm for each head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutekernels.core.checks import (
    check_beside,
    check_casting_mode,
    check_constant,
    check_device,
    check_flag,
    check_integer,
    check_number,
    check_parameters,
    check_rows,
    check_tensor,
)
from cutekernels.core.definition import Cut
from cutekernels.core.op import Op
from cutekernels.core.tensors import Tensors, empty_gradients
from cutekernels.ops.rope.operands import (
    QK_NORM_BACKWARD,
    QK_NORM_FORWARD,
    ROPE_BACKWARD,
    ROPE_FORWARD,
    QkNormOptions,
    RopeOptions,
)


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, unsqueeze_dim: int = 1, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate(x) * sin` for `q` and for `k`. The results keep the order of their inputs' strides.

    Args:
        q, k: `[B, H, S, D]`, or `[B, S, H, D]` with `unsqueeze_dim=2`. Their head counts may differ.
        cos, sin: `[S, R]` or `[1 or B, S, R]`, with a value for each rotated channel. The channels from `R`
            on pass through.
        interleaved: Pairs channel `2i` with `2i + 1`, instead of `i` with `i + R / 2`.
    """
    q, k = _ROPE((q, k, cos, sin), (unsqueeze_dim, interleaved))
    return q, k


def qk_norm(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting_mode: str = "fp32",
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    unsqueeze_dim: int = 1,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` over the last dimension of `q` and of `k`; then, given tables, `rope` in the same pass.

    Without tables, `q` and `k` may have any leading dimensions.
    """
    q, k = _QK_NORM((q, k, q_weight, k_weight, cos, sin), (eps, offset, casting_mode, unsqueeze_dim))
    return q, k


def _check_heads(q: Any, k: Any) -> None:
    check_rows("q", q)
    check_tensor("k", k, (q.dtype,))
    check_device("k", k, q)
    if k.shape[-1:] != q.shape[-1:]:
        raise ValueError(f"k must have the head size of q, {q.shape[-1]}; got shape {tuple(k.shape)}")


def _check_tables(q: Tensor, k: Tensor, cos: Any, sin: Any, unsqueeze_dim: int) -> None:
    form = "[B, H, S, D]" if unsqueeze_dim == 1 else "[B, S, H, D]"
    if q.ndim != 4:
        raise ValueError(f"q must be {form}; got shape {tuple(q.shape)}")
    batch, length = q.shape[0], q.shape[3 - unsqueeze_dim]
    if k.ndim != 4 or k.shape[0] != batch or k.shape[3 - unsqueeze_dim] != length:
        raise ValueError(f"k must be {form} with q's B={batch} and S={length}; got shape {tuple(k.shape)}")
    check_tensor("cos", cos)
    check_device("cos", cos, q)
    fits = cos.ndim == 2 or (cos.ndim == 3 and (cos.shape[0] == 1 or cos.shape[0] == batch))
    if not fits or cos.shape[-2] != length:
        raise ValueError(
            f"cos must be [S, R] or [1 or B, S, R], with B={batch} and S={length} for q as {form}; "
            f"got shape {tuple(cos.shape)}"
        )
    if cos.shape[-1] % 2 or not 2 <= cos.shape[-1] <= q.shape[-1]:
        raise ValueError(
            f"cos must have an even width from 2 to the head size, {q.shape[-1]}; got {cos.shape[-1]}"
        )
    check_beside("sin", sin, q, cos.shape, (cos.dtype,))
    for name, table in (("cos", cos), ("sin", sin)):
        check_constant(name, table)


def _empty_heads(heads: Tensor) -> Tensor:
    """In the same order of strides, so that transposing back makes it contiguous."""
    return torch.empty_like(
        heads, memory_format=torch.preserve_format if heads.stride(-1) == 1 else torch.contiguous_format
    )


def _cuts(q: Tensor, k: Tensor, cos: Tensor | None, unsqueeze_dim: int, weights: int) -> list[Cut]:
    tables: dict[int, int | None] = dict.fromkeys(range(min(q.ndim, k.ndim) - 1))
    if cos is not None:
        tables[3 - unsqueeze_dim] = cos.ndim - 2
        if cos.ndim == 3 and cos.shape[0] > 1:
            tables[0] = 0
    return [Cut((dim, dim, *(None,) * weights, table, table), dim) for dim, table in tables.items()]


class _Rope(Op):
    family = __name__
    options_type = RopeOptions
    forward_operands = ROPE_FORWARD
    backward_operands = ROPE_BACKWARD

    def check(self, inputs: Tensors, settings: tuple[Any, ...]) -> RopeOptions:
        q, k, cos, sin = inputs
        unsqueeze_dim = check_integer("unsqueeze_dim", settings[0], 1, 2)
        check_flag("interleaved", settings[1])
        _check_heads(q, k)
        _check_tables(q, k, cos, sin, unsqueeze_dim)
        return RopeOptions(unsqueeze_dim, bool(settings[1]))

    def cuts(self, inputs: Tensors, options: RopeOptions) -> list[Cut]:
        return _cuts(inputs[0], inputs[1], inputs[2], options.unsqueeze_dim, weights=0)

    def allocate(self, inputs: Tensors, options: Any) -> Tensors:
        return _empty_heads(inputs[0]), _empty_heads(inputs[1])

    def save(self, inputs: Tensors, outputs: Tensors, options: Any) -> Tensors:
        return inputs[2:]

    def backward_inputs(self, needs: Sequence[bool], saved: Tensors, grads: Tensors) -> Tensors:
        return *grads, *saved

    def allocate_gradients(self, needs: Sequence[bool], inputs: Tensors, in_place: bool) -> Tensors:
        return tuple(_empty_heads(inputs[side]) if needs[side] else None for side in (0, 1))

    def input_gradients(self, needs: Sequence[bool], outputs: Tensors) -> Tensors:
        return *outputs, None, None


class _QkNorm(Op):
    family = __name__
    options_type = QkNormOptions
    forward_operands = QK_NORM_FORWARD
    backward_operands = QK_NORM_BACKWARD

    def check(self, inputs: Tensors, settings: tuple[Any, ...]) -> QkNormOptions:
        (q, k, q_weight, k_weight, cos, sin), (eps, offset, casting_mode, unsqueeze_dim) = inputs, settings
        unsqueeze_dim = check_integer("unsqueeze_dim", unsqueeze_dim, 1, 2)
        _check_heads(q, k)
        check_parameters(q, q.shape[-1], q_weight=q_weight, k_weight=k_weight)
        if cos is not None or sin is not None:
            _check_tables(q, k, cos, sin, unsqueeze_dim)
        eps, offset = check_number("eps", eps, 0.0), check_number("offset", offset)
        return QkNormOptions(eps, offset, check_casting_mode(casting_mode), unsqueeze_dim)

    def cuts(self, inputs: Tensors, options: QkNormOptions) -> list[Cut]:
        return _cuts(inputs[0], inputs[1], inputs[4], options.unsqueeze_dim, weights=2)

    def allocate(self, inputs: Tensors, options: Any) -> Tensors:
        return _empty_heads(inputs[0]), _empty_heads(inputs[1])

    def allocate_gradients(self, needs: Sequence[bool], inputs: Tensors, in_place: bool) -> Tensors:
        heads = (_empty_heads(inputs[side]) if needs[side] else None for side in (0, 1))
        return *heads, *empty_gradients(needs[2:4], inputs[2:4])

    def input_gradients(self, needs: Sequence[bool], outputs: Tensors) -> Tensors:
        return *outputs, None, None


_ROPE = _Rope("rope")
_QK_NORM = _QkNorm("qk_norm")
