"""Where the rows of a call lie in memory, and copies of the operands that a kernel cannot address."""

import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from cutekernels.core.operands import PER_ROW, STRIDED, Operands, Role
from cutekernels.dispatch.signature import MAX_ALIGNMENT, Launcher, Signature, TensorSpec


@dataclasses.dataclass(frozen=True)
class Copy:
    source: TensorSpec
    target: TensorSpec


@dataclasses.dataclass(frozen=True)
class Layout:
    """The leading dimensions, merged as far as the strides of all operands allow."""

    width: int
    sizes: tuple[int, ...]  # Outermost first; at least one.
    strides: Mapping[str, tuple[int, ...]]  # In elements, for each operand that has rows.
    copies: Mapping[str, Copy]  # The operands that pass through a dense copy.
    misaligned: frozenset[str]  # The operands whose rows are not all a whole number of aligned vectors.
    batches: int  # Runs of rows whose columns are summed apart.

    @property
    def rows(self) -> int:
        return math.prod(self.sizes)


def width_of(signature: Signature) -> int:
    return next(iter(signature.tensors.values())).shape[-1]


def numbers_per_row(signature: Signature, name: str) -> int:
    """For an operand with a PER_ROW role. It is 0 for a scalar that all rows share."""
    shape, rows = signature.tensors[name].shape, next(iter(signature.tensors.values())).shape
    return shape[-1] if len(shape) == len(rows) else min(len(shape), 1)


def lay_out(signature: Signature, operands: Operands, *, vector: int, levels: int, realigns: bool) -> Layout:
    """Address the operands for a kernel that moves `vector` elements at a time.

    The kernel can follow `levels` leading strides. Unless it `realigns`, misaligned rows are copied
    whenever that aligns them.
    """
    specs, batches = dict(signature.tensors), 1
    strided = [name for name in specs if operands.roles[name] in STRIDED]
    for name, spec in specs.items():
        if name in strided:
            misfit = not realigns and spec.shape[-1] % vector == 0 and not _is_aligned(spec, vector)
            addressable = (spec.shape[-1] == 1 or spec.strides[-1] == 1) and not misfit
        elif operands.roles[name] is Role.COLUMN_SUM:
            addressable, batches = _is_contiguous(spec), math.prod(spec.shape[:-1])
        elif operands.roles[name] in PER_ROW:  # Numbers are moved in fours where they can be.
            in_fours = numbers_per_row(signature, name) % 4 == 0 and spec.shape
            addressable = _is_contiguous(spec) and not (in_fours and spec.misalignment % 16)
        else:
            addressable = _is_contiguous(spec) and (
                operands.roles[name] is Role.MASK or _is_aligned(spec, vector)
            )
        if not addressable:
            specs[name] = _dense(spec, keep_repeats=name in strided)

    sizes, strides = _merge({name: specs[name] for name in strided})
    # Kernels split a row's index into levels with 32-bit division.
    if len(sizes) > (levels if math.prod(sizes) < 2**31 else 1):
        specs |= {
            name: _dense(specs[name], keep_repeats=False)
            for name in strided
            if not _is_contiguous(specs[name])
        }
        sizes, strides = _merge({name: specs[name] for name in strided})
    copies = {
        name: Copy(spec, specs[name]) for name, spec in signature.tensors.items() if specs[name] is not spec
    }
    misaligned = (
        name for name in strided if specs[name].shape[-1] % vector or not _is_aligned(specs[name], vector)
    )
    return Layout(width_of(signature), sizes, strides, copies, frozenset(misaligned), batches)


def adapt(launch: Launcher, layout: Layout, operands: Operands, first: int = 0) -> Launcher:
    """Wrap a launcher so that it is given the copies that `layout` calls for.

    The operands are the launcher's arguments from index `first` on. Only their addresses count: the layout
    says how each is viewed.
    """
    if not layout.copies:
        return launch
    index_of = {name: first + index for index, name in enumerate(operands.roles)}
    copies = [(index_of[name], copy, name in operands.inputs) for name, copy in layout.copies.items()]

    def launch_on_copies(*tensors: Tensor) -> None:
        placed = list(tensors)
        for index, copy, is_input in copies:
            placed[index] = tensors[index].new_empty_strided(_distinct(copy.target), copy.target.strides)
            if is_input:
                placed[index].copy_(tensors[index].as_strided(placed[index].shape, copy.source.strides))
        launch(*placed)
        for index, copy, is_input in copies:
            if not is_input:
                tensors[index].as_strided(copy.source.shape, copy.source.strides).copy_(placed[index])

    return launch_on_copies


def zero_outputs(operands: Operands) -> Launcher:
    """The launcher for a call with no elements, where only the sums have anything to hold."""

    def launch(*tensors: Tensor | None) -> None:
        for name, output in zip(operands.outputs, tensors[len(operands.inputs) :], strict=True):
            if output is not None and operands.roles[name] is not Role.SCATTER:
                output.zero_()

    return launch


def rank_rows(mask: Tensor) -> Tensor:
    """The indices of the true rows in order, and then the complement (`~index`) of each false row.

    A kernel that visits rows in this order sums the same valid rows alike, wherever the padding lies.
    """
    valid, order = mask.flatten().view(torch.uint8).sort(descending=True, stable=True)
    return torch.where(valid != 0, order, ~order)


def _moving(spec: TensorSpec) -> list[int]:
    """The strides of the leading dimensions that have more than one index."""
    return [stride for size, stride in zip(spec.shape[:-1], spec.strides, strict=False) if size > 1]


def _distinct(spec: TensorSpec) -> tuple[int, ...]:
    """The shape, with each leading dimension that only repeats cut to one index."""
    leading = (size if stride else 1 for size, stride in zip(spec.shape[:-1], spec.strides, strict=False))
    return *leading, *spec.shape[-1:]


def _dense(spec: TensorSpec, keep_repeats: bool) -> TensorSpec:
    """A contiguous copy. Repeated rows, as in the gradient of a sum, may stay one row."""
    shape = _distinct(spec) if keep_repeats else spec.shape
    strides = (
        math.prod(shape[dim + 1 :]) if size == spec.shape[dim] else 0 for dim, size in enumerate(shape)
    )
    return spec._replace(strides=tuple(strides), misalignment=0)


def _is_contiguous(spec: TensorSpec) -> bool:
    dims = zip(spec.shape, spec.strides, _dense(spec, keep_repeats=False).strides, strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in dims)


def _is_aligned(spec: TensorSpec, vector: int) -> bool:
    access = min(vector * spec.dtype.itemsize, MAX_ALIGNMENT)
    return spec.misalignment % access == 0 and all(stride % vector == 0 for stride in _moving(spec))


def _merge(specs: Mapping[str, TensorSpec]) -> tuple[tuple[int, ...], dict[str, tuple[int, ...]]]:
    leading = [size for size in next(iter(specs.values())).shape[:-1] if size != 1]
    if not leading or 0 in leading:
        return (math.prod(leading),), dict.fromkeys(specs, (0,))
    sizes: list[int] = []
    levels: list[tuple[int, ...]] = []
    for size, level in zip(leading, zip(*map(_moving, specs.values()), strict=True), strict=True):
        if levels and levels[-1] == tuple(size * stride for stride in level):
            sizes[-1] *= size
            levels[-1] = level
        else:
            sizes.append(size)
            levels.append(level)
    return tuple(sizes), dict(zip(specs, zip(*levels, strict=True), strict=True))
