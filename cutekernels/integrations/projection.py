"""A call of a language model's head that has been put off, and what makes it safe to make later."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels._compat import is_forward_ad_enabled, version_of
from cutekernels.core.sharded import is_sharded
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.classes import as_caller
from cutekernels.integrations.forwards import hooks_of

# Of the hidden states, the weight and the bias.
Criterion = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def lose_loss(problem: str) -> None:
    lose_fusion("fused_linear_cross_entropy", f"it builds the full logits, because {problem}")


@dataclasses.dataclass(slots=True)
class _Progress:
    differentiated: bool = False

    def __call__(self, gradient: Tensor) -> None:
        self.differentiated = True


class _Seen(NamedTuple):
    """The head as the forward pass saw it."""

    weight: Tensor
    bias: Tensor | None
    column: Tensor  # A copy. Fused optimisers, FSDP and `.data` change a weight and leave its version alone.
    versions: list[int] | None


class Projection:
    def __init__(self, head: Any, hidden: Tensor) -> None:
        self.head, self.hidden = head, hidden
        self.device_type = "cpu" if hidden.is_meta else hidden.device.type
        self.autocasts, self.trains = torch.is_autocast_enabled(self.device_type), torch.is_grad_enabled()
        self.dtype = torch.get_autocast_dtype(self.device_type) if self.autocasts else hidden.dtype
        self.loss: Tensor | None = None
        self.value: Tensor | None = None
        self._caller_trains = self.trains
        self._is_hooked = bool(hooks_of(head))
        self._progress: _Progress | None = None
        self._seen: _Seen | None = None

    def fuse(self, criterion: Criterion) -> Tensor:
        """The loss, from within the head's own call: under FSDP2 it has its weight only there."""

        def measure(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            self._seen = _Seen(weight, bias, weight.detach()[:, 0].clone(), self._versions(weight, bias))
            self.loss = as_caller(self.head, criterion, hidden, weight, bias)
            return self.loss

        loss = self._call_head(measure)
        assert self.loss is not None
        if loss.dtype != self.loss.dtype:  # FSDP's `output_dtype` is meant for logits.
            loss = self.loss
        if torch.compiler.is_compiling():  # A graph cannot hold a hook that sets a flag.
            self.loss = loss.clone()  # The caller may scale the loss in place, which changes its node.
        elif loss.requires_grad:
            self._progress = _Progress()
            loss.register_hook(self._progress)
        return loss

    def note_caller(self) -> None:
        if not torch.compiler.is_compiling() and not _is_inside_function():
            self._caller_trains = torch.is_grad_enabled()

    def check_reader(self) -> None:
        """Autograd gives no gradient to an argument that is no tensor, and says nothing."""
        if (
            self._caller_trains
            and self.loss is not None
            and self.loss.requires_grad
            and _is_inside_function()
        ):
            raise RuntimeError(
                "outputs.logits is a stand-in, and would get no gradient from an autograd.Function or a "
                'reentrant checkpoint. Use outputs.logits[...], or pass logits="always" to cutekernels.patch.'
            )

    @contextlib.contextmanager
    def modes_of_the_forward_pass(self) -> Iterator[None]:
        """The logits are kept for later readers, so the first one's modes must leave no mark on them."""
        autocast = torch.autocast(self.device_type, self.dtype if self.autocasts else None, self.autocasts)
        with _outside_readers_modes(), torch.set_grad_enabled(self.trains), autocast:
            yield

    def compute(self) -> Tensor:
        if self.value is None:
            if self._is_late():
                raise _too_late("the backward pass, when the weights may have moved", "Read it before")
            if is_sharded(self.head.weight) and not self._is_hooked:
                raise _too_late(
                    "FSDP had sharded the head's weight again", "Apply fully_shard to the head too"
                )
            if self.loss is None and getattr(self.head, "_cutekernels_defers", False):
                as_caller(
                    self.head, lose_loss, "the model reads them before its loss, or has a loss of its own"
                )
            if self._seen is None or self._is_hooked:
                self.value = self._call_head(self._project)
            else:
                self.value = self._project(self.hidden, self._seen.weight, self._seen.bias)
        return self.value

    def _call_head(self, criterion: Criterion) -> Tensor:
        return torch.nn.Module.__call__(self.head, self.hidden, criterion)

    def _project(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._has_changed(weight, bias):
            raise _too_late("the head's weight or input had changed", "Read it before")
        return F.linear(hidden, weight, bias)

    def _has_changed(self, weight: Tensor, bias: Tensor | None) -> bool:
        if self._seen is None or torch.compiler.is_compiling():
            return False
        if self._seen.versions not in (None, self._versions(weight, bias)):
            return True
        if weight.is_meta or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        before = self._seen.column
        return not torch.equal(weight.detach()[:, 0].to(before).nan_to_num(), before.nan_to_num())

    def _versions(self, *parameters: Tensor | None) -> list[int] | None:
        if self._is_hooked or torch.compiler.is_compiling():
            return None
        return [version_of(t) for t in (self.hidden, *parameters) if t is not None and not t.is_inference()]

    def _is_late(self) -> bool:
        if self._progress is not None:
            return self._progress.differentiated
        if self.loss is None or torch.compiler.is_compiling():
            return False
        try:  # A backward pass frees what the compiled graph saved.
            getattr(self.loss.grad_fn, "saved_tensors", None)
        except RuntimeError:
            return True
        return False


def _is_inside_function() -> bool:
    """`no_grad` leaves forward-mode derivatives on, and the forward pass of an autograd.Function does not."""
    if torch.compiler.is_compiling():
        return False
    return not is_forward_ad_enabled() and not torch.is_inference_mode_enabled()


@contextlib.contextmanager
def _outside_readers_modes() -> Iterator[None]:
    """A checkpoint would claim the saved tensors, and miss them when it ran again."""
    if torch.compiler.is_compiling():
        yield
        return
    with (
        torch.inference_mode(False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda kept: kept),
    ):
        yield


def _too_late(event: str, remedy: str) -> RuntimeError:
    return RuntimeError(
        f"outputs.logits was first read after {event}. "
        f'{remedy}, or pass logits="always" to cutekernels.patch.'
    )
