"""One card's room for what layers keep. Nothing is planned ahead: room is made just before it is needed."""

import collections
import math
import weakref
from collections.abc import Callable
from typing import Protocol

import torch

from cutekernels._compat import count_collectives
from cutekernels.dispatch import signal
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.memory import card as cards
from cutekernels.integrations.memory.card import Card, Usage
from cutekernels.integrations.memory.costs import Costs
from cutekernels.integrations.memory.frames import Frame
from cutekernels.integrations.memory.policy import GIB
from cutekernels.integrations.rewrite.subclasses import Result

UNSEEN_STATE = 3  # Copies of each trained weight that an optimiser's first step may add to the peak.
_MARGIN = 0.1  # Of what the process may use, for fragments and for what is not foreseen.
_SMALLEST_MARGIN = GIB
_MARGIN_OF_LIMIT = 1 / 32


class Held(Protocol):
    """Memory that the allocator counts as free and cannot hand out, as that of CUDA graphs."""

    @property
    def size(self) -> int: ...

    def drop(self) -> None: ...


class Budget:
    def __init__(self, card: Card) -> None:
        self.card, self.is_shared = card, False
        self.costs = weakref.WeakKeyDictionary[object, Costs]()  # By decoder.
        self._frames = collections.deque[weakref.ref[Frame]]()  # Those that keep something, the oldest first.
        self.pools = weakref.WeakSet[Held]()
        self.usable, self._limit = 0, math.inf
        self._caution = 0  # It widens the margins after each surprise.
        self._peak = 0  # When the limit was last checked.
        self._least = 0.0  # In GiB, once the limit has been out of reach.

    def renew(self, limit: int | None) -> None:
        """For a new pass. With no limit, another process on the card gets all that can be spared."""
        self.usable, is_shared = self.card.capacity()
        if (limit or math.inf) != self._limit:
            self._limit, self._caution, self._least = limit or math.inf, 0, 0.0
        if (is_shared := is_shared and limit is None) and not self.is_shared:
            self.drop_all()
            self.drop_pools()
            self.card.give_back()
        self.is_shared = is_shared
        self._frames = collections.deque(map(weakref.ref, self._keepers()))
        self.check_limit(could_take_less=False)

    def add(self, frame: Frame) -> None:
        self._frames.append(weakref.ref(frame))

    def room(self, usage: Usage) -> float:
        on_card = self.usable - max(_MARGIN * self.usable, _SMALLEST_MARGIN) - usage.stranded
        used = usage.allocated + sum(each.size for each in self.pools)
        return min(on_card, self._limit * (1 - _MARGIN_OF_LIMIT)) - self._caution - used

    def can_hold(self, size: float) -> bool:
        """Whether a pool of this size would still leave room for the most that the process has ever used."""
        usage = self.card.usage()
        return not self.is_shared and self.room(usage) >= size + usage.peak - usage.allocated

    def make_room(self, size: int, usage: Usage | None = None) -> Usage:
        """As far as it can. Every layer gives up the rest before any gives up attention's output."""
        usage = usage or self.card.usage()
        if self.room(usage) < size:
            self.drop_pools()
        while self.room(usage) < size and (keepers := self._keepers()):
            max(keepers, key=lambda frame: frame.keeps).shed()
            usage = self.card.usage()
        return usage

    def drop_all(self) -> bool:
        """Returns whether anything was kept."""
        for frame in (keepers := self._keepers()):
            while frame.keeps:
                frame.shed()
        return bool(keepers)

    def back_off(self) -> bool:
        """After running out of memory. Returns whether that freed any. The next pass learns anew."""
        if was_keeping := self.drop_all() | self.drop_pools():
            self._caution += int(_MARGIN * self.usable / 2)
            self.costs.clear()
        return was_keeping

    def check_limit(self, could_take_less: bool) -> None:
        """Of all that has run since the last check."""
        if self._limit == math.inf:
            return
        usage = self.card.usage()
        reached, self._peak = usage.peak if usage.peak > self._peak else usage.allocated, usage.peak
        if reached > self._limit and could_take_less:
            self._caution += int(reached - self._limit)
        elif reached > max(self._limit, self._least * GIB):
            least = self._least = math.ceil(10 * reached / GIB) / 10
            message = f"memory={self._limit / GIB:.4g} cannot be met. The least so far is {least} GiB"
            lose_fusion("memory", message, warns=False)
            signal.warn(message, f"cutekernels.patch: {message}", UserWarning)

    def drop_pools(self) -> bool:
        """Returns whether there were any. The allocator takes their memory back when it runs short."""
        for each in (pools := [*self.pools]):
            each.drop()
        return bool(pools)

    def _keepers(self) -> list[Frame]:
        return [frame for each in tuple(self._frames) if (frame := each()) is not None and frame.keeps]


budgets: dict[torch.device, Budget] = {}


def budget_of(device: torch.device) -> Budget | None:
    if device not in budgets and (card := cards.card_of(device)) is not None and card.is_gauged:
        budgets[device] = Budget(card)
    return budgets.get(device)


def make_room(device: torch.device, size: int) -> None:
    """For a large tensor that earlier passes may not have needed."""
    if (budget := budgets.get(device)) is not None:
        budget.make_room(size)


def drop_pools() -> None:
    for budget in tuple(budgets.values()):
        budget.drop_pools()


def clear_the_way() -> None:
    """For a pass that can have no second try. Graphs may stay while half of the card is free."""
    for budget in tuple(budgets.values()):
        budget.drop_all()
        if budget.pools:
            budget.make_room(budget.usable // 2)


def with_second_try(forward: Callable[[], Result]) -> Result:
    """If it runs out of memory while some is kept, it runs again without, on the same random numbers.

    It cannot if it has talked to other ranks, which would not repeat their part.
    """
    if torch.compiler.is_compiling():
        return forward()
    if not (used := {device: each for device, each in budgets.items() if each.costs or each.pools}):
        return forward()
    cuda = [device for device in used if device.type == "cuda"]
    if cuda and torch.cuda.is_current_stream_capturing():
        return forward()
    on_host, on_cards = torch.get_rng_state(), [*map(torch.cuda.get_rng_state, cuda)]
    collectives = count_collectives()
    try:
        return forward()
    except torch.OutOfMemoryError:
        if not sum(each.back_off() for each in used.values()) or count_collectives() != collectives:
            raise
    lose_fusion("memory", "a pass ran out of memory, and was run again with nothing kept", warns=False)
    torch.set_rng_state(on_host)
    for device, state in zip(cuda, on_cards, strict=True):
        torch.cuda.set_rng_state(state, device)
    return forward()
