"""Lets the first pass of a trainer's step check a replayed model for the others, if nothing can change it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.nn import Module, ModuleList

from cutekernels._compat import submodules
from cutekernels.dispatch.context import set_to
from cutekernels.integrations.hf import checkpointing, plain_steps
from cutekernels.integrations.hf.decoders import Decoder
from cutekernels.integrations.hf.steps import Follower, Stances, stances
from cutekernels.integrations.rewrite.subclasses import change_of

if TYPE_CHECKING:
    from transformers import Trainer


class Memo(Follower):
    """For one trainer. A replay runs no code of the layers, so only that around them has to be plain."""

    def __init__(self) -> None:
        super().__init__()
        self._vouched: dict[Module, Any] = {}
        self._has_use = False  # Whether the last pass was replayed.

    @contextlib.contextmanager
    def around(self, trainer: Trainer, batch: object) -> Iterator[None]:
        is_in_step, vouched, self._vouched = self._advance(batch), self._vouched, {}
        this = Stances(vouched if is_in_step and self._has_begun else {}, {})
        decoders = [*this.vouched] or (_plain_decoders(trainer) if self._has_use and self._batches else [])
        self._has_begun = True
        with set_to(stances, this):
            yield
        self._has_use = bool(this.replayed)
        if decoders and self._batches and this.replayed.keys() == {*decoders}:
            self._vouched = this.replayed


def _plain_decoders(trainer: Trainer) -> list[Module]:
    """None of them, unless all else in a pass is plain."""
    outer, decoders = [trainer.model], []
    for module in outer:
        is_decoder = isinstance(change_of(module), Decoder)
        decoders += [module] * is_decoder
        layers = {*checkpointing.layers_of(module)} if is_decoder else set()
        children = (each for each in submodules(module).values() if each is not None)
        outer += [each for each in children if not (isinstance(each, ModuleList) and layers.issuperset(each))]
    return decoders if plain_steps.is_plain(trainer, plain_steps.KEEP_MODEL, outer) else []
