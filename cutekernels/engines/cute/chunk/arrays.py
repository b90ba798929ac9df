"""Views of global memory."""

import dataclasses
from typing import TypeAlias

import torch
from cutlass import Boolean, Int32, Int64, Uint32

from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.chunk.tensor_maps import TensorMap
from cutekernels.engines.cute.ptx import Value

Index: TypeAlias = Int32 | slice


@dataclasses.dataclass(frozen=True)
class Array:
    """It is indexed as a tensor is, but nothing is clamped. Its sizes may be traced."""

    address: Int64
    dtype: torch.dtype
    shape: tuple[Int32, ...]
    strides: tuple[Int64, ...]  # In bytes.
    corner: tuple[Int32, ...]  # Its first element's index in the whole operand.
    dims: tuple[int, ...]  # Those of the operand that it still has.
    map: TensorMap | None = None

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> "Array":
        given = indices if isinstance(indices, tuple) else (indices,)
        address, corner, kept = self.address, list(self.corner), []
        for at, (size, stride, dim) in enumerate(zip(self.shape, self.strides, self.dims, strict=True)):
            first: Int32 = given[at] if at < len(given) else slice(None)
            if isinstance(run := first, slice):
                first = 0 if run.start is None else run.start
                kept.append(((size if run.stop is None else run.stop) - first, stride, dim))
            address += (first if isinstance(first, int) else Int64(first)) * stride
            corner[dim] += first
        shape, strides, dims = zip(*kept, strict=True) if kept else ((), (), ())
        return Array(address, self.dtype, shape, strides, tuple(corner), dims, self.map)

    @property
    def T(self) -> "Array":
        return dataclasses.replace(
            self, shape=self.shape[::-1], strides=self.strides[::-1], dims=self.dims[::-1]
        )

    def band(self, first: Int32, rows: int) -> "Array":
        """A number of rows that is known at compile time, and so needs no test."""
        return dataclasses.replace(self[first:], shape=(rows, *self.shape[1:]))

    def row_after(self, rows: int) -> Int64:
        """The address of a later row."""
        pitch = self.strides[0]
        if isinstance(pitch, int) or not rows:
            return self.address + rows * pitch
        return ptx.mad_wide(self.address, Uint32(rows), Uint32(pitch))

    def load(self, wanted: Boolean = True) -> Value:
        """Its first element, or zero."""
        return ptx.load_element(self.address, self.dtype, wanted)

    def store(self, value: Value, wanted: Boolean = True) -> None:
        ptx.store_element(self.address, value, self.dtype, wanted)
