"""Where the rows of a call lie in memory, and copies of the operands that a kernel cannot address."""

import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from cutekernels.dispatch.signature import MAX_ALIGNMENT, Launcher, Signature, TensorSpec
from cutekernels.ops._operands import Operands, Role


@dataclasses.dataclass(frozen=True)
class Layout:
    """The leading dimensions, merged as far as the strides of all operands allow."""

    width: int
    sizes: tuple[int, ...]  # Outermost first; at least one.
    strides: Mapping[str, tuple[int, ...]]  # In elements, for each operand that has rows.
    copies: tuple[str, ...]  # The operands that pass through a contiguous copy.
    aligned: bool  # Whether every row is a whole number of aligned vectors.

    @property
    def rows(self) -> int:
        return math.prod(self.sizes)


def width_of(signature: Signature) -> int:
    return next(iter(signature.tensors.values())).shape[-1]


def lay_out(signature: Signature, operands: Operands, *, vector: int, levels: int, realigns: bool) -> Layout:
    """Address the operands for a kernel that moves `vector` elements at a time.

    The kernel can follow `levels` leading strides. Unless it `realigns`, misaligned rows are copied
    whenever that aligns them.
    """
    width = width_of(signature)
    rows, copies = {}, set()
    for name, spec in signature.tensors.items():
        role = operands.roles[name]
        if role in (Role.READ, Role.WRITE):
            rows[name] = spec
            misfit = not realigns and width % vector == 0 and not _is_aligned(spec, vector)
            addressable = (width == 1 or spec.strides[-1] == 1) and not misfit
        else:
            addressable = _is_contiguous(spec) and (role is Role.MASK or _is_aligned(spec, vector))
        if not addressable:
            copies.add(name)

    def as_launched() -> dict[str, TensorSpec]:
        return {name: _compacted(spec) if name in copies else spec for name, spec in rows.items()}

    sizes, strides = _merge(as_launched())
    # Kernels split a row's index into levels with 32-bit division.
    if len(sizes) > (levels if math.prod(sizes) < 2**31 else 1):
        copies.update(name for name, spec in rows.items() if not _is_contiguous(spec))
        sizes, strides = _merge(as_launched())
    aligned = width % vector == 0 and all(_is_aligned(spec, vector) for spec in as_launched().values())
    return Layout(width, sizes, strides, tuple(name for name in operands.roles if name in copies), aligned)


def adapt(launch: Launcher, layout: Layout, operands: Operands) -> Launcher:
    """Wrap a launcher so that it is given the copies that `layout` calls for."""
    if not layout.copies:
        return launch
    names = list(operands.roles)
    inputs = [names.index(name) for name in layout.copies if name in operands.inputs]
    outputs = [names.index(name) for name in layout.copies if name in operands.outputs]

    def launch_on_copies(*tensors: Tensor) -> None:
        staged = list(tensors)
        for index in inputs:
            staged[index] = _compact(tensors[index], keep_repeats=operands.roles[names[index]] is Role.READ)
        for index in outputs:
            staged[index] = torch.empty_like(tensors[index], memory_format=torch.contiguous_format)
        launch(*staged)
        for index in outputs:
            tensors[index].copy_(staged[index])

    return launch_on_copies


def zero_outputs(operands: Operands) -> Launcher:
    """The launcher for a call with no elements, where only the column sums have anything to hold."""

    def launch(*tensors: Tensor | None) -> None:
        for output in tensors[len(operands.inputs) :]:
            if output is not None:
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


def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _is_contiguous(spec: TensorSpec) -> bool:
    dims = zip(spec.shape, spec.strides, _contiguous_strides(spec.shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in dims)


def _is_aligned(spec: TensorSpec, vector: int) -> bool:
    access = min(vector * spec.dtype.itemsize, MAX_ALIGNMENT)
    return spec.misalignment % access == 0 and all(stride % vector == 0 for stride in _moving(spec))


def _compact(tensor: Tensor, keep_repeats: bool) -> Tensor:
    """A contiguous copy. If all rows are one row, as in the gradient of a sum, only that row is copied."""
    if keep_repeats and not any(_moving(TensorSpec.of(tensor))):
        tensor = tensor[(0,) * (tensor.ndim - 1)]
    return tensor.clone(memory_format=torch.contiguous_format)


def _compacted(spec: TensorSpec) -> TensorSpec:
    """How a kernel must address the result of `_compact`."""
    strides = _contiguous_strides(spec.shape) if any(_moving(spec)) else (0,) * (len(spec.shape) - 1) + (1,)
    return spec._replace(strides=strides, misalignment=0)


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
