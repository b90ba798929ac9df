"""A card for `memory` on the CPU. It counts what layers keep, beside whatever a test says that it holds."""

import torch

from cutekernels.integrations.memory import budget, card
from cutekernels.integrations.memory.policy import GIB

LAYER, ATTENTION = (
    GIB,
    GIB // 8,
)  # What a layer that keeps everything holds, and one that keeps attention's output.


class PretendCard:
    churn = 2**20  # What has come and gone between two readings.

    is_gauged = True

    def __init__(self, monkeypatch):
        self.usable, self.others, self.is_shared, self.gave_back = 80 * GIB, 0, False, False
        self.peak = self.turnover = 0
        monkeypatch.setattr(card, "card_of", lambda device: self if device.type == "cpu" else None)
        monkeypatch.setattr(budget, "budgets", {})

    def leave_room_for(self, size):
        """Beside the margin."""
        self.others = int(0.9 * self.usable - size)

    @property
    def kept(self):
        """What each layer that keeps anything keeps."""
        own = budget.budgets.get(torch.device("cpu"))
        return [frame.keeps.name for frame in own._keepers()] if own else []

    def usage(self):
        allocated = self.others + sum(LAYER if each == "EVERYTHING" else ATTENTION for each in self.kept)
        self.peak, self.turnover = max(self.peak, allocated), self.turnover + self.churn
        return card.Usage(allocated, 0, self.peak, self.turnover)

    def capacity(self):
        return card.Capacity(self.usable, self.is_shared)

    def give_back(self):
        self.gave_back = True
