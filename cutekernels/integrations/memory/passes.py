"""One pass of a decoder through its checkpointed layers: what each keeps, and where its input waits."""

import contextlib
import functools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint as torchs_checkpoint

from cutekernels._compat import is_bare, is_in_backward, saved_tensors_hooks
from cutekernels.dispatch.counts import count_layers, lose_fusion
from cutekernels.integrations.memory import card as cards
from cutekernels.integrations.memory.budget import Budget, budget_of
from cutekernels.integrations.memory.costs import Costs
from cutekernels.integrations.memory.frames import Frame, Keeps
from cutekernels.integrations.memory.gauge import Gauge
from cutekernels.integrations.memory.offload import Offloaded, can_offload, offload
from cutekernels.integrations.memory.policy import LEAST, Policy, limit_of, saves_memory
from cutekernels.integrations.rewrite import Function, UnsafeError

PLAIN_CHECKPOINT = functools.partial(torchs_checkpoint, use_reentrant=False)
_PLAIN_KEYWORDS = {"use_reentrant", "determinism_check"}


class Pass:
    """A *lean* pass tiles its MLPs, and moves its layers' inputs to the host."""

    def __init__(self, decoder: object, policy: Policy, layers: Sequence[Module], tokens: int) -> None:
        """`decoder` keys what is learnt. `tokens` counts the padding too, as a head may."""
        self._decoder, self._policy, self._layers, self._tokens = decoder, policy, layers, max(tokens, 1)
        self.is_lean, self.count = saves_memory(policy), 0
        self._gauge: Gauge | None = None
        self._offloads = False
        self._offloaded: weakref.ref[Offloaded] | None = None  # The last layer's input.

    def run_layer(self, layer: Module, checkpoint: Function, function: Function, *args: object) -> object:
        """In place of `checkpoint(function, *args)`."""
        given = *args, *getattr(function, "keywords", {}).values()
        hidden = next((each for each in given if isinstance(each, Tensor)), None)
        if hidden is None or not torch.is_grad_enabled():
            return checkpoint(function, *args)
        if not self.count:
            self._begin(hidden)
        self.count += 1
        if not (self._gauge or saves_memory(self._policy)):
            return checkpoint(function, *args)
        keeps = self._choose(layer, checkpoint, args)
        if keeps:
            checkpoint = functools.partial(checkpoint, use_reentrant=False)
        frame = Frame(keeps, self.is_lean, functools.partial(_before_backward, self._gauge, self._offloaded))
        if self._gauge and self._gauge.learns:
            function = functools.partial(self._gauge.watch, layer, function)
        offloaded = self._offload(layer, hidden) if args and hidden is args[0] else None
        count_layers(checkpointed=1, offloaded=offloaded is not None)
        with offloaded.in_place_of(hidden) if offloaded else contextlib.nullcontext():
            outputs = checkpoint(functools.partial(frame.run, function), *args)
        if self._gauge:
            self._gauge.after_layer(frame)
        return outputs

    def finish(self) -> None:
        if self._gauge:
            self._gauge.before_head()

    def _begin(self, hidden: Tensor) -> None:
        if cards.card_of(hidden.device) is None:
            return
        if saved_tensors_hooks() is not None or is_in_backward():
            return _step_aside("the caller has its own hooks on saved tensors, or its own checkpoint")
        self._offloads = True
        if self._policy == LEAST:
            return
        try:
            budget = self._budget_for(hidden.device)
        except UnsafeError as error:
            return _step_aside(str(error))
        costs = budget.costs.setdefault(self._decoder, Costs())
        self._gauge = Gauge(budget, costs, hidden, self._tokens, self._layers)
        self.is_lean = self._gauge.takes_least = self.is_lean and not self._gauge.has_room_for_inputs()

    def _budget_for(self, device: torch.device) -> Budget:
        if (budget := budget_of(device)) is None:
            raise UnsafeError("the allocator is not PyTorch's own, and does not count its memory")
        weights = (next(each.parameters(), None) for each in (self._layers[0], self._layers[-1]))
        if any(each is not None and each.is_cuda and each.device != device for each in weights):
            raise UnsafeError("the layers are on several cards")
        budget.renew(limit_of(self._policy))
        if budget.is_shared:
            raise UnsafeError(
                "another process uses the card. Pass a number of GiB as memory to set its share"
            )
        return budget

    def _choose(self, layer: Module, checkpoint: Function, args: Sequence[object]) -> Keeps:
        if self._gauge is None or self._gauge.learns:
            return Keeps.NOTHING
        if problem := self._gauge.costs.obstacle or _why_not_kept(layer, checkpoint, args):
            _step_aside(problem)
            return Keeps.NOTHING
        return Keeps.ATTENTION if self.is_lean else Keeps.EVERYTHING

    def _offload(self, layer: Module, hidden: Tensor) -> Offloaded | None:
        """The last layer's input would be wanted back at once."""
        self._offloaded = None
        if not (self.is_lean and self._offloads and can_offload(hidden)) or layer is self._layers[-1]:
            return None
        if (offloaded := offload(hidden)) is None:
            lose_fusion(
                "memory", "the host has no room for more of the layers' inputs, so they stay on the card"
            )
            return None
        self._offloaded = weakref.ref(offloaded)
        return offloaded


def _before_backward(gauge: Gauge | None, earlier: weakref.ref[Offloaded] | None, frame: Frame) -> None:
    if gauge:
        gauge.before_backward(frame)
    if earlier and (offloaded := earlier()):
        offloaded.prefetch()


def _step_aside(reason: str) -> None:
    lose_fusion("memory", reason, warns=False)


def _why_not_kept(layer: Module, checkpoint: Function, args: Sequence[object]) -> str | None:
    """A reentrant checkpoint is run as a non-reentrant one, where nothing could tell."""
    keywords = getattr(checkpoint, "keywords", {})
    if getattr(checkpoint, "func", None) is not torchs_checkpoint or keywords.keys() - _PLAIN_KEYWORDS:
        return "its checkpoints are not PyTorch's plain ones"
    is_reentrant = keywords.get("use_reentrant") in (True, None)
    has_gradient = any(isinstance(each, Tensor) and each.requires_grad for each in args)
    if is_reentrant and not (has_gradient and all(map(is_bare, layer.modules()))):
        return "its checkpoints are reentrant, and a layer has a hook or an input that needs no gradient"
    return None
