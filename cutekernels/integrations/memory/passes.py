"""One pass of a decoder through its checkpointed layers: what each keeps, and where its input waits."""

import contextlib
import functools
import weakref
from collections.abc import MutableMapping, MutableSequence, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint as torchs_checkpoint

from cutekernels._compat import is_bare, is_in_backward, saved_tensors_hooks, tree_leaves
from cutekernels.dispatch.counts import count_layers, lose_fusion
from cutekernels.integrations.memory import card as cards
from cutekernels.integrations.memory.budget import Budget, budget_of
from cutekernels.integrations.memory.costs import Costs
from cutekernels.integrations.memory.frames import Frame, Keeps
from cutekernels.integrations.memory.gauge import Gauge
from cutekernels.integrations.memory.offload import Offloaded, can_offload, offload
from cutekernels.integrations.memory.policy import LEAST, Policy, limit_of, saves_memory
from cutekernels.integrations.memory.settings import AsItFirstRan
from cutekernels.integrations.rewrite import Function, UnsafeError

_PLAIN_CHECKPOINT = functools.partial(torchs_checkpoint, use_reentrant=False)
_PLAIN_KEYWORDS = {"use_reentrant", "determinism_check"}


class Pass:
    """A *lean* pass tiles its MLPs, and moves its layers' inputs to the host."""

    def __init__(self, decoder: object, policy: Policy, layers: Sequence[Module], tokens: int) -> None:
        """`decoder` keys what is learnt. `tokens` counts the padding too, as a head may."""
        self._decoder, self._policy, self._layers, self._tokens = decoder, policy, layers, max(tokens, 1)
        self.is_lean, self.count = saves_memory(policy), 0
        self._gauge: Gauge | None = None
        self._frames: list[Frame] = []
        self._offloads = False
        self._offloaded: weakref.ref[Offloaded] | None = None  # The last layer's input.

    @property
    def keeps_all(self) -> bool:
        """Whether no layer so far will be recomputed."""
        return sum(each.keeps is Keeps.EVERYTHING for each in self._frames) == self.count

    def run_layer(self, layer: Module, users: Function | None, function: Function, *args: object) -> object:
        """In place of `users(function, *args)`, if the user has checkpoints."""
        checkpoint, keywords = users or _PLAIN_CHECKPOINT, [*getattr(function, "keywords", {}).values()]
        hidden = next((each for each in (*args, *keywords) if isinstance(each, Tensor)), None)
        if hidden is None or not torch.is_grad_enabled():
            return checkpoint(function, *args)
        if not self.count:
            self._begin(hidden)
        self.count += 1
        if not (self._gauge or saves_memory(self._policy)):
            return checkpoint(function, *args)
        is_plain, keeps = _is_plain(checkpoint), self._choose(layer, checkpoint, args, keywords)
        function = function if users else AsItFirstRan(layer, function)
        if keeps:
            checkpoint = functools.partial(checkpoint, use_reentrant=False)
        frame = Frame(keeps, self.is_lean, functools.partial(_before_backward, self._gauge, self._offloaded))
        self._frames.append(frame)
        if self._gauge and self._gauge.learns:
            function = functools.partial(self._gauge.watch, layer, function)
        offloaded = self._offload(layer, hidden) if is_plain and args and hidden is args[0] else None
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

    def _choose(
        self, layer: Module, checkpoint: Function, args: Sequence[object], keywords: Sequence[object]
    ) -> Keeps:
        if not _is_plain(checkpoint):
            problem = "its checkpoints are not PyTorch's plain ones"
        elif self._gauge is None or self._gauge.learns:
            return Keeps.NOTHING
        elif self._gauge.costs.obstacle:
            problem = self._gauge.costs.obstacle
        elif _must_stay_reentrant(layer, checkpoint, args, keywords):
            problem = "its checkpoints are reentrant, and others could give its layers other gradients"
        else:
            return Keeps.ATTENTION if self.is_lean else Keeps.EVERYTHING
        _step_aside(problem)
        return Keeps.NOTHING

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


def _is_plain(checkpoint: Any) -> bool:
    return (
        getattr(checkpoint, "func", None) is torchs_checkpoint
        and checkpoint.keywords.keys() <= _PLAIN_KEYWORDS
    )


def _must_stay_reentrant(
    layer: Module, checkpoint: Any, args: Sequence[object], keywords: Sequence[object]
) -> bool:
    """Such a checkpoint passes gradients only to positional tensors, and only from the layer's results."""
    if checkpoint.keywords.get("use_reentrant") not in (True, None):
        return False
    may_hand_on = any(isinstance(each, (MutableMapping, MutableSequence)) for each in (*args, *keywords))
    is_cut = not any(map(_needs_gradient, args)) or any(map(_needs_gradient, tree_leaves(keywords)))
    return may_hand_on or is_cut or not all(map(is_bare, layer.modules()))


def _needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
