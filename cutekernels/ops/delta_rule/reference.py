"""The rule's kernels in PyTorch. Tensors are `[batch, slots, heads, ...]`, with a row for each token."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutekernels.engines.reference import Formula
from cutekernels.ops.delta_rule.operands import (
    CHUNK,
    LEAST_LOG_DECAY,
    NORM_EPS,
    Factor,
    Gradients,
    RuleOptions,
    Scan,
    ScanBack,
    Solve,
)
from cutekernels.ops.delta_rule.slots import Slots


def _formula(function: Callable[[Any, Any, Slots], None]) -> Formula:
    @functools.wraps(function)
    def run(options: Any, t: Any) -> None:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            function(options, t, Slots(t.query, t.factors, t.cu_seqlens))

    return Formula(run)


@_formula
def solve(options: RuleOptions, t: Solve[Tensor], slots: Slots) -> None:
    query, key, beta = slots.gather(t.query), slots.gather(t.key), slots.gather(t.beta)
    log_decay = slots.gather(t.log_decay).clamp(min=LEAST_LOG_DECAY)
    query_norm, key_norm = options.scale * _norm(query, options), _norm(key, options)
    decay, decays = log_decay.cumsum(-2).exp(), _decays(log_decay)
    factors = {
        Factor.DECAY: decay,
        Factor.QUERY_READ: decay * query_norm,
        Factor.KEY_READ: decay * key_norm,
        Factor.KEY_WRITE: beta * key_norm * decays[..., -1:, :].mT,
        Factor.QUERY_NORM: query_norm,
        Factor.KEY_NORM: key_norm,
        Factor.BETA: beta,
        Factor.LOG_DECAY: log_decay,
    }
    t.factors.copy_(torch.cat([factors[each] for each in Factor], -1).mT)

    query, key, weights = query * query_norm, key * key_norm, decays * beta.mT
    t.scores.copy_(weights * (query @ key.mT))
    identity = torch.eye(CHUNK, dtype=key.dtype, device=key.device)
    system = (weights * (key @ key.mT)).tril(-1)
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    rounded, rest = t.inverse.unbind(3)
    rest.copy_(inverse - rounded.copy_(inverse))


@_formula
def scan(options: None, t: Scan[Tensor], slots: Slots) -> None:
    query, key, value = map(slots.gather, (t.query, t.key, t.value))
    factors, (inverse, scores) = _factors(t.factors, slots), _triangles(t, slots)
    errors, states = torch.empty_like(value), value.new_empty(*value.shape[:3], value.shape[4], key.shape[4])
    reading, writing = factors[Factor.KEY_READ] * key, factors[Factor.KEY_WRITE] * key

    def advance(at: int, state: Tensor) -> Tensor:
        states[:, at] = state.mT
        errors[:, at] = inverse[:, at] @ (value[:, at] - reading[:, at] @ state)
        return factors[Factor.DECAY][:, at, :, -1:] * state + writing[:, at].mT @ errors[:, at]

    slots.carry(advance, t.initial_state, t.final_state, states.mT)
    slots.scatter(t.y, factors[Factor.QUERY_READ] * query @ states.mT + scores @ errors)
    slots.scatter(t.errors, errors)
    t.states.copy_(states)


@_formula
def scan_back(options: None, t: ScanBack[Tensor], slots: Slots) -> None:
    query, key, dy = map(slots.gather, (t.query, t.key, t.dy))
    factors, (inverse, scores) = _factors(t.factors, slots), _triangles(t, slots)
    reading, writing = factors[Factor.KEY_READ] * key, factors[Factor.KEY_WRITE] * key
    derrors, asking = scores.mT @ dy, factors[Factor.QUERY_READ] * query
    dvalue = torch.empty_like(dy)

    def retreat(at: int, dstate: Tensor) -> Tensor:
        t.dstates[:, at] = dstate.mT
        dvalue[:, at] = inverse[:, at].mT @ (derrors[:, at] + writing[:, at] @ dstate)
        kept = factors[Factor.DECAY][:, at, :, -1:] * dstate
        return kept + asking[:, at].mT @ dy[:, at] - reading[:, at].mT @ dvalue[:, at]

    slots.carry(retreat, t.dfinal_state, t.dinitial_state, t.dstates.mT, backwards=True)
    slots.scatter(t.dvalue, dvalue)


@_formula
def gradients(options: RuleOptions, t: Gradients[Tensor], slots: Slots) -> None:
    """A query and a key both read the state, and a key also writes to it."""
    query, key, dy, dvalue, errors = map(slots.gather, (t.query, t.key, t.dy, t.dvalue, t.errors))
    factors, states, dstates = _factors(t.factors, slots), slots.read(t.states), slots.read(t.dstates)
    query_norm, key_norm, beta = (factors[each] for each in (Factor.QUERY_NORM, Factor.KEY_NORM, Factor.BETA))
    decay, decays = factors[Factor.DECAY], _decays(factors[Factor.LOG_DECAY])
    unit_query, unit_key = query * query_norm, key * key_norm

    # Through the states at the chunk's two ends.
    dquery, dreading = decay * dy @ states, -decay * dvalue @ states
    dwriting = decays[..., -1:, :].mT * errors @ dstates
    read, written = _dot(unit_query, dquery) + _dot(unit_key, dreading), _dot(unit_key, dwriting)
    kept = decay[..., -1:, :] * (states * dstates).sum((-2, -1), keepdim=True)

    # Through each pair of its tokens. A log-decay acts on the pairs that it lies between.
    asked, recalled = decays * (dy @ errors.mT), -(decays * (dvalue @ errors.mT)).tril(-1)
    pairs = asked * (unit_query @ unit_key.mT) + recalled * (unit_key @ unit_key.mT)
    spanning = _sums_from((pairs * beta.mT).tril(-1)).tril(-1).sum(-1, keepdim=True)
    before = (beta * written).cumsum(-2).roll(1, -2)
    before[..., 0, :] = 0
    slots.scatter(t.dlog_decay, kept + _sums_from(read) + before + spanning)
    slots.scatter(t.dbeta, written + pairs.sum(-2)[..., None])

    dquery += asked @ (beta * unit_key)
    dkey = dreading + recalled @ (beta * unit_key)
    dkey += beta * (dwriting + asked.mT @ unit_query + recalled.mT @ unit_key)
    for out, x, dx in ((t.dquery, query, query_norm * dquery), (t.dkey, key, key_norm * dkey)):
        if options.normalizes:
            dx -= x * _dot(x, dx) * _norm(x, options) ** 2
        slots.scatter(out, dx.unflatten(2, (out.shape[2], -1)).sum(3))


def _norm(x: Tensor, options: RuleOptions) -> Tensor:
    return (_dot(x, x) + NORM_EPS).rsqrt() if options.normalizes else torch.ones_like(x[..., :1])


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(-1, keepdim=True)


def _sums_from(rows: Tensor) -> Tensor:
    """Each row plus all below it."""
    return rows.flip(-2).cumsum(-2).flip(-2)


def _decays(log_decay: Tensor) -> Tensor:
    """At `[i, j]`, that over tokens j + 1 to i. The difference of two running sums would lose small terms."""
    return log_decay.expand(*log_decay.shape[:-1], CHUNK).tril(-1).cumsum(-2).exp().tril()


def _factors(factors: Tensor, slots: Slots) -> tuple[Tensor, ...]:
    """A column for each Factor. A slot with no tokens leaves the state as it is."""
    columns = slots.read(factors).mT.split(1, -1)
    return slots.read(factors[..., Factor.DECAY, :, None], otherwise=1.0), *columns[1:]


def _triangles(t: Scan[Tensor] | ScanBack[Tensor], slots: Slots) -> tuple[Tensor, Tensor]:
    return slots.read(t.inverse).sum(3).tril(), slots.read(t.scores).tril()
