"""The linear layer in front of a fused loss."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cutekernels.dispatch.signature import address_of
from cutekernels.ops._composite import Pass
from cutekernels.ops._plan import ceil_div, round_up
from cutekernels.ops._tensors import flat
from cutekernels.ops.linear_loss import products

ALL = slice(None)


def spans(total: int, size: int) -> Iterator[slice]:
    """At least one, so that an empty batch is routed and recorded like any other."""
    return (slice(start, min(start + size, total)) for start in range(0, max(total, 1), max(size, 1)))


def even_size(total: int, most: int) -> int:
    """The size of the fewest pieces of at most `most`, evened out as far as whole tiles allow."""
    return min(round_up(ceil_div(total, ceil_div(total, most) or 1), 1024), most, total)


class Layer:
    """Its tensors as the products take them: flat, in their dtype, and with ignored tokens blanked."""

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, ignored: Tensor | None, dtype: torch.dtype
    ) -> None:
        self._x, self._zero, self.dtype = flat(x), x.new_zeros(()), dtype
        self._ignored = None if ignored is None else ignored[:, None]
        self.weight = self._ready(weight)
        self.bias = None if bias is None else self._ready(bias)
        self.tokens, self.classes = len(self._x), len(weight)

    def inputs(self, tokens: slice = ALL, room: Tensor | None = None) -> Tensor:
        """An ignored token's gradient is zero, but zero times a NaN of its own would reach the weight's.

        `room` is a tensor like the input, which the result may use.
        """
        if self._ignored is None:
            return self._ready(self._x[tokens])
        return self._ready(torch.where(self._ignored[tokens], self._zero, self._x[tokens], out=room))

    def project(self, run: Pass, x: Tensor, logits: Tensor, classes: slice | None = None) -> None:
        weight, bias = self.weight, self.bias
        if classes is not None:
            weight, bias = weight[classes], None if bias is None else bias[classes]
        products.project(run, x, weight, bias, logits)

    def _ready(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == self.dtype and tensor.is_contiguous() and not address_of(tensor) % 16:
            return tensor
        return tensor.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
