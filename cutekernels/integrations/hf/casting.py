"""Has a trainer's fp32 weights cast once for each step, if only the libraries' code runs among its passes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Parameter

from cutekernels.core.casts import Casts
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.hf import plain_steps
from cutekernels.integrations.hf.steps import Follower
from cutekernels.integrations.memory.budget import UNSEEN_STATE, Budget, budget_of

if TYPE_CHECKING:
    from transformers import Trainer


class Caster(Follower):
    """For one trainer. Its copies give way when the card's memory is needed."""

    size = 0  # The allocator counts them.

    def __init__(self) -> None:
        super().__init__()
        self._casts, self._has_use = Casts(), True
        self._budget: Budget | None = None  # While it keeps copies.

    def drop(self) -> None:
        self._casts.vouch_for(())
        if self._budget:
            self._budget.pools.discard(self)
        self._budget = None

    @contextlib.contextmanager
    def around(self, trainer: Trainer, batch: object) -> Iterator[None]:
        casts = self._begin_pass(trainer, batch)
        try:
            with casts.in_use(trainer.args.device) if casts else contextlib.nullcontext():
                yield
        except BaseException:  # The trainer may try again with a smaller batch.
            self.drop()
            raise

    def _begin_pass(self, trainer: Trainer, batch: object) -> Casts | None:
        if not self._advance(batch):
            return None
        if self._has_use and not self._has_begun:
            self._has_begun = True
            self._begin_step(trainer)
        return self._casts if self._budget else None

    def _begin_step(self, trainer: Trainer) -> None:
        parameters, device = [*trainer.model.parameters()], trainer.args.device
        weights = [each for each in parameters if _is_cast(each, device)]
        self._has_use = 2 * (count := _count(weights)) > _count(parameters)  # Adapters are not worth a walk.
        if not self._has_use or (budget := budget_of(device)) is None:
            return self.drop()
        budget.renew(None)
        if not plain_steps.is_plain(trainer, plain_steps.KEEP_WEIGHTS, trainer.model.modules()):
            return self._give_up("code of your own runs among a step's passes")
        trained = 0 if trainer.optimizer.state else sum(t.nbytes for t in parameters if t.requires_grad)
        if not (self._budget or budget.can_hold(2 * count + UNSEEN_STATE * trained)):
            return self._give_up("the card has no room for their copies")
        self._casts.vouch_for(weights)
        self._budget = budget
        budget.pools.add(self)

    def _give_up(self, problem: str) -> None:
        self.drop()
        lose_fusion("optimizer", f"fp32 weights are cast in each pass, because {problem}", warns=False)


def _is_cast(weight: Tensor, device: torch.device) -> bool:
    is_matrix = type(weight) is Parameter and weight.ndim > 1 and weight.is_contiguous()
    return is_matrix and weight.dtype == torch.float32 and weight.device.type == device.type


def _count(tensors: list[Tensor]) -> int:
    return sum(each.numel() for each in tensors)
