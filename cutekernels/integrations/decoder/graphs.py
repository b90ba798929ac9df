"""A decoder's layers in one state, as a forward and a backward graph for each bucket.

The graphs read and write fixed buffers, and the caller only ever gets copies. A backward pass whose
activations have been overwritten replays its forward graph again.
"""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import get_gradient_edge
from torch.nn import Parameter

from cutekernels._compat import add_each, copy_each, is_graph_kept, zero_each
from cutekernels.core import casts
from cutekernels.core.accumulation import totals_of
from cutekernels.core.sizes import round_up
from cutekernels.dispatch.tally import Tally, withheld
from cutekernels.integrations.decoder import capture
from cutekernels.integrations.decoder.buckets import Bucket, FixedPacking
from cutekernels.integrations.decoder.packing import Packing
from cutekernels.integrations.decoder.snapshots import Slot, Snapshot

# Its inputs and its outputs are all `[1, tokens, ...]`. It also returns how those are laid out.
Layers = Callable[[FixedPacking, list[Tensor]], tuple[list[Tensor], object]]


class _Graph(NamedTuple):
    launch: Callable[[], None]
    tally: Tally

    def replay(self) -> None:
        self.launch()
        self.tally.repeat()


class _Pair(NamedTuple):
    rows: FixedPacking
    forward: _Graph
    backward: _Graph | None
    gradients: dict[int, Tensor]  # By the place among the inputs and then the weights. They lie in the pool.


@dataclasses.dataclass
class _Run:
    """What a backward pass needs of its forward pass, beside the tensors that autograd saves."""

    pair: _Pair
    table: Tensor
    tokens: int
    draws: capture.Draws
    versions: Sequence[int] = ()
    storages: Sequence[object] = ()  # The backward graph reads them, whatever becomes of the model.


class Graphs:
    def __init__(self, largest: Bucket, snapshot: Snapshot, inputs: Sequence[Tensor]) -> None:
        """`inputs` are those of any pass."""
        self.largest, self._snapshot, self._device = largest, snapshot, inputs[0].device
        self.pool, self.pairs = capture.Pool(self._device), dict[Bucket, _Pair]()
        self._table = inputs[0].new_zeros(sum(round_up(size, 4) for size in largest.sizes), dtype=torch.int32)
        self._inputs = [each.new_zeros(1, largest.tokens, *each.shape[2:]) for each in inputs]
        self._needs = [each.requires_grad and torch.is_grad_enabled() for each in inputs]
        self._trained = snapshot.trained if torch.is_grad_enabled() else []
        self._outputs: list[Tensor] = []  # This and the next two are made in the first capture.
        self._upstream: dict[int, Tensor] = {}
        self._reached: dict[int, set[int]] = {}  # The places that each output has a gradient for.
        self._casts: set[casts.Copy] = set()
        self.layout: object = None
        self._lock = threading.Lock()
        self._owner: weakref.ref[_Run] | None = None  # The pass whose activations are in the pool.

    def capture(self, bucket: Bucket, layers: Layers) -> None:
        rows, sources, outputs = FixedPacking(bucket, self._table), list[Tensor](), list[Tensor]()
        gradients: dict[int, Tensor] = {}

        def forward() -> None:
            given = zip(self._inputs, self._needs, strict=True)
            inputs = [each[:, : bucket.tokens].detach().requires_grad_(needs) for each, needs in given]
            with _stand_ins(self._trained) as weights, _autocast(self._device, cache_enabled=False):
                sources[:], (outputs[:], self.layout) = inputs + weights, layers(rows, inputs)
            self._outputs = self._outputs or [each.new_empty(each.shape) for each in outputs]
            copy_each(
                [each[:, : bucket.tokens] for each in self._outputs], [each.detach() for each in outputs]
            )

        def backward() -> None:
            ends, upstream = [outputs[at] for at in self._upstream], self._upstream.values()
            given = [each[:, : bucket.tokens] for each in upstream]
            needed = [at for at, each in enumerate(sources) if each.requires_grad]
            with _autocast(self._device, enabled=False):
                found = torch.autograd.grad(ends, [sources[at] for at in needed], given, allow_unused=True)
            dense = {at: t.contiguous() for at, t in zip(needed, found, strict=True) if t is not None}
            gradients.update({at: self.pool.lend(each) for at, each in dense.items()})
            sources.clear()
            outputs.clear()

        with self._lock:
            first = self._capture(forward)
            flows = (at for at, each in enumerate(outputs) if each.requires_grad)
            self._upstream = self._upstream or {at: torch.zeros_like(self._outputs[at]) for at in flows}
            self._reached = self._reached or {
                at: _reached_from(outputs[at], sources) for at in self._upstream
            }
            second = self._capture(backward) if self._upstream else None
            self.pairs[bucket] = _Pair(rows, first, second, gradients)

    def run(self, bucket: Bucket, packing: Packing, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The GPU is at work before autograd is told, which takes long with many weights."""
        run = _Run(self.pairs[bucket], bucket.table_for(packing), packing.tokens, capture.Draws(self._device))
        with self._lock:
            self._replay_forward(run, inputs)
            outputs = [each[:, : run.tokens].clone() for each in self._outputs]
        if not run.pair.backward:
            return tuple(outputs)
        return _Replay.apply(self, run, outputs, *inputs, *(held[name] for held, name in self._trained))

    @property
    def is_irreplaceable(self) -> bool:
        """Whether the pool holds activations that are still needed, and that no replay could make again."""
        owner = self._owner() if self._owner else None
        return owner is not None and owner.versions != self._snapshot.versions()

    def forward(self, ctx: Any, run: _Run, outputs: list[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, weights = tensors[: len(self._inputs)], tensors[len(self._inputs) :]
        ctx.run, run.versions, run.storages = run, self._snapshot.versions(), self._snapshot.storages()
        ctx.save_for_backward(*(each.clone() for each in inputs), *weights)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(each for at, each in enumerate(outputs) if at not in self._upstream))
        return tuple(outputs)

    def backward(
        self, ctx: Any, tensors: Sequence[Tensor], upstream: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        run = ctx.run
        given = {at: each for at in self._upstream if (each := upstream[at]) is not None}
        with self._lock:
            if not (self._owner and self._owner() is run):
                if run.versions != self._snapshot.versions():
                    raise RuntimeError("a tensor of the layers has been modified by an inplace operation")
                with run.draws.again():
                    self._replay_forward(run, tensors[: len(self._inputs)])
            self.pool.take_turn()
            zero_each([*self._upstream.values()])
            for at, gradient in given.items():
                self._upstream[at][:, : run.tokens] = gradient
            run.pair.backward.replay()
            self._owner = None
            gradients = self._hand_over(ctx, set().union(*map(self._reached.__getitem__, given)))
        return [*map(gradients.get, range(len(tensors)))]

    def _capture(self, function: Callable[[], None]) -> _Graph:
        with withheld() as tally, casts.baking(self._casts):
            return _Graph(self.pool.capture(function), tally)

    def _replay_forward(self, run: _Run, inputs: Sequence[Tensor]) -> None:
        self.pool.take_turn()
        casts.renew(self._casts)
        self._table[: len(run.table)].copy_(run.table, non_blocking=True)
        sources = run.pair.rows.sources
        for each, buffer in zip(inputs, self._inputs, strict=True):
            torch.index_select(each[0].detach(), 0, sources, out=buffer[0, : len(sources)])
        run.pair.forward.replay()
        self._owner = weakref.ref(run) if run.pair.backward else None

    def _hand_over(self, ctx: Any, reached: set[int]) -> dict[int, Tensor]:
        """Copies of the gradients, but for those that it can add to the weights' own in a few launches."""
        found = {at: each for at, each in ctx.run.pair.gradients.items() if at in reached}
        found |= {at: found[at][:, : ctx.run.tokens] for at in range(len(self._inputs)) if at in found}
        weights = [at for at in found if at >= len(self._inputs)]
        if totals := totals_of(ctx, weights):
            add_each(totals, [*map(found.pop, weights)])
        copies = {at: torch.empty_like(each) for at, each in found.items()}
        if copies:
            copy_each([*copies.values()], [*found.values()])
        return copies


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: Graphs, *given: Any) -> tuple[Tensor, ...]:
        ctx.graphs = graphs
        return graphs.forward(ctx, *given)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        gradients = ctx.graphs.backward(ctx, tensors, upstream)
        if not is_graph_kept():  # A loss that the caller keeps must not keep the pool.
            del ctx.graphs, ctx.run
        return None, None, None, *gradients


def _reached_from(output: Tensor, sources: Sequence[Tensor]) -> set[int]:
    nodes = [get_gradient_edge(output).node]
    seen = {*nodes}
    for node in nodes:
        following = {each for each, _ in node.next_functions if each is not None} - seen
        nodes += following
        seen |= following
    leaves = {id(getattr(each, "variable", None)) for each in nodes}
    return {at for at, each in enumerate(sources) if id(each) in leaves}


@contextlib.contextmanager
def _stand_ins(slots: Sequence[Slot]) -> Iterator[list[Tensor]]:
    """New leaves in the weights' memory. A weight's hooks and its place in autograd stay out of a graph."""
    weights = [held[name] for held, name in slots]
    leaves: list[Tensor] = [Parameter(each.detach()) for each in weights]
    try:
        for (held, name), leaf in zip(slots, leaves, strict=True):
            held[name] = leaf
        yield leaves
    finally:
        for (held, name), weight in zip(slots, weights, strict=True):
            held[name] = weight


def _autocast(device: torch.device, **changes: Any) -> torch.autocast:
    now: dict[str, Any] = {
        "dtype": torch.get_autocast_dtype(device.type),
        "enabled": torch.is_autocast_enabled(device.type),
    }
    return torch.autocast(device.type, **now | changes)
