"""The styles in which models write a Gated DeltaNet layer, and the formula that a probe holds each to."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels.ops.delta_rule.operands import NORM_EPS

# By the number of input projections, the places of the gates' among them. Theirs is one channel for a head.
_NARROW = {2: (1,), 4: (2, 3), 6: (3, 4)}
_GATES: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "sigmoid": torch.sigmoid}
_Sizes = tuple[tuple[int, ...], ...]


class Parts(NamedTuple):
    """A layer's children, by their names."""

    inputs: tuple[str, ...]  # The projections, in the order of their calls.
    convolution: str
    norm: str
    output: str


class DeltaNetStyle(NamedTuple):
    parts: Parts
    key_heads: int
    key_size: int
    heads: int  # Of the values.
    value_size: int
    a_log: str  # The names of the layer's two parameters, and of its norm's epsilon.
    dt_bias: str
    eps: str
    gate: str  # The norm's activation.
    largest_beta: float

    @property
    def narrow(self) -> list[str]:
        """The projections for beta and for the decay."""
        return [self.parts.inputs[at] for at in _NARROW[len(self.parts.inputs)]]

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values, which are the convolution's channels in that order."""
        return self.key_heads * self.key_size, self.key_heads * self.key_size, self.heads * self.value_size

    def operands(self, projected: Sequence[Tensor]) -> Sequence[Tensor]:
        """From the projections' results: the convolution's one or three inputs, the gate, `b` and `a`."""
        if len(projected) == 6:
            query, key, value, b, a, gate = projected
            return query, key, value, gate, b, a
        if len(projected) == 2:  # Each key head has a run of channels in both.
            (wide, narrow), share = projected, self.heads // self.key_heads
            qkv = self.key_size, self.key_size, share * self.value_size
            return (
                *_Regroup.apply(wide, self.key_heads, (qkv, qkv[2:])),
                *_Regroup.apply(narrow, self.key_heads, ((share,), (share,))),
            )
        return projected

    def formula(self, layer: Any, projected: Sequence[Tensor]) -> Tensor:
        """What the output projection is given, token by token."""
        *inputs, gate, b, a = self.operands(projected)
        convolution, norm = getattr(layer, self.parts.convolution), getattr(layer, self.parts.norm)
        qkv, taps = torch.cat(inputs, -1), convolution.weight[:, 0]
        windows = F.pad(qkv, (0, 0, taps.shape[1] - 1, 0)).unfold(1, taps.shape[1], 1)
        qkv = F.silu((windows * taps).sum(-1) + (0 if convolution.bias is None else convolution.bias))
        *query_and_key, value = qkv.split(self.widths, -1)
        decay = (-getattr(layer, self.a_log).exp() * F.softplus(a + getattr(layer, self.dt_bias))).exp()
        value, beta = value.unflatten(-1, (self.heads, -1)), self.largest_beta * b.sigmoid()
        y = _recurrence(*map(self._unit_heads, query_and_key), value, decay, beta) * self.key_size**-0.5
        y = y * (y.square().mean(-1, keepdim=True) + getattr(norm, self.eps)).rsqrt() * norm.weight
        return y.flatten(2) * _GATES[self.gate](gate)

    def _unit_heads(self, x: Tensor) -> Tensor:
        """One for each value head."""
        x = x.unflatten(-1, (self.key_heads, -1)).repeat_interleave(self.heads // self.key_heads, 2)
        return x / (x.square().sum(-1, keepdim=True) + NORM_EPS).sqrt()


def styles_of(
    layer: Any, parts: Parts, gates: Sequence[str], sizes: Collection[int]
) -> Iterator[DeltaNetStyle]:
    """Those that fit its shapes. `gates` names its parameters, and `sizes` are the integers that it reads."""
    norm, channels = getattr(layer, parts.norm), len(getattr(layer, parts.convolution).weight)
    heads, value_size = len(getattr(layer, gates[0])), len(norm.weight)
    epsilons = [name for name, value in vars(norm).items() if type(value) is float]
    for key_size in sizes if len(parts.inputs) in _NARROW else ():
        key_heads, rest = divmod(channels - heads * value_size, 2 * key_size)
        if key_heads > 0 and not rest and not heads % key_heads:
            choices = itertools.product((1.0, 2.0), _GATES, itertools.permutations(gates), epsilons)
            for largest_beta, gate, (a_log, dt_bias), eps in choices:
                shape = key_heads, key_size, heads, value_size
                yield DeltaNetStyle(parts, *shape, a_log, dt_bias, eps, gate, largest_beta)


def _recurrence(*operands: Tensor) -> Tensor:
    """Of queries, keys, values, decays and betas, whose tokens lie along dimension 1."""
    state, outputs = torch.zeros_like(operands[1][:, 0, :, :, None] * operands[2][:, 0, :, None]), []
    for query, key, value, decay, beta in zip(*(each.unbind(1) for each in operands), strict=True):
        state = state * decay[..., None, None]
        error = value[..., None, :] - key[..., None, :] @ state
        state = state + (beta[..., None] * key)[..., None] * error
        outputs.append((query[..., None, :] @ state).squeeze(-2))
    return torch.stack(outputs, 1)


class _Regroup(torch.autograd.Function):
    """Sorts channels that lie group by group into tensors of whole parts, and copies each channel once.

    `sizes` has for each result the sizes of its parts in one group.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, groups: int, sizes: _Sizes) -> tuple[Tensor, ...]:
        results = tuple(x.new_empty((*x.shape[:-1], groups * sum(each))) for each in sizes)
        for grouped, whole in _pairs(x, results, groups, sizes):
            whole.copy_(grouped)
        return results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        x, ctx.groups, ctx.sizes = inputs
        ctx.shape = x.shape

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        gradient = upstream[0].new_empty(ctx.shape)
        for grouped, whole in _pairs(gradient, upstream, ctx.groups, ctx.sizes):
            grouped.copy_(whole)
        return gradient, None, None


def _pairs(
    x: Tensor, results: Sequence[Tensor], groups: int, sizes: _Sizes
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each part's view of both sides, as `[..., groups, size]`."""
    grouped = _runs(x.unflatten(-1, (groups, -1)), [*itertools.chain(*sizes)])
    wholes = (
        part.unflatten(-1, (groups, -1))
        for result, own in zip(results, sizes, strict=True)
        for part in _runs(result, [groups * size for size in own])
    )
    return zip(grouped, wholes, strict=True)


def _runs(x: Tensor, sizes: Sequence[int]) -> Iterator[Tensor]:
    """As `split`, whose views may not be written to under `create_graph=True`."""
    return (x.narrow(-1, sum(sizes[:at]), size) for at, size in enumerate(sizes))
