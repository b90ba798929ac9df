"""Finds the graphs that were captured with a decoder as it now stands, and with the caller's settings."""

import threading
from collections.abc import Callable, Collection

import torch
from torch.nn import Module, Parameter

from cutekernels._compat import has_gradient_hooks, is_under_fsdp
from cutekernels.core.sharded import is_sharded
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.decoder import capture
from cutekernels.integrations.decoder.replays import Replays, check_context, context_of
from cutekernels.integrations.decoder.snapshots import Snapshot
from cutekernels.integrations.hf import checkpointing, steps
from cutekernels.integrations.hf.looks import LIBRARIES, look_at
from cutekernels.integrations.hf.packed_loops import PackedLoop
from cutekernels.integrations.hf.stacks import Proof
from cutekernels.integrations.memory.budget import Budget, budget_of
from cutekernels.integrations.probes.purity import prove_pure
from cutekernels.integrations.rewrite import UnsafeError
from cutekernels.integrations.rewrite.guards import Guards
from cutekernels.integrations.rewrite.subclasses import stock_class

_KEPT_STANCES = 4  # Such as training, a reference pass and evaluation.
_KEPT_CONTEXTS = 2  # For each, such as with gradients and without.
_MOST_MISSES, _HITS_FOR_A_MISS = 32, 16  # A new stance takes as long as a pass to make.


def step_aside(reason: str) -> None:
    lose_fusion("graphs", reason, warns=False)


class Stance:
    """A decoder's layers in one state."""

    def __init__(
        self, decoder: Module, children: Collection[str], budget: Budget, lock: threading.Lock
    ) -> None:
        self.snapshot, self.look = Snapshot(decoder, children, LIBRARIES), look_at(decoder, children)
        self._budget, self._lock, self._guards, self._problem = budget, lock, Guards(), ""
        self._replays: list[tuple[object, Replays]] = []  # The last that was used comes first.
        try:
            self._guards = _prove_replayable(self.snapshot)
        except UnsafeError as error:
            self._problem = str(error)

    def is_of(self, decoder: Module) -> bool:
        return self.snapshot.is_of(decoder) and self.snapshot.holds() and not self._guards.changed()

    def run(self, proof: Proof, loop: PackedLoop, eager: Callable[[], object]) -> tuple[object, bool]:
        """The loop's results, and whether they are from a graph."""
        try:
            replays = self._replays_for(proof, loop)
        except UnsafeError as error:
            step_aside(str(error))
            return eager(), False
        try:
            with self._lock:
                replayed = replays.run(loop.packing, loop.inputs, loop.run)
            if replayed is not None:
                self._note_replay(loop.decoder)
                return loop.results(*replayed), True
        except UnsafeError as error:
            step_aside(str(error))
        return replays.run_eagerly(loop.packing, eager, checkpointing.keeps_all), False

    def _note_replay(self, decoder: Module) -> None:
        """For a trainer's next pass. A weight's hook would run before that, and could change anything."""
        if (this := steps.stances.get()) is None:
            return
        weights = (held[name] for held, name in self.snapshot.trained)
        if decoder in this.vouched or not any(map(has_gradient_hooks, weights)):
            this.replayed[decoder] = self

    def _replays_for(self, proof: Proof, loop: PackedLoop) -> Replays:
        if self._problem:
            raise UnsafeError(self._problem)
        if checkpointing.is_left_to_stock(loop.decoder):
            raise UnsafeError('its layers are checkpointed, and memory is "stock"')
        device = loop.inputs[0].device
        key = proof, context_of(device), loop.form
        found = next((each for each in self._replays if each[0] == key), None)
        found = found or (key, Replays(self.snapshot, self._budget, device))
        self._replays = [found, *(each for each in self._replays if each is not found)][:_KEPT_CONTEXTS]
        return found[1]


class Replayer:
    """For one decoder."""

    def __init__(self) -> None:
        self._stances: list[Stance] = []  # The last that was used comes first.
        self._misses, self._why, self._threads = 0.0, "its layers keep changing", set[int]()
        self._lock = threading.Lock()  # A capture changes the layers for its duration.

    def forget(self) -> None:
        """Which frees the graphs."""
        self._stances = []

    def stance_of(self, decoder: Module, children: Collection[str], device: torch.device) -> Stance | None:
        """None if this pass cannot be replayed."""
        if not capture.can_capture(device):
            return None
        with self._lock:
            self._threads.add(threading.get_ident())
        try:
            if len(self._threads) > 1:
                self.forget()
                raise UnsafeError("it is called from several threads")
            if (budget := budget_of(device)) is None:
                raise UnsafeError("the allocator is not PyTorch's own, and does not count its memory")
            check_context()
            vouched = this.vouched.get(decoder) if (this := steps.stances.get()) else None
            found = vouched or self._find(decoder, children, budget)
        except UnsafeError as error:
            step_aside(str(error))
            return None
        self._stances = [found, *(each for each in self._stances if each is not found)][:_KEPT_STANCES]
        return found

    def _find(self, decoder: Module, children: Collection[str], budget: Budget) -> Stance:
        if self._misses >= _MOST_MISSES:
            self.forget()
            raise UnsafeError(self._why)
        for stance in self._stances:
            if stance.is_of(decoder):
                self._misses = max(self._misses - 1 / _HITS_FOR_A_MISS, 0)
                return stance
        self._misses += 1
        try:
            new = Stance(decoder, children, budget, self._lock)
        except Exception as error:  # Code that we do not know can raise anything.
            self._why = str(error) if isinstance(error, UnsafeError) else "its layers' state cannot be read"
            raise UnsafeError(self._why) from error
        modules = {*map(id, new.snapshot.modules)}  # One that has been replaced must not be kept alive.
        self._stances = [each for each in self._stances if modules.issuperset(map(id, each.snapshot.modules))]
        return new


def _prove_replayable(snapshot: Snapshot) -> Guards:
    tensors = snapshot.tensors
    if any(map(is_under_fsdp, snapshot.modules)) or is_sharded(*tensors):
        raise UnsafeError("its weights are sharded")
    if len({each.device for each in tensors if each.ndim or not each.is_cpu}) > 1:
        raise UnsafeError("its tensors are on several devices")
    if any(each.requires_grad and type(each) is not Parameter for each in tensors):
        raise UnsafeError("a tensor that it trains is not a plain parameter")
    return prove_pure(dict.fromkeys(map(stock_class, snapshot.modules)), snapshot.helpers, LIBRARIES)
