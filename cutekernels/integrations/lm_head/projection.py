"""A call of a language model's head that has been put off, and what makes it safe to make later."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels._compat import is_transforming, version_of
from cutekernels.core.tensors import autocast_dtype
from cutekernels.dispatch.context import is_capturing
from cutekernels.integrations.memory.budget import make_room
from cutekernels.ops.linear import Adapter
from cutekernels.ops.linear_loss.adapters import low_rank

_BYTES_FOR_A_LOGIT = 16  # With the fp32 copies and the gradients that a reader's loss usually makes.


class Interest:
    in_gradient = False  # Whether anyone has hooked the logits, or may ask for their gradient.


class Projection:
    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        adapters: Sequence[Adapter],
        is_sharded: bool,
    ) -> None:
        """FSDP frees a sharded weight after the call, and gathering it again would need every rank.

        The adapters' dropout is drawn here, so the loss and any reader of the logits have the same mask.
        """
        dtype = autocast_dtype(hidden)
        self.autocasts, self.dtype, self.is_sharded = dtype is not None, dtype or hidden.dtype, is_sharded
        if is_sharded:
            weight, bias = weight.clone(), None if bias is None else bias.clone()
        if not torch.is_grad_enabled():
            hidden, weight, bias = hidden.detach(), weight.detach(), None if bias is None else bias.detach()
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.term = low_rank(hidden, weight, adapters, self.dtype)
        self.requires_grad = any(each.requires_grad for each in self._tensors)
        self.interest = Interest()
        self._versions, self._sums = self._find_versions(), self._find_sums()

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.weight.shape[0]))

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        return self.hidden, self.weight, self.bias, *self.term

    def in_its_autocast(self) -> torch.autocast:
        """The head's, which may be another than the model's or the reader's."""
        device = "cpu" if self.hidden.is_meta else self.hidden.device.type
        return torch.autocast(device, self.dtype if self.autocasts else None, self.autocasts)

    def compute(self) -> Tensor:
        """The logits. Checking that they are those of the call costs a host sync."""
        self.check_versions()
        has_values = self._find_versions() is not None and not is_capturing(self.hidden.device)
        if has_values and not torch.equal(self._find_sums(), self._sums):
            raise _too_late()
        if has_values:
            make_room(self.hidden.device, _BYTES_FOR_A_LOGIT * self.shape.numel())
        with self.in_its_autocast():
            logits, (low, b) = F.linear(self.hidden, self.weight, self.bias).to(self.dtype), self.term
            return logits if low is None else logits + F.linear(low, b.to(self.dtype))

    def gradients(self, upstream: Tensor) -> list[Tensor | None]:
        """Of the inputs."""
        self.check_versions()
        # `is_grads_batched` has no `flatten`.
        rows = upstream.reshape(self.shape[:-1].numel(), len(self.weight))

        def of_term(x: Tensor, weight: Tensor) -> list[Tensor | None]:
            return [
                upstream @ weight.to(self.dtype) if x.requires_grad else None,
                rows.T @ x.flatten(0, -2).to(self.dtype) if weight.requires_grad else None,
            ]

        with self.in_its_autocast():
            dbias = rows.sum(0) if self.bias is not None and self.bias.requires_grad else None
            thin = [None, None] if self.term.low is None else of_term(*self.term)
            return [*of_term(self.hidden, self.weight), dbias, *thin]

    def check_versions(self) -> None:
        if self._versions is not None and self._find_versions() not in (None, self._versions):
            raise _too_late()

    @property
    def _tensors(self) -> list[Tensor]:
        return [each for each in self.inputs if each is not None]

    def _find_versions(self) -> list[tuple[int, int]] | None:
        """None where the tensors have no values."""
        is_traced = torch.compiler.is_compiling() or is_transforming()
        if is_traced or self.hidden.is_meta or type(self.hidden) is not Tensor:
            return None
        return [(each.is_inference() or version_of(each), each.data_ptr()) for each in self._tensors]

    def _find_sums(self) -> Tensor:
        """Fused optimisers and `.data` change a tensor and leave its version alone."""
        sums = [each.detach().sum(-1, dtype=torch.float32).flatten() for each in self._tensors]
        return torch.cat(sums).nan_to_num()


def _too_late() -> RuntimeError:
    return RuntimeError(
        "outputs.logits is computed when it is first read, and the head's weight or input has changed. "
        'Read it before the optimiser\'s step, or pass logits="always" to cutekernels.patch.'
    )
