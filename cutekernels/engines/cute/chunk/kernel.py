"""Turns a chunk kernel's body into an implementation for the dispatcher."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from cutekernels.core.layout import dense_copies, through_copies
from cutekernels.core.operands import Operands
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import Reason, dtype_name
from cutekernels.dispatch.signature import Refusal, Signature
from cutekernels.engines.cute import tuning
from cutekernels.engines.cute.chunk.plan import GRANULE_BYTES, OPEN_DIMS, ChunkPlan, Operand, Space, Tile
from cutekernels.engines.cute.kernel import Kernel, name_of
from cutekernels.engines.cute.launching import add_launch
from cutekernels.engines.cute.occupancy import on_card
from cutekernels.engines.cute.plan import Key, split_options
from cutekernels.replay.recording import Recording
from cutekernels.replay.specs import TensorSpec, dense_strides

_VECTOR_DIMS = 4  # An operand of so many dimensions or more is moved in granules.


@dataclasses.dataclass(frozen=True)
class ChunkKernel(Kernel):
    """Its body takes the block, the options and the operands. The two functions take operands and a tile."""

    tile_type = Tile

    tiles: Sequence[Tile]  # The first that fits is built in.
    space: Callable[[Any, Tile], Space | Refusal]
    count_blocks: Callable[[Any, Tile], int]

    def plan(self, signature: Signature, arch: Arch) -> ChunkPlan | Refusal:
        arch, first = on_card(arch, signature.device), signature.first
        key = Key(signature.op, self.name, int(first.shape[-1]), dtype_name(first.dtype))
        tuned = tuning.tile_for(self, key, signature.device, arch)
        for tile in filter(None, [tuned, *self.candidates(key, arch)]):
            space = self.space(signature.operands, tile)
            if isinstance(space, Space) and space.size(tile.stages) <= arch.shared_bytes_each(tile.resident):
                return ChunkPlan(
                    kernel=self.path,
                    name=signature.kernel_name,
                    tile=tile,
                    **split_options(signature.options),
                    key=key,
                    tuned=tile is tuned,
                    operands=tuple(_operand(*each) for each in signature.tensors.items()),
                    space=space,
                    copied=tuple(
                        name for name, spec in signature.tensors.items() if not _is_addressable(spec)
                    ),
                )
        return (
            space
            if isinstance(space, Refusal)
            else Refusal(Reason.SHAPE, "an SM has no room for these heads")
        )

    def launch(self, plan: ChunkPlan, signature: Signature, steps: Recording) -> None:
        """The values are in the order that `program.py` reads."""
        if not (blocks := self.count_blocks(signature.operands, plan.tile)):
            return
        with through_copies(signature, dense_copies(signature, plan.copied), steps) as specs:
            sizes = [size for spec in specs.values() for size in spec.shape[:OPEN_DIMS]]
            strides = [each * spec.itemsize for spec in specs.values() for each in spec.strides[:OPEN_DIMS]]
            values = [blocks, *sizes, *strides, *plan.pack_options(signature.options)]
            add_launch(steps, [plan], values, list(specs.values()))

    def fault(self, key: Key, arch: Arch, tile: Tile) -> str | None:
        legal = self.candidates(key, arch)
        return None if tile in legal else f"the tile must be one of: {'; '.join(map(str, legal))}"

    def candidates(self, key: Key, arch: Arch) -> list[Tile]:
        return [each for each in self.tiles if arch.major == 9 or not each.wgmma]


def chunk_kernel(
    operands: type[Operands[Any]],
    tiles: Sequence[Tile],
    space: Callable[[Any, Tile], Space | Refusal],
    count_blocks: Callable[[Any, Tile], int],
) -> Callable[[Callable[..., None]], ChunkKernel]:
    return lambda body: ChunkKernel(name_of(body), body, operands, tiles, space, count_blocks)


def _operand(name: str, spec: TensorSpec) -> Operand:
    return Operand(name, spec.dtype, min(spec.ndim, OPEN_DIMS), tuple(map(int, spec.shape[OPEN_DIMS:])))


def _is_addressable(spec: TensorSpec) -> bool:
    """The stride from row to row must fit 32 bits."""
    inner = spec.shape[OPEN_DIMS:]
    dims = zip(inner, spec.strides[OPEN_DIMS:], dense_strides(inner), strict=True)
    if not all(size == 1 or stride == dense for size, stride, dense in dims):
        return False
    if spec.ndim < _VECTOR_DIMS:
        return True
    by_batch, by_row = (each * spec.itemsize for each in spec.strides[:OPEN_DIMS])
    return by_row < 2**32 and not any(each % GRANULE_BYTES for each in (spec.misalignment, by_batch, by_row))
