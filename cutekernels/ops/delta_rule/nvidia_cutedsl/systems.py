"""The kernel that sets up each chunk's triangular system, and inverts it. A warp has a band of its rows."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from cutekernels.dispatch.signature import Refusal
from cutekernels.engines.cute.chunk.kernel import chunk_kernel
from cutekernels.engines.cute.chunk.plan import BAND, LineBuffer, MatrixBuffer, Space, Tile
from cutekernels.ops.delta_rule.nvidia_cutedsl.chunks import (
    LOG2_E,
    Tokens,
    count_key_chunks,
    group_of,
    key_chunk,
    members_of,
    refusal,
)
from cutekernels.ops.delta_rule.operands import CHUNK, LEAST_LOG_DECAY, NORM_EPS, Factor, RuleOptions, Solve
from cutekernels.replay.specs import TensorSpec

if TYPE_CHECKING:
    from cutlass import Int32

    from cutekernels.engines.cute.chunk.arrays import Array
    from cutekernels.engines.cute.chunk.block import Block
    from cutekernels.engines.cute.chunk.matmuls import Operand
    from cutekernels.engines.cute.chunk.shared import View
    from cutekernels.engines.cute.chunk.warp import Warp
    from cutekernels.engines.cute.fragment import Fragment

_BANDS = CHUNK // BAND


def _space(t: Solve[TensorSpec], tile: Tile) -> Space | Refusal:
    keys, triangle = MatrixBuffer(CHUNK, int(t.key.shape[3])), MatrixBuffer(CHUNK, CHUNK, is_lower=True)
    matrices = {"query": keys, "key": keys} | dict.fromkeys(["scores", "system", "system_rest"], triangle)
    lines = dict.fromkeys(["query_norm", "key_norm"], LineBuffer(1))
    lines |= dict.fromkeys(["log2_decay", "writing"], LineBuffer(group_of(t)))
    return refusal(t.key.dtype, keys.columns) or Space({**matrices, **lines}, {})


@chunk_kernel(Solve, [Tile(_BANDS, resident=each) for each in (2, 1)], _space, count_key_chunks)
def solve(block: "Block", options: RuleOptions, t: Solve["Array"]) -> None:
    (chunk, key_head), group, warp, s = key_chunk(block, t), group_of(t), block.warp, block.shared
    first = warp.index * BAND
    with block.when(chunk.start < chunk.stop):
        s.query.fetch(chunk.of(t.query, key_head))
        s.key.fetch(chunk.of(t.key, key_head))
        members = members_of(block, group)
        gates = [
            [warp.load_line(chunk.of(each, key_head * group + member)) for each in (t.log_decay, t.beta)]
            for member, _ in members
        ]
        block.commit()
        block.wait()
        block.sync()

        query, key = s.query.band(warp.index), s.key.band(warp.index)
        query_norm = _norm(warp, options, query) * options.scale
        key_norm = _norm(warp, options, key)
        s.query_norm.band(warp.index).store_by_row(query_norm)
        s.key_norm.band(warp.index).store_by_row(key_norm)
        block.sync()
        for (member, exists), (log_decay, beta) in zip(members, gates, strict=True):
            with block.when(exists):
                factors = chunk.slot_of(t.factors, key_head * group + member)
                _store_factors(warp, s, member, factors, log_decay.max(LEAST_LOG_DECAY), beta)
        asked, recalled = warp.matmuls([query, key], s.key.T)
        asked, recalled = (asked * query_norm).settled(), (recalled * -key_norm).settled()

        for member in block.loop(group):
            block.sync()
            with warp.afresh():
                log2_decay = s.log2_decay[member]
                decays = (log2_decay.band(warp.index).by_row() - log2_decay.by_column()).exp2()
                weights = (decays * s.writing[member].by_column()).settled()
                scores = warp.where(weights * asked, lambda row, column: column <= first + row)
                s.scores.band(warp.index).store(warp.rounded(scores))
                _invert(block, warp.where(weights * recalled, lambda row, column: column < first + row))
                _send(t, s, chunk, key_head * group + member)


def _norm(warp: "Warp", options: RuleOptions, own: "View") -> "Fragment":
    if not options.normalizes:
        return warp.all_of(1.0)
    squares = warp.where(own @ own.T, lambda row, column: row == column)
    return (warp.row_sums(squares) + NORM_EPS).rsqrt()


def _store_factors(
    warp: "Warp", s: SimpleNamespace, member: "Int32", out: "Array", log_decay: "Fragment", beta: "Fragment"
) -> None:
    query_norm, key_norm = s.query_norm.load(), s.key_norm.load()
    log2_decay = ((warp.sums_before(log_decay) + log_decay) * LOG2_E).settled()
    decay, writing = log2_decay.exp2(), beta * key_norm
    s.log2_decay[member].store(log2_decay)
    s.writing[member].store(writing)
    factors = {
        Factor.DECAY: decay,
        Factor.QUERY_READ: decay * query_norm,
        Factor.KEY_READ: decay * key_norm,
        Factor.KEY_WRITE: writing * warp.sums_after(log_decay).exp(),
        Factor.QUERY_NORM: query_norm,
        Factor.KEY_NORM: key_norm,
        Factor.BETA: beta,
        Factor.LOG_DECAY: log_decay,
    }
    for factor, line in factors.items():
        warp.store_line(out[factor], line)


def _invert(block: "Block", lower: "Fragment") -> None:
    """Leaves the inverse of `I - lower` in the system's place, by substitution of blocks from the right."""
    warp, system = block.warp, (block.shared.system, block.shared.system_rest)
    blocks = [warp.columns_of(lower, at * BAND, BAND) for at in range(_BANDS)]
    diagonal = blocks[0]
    for at, each in enumerate(blocks[1:], 1):
        diagonal = _on_diagonal(warp, at, each, diagonal)
    inverse = _inverse_of_block(warp, diagonal)
    _store(warp, system, [_on_diagonal(warp, at, inverse, each) for at, each in enumerate(blocks)])
    block.sync()

    blocks = [_on_diagonal(warp, at, _identity(warp), warp.zeros(BAND)) for at in range(_BANDS)]
    for at in reversed(range(_BANDS)):
        row = [each.band(at) for each in system]
        blocks[at] = _precise(warp, blocks[at], [each.strip(at) for each in row])
        for left in range(at):
            blocks[left] = _precise(warp, blocks[at], [each.strip(left) for each in row], plus=blocks[left])
    block.sync()
    _store(warp, system, blocks)
    block.sync()


def _inverse_of_block(warp: "Warp", lower: "Fragment") -> "Fragment":
    """That of `I - lower`. Each round joins the inverses of the diagonal's blocks in pairs."""

    def joining(size: int) -> "Fragment":
        return warp.where(lower, lambda row, column: (row ^ column) & -size == size)

    inverse = _identity(warp) + joining(1)
    for size in (2, 4, 8):
        step = _precise(warp, inverse, warp.split(joining(size)))
        inverse = _precise(warp, step, warp.split(inverse), plus=inverse)
    return inverse


def _precise(warp: "Warp", left: "Fragment", right: Sequence["Operand"], plus: Any = None) -> "Fragment":
    """A matmul to 16 bits, of a right operand that is split. With 8, repeated keys could make it diverge."""
    rounded, rest = warp.split(left)
    return rounded.times(right[0], plus=rest.times(right[0], plus=rounded.times(right[1], plus=plus)))


def _identity(warp: "Warp") -> "Fragment":
    return warp.where(warp.all_of(1.0, BAND), lambda row, column: row == column)


def _on_diagonal(warp: "Warp", at: int, chosen: "Fragment", otherwise: "Fragment") -> "Fragment":
    """For block `at` of the warp's band."""
    return warp.where(chosen, lambda row, column: warp.index == at, otherwise)


def _store(warp: "Warp", system: Sequence["View"], blocks: Sequence["Fragment"]) -> None:
    for matrix, term in zip(system, warp.split(warp.side_by_side(blocks)), strict=True):
        matrix.band(warp.index).store(term)


def _send(t: Solve["Array"], s: SimpleNamespace, chunk: Tokens, head: "Int32") -> None:
    s.scores.send(chunk.slot_of(t.scores, head))
    s.system.send(chunk.slot_of(t.inverse, head)[0])
    s.system_rest.send(chunk.slot_of(t.inverse, head)[1])
