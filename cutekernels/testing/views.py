"""The same values in the memory layouts that real models produce, surrounded by NaN."""

import math
from collections.abc import Callable

from torch import Tensor

_Blank = Callable[..., Tensor]  # Makes a poisoned tensor of the given sizes.

VIEWS: dict[str, Callable[[_Blank, list[int]], Tensor]] = {
    "contiguous": lambda blank, shape: blank(*shape),
    "one-in": lambda blank, shape: blank(math.prod(shape) + 2)[1:-1].view(shape),
    "padded": lambda blank, shape: blank(*shape[:-1], shape[-1] + 32)[..., 16:-16],
    "odd-stride": lambda blank, shape: blank(*shape[:-1], shape[-1] + 3)[..., :-3],
    "half": lambda blank, shape: blank(*shape[:-1], 2 * shape[-1])[..., shape[-1] :],
    "every-other": lambda blank, shape: blank(*shape[:-1], 2 * shape[-1])[..., ::2],
    "sliced": lambda blank, shape: blank(*shape[:-2], shape[-2] + 1, shape[-1])[..., :-1, :],
    "channels-last": lambda blank, shape: blank(shape[0], *shape[2:], shape[1]).movedim(-1, 1),
    "fused-qkv": lambda blank, shape: blank(*shape[:-3], shape[-2], 3 * shape[-3], shape[-1])[
        ..., shape[-3] : 2 * shape[-3], :
    ].transpose(-2, -3),
    "token-major": lambda blank, shape: blank(*shape[:-3], shape[-2], shape[-3], shape[-1]).transpose(-2, -3),
    "transposed": lambda blank, shape: blank(shape[1], shape[0], *shape[2:]).transpose(0, 1),
    "columns-first": lambda blank, shape: blank(*shape[:-2], shape[-1], shape[-2]).mT,
}
_DIMENSIONS = {
    "contiguous": 0,
    "sliced": 2,
    "transposed": 2,
    "columns-first": 2,
    "channels-last": 2,
    "fused-qkv": 3,
    "token-major": 3,
}


def laid_out(values: Tensor, view: str) -> Tensor:
    """A copy of `values` in one of the VIEWS. "expanded" repeats one value, like a sum's gradient."""
    if view == "expanded":
        return values.flatten()[0].clone().expand(values.shape)
    if values.ndim < _DIMENSIONS.get(view, 1):
        return laid_out(values[None], view)[0]
    poison = math.nan if values.is_floating_point() else True
    return VIEWS[view](lambda *sizes: values.new_full(sizes, poison), list(values.shape)).copy_(values)


def storage_of(view: Tensor) -> Tensor:
    """All the memory behind a view, the poison included."""
    return view.detach().as_strided((view.untyped_storage().nbytes() // view.itemsize,), (1,), 0)
