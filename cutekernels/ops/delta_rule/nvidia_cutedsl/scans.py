"""The two kernels that go through a sample's chunks in turn.

Each column of the state evolves apart from the others. A warp has 16 of them, and holds all its matrices
transposed: each result is then the next matmul's left operand, and never leaves the registers.
"""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from cutekernels.dispatch.records import Reason
from cutekernels.dispatch.signature import Refusal
from cutekernels.engines.cute.chunk.kernel import chunk_kernel
from cutekernels.engines.cute.chunk.plan import BAND, Buffers, LineBuffer, MatrixBuffer, Space, Tile
from cutekernels.ops.delta_rule.nvidia_cutedsl.chunks import Tokens, group_of, refusal, sample_at
from cutekernels.ops.delta_rule.operands import CHUNK, Factor, Scan, ScanBack, count_samples
from cutekernels.replay.specs import TensorSpec

if TYPE_CHECKING:
    from cutlass import Int32

    from cutekernels.engines.cute.chunk.arrays import Array
    from cutekernels.engines.cute.chunk.block import Block
    from cutekernels.engines.cute.chunk.shared import Matrix
    from cutekernels.engines.cute.fragment import Fragment

_TILES = (
    *(Tile(workers=4, movers=4, stages=stages, wgmma=True) for stages in (3, 2)),
    *(Tile(workers, movers=4, stages=stages) for workers in (4, 2) for stages in (3, 1)),
)
_TRIANGLE = MatrixBuffer(CHUNK, CHUNK, is_lower=True)


def _values_of(t: Any) -> Any:
    return t.value if isinstance(t, Scan) else t.dy


def _space(t: Scan[TensorSpec] | ScanBack[TensorSpec], tile: Tile) -> Space | Refusal:
    key_size, value_size, columns = int(t.key.shape[3]), _values_of(t).shape[3], tile.workers * BAND
    if problem := refusal(t.key.dtype, key_size, value_size):
        return problem
    if value_size % columns:
        return Refusal(Reason.SHAPE, f"the value size is not a multiple of {columns}")
    keys, values, state = (
        MatrixBuffer(CHUNK, key_size),
        MatrixBuffer(CHUNK, columns),
        MatrixBuffer(columns, key_size),
    )
    staged: Buffers = {
        "query": keys,
        "key": keys,
        "values": values,  # The result takes their place.
        "factors": LineBuffer(Factor.KEY_WRITE + 1),
        **dict.fromkeys(["inverse", "inverse_rest", "scores"], _TRIANGLE),
    }
    once = {"state": state, "errors": values} if isinstance(t, Scan) else {"state": state}
    whole = dict.fromkeys(["query", "key"], keys) | dict.fromkeys(["states", "dstates"], state)
    whole |= dict.fromkeys(["value", "y", "errors", "dy", "dvalue"], values)
    return Space(once, staged, {name: each for name, each in whole.items() if tile.wgmma and name in t.roles})


def _count_blocks(t: Any, tile: Tile) -> int:
    _, _, heads, size = _values_of(t).shape
    return count_samples(t.key, t.cu_seqlens) * heads * (size // (tile.workers * BAND))


class _Columns:
    """A block's columns of one head of one sample."""

    def __init__(self, block: "Block", t: Any) -> None:
        (_, _, heads, size), width = _values_of(t).shape, block.tile.workers * BAND
        rest, part = block.divmod(block.index, size // width)
        self._index, self._head = block.divmod(rest, heads)
        self._first, (self._key_head, _) = part * width, block.divmod(self._head, group_of(t))
        self._t, self._warp, self._width = t, block.warp, width
        self.sample = sample_at(block, t, self._index)

    def of(self, tensor: "Array", chunk: Tokens) -> "Array":
        return chunk.of(tensor, self._head)[:, self._first :]

    def saved_in(self, states: "Array", chunk: Tokens) -> "Array":
        return chunk.slot_of(states, self._head).band(self._first, self._width)

    def fetch(self, chunk: Tokens, stage: SimpleNamespace) -> None:
        t, key_head = self._t, self._key_head
        stage.key.fetch(chunk.of(t.key, key_head))
        stage.query.fetch(chunk.of(t.query, key_head))
        stage.values.fetch(self.of(_values_of(t), chunk))
        stage.factors.fetch(chunk.slot_of(t.factors, self._head))
        stage.inverse.fetch(chunk.slot_of(t.inverse, self._head)[0])
        stage.inverse_rest.fetch(chunk.slot_of(t.inverse, self._head)[1])
        stage.scores.fetch(chunk.slot_of(t.scores, self._head))

    def load_state(self, states: "Array | None") -> "Fragment":
        return self._warp.load_band(self._own(states)) if states else self._warp.zeros(self._t.key.shape[3])

    def store_state(self, states: "Array | None", state: "Fragment") -> None:
        if states:
            self._warp.store_band(self._own(states), state)

    def _own(self, states: "Array") -> "Array":
        return states[self._index, self._head].T[self._first + self._warp.index * BAND :]


@chunk_kernel(Scan, _TILES, _space, _count_blocks)
def scan(block: "Block", options: None, t: Scan["Array"]) -> None:
    """Here and below, each matmul starts as early as it can, and other work comes before its result's use."""
    own, warp, shared = _Columns(block, t), block.warp, block.shared
    relay = block.relay(own.sample.chunks, lambda step, stage: own.fetch(own.sample.after(step), stage))

    def results(step: "Int32", stage: SimpleNamespace) -> list[tuple["Matrix", "Array"]]:
        chunk = own.sample.after(step)
        by_token = [(stage.values, own.of(t.y, chunk)), (shared.errors, own.of(t.errors, chunk))]
        return [(shared.state, own.saved_in(t.states, chunk)), *by_token]

    with relay.working(results):
        carried = block.carried([own.load_state(t.initial_state)])
        for s in relay.stages():
            [state] = carried.get()
            before = warp.rounded(state)
            recalled, answers = before @ s.key.T, before @ s.query.T

            values = s.values.T.band(warp.index)
            missing = warp.rounded(
                values.load().widened() - s.factors[Factor.KEY_READ].by_column() * recalled
            )
            errors = missing.times(s.inverse.T, plus=missing @ s.inverse_rest.T)
            y = s.factors[Factor.QUERY_READ].by_column() * answers
            kept = s.factors[Factor.DECAY].last() * state

            rounded = warp.rounded(errors)
            y = rounded.times(s.scores.T, plus=y)
            after = warp.rounded(s.factors[Factor.KEY_WRITE].by_column() * errors).times(s.key, plus=kept)

            relay.claim()
            shared.state.band(warp.index).store(before)
            shared.errors.T.band(warp.index).store(rounded)
            values.store(warp.rounded(y))
            carried.set([after])
        own.store_state(t.final_state, *carried.get())


@chunk_kernel(ScanBack, _TILES, _space, _count_blocks)
def scan_back(block: "Block", options: None, t: ScanBack["Array"]) -> None:
    own, warp, shared = _Columns(block, t), block.warp, block.shared
    count = own.sample.chunks
    relay = block.relay(count, lambda step, stage: own.fetch(own.sample.after(count - 1 - step), stage))

    def results(step: "Int32", stage: SimpleNamespace) -> list[tuple["Matrix", "Array"]]:
        chunk = own.sample.after(count - 1 - step)
        return [(shared.state, own.saved_in(t.dstates, chunk)), (stage.values, own.of(t.dvalue, chunk))]

    with relay.working(results):
        carried = block.carried([own.load_state(t.dfinal_state)])
        for s in relay.stages():
            [dstate] = carried.get()
            after, values = warp.rounded(dstate), s.values.T.band(warp.index)
            dwritten, dy = after @ s.key.T, values.load()
            dscored = dy @ s.scores

            kept = s.factors[Factor.DECAY].last() * dstate
            danswers = warp.rounded(s.factors[Factor.QUERY_READ].by_column() * dy.widened())

            derrors = warp.rounded(s.factors[Factor.KEY_WRITE].by_column() * dwritten + dscored)
            dvalue = derrors.times(s.inverse, plus=derrors @ s.inverse_rest)
            before = danswers.times(s.query, plus=kept)
            relay.claim()
            shared.state.band(warp.index).store(after)

            drecalled = warp.rounded(-s.factors[Factor.KEY_READ].by_column() * dvalue)
            before = drecalled.times(s.key, plus=before)
            values.store(warp.rounded(dvalue))
            carried.set([before])
        own.store_state(t.dinitial_state, *carried.get())
