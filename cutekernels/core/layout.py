"""Where the rows of a call lie in memory, and copies of the operands that a kernel cannot address."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from cutekernels.core.operands import OUTPUTS, PER_ROW, STRIDED, Role
from cutekernels.dispatch.signature import Signature
from cutekernels.replay.recording import Recording
from cutekernels.replay.specs import MAX_ALIGNMENT, TensorSpec


@dataclasses.dataclass(frozen=True)
class Layout:
    """The leading dimensions, merged as far as the strides of all operands allow."""

    width: int
    sizes: tuple[int, ...]  # Outermost first; at least one.
    strides: Mapping[str, tuple[int, ...]]  # In elements, for each operand that has rows.
    copies: Mapping[str, TensorSpec]  # The dense copy of each operand that passes through one.
    misaligned: frozenset[str]  # The operands whose rows are not all a whole number of aligned vectors.
    batches: int  # Runs of rows whose columns are summed apart.

    @property
    def rows(self) -> int:
        return math.prod(self.sizes)


def width_of(signature: Signature) -> int:
    return int(signature.first.shape[-1])


def numbers_per_row(signature: Signature, name: str) -> int:
    """For an operand with a PER_ROW role. It is 0 for a scalar that all rows share."""
    shape = signature.tensors[name].shape
    return int(shape[-1]) if len(shape) == signature.first.ndim else min(len(shape), 1)


def lay_out(signature: Signature, *, vector: int, levels: int, realigns: bool) -> Layout:
    """Address the operands for a kernel that moves `vector` elements at a time.

    The kernel can follow `levels` leading strides. Unless it `realigns`, misaligned rows are copied
    whenever that aligns them.
    """
    specs, roles, batches = dict(signature.tensors), signature.operands.roles, 1
    strided = [name for name in specs if roles[name] in STRIDED]
    for name, spec in specs.items():
        if name in strided:
            misfit = not realigns and spec.shape[-1] % vector == 0 and not _is_aligned(spec, vector)
            addressable = (spec.shape[-1] == 1 or spec.strides[-1] == 1) and not misfit
        elif roles[name] is Role.COLUMN_SUM:
            addressable, batches = spec.is_contiguous(), math.prod(spec.shape[:-1])
        elif roles[name] in PER_ROW:  # Numbers are moved in fours where they can be.
            in_fours = numbers_per_row(signature, name) % 4 == 0 and spec.shape
            addressable = spec.is_contiguous() and not (in_fours and spec.misalignment % 16)
        else:
            addressable = spec.is_contiguous() and (roles[name] is Role.MASK or _is_aligned(spec, vector))
        if not addressable:  # Repeated rows, as in the gradient of a sum, stay one row.
            shape = _distinct(spec) if name in strided else spec.shape
            specs[name] = spec.new_empty(shape).expand(spec.shape)

    sizes, strides = _merge({name: specs[name] for name in strided})
    # Kernels split a row's index into levels with 32-bit division.
    if len(sizes) > 1 and (len(sizes) > levels or math.prod(sizes) >= 2**31):
        specs |= {n: specs[n].new_empty(specs[n].shape) for n in strided if not specs[n].is_contiguous()}
        sizes, strides = _merge({name: specs[name] for name in strided})
    copies = {name: specs[name] for name, spec in signature.tensors.items() if specs[name] is not spec}
    misaligned = (n for n in strided if specs[n].shape[-1] % vector or not _is_aligned(specs[n], vector))
    return Layout(width_of(signature), sizes, strides, copies, frozenset(misaligned), batches)


def dense_copies(signature: Signature, names: Iterable[str]) -> dict[str, TensorSpec]:
    return {name: (spec := signature.tensors[name]).new_empty(spec.shape) for name in names}


@contextlib.contextmanager
def through_copies(
    signature: Signature, copies: Mapping[str, TensorSpec], steps: Recording
) -> Iterator[dict[str, TensorSpec]]:
    """The operands that are present, with these copies in their places, around a kernel's steps."""
    given, roles = signature.tensors, signature.operands.roles
    for name, copy in copies.items():
        if roles[name] not in OUTPUTS:
            steps.add(Tensor.copy_, *(t.as_strided(_distinct(copy), t.strides) for t in (copy, given[name])))
    yield {**given, **copies}
    for name, copy in copies.items():
        if roles[name] in (*OUTPUTS, Role.UPDATE):
            steps.add(Tensor.copy_, given[name], copy)


def zero_outputs(signature: Signature, steps: Recording) -> None:
    """The steps of a call with no elements, where only the sums have anything to hold."""
    for name, spec in signature.tensors.items():
        if signature.operands.roles[name.partition("[")[0]] in OUTPUTS:
            steps.add(Tensor.zero_, spec)


def rank_rows(mask: Tensor, out: Tensor | None = None) -> Tensor:
    """The indices of the true rows in order, and then the complement (`~index`) of each false row.

    A kernel that visits rows in this order sums the same valid rows alike, wherever the padding lies.
    """
    valid, order = mask.flatten().view(torch.uint8).sort(descending=True, stable=True)
    return torch.where(valid != 0, order, ~order, out=out)


def _moving(spec: TensorSpec) -> list[int]:
    """The strides of the leading dimensions that have more than one index."""
    return [stride for size, stride in zip(spec.shape[:-1], spec.strides, strict=False) if size > 1]


def _distinct(spec: TensorSpec) -> tuple[int, ...]:
    """The shape, with each leading dimension that only repeats cut to one index."""
    leading = (size if stride else 1 for size, stride in zip(spec.shape[:-1], spec.strides, strict=False))
    return *leading, *spec.shape[-1:]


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
