"""The built-in tiles for each kind of kernel: (width, element size, architecture) -> Tile."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from cutekernels.core.sizes import ceil_div, next_power_of_two
from cutekernels.dispatch.arch import WARP, Arch
from cutekernels.engines.cute.row.tile import Tile, make_tile, vector_for

BLOCK_COLUMNS = 8192  # With its gradient and a column sum, this much of a row fills an SM's registers.
MANY_COLUMNS = BLOCK_COLUMNS // 2  # The same for a row of six inputs or so.
_GPC_SMS = 16  # A cluster's blocks all run in one group of about this many SMs.


class Tiling(NamedTuple):
    # From the width, the size of the widest element and the architecture; best first.
    tiles: Callable[[int, int, Arch], list[Tile]]
    max_width: Callable[[Arch], int] | None = None
    holder: str = "cluster"  # What sets the limit.
    pools: bool = False  # Whether one cluster holds all the rows of the last dimension but one.

    def capped(self, max_registers: int) -> "Tiling":
        """For 16-bit inputs. Left alone, the assembler spends registers that more rows could use."""

        def tiles(width: int, itemsize: int, arch: Arch) -> list[Tile]:
            return [_capped(tile, itemsize, max_registers) for tile in self.tiles(width, itemsize, arch)]

        return self._replace(tiles=tiles)


def _capped(tile: Tile, itemsize: int, max_registers: int) -> Tile:
    return replace(tile, max_registers=max_registers) if itemsize == 2 else tile


def _blocks(width: int) -> int:
    return ceil_div(width, BLOCK_COLUMNS) or 1


def _is_ragged(width: int, itemsize: int) -> bool:
    return width * itemsize % 16 != 0


def _needs_long_strips(width: int, itemsize: int) -> bool:
    """Realigning has a cost for each strip, which 16-bit rows have too few bytes to hide."""
    return itemsize == 2 and _is_ragged(width, itemsize)


# Short-lived blocks, which hold a row whole.


def _held(width: int, itemsize: int, arch: Arch, elements: int, cluster: int) -> Tile:
    tile = make_tile(width, itemsize, arch, elements, threads=128, cluster=cluster)
    return _capped(tile, itemsize, 128 if tile.steps * tile.vector > 32 else 80)


def _streaming(width: int, itemsize: int, arch: Arch, elements: int = 32) -> list[Tile]:
    each = 64 if _needs_long_strips(width, itemsize) else elements
    return [_held(width, itemsize, arch, each, _blocks(width))]


def _streaming_twice(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    # A block lives through two rounds of sums, so an SM needs more rows in flight: fewer, fuller threads.
    if width <= BLOCK_COLUMNS // 2:
        return _streaming(width, itemsize, arch)
    tile = make_tile(width, itemsize, arch, 64, threads=128, cluster=_blocks(width))
    return [replace(tile, max_registers=128)]


def _streaming_many(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    return [make_tile(width, itemsize, arch, 8, threads=128)]


def _rereading(width: int, itemsize: int, arch: Arch, most: int = 32) -> list[Tile]:
    """In the widest rows, threads hold up to `most` elements."""
    if _blocks(width) <= arch.max_cluster:
        return _streaming(width, itemsize, arch, most if _blocks(width) > 8 else 32)
    if width <= arch.max_cluster * 256 * most:
        return [_held(width, itemsize, arch, most, arch.max_cluster)]
    parts = ceil_div(width, 8 * 256 * most)
    return [make_tile(width, itemsize, arch, most, threads=128, cluster=8, parts=parts)]


def _rereading_pairs(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    if itemsize == 2 and not _is_ragged(width, itemsize):
        if 2 * BLOCK_COLUMNS < width <= 4 * BLOCK_COLUMNS:
            return [replace(make_tile(width, itemsize, arch, 16, threads=128, cluster=8), max_registers=48)]
        cluster = next_power_of_two(ceil_div(width, 2 * BLOCK_COLUMNS))
        if 8 <= cluster <= arch.max_cluster:  # One row fills an SM, so the next is prefetched.
            return [replace(make_tile(width, itemsize, arch, 32, threads=128, cluster=cluster), resident=1)]
    return _rereading(width, itemsize, arch)


def _holding(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    cluster = min(next_power_of_two(_blocks(width)), 8)
    if itemsize == 2 and BLOCK_COLUMNS // 2 < width <= cluster * 256 * 80:
        elements = 64 if width <= cluster * 256 * 64 else 80
        tile = make_tile(width, itemsize, arch, elements, threads=128, cluster=cluster)
    else:
        parts = ceil_div(width, cluster * 128 * 32) or 1
        tile = make_tile(width, itemsize, arch, 32, threads=128, cluster=cluster, parts=parts)
    return [replace(tile, max_registers=128)]


def _holding_pairs(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    if _blocks(width) > arch.max_cluster:
        tile = make_tile(width, itemsize, arch, 8, threads=256, cluster=8, parts=ceil_div(width, 8 * 256 * 8))
    else:
        tile = make_tile(width, itemsize, arch, 32, threads=128, cluster=next_power_of_two(_blocks(width)))
    return [replace(tile, max_registers=128)]


def _pooling(
    width: int, itemsize: int, arch: Arch, usual: tuple[int, int], wide: tuple[int, int]
) -> list[Tile]:
    """Each pair is a thread's elements and its registers. Only aligned 16-bit rows may be wide."""
    if width > BLOCK_COLUMNS and (itemsize != 2 or _is_ragged(width, itemsize)):
        return []
    elements, registers = wide if width > BLOCK_COLUMNS else usual
    return [_capped(make_tile(width, itemsize, arch, elements, threads=128), itemsize, registers)]


def _heads(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    # Enough elements to keep the memory busy.
    return [make_tile(width, itemsize, arch, 32 if arch.appetite > 1 and itemsize == 2 else 16, threads=128)]


# Short-lived blocks, which go through a row in parts.


def _scanning(
    width: int, itemsize: int, arch: Arch, elements: int = 32, block_bytes: int = 2**17
) -> list[Tile]:
    """A row's closing arithmetic is repeated by each of its warps, so few warps and many parts are fastest.

    A row of over `block_bytes` gets several blocks, so that a few hundred rows fill the GPU.
    """
    lanes = WARP if width <= BLOCK_COLUMNS else 128
    step = 128  # Bytes: a line.
    if _needs_long_strips(width, itemsize):
        elements = 48 if width <= 384 else 32
        lanes = 8 if width <= 2048 else 16 if width <= 4096 else lanes
        step //= 2  # Each lane pays for realigning, so a short row gets fewer.
    cluster = 1 if width * itemsize <= block_bytes else 2 if width * itemsize <= 3 * block_bytes else 8
    parts = ceil_div(width, cluster * lanes * elements) or 1
    return [
        make_tile(width, itemsize, arch, elements, threads=128, cluster=cluster, parts=parts, step_bytes=step)
    ]


def _scanning_many(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    return [replace(tile, max_registers=128) for tile in SCANNING_LONG_FORMULA.tiles(width, itemsize, arch)]


def _elementwise(width: int, itemsize: int, arch: Arch, by_row: bool = False) -> list[Tile]:
    if by_row:
        elements = 48 if _needs_long_strips(width, itemsize) else 32
    else:
        elements = 64 // itemsize if _is_ragged(width, itemsize) else vector_for(width, itemsize, arch)
    parts = ceil_div(width, 128 * elements) or 1
    return [make_tile(width, itemsize, arch, elements, threads=128, parts=parts)]


# Persistent grids.


def _persistent(width: int, itemsize: int, arch: Arch, budgets: Mapping[int, int]) -> list[Tile]:
    """`budgets` gives, by the elements in each, how many threads have registers on one SM."""
    clusters = range(1, min(2 * _blocks(width), arch.max_cluster) + 1) if width > BLOCK_COLUMNS else [1]
    tiles = []
    for cluster in clusters:
        for elements, room in budgets.items():
            tile = make_tile(width, itemsize, arch, elements, threads=room // 256 * 128, cluster=cluster)
            tiles += [replace(tile, resident=count) for count in range(room // tile.threads, 0, -1)]
    ragged = _is_ragged(width, itemsize)
    return sorted(
        tiles, key=lambda each: (_row_time(each, ragged), each.resident * each.threads * each.steps)
    )


def _row_time(tile: Tile, ragged: bool) -> float:
    """The instructions that the busiest of an SM's four schedulers issues for a row, up to a factor.

    The constants are fitted to an H200: half a warp's worth of stalls, and 12 elements' worth of realigning.
    """
    warps = ceil_div(tile.resident * tile.threads, 4 * WARP) + 0.5
    rows_in_gpc = _GPC_SMS * tile.resident // tile.cluster * tile.rows
    return warps * (tile.steps * tile.vector + 12 * ragged) / rows_in_gpc


def _accumulating(
    width: int, itemsize: int, arch: Arch, twice: bool = False, tables: bool = False
) -> list[Tile]:
    """Each budget is the most that does not spill. A kernel may sum columns `twice`, and load `tables`."""
    ragged, narrow = _is_ragged(width, itemsize), width <= 16 * WARP
    # Realigning takes registers, and more of them on Blackwell. So do the addresses of a warp's several rows.
    realigns_in_24 = {9: not (twice and narrow), 10: not (twice or narrow)}.get(arch.major, False)
    budgets = {}
    if itemsize == 2 and not ragged and not (twice and narrow) and not tables:
        budgets[16] = 512
    if itemsize == 2 and (not ragged or realigns_in_24):
        budgets[24] = 384
    budgets[32] = 256
    if itemsize == 2 and arch.major == 9 and not tables:
        budgets[40] = 256
    return _persistent(width, itemsize, arch, budgets)


def _accumulating_heads(width: int, itemsize: int, arch: Arch, elements: int = 16) -> list[Tile]:
    tile = make_tile(width, itemsize, arch, elements, threads=128)
    return [replace(tile, resident=count) for count in (3, 2, 1)]


def _accumulating_gated(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    """A gate takes as many registers as tables do."""
    if width <= 16 * WARP:
        return _accumulating_heads(width, itemsize, arch)
    return _accumulating(width, itemsize, arch, twice=True, tables=True)


# For kernels that keep nothing between rows: many short-lived blocks hide each other's latency.
STREAMING = Tiling(_streaming, lambda arch: BLOCK_COLUMNS * arch.max_cluster)
STREAMING_MANY = Tiling(_streaming_many, lambda arch: MANY_COLUMNS, "block")
STREAMING_TWICE = STREAMING._replace(tiles=_streaming_twice)
# The same for any width: a row wider than a cluster holds is read again for its results, mostly from L2.
REREADING = Tiling(_rereading)
REREADING_ONE_INPUT = Tiling(functools.partial(_rereading, most=64))
REREADING_PAIRS = Tiling(_rereading_pairs)
# For a loss and its gradient at once: a cluster holds the row if it can, so that it is read only once.
HOLDING = Tiling(_holding)
HOLDING_PAIRS = Tiling(_holding_pairs)
# For kernels that sum over several rows together.
POOLING = Tiling(
    functools.partial(_pooling, usual=(64, 128), wide=(72, 128)), lambda arch: 16384, "block", pools=True
)
POOLING_PAIRS = POOLING._replace(tiles=functools.partial(_pooling, usual=(32, 80), wide=(48, 128)))
# For kernels that only sum rows, of any width: a block goes through its columns of a row in parts.
SCANNING = Tiling(_scanning)
SCANNING_LONG_FORMULA = Tiling(functools.partial(_scanning, elements=16, block_bytes=2**18))
SCANNING_MANY = Tiling(_scanning_many)
# For kernels that sum nothing. Where each row has numbers of its own, more elements share their cost.
ELEMENTWISE = Tiling(_elementwise)
ELEMENTWISE_BY_ROW = Tiling(functools.partial(_elementwise, by_row=True))
# For kernels that sum columns: a persistent grid, which prefetches its next rows.
ACCUMULATING = STREAMING._replace(tiles=_accumulating)
ACCUMULATING_TWICE = STREAMING._replace(tiles=functools.partial(_accumulating, twice=True))
ACCUMULATING_WITH_TABLES = STREAMING._replace(tiles=functools.partial(_accumulating, twice=True, tables=True))
ACCUMULATING_GATED = STREAMING._replace(tiles=_accumulating_gated)
# For kernels that move values between columns, which they can do within a warp.
HEADS = Tiling(_heads, lambda arch: 16 * WARP, "warp")
ACCUMULATING_HEADS = HEADS._replace(tiles=_accumulating_heads)
# For rows of a few dozen columns, with a long formula for each.
NARROW = Tiling(_streaming_many, HEADS.max_width, "block")
ACCUMULATING_NARROW = NARROW._replace(tiles=functools.partial(_accumulating_heads, elements=8))
