"""Copies of whole matrices by TMA, which spares the threads and their path to shared memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import cpasync, warpgroup

from cutekernels.dispatch.arch import SWIZZLE_BYTES
from cutekernels.engines.cute.chunk.plan import DTYPE, GRANULE, GRANULE_BYTES, MatrixBuffer

_ELEMENT = cutlass.BFloat16
_ATOMS = {128: warpgroup.SmemLayoutAtomKind.K_SW128, 64: warpgroup.SmemLayoutAtomKind.K_SW64}  # By the pitch.


class TensorMap(NamedTuple):
    """What TMA knows of an operand."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor

    @classmethod
    def make(
        cls,
        address: Int64,
        shape: Sequence[Int32],
        strides: Sequence[Int64],
        buffer: MatrixBuffer,
        is_output: bool,
    ) -> "TensorMap":
        """On the host. The strides are in bytes."""
        steps = [each // DTYPE.itemsize for each in strides]
        steps = [each if isinstance(each, int) else cute.assume(each, divby=GRANULE) for each in steps]
        sizes = [each if isinstance(each, int) else cutlass.max(each, 1) for each in shape]
        pointer = cute.make_ptr(_ELEMENT, address, cutlass.AddressSpace.gmem, assumed_align=GRANULE_BYTES)
        tensor = cute.make_tensor(pointer, cute.make_layout(_ordered(sizes), stride=_ordered(steps)))
        copy = cpasync.CopyBulkTensorTileS2GOp() if is_output else cpasync.CopyBulkTensorTileG2SOp()
        return cls(*cpasync.make_tiled_tma_atom(copy, tensor, _layout(buffer), (buffer.rows, buffer.panel)))

    def load(
        self, corner: Sequence[Int32], buffer: MatrixBuffer, address: Int32, barrier: cute.Pointer
    ) -> None:
        """A whole warp calls this and the next."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_expect_tx(barrier, buffer.size)
        for shared, box in self._panels(corner, buffer, address):
            cute.copy(self.atom, box, shared, tma_bar_ptr=barrier)

    def store(self, corner: Sequence[Int32], buffer: MatrixBuffer, address: Int32) -> None:
        for shared, box in self._panels(corner, buffer, address):
            cute.copy(self.atom, shared, box)

    def _panels(
        self, corner: Sequence[Int32], buffer: MatrixBuffer, address: Int32
    ) -> Iterator[Sequence[cute.Tensor]]:
        layout = _layout(buffer)
        for column in range(0, buffer.columns, buffer.panel):
            moved = cute.domain_offset(_ordered([*corner[:-1], corner[-1] + column]), self.coordinates)
            box = cute.local_tile(
                moved[None, None, *[0] * (len(corner) - 2)], (buffer.rows, buffer.panel), (0, 0)
            )
            start = address + column * buffer.rows * DTYPE.itemsize
            pointer = cute.make_ptr(_ELEMENT, start, cutlass.AddressSpace.smem, assumed_align=SWIZZLE_BYTES)
            panel = cute.make_tensor(cute.recast_ptr(pointer, layout.inner, _ELEMENT), layout.outer)
            yield cpasync.tma_partition(
                self.atom, 0, cute.make_layout(1), *(cute.group_modes(t, 0, 2) for t in (panel, box))
            )


def _ordered(dims: Sequence[Int32]) -> tuple[Int32, ...]:
    """A matrix's rows, its columns, and the others. With four, the rows are tokens, and come before heads."""
    others = list(dims[:-1])
    rows = others.pop(1 if len(dims) == 4 else -1)
    return rows, dims[-1], *others[::-1]


def _layout(buffer: MatrixBuffer) -> cute.ComposedLayout:
    atom = warpgroup.make_smem_layout_atom(_ATOMS[buffer.pitch], _ELEMENT)
    return cute.tile_to_shape(atom, (buffer.rows, buffer.panel), order=(1, 0))
