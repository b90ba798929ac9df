"""The gated delta rule: the recurrence of Gated DeltaNet layers."""

from typing import Any

from torch import Tensor

from cutekernels.core.checks import FLOATS
from cutekernels.core.tensors import working_dtype
from cutekernels.ops.delta_rule.op import JOINED_RULE, RULE


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """For each head, with a state of shape `[key size, value size]`, and each token in turn:

        state = exp(log_decay) * state
        state = state + beta * outer(key, value - key @ state)
        y = scale * query @ state

    Args:
        query, key, value: `[batch, tokens, heads, head size]`. Values may have another head size, and a
            multiple of the heads: each key head then serves a run of adjacent ones.
        log_decay, beta: `[batch, tokens, value heads]`. No log-decay may be above 0.
        scale: By default, 1 / sqrt(key size).
        normalize_qk: Divide each query and key by `sqrt(sum(x²) + 1e-6)` first.
        initial_state: `[samples, value heads, key size, value size]`. By default, zeros.
        return_state: Return `(y, final_state)`. The state is fp32, or fp64 for fp64 inputs.
        cu_seqlens: For a batch of 1 that holds samples end to end: 0, and then where each sample ends.
    """
    if isinstance(initial_state, Tensor) and initial_state.dtype in FLOATS and isinstance(query, Tensor):
        initial_state = initial_state.to(working_dtype(query))
    inputs = query, key, value, log_decay, beta, initial_state, cu_seqlens
    y, state = RULE(inputs, (scale, normalize_qk, return_state))
    return (y, state) if return_state else y


def joined_delta_rule(
    qkv: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    key_heads: int,
    key_size: int,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """The same with `normalize_qk`, where each token's queries, keys and values lie side by side.

    Their gradients are written side by side too, which spares a copy.
    """
    return JOINED_RULE((qkv, log_decay, beta, cu_seqlens), (key_heads, key_size))[0]
