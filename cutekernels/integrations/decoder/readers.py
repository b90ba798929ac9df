"""Whether anything reads a decoder's outputs at the padding, where unpadding leaves zeros.

Labels say so in advance. For any other loss, the gradient shows it afterwards.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels._compat import after_backward, is_forward_ad_enabled, is_in_backward, saved_tensors_hooks
from cutekernels.dispatch.caller import call_as, caller
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.memory.transfers import Transfer
from cutekernels.integrations.rewrite.guards import home_of

Result = TypeVar("Result")
READS_PADDING = "the loss reads a padded position"
_TOO_LATE = (
    f"{READS_PADDING}. This step's outputs had zeros there, and later batches stay padded. "
    "Mask the loss, or pass attention=False and unpad=False to cutekernels.patch"
)


class Reading(NamedTuple):
    """What a language model was asked for."""

    labels: object = None
    are_shifted: bool = False
    ignore_index: int = -100
    generates: bool = False
    is_trls: bool = False  # Whether it is for TRL's head, whose losses and metrics leave out the padding.
    is_known: bool = True
    real: object = None  # Its mask of `[batch, length]`.
    positions: object = None

    def scored(self, shape: torch.Size) -> Tensor | None:
        """Which of `[batch, length]` the labels may make the loss read. Some models do not shift them."""
        if not isinstance(self.labels, Tensor):
            return None
        if self.labels.shape != shape:
            return self.labels.new_ones(shape, dtype=torch.bool)
        is_scored = self.labels != self.ignore_index
        return is_scored if self.are_shifted else is_scored | F.pad(is_scored[:, 1:], (0, 1))


class _Thread(threading.local):
    reading = Reading()


_this_thread = _Thread()


def current_reading() -> Reading:
    """A checkpoint around a decoder calls it again without its model, and both calls must choose alike."""
    hooks = saved_tensors_hooks()
    is_reentrant = not (is_forward_ad_enabled() or torch.is_inference_mode_enabled())
    is_checkpointed = is_reentrant or (hooks and home_of(hooks[0]) == "torch.utils.checkpoint")
    return Reading(is_known=False) if is_checkpointed or is_in_backward() else _this_thread.reading


def announcing(reading: Reading, forward: Callable[[], Result]) -> Result:
    if torch.compiler.is_compiling():
        return forward()
    outer, _this_thread.reading = _this_thread.reading, reading
    try:
        return forward()
    finally:
        _this_thread.reading = outer


_all_readers: "weakref.WeakSet[Readers]" = weakref.WeakSet()


class Readers:
    """What the backward passes have shown of each of one decoder's outputs, by its name."""

    def __init__(self) -> None:
        self.read_padding: dict[str, bool] = {}
        _all_readers.add(self)

    def watched(self, name: str, output: Tensor, real: Tensor, has_zeros: bool) -> Tensor:
        """A copy, whose gradient is the readers' alone. Its first dimensions are those of `real`."""
        if not output.requires_grad or output.is_meta:
            return output
        copy = output.clone()  # A view would lose its hook to an edit in place.
        copy.register_hook(functools.partial(self._look, name, real, has_zeros, caller.get()))
        return copy

    def _look(
        self, name: str, real: Tensor, has_zeros: bool, module: str | None, gradient: Tensor | None
    ) -> None:
        if gradient is None:
            return
        sizes = torch.linalg.vector_norm(gradient.detach().reshape(real.numel(), -1), torch.inf, -1)
        at_padding = sizes.masked_fill(real.flatten(), 0).amax()
        found = Transfer.start(torch.stack([sizes.masked_fill(~real.flatten(), 0).amax(), at_padding]))

        def conclude() -> None:
            """By now the answer has arrived, so the host does not wait."""
            at_tokens, at_padding = found.read().tolist()
            if not math.isfinite(at_tokens):  # An overflow under a loss scale can turn zeros into NaN.
                return
            if at_padding == 0 and at_tokens:
                self.read_padding.setdefault(name, False)
            elif at_padding != 0:
                for each in _all_readers if has_zeros else [self]:  # A teacher's outputs show no gradient.
                    each.read_padding[name] = True
                if has_zeros:
                    call_as(module, lose_fusion, "unpad", _TOO_LATE)

        after_backward(conclude)
