"""A language model tells its decoder which positions the loss will read."""

import functools
import inspect
from typing import Any

from torch.nn import Module

from cutekernels._compat import constant_when_compiled
from cutekernels.integrations.decoder.readers import Reading, announcing
from cutekernels.integrations.hf import trl
from cutekernels.integrations.hf.checkpointing import with_second_try
from cutekernels.integrations.rewrite.subclasses import NewForward


class LabelReader(NewForward):
    """For a model that keeps its own loss."""

    names = ("labels",)

    def run(
        self, module: Module, stock: type[Module], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        reading = reading_of(labels_place(stock), args, kwargs)
        forward = functools.partial(stock.forward, module, *args, **kwargs)
        return with_second_try(functools.partial(announcing, reading, forward), args, kwargs)


@constant_when_compiled
def labels_place(stock: type[Module]) -> int | None:
    """Among the forward pass's positional arguments."""
    return _place_in(stock.forward)


@functools.cache
def _place_in(forward: Any) -> int | None:
    parameters = list(inspect.signature(forward).parameters)[1:]
    return parameters.index("labels") if "labels" in parameters else None


def labels_in(place: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return args[place] if place is not None and place < len(args) else kwargs.get("labels")


def reading_of(place: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Reading:
    labels, shifted, kept = (
        labels_in(place, args, kwargs),
        kwargs.get("shift_labels"),
        kwargs.get("logits_to_keep"),
    )
    generates = labels is None and type(kept) is int and kept == 1
    return Reading(
        labels=labels if shifted is None else shifted,
        are_shifted=shifted is not None,
        ignore_index=kwargs.get("ignore_index", -100),
        generates=generates,
        is_trls=bool(kwargs.get(trl.KEYWORD)),
        real=kwargs.get("attention_mask"),
        positions=kwargs.get("position_ids"),
    )
