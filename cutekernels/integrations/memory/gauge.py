"""Follows one pass on its card: it makes room ahead of each layer and of the head, and learns their costs."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import Module

from cutekernels._compat import after_backward, count_collectives, is_in_backward, version_of
from cutekernels.integrations.memory.budget import Budget
from cutekernels.integrations.memory.card import Usage
from cutekernels.integrations.memory.costs import Costs
from cutekernels.integrations.memory.frames import Frame, Keeps
from cutekernels.integrations.memory.policy import size_of
from cutekernels.integrations.rewrite import Function


class Gauge:
    def __init__(
        self, budget: Budget, costs: Costs, hidden: Tensor, tokens: int, layers: Sequence[Module]
    ) -> None:
        """`hidden` is the first layer's input, and `tokens` those of the head."""
        self._budget, self.costs, self._tokens, self._layers = budget, costs, tokens, len(layers)
        self._rows, self._input = max(hidden.shape[:-1].numel(), 1), size_of(hidden)
        self.learns = not costs.are_known  # Then the pass keeps nothing.
        self.takes_least = False  # Whether the pass could not have done with less.
        if self.learns:
            trained = ([each for each in layer.parameters() if each.requires_grad] for layer in layers)
            costs.gradients = max(sum(each.numel() * each.itemsize for each in own) for own in trained)
        self._forward = 0  # The most that a layer of this pass has allocated.
        self._usage = budget.make_room(int(costs.per_token * self._rows))
        self._before_head: Usage | None = None
        self._is_ample = False  # Whether the whole backward pass is sure of its room.

    def has_room_for_inputs(self) -> bool:
        """Whether the pass would fit with plain checkpoints."""
        if self.learns:
            return False
        layer = self.costs.backward(int(self.costs.per_token * self._rows), recomputes=True)
        size = self._layers * self._input + max(layer, self.costs.head(self._tokens))
        return self._budget.room(self._budget.make_room(size)) >= size

    def after_layer(self, frame: Frame) -> None:
        usage = self._budget.card.usage()
        self._forward = max(self._forward, usage.turnover - self._usage.turnover)
        self._budget.add(frame)
        self._usage = self._budget.make_room(self._forward, usage)

    def before_head(self) -> None:
        self.costs.per_token = self._forward / self._rows
        head = 0 if self.learns else self.costs.head(self._tokens)
        self._before_head = self._budget.make_room(head)

    def before_backward(self, frame: Frame) -> None:
        if not self._is_ample:
            usage = self._budget.card.usage()
            if self._before_head is not None:
                self._leave_head(self._before_head, usage)
            recomputes = frame.keeps is not Keeps.EVERYTHING
            self._budget.make_room(self.costs.backward(self._forward, recomputes) + self._input, usage)

    def watch(self, layer: Module, function: Function, *args: object) -> object:
        """Call the layer, and note any effect that its recomputation has outside it."""
        if not is_in_backward():
            return function(*args)
        collectives, buffers = count_collectives(), _versions(layer)
        try:
            return function(*args)
        finally:  # A checkpoint ends a recomputation by an exception.
            if count_collectives() != collectives:
                self.costs.obstacle = "a layer talks to other ranks, which must all recompute alike"
            elif _versions(layer) != buffers:
                self.costs.obstacle = "a layer changes its buffers each time that it runs"

    def _leave_head(self, before: Usage, after: Usage) -> None:
        self._before_head = None
        self.costs.note_head(self._tokens, before, after)
        most = self.costs.backward(self._forward, recomputes=True) + self._layers * self.costs.gradients
        self._is_ample = self._budget.room(after) > 2 * most
        if is_in_backward():
            after_backward(lambda: self._budget.check_limit(could_take_less=not self.takes_least))


def _versions(layer: Module) -> list[tuple[int, int]]:
    return [(id(each), each.is_inference() or version_of(each)) for each in layer.buffers()]
