"""Whether a pass is replayed, and from which graphs."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from cutekernels._compat import (
    caches_parametrisations,
    count_dispatch_modes,
    has_dual_level,
    has_function_modes,
    has_ranks,
    is_in_backward,
    saved_tensors_hooks,
)
from cutekernels.dispatch.choice import current
from cutekernels.dispatch.counts import count_passes
from cutekernels.integrations.decoder import capture
from cutekernels.integrations.decoder.buckets import Bucket
from cutekernels.integrations.decoder.graphs import Graphs, Layers
from cutekernels.integrations.decoder.pacing import Pacer
from cutekernels.integrations.decoder.packing import Packing
from cutekernels.integrations.decoder.snapshots import Snapshot
from cutekernels.integrations.memory.budget import UNSEEN_STATE, Budget
from cutekernels.integrations.rewrite import UnsafeError, changed_since
from cutekernels.integrations.rewrite.guards import Guards

_POOL_TO_ACTIVATIONS, _GRADIENT_COPIES = 1.25, 2
_MOST_SHARED_GRADIENTS, _AMPLE = 1 / 64, 1 / 16  # Of the card.
_MOST_CAPTURES = 200


def check_context() -> None:
    """Raises UnsafeError if something around the pass must see each operation, or needs the same bits."""
    if torch.are_deterministic_algorithms_enabled():
        raise UnsafeError("deterministic algorithms are on, and the moment of a capture depends on timing")
    is_watched = count_dispatch_modes() or has_function_modes() or torch.is_anomaly_enabled()
    if is_watched or has_dual_level() or saved_tensors_hooks() is not None or is_in_backward():
        raise UnsafeError("the caller has a mode, hooks on saved tensors or a checkpoint around it")
    if caches_parametrisations():
        raise UnsafeError("the caller caches parametrised weights")


def context_of(device: torch.device) -> object:
    """All of the caller's that a graph has baked in."""
    matmul = torch.backends.cuda.matmul
    return (
        current.request,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.get_default_dtype(),
        matmul.fp32_precision,
        matmul.allow_fp16_accumulation,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
    )


class _Timed(NamedTuple):
    watch: capture.Stopwatch
    bucket: Bucket
    was_replayed: bool


class Replays:
    """The passes of a decoder that may share graphs. The graphs give way when the card's memory is needed."""

    def __init__(self, snapshot: Snapshot, budget: Budget, device: torch.device) -> None:
        self._snapshot, self._budget, self._device = snapshot, budget, device
        self._pacer, self._guards, self._captures = Pacer(), Guards(), 0
        self._graphs: Graphs | None = None
        self._timed: _Timed | None = None
        self._kept = 0.0  # Bytes for each token, in the last eager pass.
        self._draws: set[int] = set()  # How far eager passes have moved the card's generator.
        self._problem: str | None = None  # Why there will be no more captures.

    @property
    def size(self) -> int:
        return self._graphs.pool.size if self._graphs else 0

    def drop(self) -> None:
        self._pacer, self._guards, self._graphs, self._timed = Pacer(), Guards(), None, None
        self._budget.pools.discard(self)

    def run(
        self, packing: Packing, inputs: Sequence[Tensor], layers: Layers
    ) -> tuple[Sequence[Tensor], object] | None:
        """The layers' tensors and their layout, if a replay pays. After UnsafeError, nothing has changed."""
        if (bucket := self._prepare(packing, inputs, layers)) is None:
            return None
        assert self._graphs
        watch, drawn = capture.Stopwatch(self._device), capture.Draws(self._device)
        outputs = self._graphs.run(bucket, packing, inputs)
        watch.stop()
        if self._draws != {drawn.count()}:  # Otherwise the moment of a capture would change all later masks.
            drawn.undo()
            self._give_up("its dropout would draw other numbers in a bucket than in an eager pass")
        self._timed = _Timed(watch, bucket, was_replayed=True)
        count_passes(replayed=1, tokens=packing.tokens, spare=bucket.tokens - packing.tokens)
        return outputs, self._graphs.layout

    def run_eagerly(
        self, packing: Packing, layers: Callable[[], object], kept_all: Callable[[], bool]
    ) -> object:
        """Only a pass that will recompute nothing shows what a graph would take."""
        if self._budget.pools:  # Its backward pass can have no second try.
            self._budget.make_room(int(2 * self._kept * packing.tokens))
        before, drawn = self._budget.card.usage().allocated, capture.Draws(self._device)
        watch = capture.Stopwatch(self._device)
        results = layers()
        watch.stop()
        self._draws.add(drawn.count())
        if kept_all():
            self._kept = max(self._budget.card.usage().allocated - before, 0) / packing.tokens
            self._timed = _Timed(watch, Bucket.of(packing), was_replayed=False)
        return results

    def _prepare(self, packing: Packing, inputs: Sequence[Tensor], layers: Layers) -> Bucket | None:
        """The bucket to replay, which is captured if it is new."""
        if self._problem:
            raise UnsafeError(self._problem)
        if self._guards.changed():
            self.drop()
        self._budget.renew(None)
        self._read_watch()
        if self._graphs and self._graphs.is_irreplaceable:
            raise UnsafeError("a tensor of its layers has changed since a pass that awaits its backward pass")
        ample = _AMPLE * self._budget.usable / max(self._kept, 1)
        if (bucket := self._pacer.choose(Bucket.of(packing), ample)) is None:
            return None
        if self._graphs is None or self._graphs.largest != self._pacer.largest:
            self._graphs = None
            self._check_room(bucket)
            self._graphs = Graphs(bucket, self._snapshot, inputs)
            self._budget.pools.add(self)
        if bucket not in self._graphs.pairs:
            self._capture(self._graphs, bucket, layers)
        return bucket

    def _give_up(self, problem: str) -> NoReturn:
        self.drop()
        self._problem = problem
        raise UnsafeError(problem)

    def _read_watch(self) -> None:
        timed, self._timed = self._timed, None
        if timed and (seconds := timed.watch.read()):
            if timed.was_replayed:
                self._pacer.note_replay(timed.bucket, seconds[1])
            else:
                self._pacer.note_eager(timed.bucket, *seconds)

    def _check_room(self, bucket: Bucket) -> None:
        trained = self._snapshot.trained if torch.is_grad_enabled() else ()
        gradients = sum(held[name].nbytes for held, name in trained)
        copies = _GRADIENT_COPIES + (0 if self._snapshot.has_stepped else UNSEEN_STATE)
        size = _POOL_TO_ACTIVATIONS * self._kept * bucket.tokens + copies * gradients
        if gradients > _MOST_SHARED_GRADIENTS * self._budget.usable and has_ranks():
            self._give_up("other ranks would wait for its large gradients until the end of the pass")
        if not self._budget.can_hold(size):
            self.drop()
            raise UnsafeError("the card has no room for its graphs, or another process uses it")

    def _capture(self, graphs: Graphs, bucket: Bucket, layers: Layers) -> None:
        if self._captures == _MOST_CAPTURES:
            self._give_up("its graphs keep being dropped")
        self._captures += 1
        pythons, torchs, versions = random.getstate(), torch.get_rng_state(), self._snapshot.versions()
        try:
            with self._guards.joining():
                graphs.capture(bucket, layers)
            if name := self._guards.changed():
                raise UnsafeError(changed_since(name))
            if random.getstate() != pythons or not torch.get_rng_state().equal(torchs):
                raise UnsafeError("a pass draws random numbers on the host")
            if not self._snapshot.holds() or self._snapshot.versions() != versions:
                raise UnsafeError("a pass changes its layers' state")
        except Exception as error:  # Code that we do not know can raise anything.
            random.setstate(pythons)
            torch.set_rng_state(torchs)
            self._give_up(
                str(error) if isinstance(error, UnsafeError) else f"its capture failed: {_title(error)}"
            )
        except KeyboardInterrupt:
            self.drop()
            raise
        count_passes(captures=1)


def _title(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"
