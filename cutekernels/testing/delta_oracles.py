"""The oracle of the gated delta rule, a token at a time; and the formula by chunks that sets its bound.

The recurrence cannot set the bound. Each of its tokens corrects what rounding did to those before it, whereas
a chunk's tokens are rounded side by side, and their errors add up.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from cutekernels.testing.oracles import Dtypes, Output, rounded, with_rounded_gradient

_CHUNK = 64
_MOST_KEPT = 2**25  # Elements of all the tokens' states. With more, the backward pass makes them again.

# From the rule's dtype, a state and a chunk's five inputs, to their results and the next state.
_Step = Callable[..., tuple[Tensor, Tensor]]


def _tokens(dtype: torch.dtype, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    results = []
    for query, key, value, log_decay, beta in zip(*(each.split(1, 2) for each in inputs), strict=True):
        state = log_decay.exp() * state
        state = state + beta * key.mT * (value - key @ state)
        results.append(query @ state)
    return torch.cat(results, 2), state


def _chunk(unit: float, dtype: torch.dtype, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """In both passes, each factor of a product is rounded to `dtype`, counted in this `unit`."""

    def narrow(tensor: Tensor) -> Tensor:
        return rounded(tensor / unit, dtype) * unit

    def narrow_gradient(tensor: Tensor) -> Tensor:
        return with_rounded_gradient(tensor * unit, dtype) / unit

    query, key, value, log_decay, beta = inputs
    decay = log_decay.cumsum(-2).exp()
    weights = log_decay.expand(-1, -1, -1, key.shape[2]).tril(-1).cumsum(-2).exp().tril() * beta.mT
    scores, system = weights * narrow_gradient(query @ key.mT), weights * narrow_gradient(key @ key.mT)
    solved = functools.partial(solve_triangular, system.detach(), upper=False, unitriangular=True)

    residual = value - narrow(decay * key) @ narrow(state)
    errors = narrow(solved(narrow(residual))).detach()
    # This adds nothing to the errors. It gives the system and the residual their gradients.
    unsolved = narrow_gradient(residual - system.tril(-1) @ errors)
    errors = errors + narrow_gradient(solved(unsolved - unsolved.detach()))

    y = narrow(decay * query) @ narrow(state) + narrow(scores) @ errors
    written, kept = narrow(weights[..., -1:, :].mT * key).mT @ errors, decay[..., -1:, :]
    # The state is carried unrounded, but the decay's gradient is from the rounded one.
    return y, kept.detach() * state + narrow_gradient(written + (kept - kept.detach()) * narrow(state))


def _rule(
    step: _Step,
    dtypes: Dtypes,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    lengths: Sequence[int] = (),
    **shaping: Any,
) -> dict[str, Output]:
    """Samples are padded to one length, with tokens that change nothing."""
    if normalize_qk:
        query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
    inputs = [query * (scale or key.shape[3] ** -0.5), key, value, log_decay[..., None], beta[..., None]]
    if lengths:
        inputs = [pad_sequence(list(each[0].split(list(lengths))), batch_first=True) for each in inputs]
    samples, tokens, heads, value_size = inputs[2].shape
    state = value.new_zeros(samples, heads, key.shape[3], value_size)
    state = state if initial_state is None else initial_state
    # With one token of padding, even an empty result depends on every input.
    runs = (F.pad(each.transpose(1, 2), (0, 0, 0, 1)).split(_CHUNK, 2) for each in inputs)
    if state.numel() * tokens > _MOST_KEPT:
        step = functools.partial(checkpoint, step, use_reentrant=False)
    results = []
    for run in zip(*runs, strict=True):
        result, state = step(dtypes["query"], state, *run)
        results.append(result)
    y = torch.cat(results, 2).transpose(1, 2)[:, :tokens]
    if lengths:
        y = torch.cat([sample[:length] for sample, length in zip(y, lengths, strict=True)])[None]
    final = {"final_state": Output(state, torch.promote_types(dtypes["query"], torch.float32))}
    return {"y": Output(y, dtypes["query"])} | (final if return_state else {})


by_tokens = functools.partial(_rule, _tokens)
# A chunk's log-decays share one term of their gradients, so a run has too few errors to show how large they
# may be. Each unit rounds the same factors to other values.
BY_CHUNKS = tuple(functools.partial(_rule, functools.partial(_chunk, 2 ** (n / 4))) for n in range(4))
