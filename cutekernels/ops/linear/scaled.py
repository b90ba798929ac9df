"""Projections whose main products have 8-bit factors. docs/precision.md explains the method."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from cutekernels.core.composite import Pass
from cutekernels.core.precision import FP8, UNFIT, UNIT, Factor, fits, padded
from cutekernels.core.script import temporary
from cutekernels.core.sizes import round_up
from cutekernels.core.tensors import Tensors
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.engines.blas.scaled import multiply_scaled, must_dequantise
from cutekernels.ops.casting import Side, Source
from cutekernels.ops.linear import products
from cutekernels.ops.linear.arguments import Projection
from cutekernels.ops.linear.products import Products, factor


def allocate_kept(x: Tensor, projections: Sequence[Projection], precision: str, keeps_input: bool) -> Tensors:
    """For the adapters; then for FP8's maxima; and then for the input's columns as a factor."""
    kept, weights = products.allocate_kept(x, projections), _fit(projections)
    if not precision or not weights:
        return kept
    tokens, first = math.prod(x.shape[:-1]), next(iter(weights.values()))
    if precision == FP8:
        kept += (x.new_empty(sum(_maxima_sizes(tokens, list(weights.values()))), dtype=torch.int32),)
    return kept + (Factor.empty(x.new_empty, precision, first.shape[1], tokens) if keeps_input else ())


def products_for(
    run: Pass,
    projections: Sequence[Projection],
    dtype: torch.dtype,
    kept: Iterator[Tensor],
    precision: str,
    keeps_input: bool,
) -> Products:
    """A projection whose sizes a scaled product cannot take says so, in its record and once in a warning."""
    if not precision:
        return Products(run, projections, dtype, kept)
    assert run.script is not None
    dequantises = must_dequantise(precision, run.request, run.script.device)
    if any(each.weight is not None and not fits(each.weight) for each in projections):
        run = run._replace(why=f"{precision} is left out where {UNFIT}")
        if run.phase == "forward":
            run.do(functools.partial(lose_fusion, precision, UNFIT))
    if not _fit(projections):
        return Products(run, projections, dtype, kept)
    return ScaledProducts(run, projections, dtype, kept, precision, keeps_input, dequantises)


def takes_sources(products: Products) -> TypeGuard["ScaledProducts"]:
    return isinstance(products, ScaledProducts) and products.is_all_scaled


class ScaledProducts(Products):
    """Its base class adds the adapters' terms and any unfit projection's to what the scaled products wrote.

    If there are none, a Source may stand for the input, or for the outputs' gradients.
    """

    def __init__(
        self,
        run: Pass,
        projections: Sequence[Projection],
        dtype: torch.dtype,
        kept: Iterator[Tensor],
        precision: str,
        keeps_input: bool,
        dequantises: bool,
    ) -> None:
        self._weights, self._biases = _fit(projections), [each.bias for each in projections]
        self.is_all_scaled = all(fits(each.weight) and not each.branches for each in projections)
        super().__init__(run, self._without_weights(projections, biases=False), dtype, kept)
        self._precision, self._multiply = (
            precision,
            functools.partial(multiply_scaled, dequantises=dequantises),
        )
        self._maxima = next(kept) if precision == FP8 else None
        self._kept_columns: Any = Factor(next(kept), next(kept)) if keeps_input else None
        self._width = next(iter(self._weights.values())).shape[1]

    def reduce(self, x: Any) -> None:
        super().reduce(x)
        source, self._weight_rows = _as_source(x), {}
        rows, columns, of_columns, *of_rows = self._forward_maxima(len(source.x), zeroed=True)
        self._rows = self._new(*source.x.shape)
        self._quantise([source], [Side(rows, *self._rows), Side(columns, *self._kept_columns or ())])
        for (index, weight), own in zip(self._weight_sources.items(), of_rows, strict=True):
            self._weight_rows[index] = self._new(*weight.x.shape)
            self._quantise([weight], [Side(own, *self._weight_rows[index]), Side(of_columns)])

    def project(self, name: str, x: Any, outputs: Tensors) -> None:
        for index, rows in self._weight_rows.items():
            bias = self._biases[index]
            bias = None if bias is None else factor(self._run, bias, torch.bfloat16)
            self._multiply(self._run.task(name), self._rows, rows, outputs[index], bias=bias)
        super().project(name, x, outputs)

    def receive(self, doutputs: Any, wanted: Sequence[Projection], has_input_gradient: bool) -> None:
        """The gradients' rows lie side by side in one factor, since a scaled product cannot accumulate."""
        is_source = isinstance(doutputs, Source)
        super().receive((None,) * len(wanted) if is_source else doutputs, wanted, has_input_gradient)
        used = [index for index in self._weights if is_source or doutputs[index] is not None]
        sources = [doutputs] if is_source else [Source(doutputs[index]) for index in used]
        parts = 2 if is_source and len(used) == 1 else 1  # Gate and up are in one weight.
        self._used = [each for index in used for each in self._weight_sources[index].x.tensor_split(parts)]
        self._dweights = [each for index in used for each in _split(wanted[index].weight, parts)]
        self._dcolumns: list[Any] = []
        if not sources:
            return
        tokens, widths = len(sources[0].x), [len(each) for each in self._used]
        self._lengths = [padded(self._precision, width) for width in widths]
        self._drows: Any = self._new(tokens, sum(self._lengths)) if has_input_gradient else None
        self._dcolumns = [
            None if dweight is None else self._new(width, tokens)
            for dweight, width in zip(self._dweights, widths, strict=True)
        ]
        self._cast_gradients(sources, widths)

    def input_gradient(self, dx: Tensor, is_filled: bool = False) -> None:
        if self._used:
            columns, maxima = self._new(self._width, sum(self._lengths)), self._forward_maxima(len(dx))[2]
            for weight, part in zip(self._used, columns.split(self._lengths), strict=True):
                Source(weight).cast(self._run, Side(), Side(maxima, *part))
            self._multiply(self._run.task("input_grad"), self._drows, columns, dx)
        super().input_gradient(dx, is_filled=bool(self._used))

    def room_for_columns(self, tokens: int) -> Side:
        """For the input, which is to be cast there before `parameter_gradients`."""
        self._kept_columns = self._new(self._width, tokens)
        return Side(self._forward_maxima(tokens)[1], *self._kept_columns)

    def parameter_gradients(self, x: Any) -> None:
        for dweight, dcolumns in zip(self._dweights, self._dcolumns, strict=True):
            if dweight is not None:
                if self._kept_columns is None:
                    (source := _as_source(x)).cast(self._run, Side(), self.room_for_columns(len(source.x)))
                self._multiply(self._run.task("weight_grad"), dcolumns, self._kept_columns, dweight)
        self._wanted = self._without_weights(self._wanted, biases=True)
        super().parameter_gradients(x)

    def _is_filled(self, index: int) -> bool:
        return index in self._weights

    def _cast_gradients(self, sources: Sequence[Source], widths: Sequence[int]) -> None:
        sizes = [round_up(len(sources[0].x), UNIT), *widths]
        maxima = None if self._maxima is None else temporary((sum(sizes),), torch.int32)
        rows, *columns = self._parts_of(maxima, sizes, zeroed=True)
        parts = [None] * len(widths) if self._drows is None else self._drows.split(self._lengths)
        sides = [
            Side() if each is None else Side(own, *each)
            for part, dcolumns, of_columns in zip(parts, self._dcolumns, columns, strict=True)
            for own, each in ((rows, part), (of_columns, dcolumns))
        ]
        self._quantise(sources, sides)

    def _quantise(self, sources: Sequence[Source], sides: Sequence[Side]) -> None:
        """The sources have equal shares of the sides. Those measured last are cast first, from L2."""
        count = len(sides) // len(sources)
        shares = [(source, sides[at * count : (at + 1) * count]) for at, source in enumerate(sources)]
        for source, own in shares:
            source.measure(self._run, *own)
        for source, own in reversed(shares):
            source.cast(self._run, *own)

    @functools.cached_property
    def _weight_sources(self) -> dict[int, Source]:
        """In their own dtypes, so that an fp32 weight needs no 16-bit copy."""
        return {index: Source(factor(self._run, each, each.dtype)) for index, each in self._weights.items()}

    def _forward_maxima(self, tokens: int, zeroed: bool = False) -> Sequence[Any]:
        return self._parts_of(self._maxima, _maxima_sizes(tokens, list(self._weights.values())), zeroed)

    def _parts_of(self, maxima: Tensor | None, sizes: list[int], zeroed: bool) -> Sequence[Any]:
        if maxima is None:
            return [None] * len(sizes)
        if zeroed:
            self._run.do(Tensor.zero_, maxima)
        return maxima.split(sizes)

    def _new(self, lines: int, length: int) -> Factor:
        return Factor.empty(temporary, self._precision, lines, length)

    def _without_weights(self, projections: Sequence[Projection], biases: bool) -> list[Projection]:
        return [
            each._replace(weight=None, bias=each.bias if biases else None) if index in self._weights else each
            for index, each in enumerate(projections)
        ]


def _fit(projections: Sequence[Projection]) -> dict[int, Tensor]:
    return {index: each.weight for index, each in enumerate(projections) if fits(each.weight)}


def _maxima_sizes(tokens: int, weights: Sequence[Tensor]) -> list[int]:
    """Of the input's rows and columns, of the columns of all the weights, and of each weight's rows."""
    width = weights[0].shape[1]
    return [round_up(tokens, UNIT), width, width, *(each.shape[0] for each in weights)]


def _as_source(x: Tensor | Source) -> Source:
    return x if isinstance(x, Source) else Source(x)


def _split(matrix: Tensor | None, parts: int) -> Sequence[Any]:
    return [None] * parts if matrix is None else matrix.tensor_split(parts)
