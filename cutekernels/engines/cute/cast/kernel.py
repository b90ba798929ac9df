"""Turns a cast kernel's body into an implementation for the dispatcher."""

import dataclasses
from collections.abc import Callable

from cutekernels.core.operands import READ, WRITE, Operands
from cutekernels.core.precision import SQUARE
from cutekernels.core.sizes import ceil_div, round_up
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import dtype_name
from cutekernels.dispatch.signature import Launcher, Signature
from cutekernels.engines.cute import tuning
from cutekernels.engines.cute.cast.plan import CastPlan, Tile
from cutekernels.engines.cute.kernel import Kernel, name_of
from cutekernels.engines.cute.plan import Key, split_options

_TILES = [Tile(rows, across) for rows in (8, 4) for across in (1, 2)]


@dataclasses.dataclass(frozen=True)
class CastKernel(Kernel):
    """Its body takes a thread's Area of the first operand, the options, and the operands as attributes.

    Each operand must be contiguous along its last dimension, with aligned rows of a multiple of 16 elements.
    """

    tile_type = Tile

    operands: Operands
    descends: bool  # Whether the blocks go from the matrix's end to its start.

    def plan(self, signature: Signature, arch: Arch) -> CastPlan:
        specs, first = signature.tensors, next(iter(signature.tensors.values()))
        key = Key(signature.op, self.name, first.shape[1], dtype_name(first.dtype))
        tuned = tuning.tile_for(self, key, signature.device, arch)
        inputs, outputs = (sum(name in specs for name in self.operands.named(role)) for role in (READ, WRITE))
        return CastPlan(
            kernel=self.path,
            name=signature.kernel_name,
            tile=tuned or Tile(rows=4 if inputs > 2 and outputs else 8),  # For want of registers.
            key=key,
            tuned=tuned is not None,
            operands=tuple((name, spec.dtype) for name, spec in specs.items()),
            **split_options(signature.options),
        )

    def build(self, plan: CastPlan, signature: Signature) -> Launcher:
        from cutekernels.engines.cute.launching import launcher

        specs = list(signature.tensors.values())
        rows, columns = specs[0].shape
        across = round_up(columns, SQUARE) // plan.tile.columns
        if not (blocks := ceil_div(rows, SQUARE) * across):
            return lambda *tensors: None
        pitches = [spec.strides[0] * spec.dtype.itemsize for spec in specs]
        values = [blocks, across, rows, columns, *pitches, *plan.pack_options(signature.options)]
        return launcher([plan], signature.device, values)

    def fault(self, key: Key, arch: Arch, tile: Tile) -> str | None:
        return None if tile in _TILES else "rows must be 4 or 8, and across 1 or 2"

    def candidates(self, key: Key, arch: Arch) -> list[Tile]:
        return _TILES


def cast_kernel(operands: Operands, descends: bool = False) -> Callable[[Callable[..., None]], CastKernel]:
    return lambda body: CastKernel(name_of(body), body, operands, descends)
