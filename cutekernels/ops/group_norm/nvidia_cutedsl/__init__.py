"""GroupNorm in CuTe DSL. Where a cluster can hold a group, each pass reads its inputs once.

Otherwise there are sums for each channel, then for each group, and then the results. Blocks divide
channels and positions rather than groups, so a few large groups fill the GPU as well as many small ones do.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cutekernels.core.sequence import Invocation, KernelSequence, invoke
from cutekernels.ops.group_norm.nvidia_cutedsl import kernels
from cutekernels.ops.group_norm.operands import (
    BACKWARD,
    FORWARD,
    GroupOptions,
    is_channels_last,
    positions,
    read_as_rows,
    rows_of,
)


class _Views:
    """The ways in which the kernels see tensors of shape [N, C] or [C]."""

    def __init__(self, options: GroupOptions, x: Tensor) -> None:
        self.x, self.last, self.groups = x, is_channels_last(x), options.num_groups
        self.scalars = kernels.Scalars(options.eps, 1 / max(positions(x), 1))

    def new(self, *names: str) -> dict[str, Tensor]:
        return {name: self.x.new_empty(self.x.shape[:2], dtype=torch.float32) for name in names}

    def beside_rows(self, **tensors: Any) -> dict[str, Any]:
        shape, middle = self.x.shape, (None,) * (self.x.ndim - 2)
        present = {name: tensor.expand(shape[:2]) for name, tensor in tensors.items() if tensor is not None}
        if self.last:
            return {name: t[:, *middle].expand(shape[0], *shape[2:], shape[1]) for name, t in present.items()}
        return {name: tensor[..., None] for name, tensor in present.items()}

    def by_group(self, **tensors: Any) -> dict[str, Any]:
        samples, channels = self.x.shape[:2]
        present = {
            name: tensor.expand(samples, channels) for name, tensor in tensors.items() if tensor is not None
        }
        return self.pooled(**present)

    def pooled(self, **tensors: Any) -> dict[str, Any]:
        split = self.groups, self.x.shape[1] // self.groups
        return {name: tensor.unflatten(1, split) for name, tensor in tensors.items()}


def _forward_at_once(
    options: GroupOptions, x: Tensor, weight: Any, bias: Any, y: Tensor, centre: Tensor, rstd: Tensor
) -> Iterator[Invocation]:
    views = _Views(options, x)
    if not views.last:
        rows = views.beside_rows(weight=weight, bias=bias, centre=centre, rstd=rstd)
        rows["x"] = yield from read_as_rows("x", x, False)
        yield invoke(kernels.group_forward, views.scalars, **views.pooled(y=rows_of(y, False), **rows))


def _backward_at_once(
    options: GroupOptions,
    x: Tensor,
    weight: Any,
    bias: Any,
    centre: Tensor,
    rstd: Tensor,
    dy: Tensor,
    dx: Any,
    dweight: Any,
    dbias: Any,
) -> Iterator[Invocation]:
    views = _Views(options, x)
    if views.last or dx is None:
        return
    sums = {} if dweight is None and dbias is None else views.new("lift", "overlap")
    rows = views.beside_rows(centre=centre, rstd=rstd, weight=weight, **sums)
    rows["x"] = yield from read_as_rows("x", x, False)
    rows["dy"] = yield from read_as_rows("dy", dy, False)
    yield invoke(kernels.group_backward, views.scalars, **views.pooled(dx=rows_of(dx, False), **rows))
    if sums:
        yield invoke(kernels.sum_samples, views.scalars, **sums, dweight=dweight, dbias=dbias)


def _forward(
    options: GroupOptions, x: Tensor, weight: Any, bias: Any, y: Tensor, centre: Tensor, rstd: Tensor
) -> Iterator[Invocation]:
    views = _Views(options, x)
    scalars, sums = views.scalars, views.new("total", "drift", "squares")
    x = yield from read_as_rows("x", x, views.last)
    if views.last:
        yield invoke(kernels.column_totals, scalars, x=x, total=sums["total"])
        yield invoke(kernels.column_moments, scalars, x=x, **sums | views.beside_rows(total=sums["total"]))
    else:
        yield invoke(kernels.row_moments, scalars, x=x, **views.beside_rows(**sums))
    yield invoke(kernels.group_statistics, scalars, **views.by_group(**sums, centre=centre, rstd=rstd))
    tables = views.beside_rows(centre=centre, rstd=rstd, weight=weight, bias=bias)
    yield invoke(kernels.normalise, scalars, x=x, y=rows_of(y, views.last), **tables)


def _backward(
    options: GroupOptions,
    x: Tensor,
    weight: Any,
    bias: Any,
    centre: Tensor,
    rstd: Tensor,
    dy: Tensor,
    dx: Any,
    dweight: Any,
    dbias: Any,
) -> Iterator[Invocation]:
    views = _Views(options, x)
    scalars, sums, line = views.scalars, views.new("lift", "overlap"), views.new("shift", "slope")
    inputs = views.beside_rows(centre=centre, rstd=rstd)
    inputs["x"] = yield from read_as_rows("x", x, views.last)
    inputs["dy"] = yield from read_as_rows("dy", dy, views.last)
    if views.last:
        yield invoke(kernels.column_overlaps, scalars, **inputs, **sums)
    else:
        yield invoke(kernels.row_overlaps, scalars, **inputs, **views.beside_rows(**sums))
    if dweight is not None or dbias is not None:
        yield invoke(kernels.sum_samples, scalars, **sums, dweight=dweight, dbias=dbias)
    if dx is not None:
        yield invoke(kernels.group_slopes, scalars, **views.by_group(**sums, **line, weight=weight))
        tables = views.beside_rows(**line, weight=weight)
        yield invoke(kernels.input_gradient, scalars, **inputs, **tables, dx=rows_of(dx, views.last))


forward = KernelSequence(_forward, FORWARD, shortcut=KernelSequence(_forward_at_once, FORWARD))
backward = KernelSequence(_backward, BACKWARD, shortcut=KernelSequence(_backward_at_once, BACKWARD))
