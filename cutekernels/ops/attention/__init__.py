"""Softmax attention. Its kernels are FlashAttention-4's and PyTorch's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels.core.checks import (
    FLOATS,
    check_boundaries,
    check_flag,
    check_integer,
    check_scale,
    check_sizes,
)
from cutekernels.core.definition import Context, Cut
from cutekernels.core.op import Op
from cutekernels.core.passes import Pass
from cutekernels.core.tensors import Tensors, as_autocast, autocast_dtype, empty_like, working_dtype
from cutekernels.ops.attention.operands import AttentionOptions, Backward, Forward, empty_heads

_SHORTEST_BOUND = 256  # FlashAttention-4 would compile other kernels for samples that fit one tile.
_WIDEST_WINDOW = 2**30  # The kernels add it to positions in 32 bits.


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | tuple[Tensor, Tensor] | None = None,
    max_seqlen: int | tuple[int, int] | None = None,
) -> Tensor:
    """`softmax(scale * query @ key.mT) @ value`. The result's `transpose(1, 2)` is contiguous.

    Args:
        query, key, value: `[batch, heads, tokens, head size]`. Keys and values may have fewer heads, and
            values another head size.
        is_causal: A sample's last query sees its last key, and each query before it sees one key fewer. A
            query that sees no key gives zeros.
        scale: By default, 1 / sqrt(head size).
        window: With `is_causal`, the most keys that a query sees, its own included.
        softcap: Scaled scores become `softcap * tanh(score / softcap)`.
        sinks: `[heads]`. Each joins its head's softmax as one more logit, whose value is zero.
        cu_seqlens: For a batch of 1 that holds samples end to end: 0, and then where each sample ends. A pair
            gives those of the queries and of the keys.
        max_seqlen: At least the length of the longest sample, or a pair of such bounds.
    """
    if isinstance(query, Tensor) and autocast_dtype(query) is not None:
        query, key, value = as_autocast(query)[0], as_autocast(key)[0], as_autocast(value)[0]
    max_queries, max_keys = _pair("max_seqlen", max_seqlen)
    inputs = query, key, value, sinks, *_pair("cu_seqlens", cu_seqlens)
    deterministic = torch.are_deterministic_algorithms_enabled()
    settings = is_causal, scale, window, softcap, _bound(max_queries), _bound(max_keys), deterministic
    return _ATTENTION(inputs, settings)[0]


def _pair(name: str, value: Any) -> Any:
    if not isinstance(value, (tuple, list)):
        return value, value
    if len(value) != 2:
        raise TypeError(f"{name} must be one value, or a pair for queries and keys; got {len(value)} values")
    return value


def _bound(length: Any) -> int:
    """A power of two, so that few programs serve all batches. `torch.compile` guards each comparison."""
    if length is None:
        return 0
    if not isinstance(length, (int, torch.SymInt)) or length < 0:
        length = check_integer("max_seqlen", length, 0)
    bound = _SHORTEST_BOUND
    while bound < length:
        bound *= 2
    return bound


class _Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None
    cu_queries: Tensor | None
    cu_keys: Tensor | None


class _Outputs(NamedTuple):
    y: Tensor
    lse: Tensor


def _check_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    check_sizes("query", query, query, FLOATS, batch=None, heads=None, tokens=None, head_size=None)
    (batch, heads, _, size), dtypes = query.shape, (query.dtype,)
    if not size:
        raise ValueError(f"query must have a head size of at least 1; got shape {tuple(query.shape)}")
    check_sizes("key", key, query, dtypes, batch=batch, heads=None, tokens=None, head_size=size)
    _, key_heads, keys, _ = key.shape
    if heads % key_heads if key_heads else heads:
        raise ValueError(f"key must have a number of heads that divides query's {heads}; got {key_heads}")
    check_sizes("value", value, query, dtypes, batch=batch, heads=key_heads, tokens=keys, head_size=None)


def _check_boundaries(query: Tensor, cu_queries: Any, cu_keys: Any) -> None:
    check_boundaries(cu_queries, query)
    check_boundaries(cu_keys, query)
    if cu_keys.shape != cu_queries.shape:
        raise ValueError(
            "cu_seqlens must have shape (samples + 1,), for queries and keys alike; "
            f"got {tuple(cu_queries.shape)} and {tuple(cu_keys.shape)}"
        )


class _Attention(Op[_Inputs, _Outputs, AttentionOptions]):
    public_outputs, is_costly = 1, True

    def check(
        self,
        inputs: _Inputs,
        is_causal: bool,
        scale: float | None,
        window: int | None,
        softcap: float | None,
        max_queries: int,
        max_keys: int,
        deterministic: bool,
    ) -> AttentionOptions:
        query, key, value, sinks, cu_queries, cu_keys = inputs
        _check_heads(query, key, value)
        if sinks is not None:
            check_sizes("sinks", sinks, query, FLOATS, heads=query.shape[1])
        if cu_queries is not None or cu_keys is not None:
            _check_boundaries(query, cu_queries, cu_keys)
        elif max_queries or max_keys:
            raise ValueError("max_seqlen needs cu_seqlens")
        is_causal = check_flag("is_causal", is_causal)
        if window is not None and not is_causal:
            raise ValueError("window needs is_causal=True")
        return AttentionOptions(
            is_causal,
            int(query.shape[3]) ** -0.5 if scale is None else check_scale("scale", scale),
            0 if window is None else min(check_integer("window", window, 1), _WIDEST_WINDOW),
            0.0 if softcap is None else check_scale("softcap", softcap),
            max_queries,
            max_keys,
            deterministic,
        )

    def allocate(self, inputs: _Inputs, options: AttentionOptions) -> _Outputs:
        query = inputs.query
        lse = query.new_empty(query.shape[:3], dtype=working_dtype(query))
        return _Outputs(empty_heads(query, inputs.value.shape[3]), lse)

    def forward(self, run: Pass, options: AttentionOptions, inputs: _Inputs, outputs: _Outputs) -> None:
        run.launch(Forward(**inputs._asdict(), **outputs._asdict()), options)

    def save(self, inputs: _Inputs, outputs: _Outputs, options: AttentionOptions) -> Tensors:
        return *inputs, *outputs

    def allocate_gradients(self, ctx: Context[_Inputs, _Outputs]) -> Tensors:
        query, key, value, sinks, *_ = ctx.inputs
        return *map(empty_heads, (query, key, value)), None if sinks is None else empty_like(sinks)

    def backward(
        self, run: Pass, options: AttentionOptions, ctx: Context[_Inputs, _Outputs], grad: _Inputs
    ) -> None:
        saved = ctx.inputs._asdict() | ctx.outputs._asdict()
        gradients = {"dquery": grad.query, "dkey": grad.key, "dvalue": grad.value, "dsinks": grad.sinks}
        run.launch(Backward(**saved, dy=ctx.upstream.y, **gradients), options)

    def cuts(self, inputs: _Inputs, options: AttentionOptions) -> list[Cut]:
        return [Cut((0, 0, 0, None, None, None), 0)] if inputs.cu_queries is None else []


_ATTENTION = _Attention("attention", ("query", "key", "value", "sinks", "cu_seqlens", "cu_seqlens"))
