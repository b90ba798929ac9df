"""How threads share out rows: (width, element size, architecture) -> Tile. Needs no GPU and no compiler.

The fields that fix the order of a row's sums (vector, steps, lanes, cluster) depend on nothing else, and
never on the row count or the alignment. That is what makes results batch invariant.
"""

import dataclasses
from collections.abc import Callable

from cutekernels.dispatch.arch import Arch

WARP = 32
BLOCK_COLUMNS = 8192  # With its gradient and a column sum, this much of a row fills an SM's registers.
MAX_BLOCK_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Tile:
    """A row is split over a cluster's blocks, then into one contiguous strip for each warp."""

    vector: int  # Adjacent elements that a thread moves at once.
    steps: int  # Vectors of each row that a thread holds.
    lanes: int  # Threads of a block that share a row: a power of two, or a number of whole warps.
    rows: int = 1  # Rows that a block holds side by side.
    cluster: int = 1  # Blocks that share a row.
    resident: int = 0  # Blocks on each SM of a persistent grid; 0 gives every row a block of its own.
    stages: int = 0  # Rows in flight to shared memory; 0 loads straight into registers.

    @property
    def threads(self) -> int:
        return self.lanes * self.rows

    @property
    def strip_lanes(self) -> int:
        return min(self.lanes, WARP)

    @property
    def strips(self) -> int:
        """The number of strips in a row."""
        return self.cluster * self.lanes // self.strip_lanes

    @property
    def block_columns(self) -> int:
        return self.lanes * self.steps * self.vector

    @property
    def columns(self) -> int:
        """The widest row that fits."""
        return self.cluster * self.block_columns

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in dataclasses.asdict(self).items())


Tiling = Callable[[int, int, Arch], list[Tile]]
"""The tiles for a width, the size of the widest element and an architecture, best first."""


def max_width(arch: Arch) -> int:
    return BLOCK_COLUMNS * arch.max_cluster


def streaming(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    """For kernels that keep nothing between rows: many short-lived blocks hide each other's latency."""
    # Realigning has a cost for each strip, so widths that always need it get long strips.
    elements = 48 if _is_ragged(width, itemsize) else 16
    return [_tile(width, itemsize, arch, elements, threads=128)]


def accumulating(width: int, itemsize: int, arch: Arch) -> list[Tile]:
    """For kernels that sum columns: a persistent grid, which prefetches its next rows."""
    # The elements in a thread, and how many such threads have registers on one SM. More threads hide more
    # latency, but realigning and fp32 each take registers, and would spill from the smaller budgets.
    budgets = [(16, 512), (24, 384), (32, 256)]
    tiles = []
    for elements, sm_threads in budgets[2 if itemsize == 4 else _is_ragged(width, itemsize) :]:
        tile = _tile(width, itemsize, arch, elements, threads=sm_threads // 2)
        tiles += [
            dataclasses.replace(tile, resident=count) for count in range(1, sm_threads // tile.threads + 1)
        ]
    return sorted(tiles, key=lambda tile: -tile.resident * tile.rows)


def _is_ragged(width: int, itemsize: int) -> bool:
    return width * itemsize % 16 != 0


def _tile(width: int, itemsize: int, arch: Arch, elements: int, threads: int) -> Tile:
    """Each thread holds at most `elements`, and narrow rows are packed into blocks of up to `threads`."""
    wide = arch.access_bytes // itemsize
    vector = wide if width % wide == 0 else 16 // itemsize
    vectors = ceil_div(max(width, 1), vector)
    cluster = next_power_of_two(ceil_div(width, BLOCK_COLUMNS))
    lanes = ceil_div(vectors, elements // vector * cluster)
    if lanes > WARP:
        lanes = round_up(lanes, WARP)
    else:  # Enough lanes that one step covers a 128-byte line.
        lanes = next_power_of_two(max(lanes, min(vectors, 128 // (vector * itemsize))))
    rows = 1 if cluster > 1 else min(max(threads // lanes, 1), MAX_BLOCK_ROWS)
    return Tile(vector, ceil_div(vectors, lanes * cluster), lanes, rows, cluster)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
