"""The two ways through the logits: by chunks of tokens, and by slices of the vocabulary.

A scalar loss can form its gradients in the forward pass, by tokens, in three products. Whatever has to wait
for the backward pass is formed by slices, from logits that are computed again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cutekernels.ops._composite import Pass
from cutekernels.ops._plan import ceil_div, next_power_of_two
from cutekernels.ops._tensors import shares_memory
from cutekernels.ops.linear_loss import products
from cutekernels.ops.linear_loss.layer import Layer, even_size, spans
from cutekernels.ops.scaling import scale

NARROWEST_SLICE, WIDEST_SLICE = 128, 8192


class Gradients(NamedTuple):
    """Each is None if it is not wanted."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Sums(NamedTuple):
    """Gradients in the making."""

    x: Tensor | None
    weight: Sequence[Tensor]  # Runs of classes; none if it is not wanted.
    bias: Tensor | None

    @property
    def wanted(self) -> bool:
        return self.x is not None or self.bias is not None or bool(self.weight)


def by_tokens(
    run: Pass,
    layer: Layer,
    chunk_size: int,
    measure: Callable[[slice, Tensor, Tensor], None],
    sums: Sums,
) -> None:
    """`measure(tokens, x, dlogits)` finds a chunk's losses, and its gradient if any of `sums` is wanted."""
    size = even_size(layer.tokens, chunk_size)  # A short chunk would cost a whole pass over the weight's sum.
    buffer = products.empty_logits(layer.weight, size, layer.classes, layer.dtype)
    for tokens in spans(layer.tokens, size):
        x = layer.inputs(tokens)
        dlogits = products.logits_in(buffer, len(x), layer.classes)
        measure(tokens, x, dlogits)
        if sums.x is not None:
            dx = _widened(sums.x[tokens], layer.dtype)
            products.input_gradient(run, dlogits, layer.weight, dx, accumulates=False)
            sums.x[tokens] = dx
        start = 0
        for total in sums.weight:
            products.weight_gradient(run, dlogits[:, start : start + len(total)], x, total, tokens.start > 0)
            start += len(total)
        if sums.bias is not None:
            column_sums = dlogits.sum(0, dtype=sums.bias.dtype)
            sums.bias.copy_(column_sums + sums.bias if tokens.start else column_sums)


def slice_width(layer: Layer, chunk_size: int) -> int:
    """A slice holds no more logits than a chunk. Each width is a kernel to compile, so there are few."""
    if layer.tokens <= chunk_size:
        return layer.classes
    width = next_power_of_two(chunk_size * layer.classes // layer.tokens + 1) // 2
    return min(max(width, NARROWEST_SLICE), WIDEST_SLICE, layer.classes)


def slices_of(layer: Layer, width: int) -> Iterator[tuple[slice, Tensor]]:
    """Each slice's classes, and room for all the tokens' logits in them."""
    buffer = products.empty_logits(layer.weight, layer.tokens, width, layer.dtype)
    for classes in spans(layer.classes, width):
        yield classes, products.logits_in(buffer, layer.tokens, classes.stop - classes.start)


def by_slices(
    run: Pass,
    layer: Layer,
    width: int,
    differentiate: Callable[[slice, Tensor, Tensor], None],
    factor: Tensor | None,
    gradients: Gradients,
) -> None:
    """`differentiate(classes, x, dlogits)` finds a slice's gradient, still to be multiplied by `factor`."""
    dx = None if gradients.x is None else _widened(gradients.x, layer.dtype)
    x = layer.inputs(room=None if dx is gradients.x else gradients.x)  # That is written last of all.
    for classes, dlogits in slices_of(layer, width):
        differentiate(classes, x, dlogits)
        if dx is not None:
            products.input_gradient(run, dlogits, layer.weight[classes], dx, accumulates=classes.start > 0)
        if gradients.weight is not None:
            result = gradients.weight[classes]
            dweight = (
                result if factor is None and result.dtype == layer.dtype else _widened(result, layer.dtype)
            )
            products.weight_gradient(run, dlogits, x, dweight, accumulates=False)
            scale(run.stage("scale"), dweight, factor, result)
        if gradients.bias is not None:
            column_sums = dlogits.sum(0, dtype=torch.promote_types(layer.dtype, torch.float32))
            gradients.bias[classes] = column_sums if factor is None else column_sums * factor
    if dx is not None and gradients.x is not None:
        scale(run.stage("scale"), dx, factor, gradients.x)


def finish_halves(run: Pass, first: Tensor, second: Tensor, factor: Tensor, result: Tensor) -> None:
    """Scale a weight's gradient from two fp32 halves. The 16-bit result may lie in the first one's memory."""
    rows, shared = len(first), shares_memory(first, result)
    done = ceil_div(rows, 16) if shared else rows
    scale(run, first[:done].clone() if shared else first, factor, result[:done])
    while done < rows:  # Rows from n to 2n land where the sums of the rows before n were.
        piece = slice(done, done := min(2 * done, rows))
        scale(run, first[piece], factor, result[piece])
    scale(run, second, factor, result[rows:])


def _widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """An empty tensor of the dtype in which products of `dtype` add up; or the tensor, if it has that."""
    wide = torch.promote_types(dtype, torch.float32)
    return tensor if tensor.dtype == wide else torch.empty_like(tensor, dtype=wide)
