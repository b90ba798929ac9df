"""Which tiles a kernel can run with, and which of them are worth timing."""

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING

import torch

from cutekernels.dispatch.arch import Arch
from cutekernels.ops._operands import Role
from cutekernels.ops._plan import WARP, Tile, ceil_div, make_tile, next_power_of_two

if TYPE_CHECKING:
    from cutekernels.ops._cute.backend import RowKernel

MAX_THREADS = 1024
MAX_ELEMENTS = 128
MAX_STAGES = 4
_RESIDENT_ELEMENTS = 16384  # Of each operand, on an SM: any more would spill.


def fault(kernel: "RowKernel", width: int, dtype: torch.dtype, arch: Arch, tile: Tile) -> str | None:
    """The first rule that `tile` breaks, if it breaks any."""
    counts = tile.vector, tile.steps, tile.lanes, tile.rows, tile.cluster, tile.parts
    if min(counts) < 1 or min(tile.resident, tile.stages) < 0:
        return "its counts must be positive"
    access, sums_columns = tile.vector * dtype.itemsize, bool(kernel.operands.named(Role.COLUMN_SUM))
    rules = {
        f"a vector must be 16 bytes, or {arch.access_bytes} that divide the row": access == 16
        or (access == arch.access_bytes and width % tile.vector == 0),
        f"a thread holds at most {MAX_ELEMENTS} elements": tile.steps * tile.vector <= MAX_ELEMENTS,
        "lanes must be a power of two or whole warps": tile.lanes % WARP == 0 or WARP % tile.lanes == 0,
        "a block must be whole warps": tile.threads % WARP == 0,
        f"an SM is given at most {MAX_THREADS} threads": tile.threads * max(tile.resident, 1) <= MAX_THREADS,
        f"a cluster must be a power of two up to {arch.max_cluster}": tile.cluster
        == min(next_power_of_two(tile.cluster), arch.max_cluster),
        "a cluster takes one row in whole warps": tile.cluster == 1
        or (tile.rows == 1 and tile.lanes >= WARP),
        f"its parts must just cover {width} columns": tile.parts
        == max(ceil_div(width, tile.part_columns), 1),
        "this kernel holds its row whole": tile.parts == 1 or not (kernel.tiling.max_width or tile.resident),
        "this kernel takes parts or a cluster, not both": bool(kernel.sums)
        or 1 in (tile.parts, tile.cluster),
        "this kernel holds its row in one warp": kernel.tiling.holder != "warp" or tile.strips == 1,
        "this kernel needs resident blocks": tile.resident > 0 or not sums_columns,
        f"only resident blocks have stages, at most {MAX_STAGES}": tile.stages
        <= (MAX_STAGES if tile.resident else 0),
        "max_registers must be from 32 to 255": 32 <= tile.max_registers <= 255,
    }
    broken = next((rule for rule, holds in rules.items() if not holds), None)
    return broken or (None if kernel.fits(tile, dtype, arch) else f"it exceeds the shared memory of {arch}")


def candidates(kernel: "RowKernel", width: int, dtype: torch.dtype, arch: Arch) -> list[Tile]:
    """Legal tiles: the built-in one first, and then the others by how little they differ from it."""
    usual, found = kernel.built_in_tile(width, dtype, arch), []
    clusters = (max(usual.cluster // 2, 1), usual.cluster, 2 * usual.cluster) if kernel.sums else (1,)
    for elements, threads, cluster in itertools.product((8, 16, 24, 32, 48, 64), (128, 256), clusters):
        for parts in {1, ceil_div(width, cluster * threads * elements) or 1}:
            if elements % usual.vector or (parts > 1 and usual.parts == 1 and kernel.sums):
                continue
            tile = make_tile(
                width, dtype.itemsize, arch, elements, threads=threads, cluster=cluster, parts=parts
            )
            if cluster == 1 or tile.lanes >= 64:
                found += _ways_to_launch(tile, usual, persists=bool(kernel.sums or usual.resident))
    legal = (tile for tile in dict.fromkeys([usual, *found]) if not fault(kernel, width, dtype, arch, tile))
    return sorted(legal, key=lambda tile: _distance(tile, usual))


def _ways_to_launch(tile: Tile, usual: Tile, persists: bool) -> list[Tile]:
    elements = tile.steps * tile.vector
    caps = {255, usual.max_registers, 48 if elements <= 16 else 64 if elements <= 32 else 128}
    short_lived = [dataclasses.replace(tile, max_registers=cap) for cap in sorted(caps)]
    return short_lived + [
        dataclasses.replace(tile, resident=resident, stages=stages)
        for resident, stages in itertools.product(range(1, 5), (0, 3))
        if persists and _RESIDENT_ELEMENTS // 4 < resident * tile.threads * elements <= _RESIDENT_ELEMENTS
    ]


def _distance(tile: Tile, usual: Tile) -> float:
    def traits(each: Tile) -> tuple[float, ...]:
        shape = (math.log2(size) / 2 for size in (each.steps, each.threads, each.cluster))
        return *shape, min(each.resident, 2) / 2, each.stages / 6, (each.max_registers == 255) / 3

    return sum(abs(one - other) for one, other in zip(traits(tile), traits(usual), strict=True))
