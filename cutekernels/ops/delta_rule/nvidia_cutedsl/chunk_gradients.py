"""The kernel that finds a chunk's other gradients, once those of the values and the states are known.

A warp has a band of the tokens, and half of the keys' columns or of the tokens that they pair with. The value
heads of one key head take turns, and their columns pass through the pipeline a slice at a time.
"""

import functools
import operator
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

from cutekernels.dispatch.records import Reason
from cutekernels.dispatch.signature import Refusal
from cutekernels.engines.cute.chunk.kernel import chunk_kernel
from cutekernels.engines.cute.chunk.plan import BAND, Buffers, LineBuffer, MatrixBuffer, Space, Tile
from cutekernels.ops.delta_rule.nvidia_cutedsl.chunks import (
    LOG2_E,
    SIZE_UNIT,
    count_key_chunks,
    group_of,
    key_chunk,
    members_of,
    refusal,
)
from cutekernels.ops.delta_rule.operands import CHUNK, Factor, Gradients, RuleOptions
from cutekernels.replay.specs import TensorSpec

if TYPE_CHECKING:
    from cutlass import Int32

    from cutekernels.engines.cute.chunk.arrays import Array
    from cutekernels.engines.cute.chunk.block import Block
    from cutekernels.engines.cute.chunk.pipelines import Pipeline
    from cutekernels.engines.cute.chunk.shared import Lines, View
    from cutekernels.engines.cute.fragment import Fragment

_BANDS, _HALVES = CHUNK // BAND, 2
_WARPS, _PAIRED, _SLICE = _BANDS * _HALVES, CHUNK // _HALVES, SIZE_UNIT
_TILES = (
    Tile(_WARPS, stages=3, wgmma=True),
    *(Tile(_WARPS, stages=stages) for stages in (3, 5, 2, 1)),
)


def _space(t: Gradients[TensorSpec], tile: Tile) -> Space | Refusal:
    key_size, group = int(t.key.shape[3]), group_of(t)
    if tile.wgmma and key_size != _HALVES * MatrixBuffer(CHUNK, CHUNK).panel:
        return Refusal(Reason.SHAPE, "wgmma takes whole panels")
    once: Buffers = {
        **dict.fromkeys(["query", "key"], MatrixBuffer(CHUNK, key_size)),
        **dict.fromkeys(["asked", "recalled"], MatrixBuffer(CHUNK, CHUNK)),
        "factors": LineBuffer(group * len(Factor)),
        **dict.fromkeys(["log2_decay", "lasting"], LineBuffer(group)),
        # Partial sums, from each warp that has a share in them.
        **dict.fromkeys(["writing", "own", "along_query", "along_key"], LineBuffer(_HALVES)),
        "reading": LineBuffer(2 * _HALVES),  # From the state, and from the chunk's other tokens.
        "paired": LineBuffer(_BANDS),
        "kept": LineBuffer(_WARPS),
    }
    staged = dict.fromkeys(["dy", "dvalue", "errors"], MatrixBuffer(CHUNK, _SLICE))
    staged |= dict.fromkeys(["states", "dstates"], MatrixBuffer(_SLICE, key_size))
    return refusal(t.key.dtype, key_size, t.dy.shape[3]) or Space(once, staged)


class _Products(NamedTuple):
    """Sums over a head's value columns."""

    by_query: "Fragment"  # dy @ state.T
    by_key: "Fragment"  # dvalue @ state.T
    by_write: "Fragment"  # errors @ dstate.T
    asked: "Fragment"  # dy @ errors.T
    recalled: "Fragment"  # dvalue @ errors.T
    kept: "Fragment"  # This thread's share of the sum of state * dstate.


class _Share:
    """A warp's part of the work."""

    def __init__(self, block: "Block", key_size: int) -> None:
        self.block, self.warp, self.s, self.columns = block, block.warp, block.shared, key_size // _HALVES
        self.band, self.half = block.warp.index & (_BANDS - 1), block.warp.index >> 2

    def of(self, keys: "View") -> "View":
        return keys.band(self.band).strip(self.half, self.columns)

    def dot(self, keys: "View", gradient: "Fragment") -> "Fragment":
        return self.warp.row_dots(self.of(keys).load().widened(), gradient)

    def multiply(self, pipeline: "Pipeline", first: "Int32", slices: int) -> _Products:
        def step(part: "Int32", sums: list["Fragment"]) -> _Products:
            stage = pipeline.take(first + part)
            with self.warp.afresh():
                return self._add_slice(stage, _Products(*sums))

        zeros = map(self.warp.zeros, [self.columns] * 3 + [_PAIRED] * 2 + [4])
        return _Products(*self.block.fold(slices, step, list(zeros)))

    def _add_slice(self, stage: SimpleNamespace, sums: _Products) -> _Products:
        warp, kept = self.warp, sums.kept
        lefts = [each.band(self.band).load() for each in (stage.dy, stage.dvalue)]
        reads = warp.matmuls(lefts, stage.states.strip(self.half, self.columns), [sums.by_query, sums.by_key])
        pairs = warp.matmuls(lefts, stage.errors.T.strip(self.half, _PAIRED), [sums.asked, sums.recalled])
        errors = stage.errors.band(self.band)
        by_write = errors.times(stage.dstates.strip(self.half, self.columns), plus=sums.by_write)
        for state, dstate in zip(stage.states.share(), stage.dstates.share(), strict=True):
            for at in range(0, len(state.values), 2):
                kept = state.part(at, 2) * dstate.part(at, 2) + kept
        return _Products(reads[0], reads[1], by_write, pairs[0], pairs[1], kept)

    def through_states(self, member: "Int32", products: _Products) -> tuple["Fragment", "Fragment"]:
        """The gradients of the queries and the keys through the states. It leaves the sums for the gates."""
        s, factors = self.s, self.s.factors[member * len(Factor)].band(self.band)
        s.kept[self.warp.index].store(products.kept)
        writing = s.lasting[member].band(self.band).by_row() * self.dot(s.key, products.by_write)
        s.writing[self.half].band(self.band).store_by_row(writing)
        dquery = (factors[Factor.QUERY_READ].by_row() * products.by_query).settled()
        dkey = factors[Factor.KEY_WRITE].by_row() * products.by_write
        dkey -= factors[Factor.KEY_READ].by_row() * products.by_key
        # Taking the dot of the sum, and not of its terms, makes the assembler free their registers.
        reading = self.dot(s.query, dquery) + self.dot(s.key, dkey) - factors[Factor.BETA].by_row() * writing
        s.reading[self.half].band(self.band).store_by_row(reading)
        return dquery, dkey

    def weigh_pairs(self, member: "Int32", products: _Products) -> None:
        """Leaves the gradients of `query @ key.T` and `key @ key.T`, and the sums for the gates."""
        warp, s, factors = self.warp, self.s, self.s.factors[member * len(Factor)]
        ahead = self.band * BAND - self.half * _PAIRED  # Of the first row, from the first column.

        def by_row(line: "Lines") -> "Fragment":
            return line.band(self.band).by_row()

        def by_column(line: "Lines") -> "Fragment":
            return line.band(self.half, _PAIRED).by_column(_PAIRED)

        def below(band: "Fragment", by: int = 1) -> "Fragment":
            return warp.where(band, lambda row, column: column + by <= ahead + row)

        decays = (by_row(s.log2_decay[member]) - by_column(s.log2_decay[member])).exp2()
        weights = (decays * by_column(factors[Factor.KEY_NORM])).settled()
        beta = by_column(factors[Factor.BETA])
        asked = (weights * by_row(factors[Factor.QUERY_NORM]) * products.asked).settled()
        recalled = below(weights * -by_row(factors[Factor.KEY_NORM]) * products.recalled)
        s.asked.band(self.band).strip(self.half, _PAIRED).store(warp.rounded(below(asked * beta, by=0)))
        s.recalled.band(self.band).strip(self.half, _PAIRED).store(warp.rounded(below(recalled * beta)))

        def add_columns(part: "Int32", sums: list["Fragment"]) -> list["Fragment"]:
            query, key = (each.strip(part, _SLICE) for each in (s.query, s.key))
            lefts = query.band(self.band), key.band(self.band)
            return warp.matmuls(lefts, key.T.strip(self.half, _PAIRED), sums)

        scores, overlaps = self.block.fold(s.key.columns // _SLICE, add_columns, [warp.zeros(_PAIRED)] * 2)
        pairs = asked * scores + recalled * overlaps
        own, pairs = warp.where(pairs, lambda row, column: column == ahead + row), below(pairs)
        s.own[self.half].band(self.band).store_by_row(warp.row_sums(own))
        s.reading[_HALVES + self.half].band(self.band).store_by_row(warp.row_dots(pairs, beta))
        s.paired[self.band].band(self.half, _PAIRED).store_by_column(warp.column_sums(pairs))

    def through_pairs(self, dquery: "Fragment", dkey: "Fragment") -> tuple["Fragment", "Fragment"]:
        s, band = self.s, self.band
        recalled = s.recalled.band(band).load().merged(s.recalled.T.band(band).load())
        lefts, keys = [s.asked.band(band), recalled], s.key.strip(self.half, self.columns)
        dquery, dkey = self.warp.matmuls(lefts, keys, [dquery, dkey])
        return dquery, s.asked.T.band(band).times(s.query.strip(self.half, self.columns), plus=dkey)

    def gates(self, member: "Int32") -> tuple["Fragment", "Fragment"]:
        """The gradients of the log-decays and of beta. A log-decay acts on all that passes its token."""
        warp, s, factors = self.warp, self.s, self.s.factors[member * len(Factor)]
        beta, writing, paired = factors[Factor.BETA].load(), _summed(s.writing), _summed(s.paired)
        passing = _summed(s.reading) - beta * paired
        kept = factors[Factor.DECAY].last() * warp.total(_summed(s.kept))
        dlog_decay = warp.sums_after(passing) + passing + warp.sums_before(beta * writing) + kept
        return dlog_decay, writing + paired + _summed(s.own)


def _summed(partials: "Lines") -> "Fragment":
    return functools.reduce(operator.add, (partials[at].load() for at in range(partials.count)))


@chunk_kernel(Gradients, _TILES, _space, count_key_chunks)
def gradients(block: "Block", options: RuleOptions, t: Gradients["Array"]) -> None:
    (chunk, key_head), group, warp, s = key_chunk(block, t), group_of(t), block.warp, block.shared
    own, first, slices = _Share(block, t.key.shape[3]), key_head * group, t.dy.shape[3] // _SLICE

    def fetch(step: "Int32", stage: SimpleNamespace) -> None:
        member, part = block.divmod(step, slices)
        head, column = first + member, part * _SLICE
        for name in ("dy", "dvalue", "errors"):
            getattr(stage, name).fetch(chunk.of(getattr(t, name), head)[:, column:])
        for name in ("states", "dstates"):
            getattr(stage, name).fetch(chunk.slot_of(getattr(t, name), head).band(column, _SLICE))
        with block.when(step == slices - 1):  # These are not needed before that slice.
            s.factors.fetch(chunk.slot_of(t.factors, first))
            s.query.fetch(chunk.of(t.query, key_head))
            s.key.fetch(chunk.of(t.key, key_head))

    with block.when(chunk.start < chunk.stop):
        members = members_of(block, group)
        saved = (chunk.slot_of(t.factors, first + member) for member, _ in members)
        lines = [[warp.load_line(each[at]) for at in (Factor.LOG_DECAY, Factor.KEY_NORM)] for each in saved]
        pipeline = block.pipeline(group * slices, fetch)
        for (member, exists), (log_decay, key_norm) in zip(members, lines, strict=True):
            with block.when(exists):
                s.log2_decay[member].store((warp.sums_before(log_decay) + log_decay) * LOG2_E)
                s.lasting[member].store(warp.sums_after(log_decay).exp() * key_norm)
        # The sums over the heads so far are rounded, to leave registers for the products.
        so_far = block.carried([warp.rounded(warp.zeros(own.columns))] * 2)
        for member in block.loop(group):
            products = own.multiply(pipeline, member * slices, slices)
            with warp.afresh():
                dquery, dkey = own.through_states(member, products)
            block.sync()  # Or the assembler starts the next loads before there are registers for them.
            with warp.afresh():
                own.weigh_pairs(member, products)
            block.sync()
            with warp.afresh():
                dquery, dkey = own.through_pairs(dquery, dkey)
                if group > 1:
                    earlier = so_far.get()
                    dquery, dkey = dquery + earlier[0].widened(), dkey + earlier[1].widened()
                so_far.set([warp.rounded(dquery), warp.rounded(dkey)])
                with block.when(warp.index == 0):
                    for out, line in zip((t.dlog_decay, t.dbeta), own.gates(member), strict=True):
                        warp.store_line(chunk.of(out, first + member), line)
                with block.when(member == group - 1):
                    _replace_with_gradients(block, own, options, dquery, dkey)
                    s.query.send(chunk.of(t.dquery, key_head))
                    s.key.send(chunk.of(t.dkey, key_head))


def _replace_with_gradients(
    block: "Block", own: _Share, options: RuleOptions, dquery: "Fragment", dkey: "Fragment"
) -> None:
    """Of the queries and keys in shared memory. A normalised vector's has no part along the vector."""
    s, factors = block.shared, block.shared.factors.band(own.band)
    query_norm = factors[Factor.QUERY_NORM].by_row() * block.warp.all_of(options.scale).reciprocal()
    key_norm = factors[Factor.KEY_NORM].by_row()
    both = (s.query, dquery, s.along_query, query_norm), (s.key, dkey, s.along_key, key_norm)
    for matrix, gradient, along, _ in both if options.normalizes else ():
        along[own.half].band(own.band).store_by_row(own.dot(matrix, gradient))
    block.sync()
    for matrix, gradient, along, norm in both:
        if options.normalizes:
            part = (along[0].band(own.band).by_row() + along[1].band(own.band).by_row()) * norm * norm
            gradient -= own.of(matrix).load().widened() * part.settled()
        own.of(matrix).store(block.warp.rounded(gradient))
    block.sync()
