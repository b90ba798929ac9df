"""How threads share out rows: (width, element size, architecture) -> Tile. Needs no GPU and no compiler.

The fields that fix the order of a row's sums (vector, steps, lanes, cluster, parts) depend on nothing else,
and never on the row count or the alignment. That is what makes results batch invariant.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from cutekernels.dispatch.arch import Arch

WARP = 32
BLOCK_COLUMNS = 8192  # With its gradient and a column sum, this much of a row fills an SM's registers.
MAX_BLOCK_ROWS = 64
# By the elements in each: how many threads of a kernel that sums columns have registers on one SM.
SM_THREADS = {16: 512, 24: 384, 32: 256}


@dataclasses.dataclass(frozen=True)
class Tile:
    """A row is split over a cluster's blocks, then into one contiguous strip for each warp."""

    vector: int  # Adjacent elements that a thread moves at once.
    steps: int  # Vectors of each row that a thread holds.
    lanes: int  # Threads of a block that share a row: a power of two, or a number of whole warps.
    rows: int = 1  # Rows that a block holds side by side.
    cluster: int = 1  # Blocks that share a row.
    resident: int = 0  # Blocks on each SM of a persistent grid; 0 gives every row a block of its own.
    parts: int = 1  # Pieces of a row too wide to hold: read in turn if it is summed, else given a block each.
    stages: int = 0  # Rows in flight to shared memory; 0 loads straight into registers.
    max_registers: int = 255  # For each thread, unless it would spill. Realigned rows get a quarter more.

    @property
    def threads(self) -> int:
        return self.lanes * self.rows

    @property
    def strip_lanes(self) -> int:
        return min(self.lanes, WARP)

    @property
    def strips(self) -> int:
        """The number of strips in each part of a row."""
        return self.cluster * self.lanes // self.strip_lanes

    @property
    def block_columns(self) -> int:
        return self.lanes * self.steps * self.vector

    @property
    def part_columns(self) -> int:
        return self.cluster * self.block_columns

    @property
    def columns(self) -> int:
        """The widest row that fits."""
        return self.parts * self.part_columns

    def __str__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return " ".join(f"{field.name}={value}" for field, value in values if value != field.default)


class Tiling(NamedTuple):
    # From the width, the size of the widest element and the architecture; best first.
    tiles: Callable[[int, int, Arch], list[Tile]]
    max_width: Callable[[Arch], int] | None = None
    holder: str = "cluster"  # What sets the limit.
    in_flight: int = 48 * 1024  # Bytes that a persistent grid prefetches on each SM of Hopper.
    pools: bool = False  # Whether one cluster holds all the rows of the last dimension but one.

    def capped(self, max_registers: int) -> "Tiling":
        """For 16-bit inputs. Left alone, the assembler spends registers that more rows could use."""

        def tiles(width: int, itemsize: int, arch: Arch) -> list[Tile]:
            cap = max_registers if itemsize == 2 else Tile.max_registers
            return [
                dataclasses.replace(tile, max_registers=cap) for tile in self.tiles(width, itemsize, arch)
            ]

        return self._replace(tiles=tiles)


def _streaming(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    elements = _streamed(width, itemsize, arch)
    return [make_tile(width, itemsize, arch, elements, threads=128, cluster=_blocks(width))]


def _streaming_twice(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    # A block lives through two rounds of sums, so an SM needs more rows in flight: fewer, fuller threads.
    elements = 32 if width <= BLOCK_COLUMNS // 2 else 64
    tile = make_tile(width, itemsize, arch, elements, threads=128, cluster=_blocks(width))
    return [dataclasses.replace(tile, max_registers=128) if elements == 64 else tile]


def _rereading(width: int, itemsize: int, arch: Arch, most: int = 32) -> list[Tile]:
    """Blocks of at most 256 threads, each of which holds up to `most` elements."""
    wide = 32 if width <= 2**16 else most
    elements = _streamed(width, itemsize, arch) if width <= BLOCK_COLUMNS // 2 else wide
    cluster = min(next_power_of_two(ceil_div(width, 256 * elements)), 8)
    parts = ceil_div(width, cluster * 256 * elements) or 1
    tile = make_tile(width, itemsize, arch, elements, threads=128, cluster=cluster, parts=parts)
    bounded = elements == 32 and itemsize == 2 and parts == 1
    return [dataclasses.replace(tile, max_registers=80) if bounded else tile]


def _rereading_pairs(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    if itemsize == 2 and not _is_ragged(width, itemsize):
        if 2 * BLOCK_COLUMNS < width <= 4 * BLOCK_COLUMNS:
            tile = make_tile(width, itemsize, arch, 16, threads=128, cluster=8)
            return [dataclasses.replace(tile, max_registers=48)]
        if 8 * BLOCK_COLUMNS < width <= 16 * BLOCK_COLUMNS:  # One row fills an SM, so the next is prefetched.
            return [
                dataclasses.replace(make_tile(width, itemsize, arch, 32, threads=128, cluster=8), resident=1)
            ]
    return _rereading(width, itemsize, arch)


def _scanning(width: int, itemsize: int, arch: Arch, elements: int = 32) -> list[Tile]:
    # A row's closing arithmetic is repeated by each of its warps, so few warps and many parts are fastest.
    return [
        make_tile(width, itemsize, arch, elements, threads=128, parts=ceil_div(width, 128 * elements) or 1)
    ]


def _holding(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    cluster = min(_blocks(width), 8)
    if itemsize == 2 and BLOCK_COLUMNS // 2 < width <= cluster * 256 * 80:
        elements = 64 if width <= cluster * 256 * 64 else 80
        tile = make_tile(width, itemsize, arch, elements, threads=128, cluster=cluster)
    else:
        parts = ceil_div(width, cluster * 128 * 32) or 1
        tile = make_tile(width, itemsize, arch, 32, threads=128, cluster=cluster, parts=parts)
    return [dataclasses.replace(tile, max_registers=128)]


def _holding_pairs(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    if width > BLOCK_COLUMNS * arch.max_cluster:
        tile = make_tile(width, itemsize, arch, 8, threads=256, cluster=8, parts=ceil_div(width, 8 * 256 * 8))
    else:
        tile = make_tile(width, itemsize, arch, 32, threads=128, cluster=_blocks(width))
    return [dataclasses.replace(tile, max_registers=128)]


def _elementwise(width: int, itemsize: int, arch: Arch, least: int = 0) -> list[Tile]:
    elements = 32 if _is_ragged(width, itemsize) else max(_vector(width, itemsize, arch), least)
    parts = ceil_div(width, 128 * elements) or 1
    return [make_tile(width, itemsize, arch, elements, threads=128, parts=parts)]


def _persistent(width: int, itemsize: int, arch: Arch, *choices: int) -> list[Tile]:
    """Tiles whose threads hold one of `choices` elements, by the rows that they put on an SM."""
    tiles = []
    for elements in choices:
        sm_threads = SM_THREADS[elements]
        tile = make_tile(width, itemsize, arch, elements, threads=sm_threads // 2, cluster=_blocks(width))
        tiles += [
            dataclasses.replace(tile, resident=count) for count in range(1, sm_threads // tile.threads + 1)
        ]
    return sorted(tiles, key=lambda tile: -tile.resident * tile.rows)


def _accumulating(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    # More threads hide more latency, but fp32 and realigning would each spill from the smaller budgets.
    if itemsize == 2 and not _is_ragged(width, itemsize):
        return _persistent(width, itemsize, arch, 16, 32)
    if itemsize == 2 and arch.major != 12:  # The consumer chips' slower memory leaves time to spare.
        return _persistent(width, itemsize, arch, 24, 32)
    return _persistent(width, itemsize, arch, 32)


def _accumulating_twice(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    if width > BLOCK_COLUMNS:  # A cluster's two rounds of sums are faster with fewer warps.
        return _persistent(width, itemsize, arch, 32)
    if width <= 16 * WARP and itemsize == 2:  # The addresses of a warp's several rows take registers too.
        return _persistent(width, itemsize, arch, 24, 32)
    return _accumulating(width, itemsize, arch)


def _heads(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    return [make_tile(width, itemsize, arch, _least_held(itemsize, arch), threads=128)]


def _accumulating_heads(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    tile = make_tile(width, itemsize, arch, 16, threads=128)
    return [dataclasses.replace(tile, resident=count) for count in (3, 2, 1)]


def _pooling(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    return [make_tile(width, itemsize, arch, 32, threads=256)]


# For kernels that keep nothing between rows: many short-lived blocks hide each other's latency.
STREAMING = Tiling(_streaming, lambda arch: BLOCK_COLUMNS * arch.max_cluster)
STREAMING_TWICE = STREAMING._replace(tiles=_streaming_twice)
# The same for any width: a row wider than a cluster holds is read again for its results, mostly from L2.
REREADING = Tiling(_rereading)
REREADING_ONE_INPUT = Tiling(functools.partial(_rereading, most=64))
REREADING_PAIRS = Tiling(_rereading_pairs)
# For kernels that only sum rows, of any width: a block goes through its share of a row in parts.
SCANNING = Tiling(_scanning)
SCANNING_LONG_FORMULA = Tiling(functools.partial(_scanning, elements=16))
# For a loss and its gradient at once: a cluster holds the row if it can, so that it is read only once.
HOLDING = Tiling(_holding)
HOLDING_PAIRS = Tiling(_holding_pairs)
# For kernels that sum nothing. Where each row has numbers of its own, more elements share their cost.
ELEMENTWISE = Tiling(_elementwise)
ELEMENTWISE_BY_ROW = Tiling(functools.partial(_elementwise, least=32))
# For kernels that sum columns: a persistent grid, which prefetches its next rows.
ACCUMULATING = Tiling(_accumulating, STREAMING.max_width)
ACCUMULATING_TWICE = ACCUMULATING._replace(tiles=_accumulating_twice, in_flight=32 * 1024)
# For kernels that move values between columns, which they can do within a warp.
HEADS = Tiling(_heads, lambda arch: 16 * WARP, "warp")
ACCUMULATING_HEADS = HEADS._replace(tiles=_accumulating_heads)
# For kernels that sum over several rows together.
POOLING = Tiling(_pooling, lambda arch: BLOCK_COLUMNS, "block", pools=True)


def _blocks(width: int) -> int:
    return next_power_of_two(ceil_div(width, BLOCK_COLUMNS))


def _is_ragged(width: int, itemsize: int) -> bool:
    return width * itemsize % 16 != 0


def _least_held(itemsize: int, arch: Arch) -> int:
    """The elements in each thread of a short-lived block that keep enough loads in flight."""
    return 32 if arch.appetite > 1 and itemsize == 2 else 16


def _streamed(width: int, itemsize: int, arch: Arch) -> int:
    """Realigning has a cost for each strip, so widths that always need it get long strips."""
    return 48 if _is_ragged(width, itemsize) else _least_held(itemsize, arch)


def _vector(width: int, itemsize: int, arch: Arch) -> int:
    wide = arch.access_bytes // itemsize
    return wide if width % wide == 0 else 16 // itemsize


def make_tile(
    width: int, itemsize: int, arch: Arch, elements: int, *, threads: int, cluster: int = 1, parts: int = 1
) -> Tile:
    """Each thread holds at most `elements`, and narrow rows are packed into blocks of up to `threads`."""
    vector = _vector(width, itemsize, arch)
    vectors = ceil_div(max(width, 1), vector * cluster * parts)
    lanes = ceil_div(vectors, elements // vector)
    if lanes > WARP:
        lanes = round_up(lanes, WARP)
    else:  # Enough lanes that one step covers a 128-byte line.
        lanes = next_power_of_two(max(lanes, min(vectors, 128 // (vector * itemsize))))
    rows = 1 if cluster > 1 else min(max(threads // lanes, 1), MAX_BLOCK_ROWS)
    return Tile(vector, ceil_div(vectors, lanes), lanes, rows, cluster, parts=parts)


def pooled(tile: Tile, rows: int, arch: Arch) -> Tile | None:
    """The tile most like this one whose blocks share out `rows` evenly within a cluster, if there is any."""
    counts = (rows // blocks for blocks in range(1, min(rows, arch.max_cluster) + 1) if rows % blocks == 0)
    tiles = (dataclasses.replace(tile, rows=count) for count in counts)
    legal = (each for each in tiles if each.threads % WARP == 0 and each.threads <= 512)
    return min(legal, key=lambda each: abs(math.log(each.threads / tile.threads)), default=None)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
