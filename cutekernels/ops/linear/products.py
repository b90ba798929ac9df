"""The products of projections that share an input, in the library form.

All the adapters' `a` are stacked, so one product reads the input for all of them. Each output and the
input's gradient is a sum of products, which accumulate where the sum lies. The adapters' terms come first:
a thin product is as slow as memory, and so should only write, while a main one hides its reading.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels._compat import copy_each
from cutekernels.core.composite import Pass
from cutekernels.core.tensors import Tensors, working_dtype
from cutekernels.engines.blas import as_factor, multiply
from cutekernels.ops.linear.arguments import Branch, Projection


class _Term(NamedTuple):
    run: Pass
    left: Tensor
    right: Tensor
    scale: float = 1.0


class _Adapter(NamedTuple):
    owner: int  # The index of its projection.
    given: Branch
    b: Tensor  # In the products' dtype.
    ranks: slice  # Its rows of the stack, and its columns of `low`.


def allocate_kept(x: Tensor, projections: Sequence[Projection]) -> tuple[Tensor, Tensor]:
    """For the adapters' matrices in the products' dtype, and for `low`, the input times the stack."""
    branches = [branch for each in projections for branch in each.branches]
    size, rank = (
        sum(each.a.numel() + each.b.numel() for each in branches),
        sum(each.a.shape[0] for each in branches),
    )
    return x.new_empty(size), x.new_empty((math.prod(x.shape[:-1]), rank))


def as_matrix(tensor: Tensor) -> Tensor:
    """With one leading dimension, as a factor."""
    return as_factor(tensor, tensor.dtype).view(math.prod(tensor.shape[:-1]), tensor.shape[-1])


class Products:
    """For one pass. All its tensors have one leading dimension."""

    def __init__(self, run: Pass, projections: Sequence[Projection], matrices: Tensor, low: Tensor) -> None:
        self._run, self._projections, self._low, self._dtype = run, projections, low, low.dtype
        self._adapters: list[_Adapter] = []
        owned = [(owner, branch) for owner, each in enumerate(projections) for branch in each.branches]
        if not owned:
            return
        shape, start = (low.shape[1], owned[0][1].a.shape[1]), 0
        stack, *memories = matrices.split_with_sizes(
            [math.prod(shape), *(each.b.numel() for _, each in owned)]
        )
        self._stack, self._thin = stack.view(shape), run.task("adapter")
        for (owner, branch), memory in zip(owned, memories, strict=True):
            ranks = slice(start, start := start + branch.a.shape[0])
            self._adapters.append(_Adapter(owner, branch, memory.view(branch.b.shape), ranks))

    def reduce(self, x: Tensor) -> None:
        """Fill what `allocate_kept` gave."""
        if adapters := self._adapters:
            targets = [t for each in adapters for t in (self._stack[each.ranks], each.b)]
            copy_each(targets, [t for each in adapters for t in (each.given.a, each.given.b)])
        for stack, low, mask in self._reads(self._low):
            multiply(self._thin, _dropped(x, mask), stack.t(), low)

    def project(self, name: str, x: Tensor, outputs: Tensors) -> None:
        """After `reduce`. The main products are recorded under `name`."""
        for index, ((weight, bias, _), output) in enumerate(zip(self._projections, outputs, strict=True)):
            terms = [
                _Term(self._thin, self._low[:, each.ranks], each.b.t(), each.given.scale)
                for each in self._adapters
                if each.owner == index
            ]
            if weight is not None:
                terms.append(_Term(self._run.task(name), x, as_factor(weight, self._dtype).t()))
            _add_up(terms, output, None if bias is None else as_factor(bias, self._dtype))

    def receive(self, doutputs: Tensors) -> None:
        """The outputs' gradients, with None for an unused output."""
        self._doutputs = doutputs

    def input_gradient(self, dx: Tensor) -> None:
        reads, run = list(self._reads(self._dlow)), self._run.task("input_grad")
        terms = [_Term(self._thin, dlow, stack) for stack, dlow, mask in reads if mask is None]
        terms += [
            _Term(run, doutput, as_factor(weight, self._dtype))
            for (weight, _, _), doutput in zip(self._projections, self._doutputs, strict=True)
            if weight is not None and doutput is not None
        ]
        _add_up(terms, dx)
        for stack, dlow, mask in reads:
            if mask is not None:
                multiply(self._thin, dlow, stack, term := torch.empty_like(dx))
                torch.addcmul(dx, term, mask.view(dx.shape), out=dx)

    def parameter_gradients(self, x: Any, wanted: Sequence[Projection]) -> None:
        """`x` is read only if one of its readers wants a gradient."""
        for (dweight, dbias, _), doutput in zip(wanted, self._doutputs, strict=True):
            if dweight is not None:
                multiply(self._run.task("weight_grad"), doutput.t(), x, dweight)
            if dbias is not None:
                dbias.copy_(doutput.sum(0, dtype=working_dtype(doutput)))
        if self._adapters:
            self._adapter_gradients(x, [branch for each in wanted for branch in each.branches])

    def _adapter_gradients(self, x: Tensor, wanted: Sequence[Branch]) -> None:
        run, das = self._run.task("adapter_grad"), [each.a for each in wanted]
        together = len(das) > 1 and not self._drops and all(da is not None for da in das)
        if together:
            dstack = torch.empty_like(self._stack, dtype=working_dtype(self._stack))
            multiply(run, self._dlow.t(), x, dstack)
            copy_each(das, [dstack[each.ranks] for each in self._adapters])
        for (owner, given, _, ranks), (da, db, _, _) in zip(self._adapters, wanted, strict=True):
            if da is not None and not together:
                multiply(run, self._dlow[:, ranks].t(), _dropped(x, given.mask), da)
            if db is not None:
                multiply(run, self._doutputs[owner].t(), self._low[:, ranks], db, scale=given.scale)

    @functools.cached_property
    def _dlow(self) -> Tensor:
        dlow = torch.empty_like(self._low) if self._adapters else self._low
        for owner, given, b, ranks in self._adapters:
            if self._doutputs[owner] is None:
                dlow[:, ranks].zero_()
            else:
                multiply(self._thin, self._doutputs[owner], b, dlow[:, ranks], scale=given.scale)
        return dlow

    @property
    def _drops(self) -> bool:
        return any(each.given.mask is not None for each in self._adapters)

    def _reads(self, low: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """For each reading of the input: its rows of the stack, its columns of `low`, and its mask."""
        if self._drops:
            yield from ((self._stack[e.ranks], low[:, e.ranks], e.given.mask) for e in self._adapters)
        elif self._adapters:
            yield self._stack, low, None


def _add_up(terms: Sequence[_Term], total: Tensor, bias: Tensor | None = None) -> None:
    for index, (run, left, right, scale) in enumerate(terms):
        multiply(run, left, right, total, bias=None if index else bias, adds=index > 0, scale=scale)
    if not terms:
        total.zero_()


def _dropped(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else torch.where(mask.view(x.shape), x, 0.0)
