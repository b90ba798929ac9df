"""Describes lists of tensors to a kernel, so that one launch serves them all.

The tensors at one place in the lists have the same size. Each is cut into chunks, one for a block.
"""

import contextlib
from collections.abc import Mapping, Sequence
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from cutekernels.core.operands import Lookup, Operands, Read, RowInput, T
from cutekernels.core.sizes import ceil_div
from cutekernels.dispatch.context import set_to

CHUNK_BYTES = 8192
SUMS_FOR_A_CHUNK = 4  # A kernel may divide a chunk's sum among them in any fixed way.
SIZE, FIRST_CHUNK, ADDRESSES = range(3)  # The table's columns. Each list then has one, in order.

Lists = Mapping[str, Sequence[Tensor]]
described: ContextVar[Lists] = ContextVar("described")  # For the `torch` backend, which follows no address.


class ListOperands(Operands[T]):
    shown = ("elements",)

    elements: Read[T]  # It stands for one whole list, with its dtype and its size, and is never read.
    table: Lookup[T]  # int64, with a row for each place.
    places: RowInput[T]  # int32: each chunk's.


class Table:
    """For lists whose tensors have these sizes. It keeps none of them alive."""

    def __init__(
        self, sizes: Sequence[int], names: tuple[str, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        chunks = np.array([ceil_div(size * dtype.itemsize, CHUNK_BYTES) for size in sizes])
        self._host = np.zeros((len(sizes), ADDRESSES + len(names)), np.int64)
        self._host[:, SIZE], self._host[:, FIRST_CHUNK] = sizes, chunks.cumsum() - chunks
        self.names, self._addresses = names, [list[int]()] * len(names)
        places = np.arange(len(sizes), dtype=np.int32).repeat(chunks)
        self.operands = {
            "elements": torch.empty((), dtype=dtype, device=device).expand(sum(sizes)),
            "table": torch.empty(self._host.shape, dtype=torch.int64, device=device),
            "places": torch.from_numpy(places).to(device, non_blocking=True),
        }

    def point_to(self, lists: Lists) -> None:
        """Its tensors must be contiguous."""
        addresses = [[*map(Tensor.data_ptr, lists[name])] for name in self.names]
        if moved := [at for at, each in enumerate(addresses) if each != self._addresses[at]]:
            for at in moved:
                self._addresses[at] = self._host[:, ADDRESSES + at] = addresses[at]
            self.operands["table"].copy_(torch.from_numpy(self._host), non_blocking=True)


def describing(lists: Lists) -> contextlib.AbstractContextManager[None]:
    return set_to(described, lists)
