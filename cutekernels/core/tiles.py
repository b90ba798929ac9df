"""Runs an op on a tile of tokens at a time, so that its wide activations never exist whole.

Only the inputs are saved. A checkpoint that ends with the op therefore skips it, and gains no matmul.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cutekernels._compat import saved_tensors_hooks
from cutekernels.core import remade
from cutekernels.core.sizes import ceil_div, round_up
from cutekernels.core.tensors import Tensors, working_dtype
from cutekernels.dispatch.caller import call_as, caller

FEWEST_TOKENS = 2048  # With fewer in a tile, the matmuls slow down.
_ALIGNMENT = 128

_wanted: ContextVar[tuple[object] | None] = ContextVar("wanted", default=None)  # Under these hooks.

# Calls the op. Its flag is False where only the gradients are wanted, so the result may stay unfilled.
Run = Callable[[Tensors, bool], Tensor]


@contextlib.contextmanager
def wanted(are_on: bool) -> Iterator[None]:
    """It does not reach into a checkpoint that begins in the block, as that is recomputed outside it."""
    token = _wanted.set((saved_tensors_hooks(),) if are_on else None)
    try:
        yield
    finally:
        _wanted.reset(token)


def are_wanted() -> bool:
    return (hooks := _wanted.get()) is not None and hooks == (saved_tensors_hooks(),)


class Tiling(NamedTuple):
    """Of an op with one result, which has the dtype and the leading shape of its first input."""

    per_token: Sequence[int]  # The places of the inputs that have that leading shape.
    width: int  # Of the result.
    tokens: int  # The most in a tile.

    def spans(self, inputs: Tensors) -> list[slice]:
        count = inputs[0].shape[:-1].numel()
        size = round_up(ceil_div(count, ceil_div(count, self.tokens)), _ALIGNMENT)
        return [slice(start, start + size) for start in range(0, count, size)]

    def flat(self, inputs: Tensors) -> Tensors:
        last = inputs[0].ndim - 2
        return self._each(inputs, lambda tensor: tensor.flatten(0, last))

    def tile(self, inputs: Tensors, span: slice) -> Tensors:
        return self._each(inputs, lambda tensor: tensor[span])

    def _each(self, inputs: Tensors, function: Callable[[Tensor], Tensor]) -> Tensors:
        return tuple(
            t if t is None or at not in self.per_token else function(t) for at, t in enumerate(inputs)
        )


def fewest_tokens(weights: Sequence[Tensor], hidden: int) -> int:
    """A trained weight's gradient is summed over the tiles in fp32, and smaller ones would not repay that."""
    return max(FEWEST_TOKENS, 2 * hidden * any(each.requires_grad for each in weights))


def in_tiles(run: Run, tiling: Tiling, inputs: Tensors) -> Tensor:
    result = _Tiled.apply(run, tiling, *inputs)
    with torch.no_grad():  # Autograd has saved the inputs by now, so a checkpoint has stopped.
        rows, flat = result.view(-1, tiling.width), tiling.flat(inputs)
        for span in tiling.spans(inputs):
            rows[span] = run(tiling.tile(flat, span), True)
    return result


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, tiling: Tiling, *inputs: Any) -> Tensor:
        ctx.run, ctx.tiling, ctx.module = run, tiling, caller.get()
        ctx.save_for_backward(*remade.leave_out(ctx, inputs))
        return inputs[0].new_empty((*inputs[0].shape[:-1], tiling.width))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensors:
        inputs = (
            remade.put_back(ctx.recipes, ctx.saved_tensors) if hasattr(ctx, "recipes") else ctx.saved_tensors
        )
        needed = [at for at, needs in enumerate(ctx.needs_input_grad[2:]) if needs]
        totals = call_as(ctx.module, _gradients, ctx.run, ctx.tiling, inputs, needed, upstream)
        return None, None, *map(totals.get, range(len(inputs)))


def _gradients(
    run: Run, tiling: Tiling, inputs: Tensors, needed: Sequence[int], upstream: Tensor
) -> dict[int, Tensor]:
    flat, upstream = tiling.flat(inputs), upstream.flatten(0, -2)
    totals = {at: flat[at].new_empty(flat[at].shape) for at in needed if at in tiling.per_token}

    def add_tile(span: slice) -> None:
        given = enumerate(tiling.tile(flat, span))
        leaves: Tensors = tuple(
            t if t is None else t.detach().requires_grad_(at in needed) for at, t in given
        )
        with torch.enable_grad():
            result = run(leaves, False)
        gradients = torch.autograd.grad(result, [leaves[at] for at in needed], upstream[span])
        for at, gradient in zip(needed, gradients, strict=True):
            if at in tiling.per_token:
                totals[at][span] = gradient
            elif at in totals:
                totals[at] += gradient
            else:
                totals[at] = gradient.to(working_dtype(gradient))

    for span in tiling.spans(inputs):
        add_tile(span)
    return {at: totals.pop(at).to(inputs[at].dtype).view(inputs[at].shape) for at in needed}
