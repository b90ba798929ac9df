"""Attention in PyTorch: the `torch` backend, and the specification of the kernels.

Samples are taken one by one, so nothing in one can reach another, and their queries a block at a time.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cutekernels.dispatch.context import is_capturing
from cutekernels.engines.reference import Formula, widen
from cutekernels.ops.attention.operands import AttentionOptions, Backward, Forward, finite, shares_of

MAX_SCORES = 2**24  # In one block, unless a single query has more.

_Index = tuple[int, slice, slice]  # Some tokens of one row of the batch, with all their heads.


class _Block(NamedTuple):
    queries: _Index
    keys: _Index  # Those that any of its queries sees.
    diagonal: int  # The last of them that its first query sees under a causal mask.


@Formula
def forward(options: AttentionOptions, t: Forward[Tensor]) -> None:
    for block in _blocks(options, t):
        query, key, value = (_wide(t, each) for each in _heads(t, block))
        weights, lse = _softmax(options, t, block, _scores(options, query, key))
        t.y[block.queries] = _by_query_head(t, _matmul(weights, value))
        t.lse[block.queries] = _by_query_head(t, lse)[..., 0]


@Formula
def backward(options: AttentionOptions, t: Backward[Tensor]) -> None:
    dkey, dvalue, dsinks = (t.lse.new_zeros(shape) for shape in (t.key.shape, t.value.shape, t.y.shape[1]))
    for block in _blocks(options, t):
        query, key, value, dy = (_wide(t, each) for each in (*_heads(t, block), t.dy[block.queries]))
        scores = _scores(options, query, key)
        weights, lse = _softmax(options, t, block, scores)
        dweights = _matmul(dy, value.mT)
        mean = (weights * dweights).sum(-1, keepdim=True)
        dscores = weights * (dweights - mean) * options.scale
        if options.softcap:
            dscores *= 1 - (scores / options.softcap) ** 2
        if t.dquery is not None:
            t.dquery[block.queries] = _by_query_head(t, _matmul(dscores, key))
        dkey[block.keys] += _matmul(dscores.mT, query)
        dvalue[block.keys] += _matmul(weights.mT, dy)
        if t.sinks is not None:
            shares = shares_of(t.sinks[:, None, None], _by_query_head(t, lse))
            dsinks -= (shares * _by_query_head(t, mean)).sum((1, 2))
    for gradient, total in ((t.dkey, dkey), (t.dvalue, dvalue), (t.dsinks, dsinks)):
        if gradient is not None:
            gradient.copy_(total)


_Operands = Forward[Tensor] | Backward[Tensor]


def _scores(options: AttentionOptions, query: Tensor, key: Tensor) -> Tensor:
    scores = _matmul(query, key.mT) * options.scale
    return options.softcap * torch.tanh(scores / options.softcap) if options.softcap else scores


def _softmax(options: AttentionOptions, t: _Operands, block: _Block, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The weights, and the logarithm of their denominators."""
    logits = _by_query_head(t, scores)
    if options.is_causal:
        seen = logits.new_ones(logits.shape[1:], dtype=torch.bool).tril(block.diagonal)
        if 0 < options.window <= block.diagonal + logits.shape[1]:
            seen = seen.triu(block.diagonal - options.window + 1)
        logits = logits.where(seen, -math.inf)
    sinks = logits.new_full((len(logits),), -math.inf) if t.sinks is None else t.sinks.to(logits.dtype)
    logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:2], 1)], -1)
    peak = finite(logits.amax(-1, keepdim=True))
    terms = (logits - peak).exp()
    total = terms.sum(-1, keepdim=True)
    weights = terms[..., :-1] / total.where(total != 0, 1.0)
    return weights.reshape(scores.shape), (peak + total.log()).reshape(*scores.shape[:2], 1)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """Autocast leaves alone what is written to `out=`."""
    return torch.bmm(left, right, out=left.new_empty((*left.shape[:2], right.shape[2])))


def _heads(t: _Operands, block: _Block) -> tuple[Tensor, Tensor, Tensor]:
    return t.query[block.queries], t.key[block.keys], t.value[block.keys]


def _wide(t: _Operands, heads: Tensor) -> Tensor:
    """In the working dtype, with the rows of all the heads that share their keys in one matrix."""
    return widen(heads, t.lse.dtype).unflatten(0, (t.key.shape[1], -1)).flatten(1, 2)


def _by_query_head(t: _Operands, rows: Tensor) -> Tensor:
    return rows.unflatten(1, (t.query.shape[1] // t.key.shape[1], -1)).flatten(0, 1)


def _blocks(options: AttentionOptions, t: _Operands) -> Iterator[_Block]:
    batch, heads, queries, _ = t.query.shape
    if t.query.is_meta or not heads:
        return
    query_spans = _spans(t.cu_queries, queries, options.max_queries)
    key_spans = _spans(t.cu_keys, t.key.shape[2], options.max_keys)
    for row, (asking, seen) in itertools.product(range(batch), zip(query_spans, key_spans, strict=True)):
        step = max(MAX_SCORES // (heads * max(len(seen), 1)), 1)
        for start in range(asking.start, asking.stop, step):
            stop, first, end = min(start + step, asking.stop), seen.start, seen.stop
            own = seen.stop - (asking.stop - start)  # The key at the place of the block's first query.
            if options.is_causal:
                end = max(own + stop - start, first)
            if options.window:
                first = max(own - options.window + 1, first)
            every = slice(None)
            yield _Block((row, every, slice(start, stop)), (row, every, slice(first, end)), own - first)


def _spans(cu_seqlens: Tensor | None, tokens: int, bound: int) -> list[range]:
    """Each sample's tokens. Only this backend reads the boundaries on the host, and so can check them."""
    if cu_seqlens is None:
        return [range(tokens)]
    if is_capturing(cu_seqlens.device):
        raise RuntimeError("attention cannot be captured in a CUDA graph: the torch backend reads cu_seqlens")
    ends = cu_seqlens.tolist()
    if ends[0] or ends[-1] != tokens or ends != sorted(ends):
        raise ValueError(f"cu_seqlens must rise from 0 to the number of tokens, {tokens}; got {cu_seqlens}")
    spans = list(itertools.starmap(range, itertools.pairwise(ends)))
    if bound and (longest := max(map(len, spans), default=0)) > bound:
        raise ValueError(f"max_seqlen must be at least the length of the longest sample, {longest}")
    return spans
