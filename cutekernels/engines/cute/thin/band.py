"""What a thin kernel's body does with 16 rows, with edges and the threads' layout out of sight.

`mma` sums in any order on which both of its operands agree. So a thread's vector of eight adjacent columns
serves as it lies in memory: word `j` of each thread's vector in a chunk makes one square, whose columns are
not adjacent. The adapters' matrices are held in the same order, and no wide matrix is rearranged.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Uint32

from cutekernels.core.operands import ABSENT, Role
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import dropout, mma, ptx
from cutekernels.engines.cute.fragment import Fragment
from cutekernels.engines.cute.ptx import Words
from cutekernels.engines.cute.thin.block import Strip
from cutekernels.engines.cute.thin.plan import VECTOR, VECTOR_BYTES, Operand
from cutekernels.engines.cute.thin.stages import Stage
from cutekernels.engines.cute.thin.sums import ColumnSum, RowSums

_WORDS = range(4)  # Of a vector.


@dataclasses.dataclass(frozen=True)
class Piece:
    """A thread's 16-bit values in a band of a wide matrix: for each chunk, the vectors of its two rows."""

    arch: Arch
    dtype: torch.dtype
    words: Words

    @property
    def values(self) -> Fragment:
        return Fragment(self.arch, ptx.unpack(self.words, self.dtype))

    def __and__(self, mask: Words | None) -> "Piece":
        """With zeros where dropout's mask has them."""
        if mask is None:
            return self
        return dataclasses.replace(self, words=[a & b for a, b in zip(self.words, mask, strict=True)])

    def __add__(self, other: "Piece | None") -> "Piece":
        if other is None:
            return self
        text, pairs = (
            f"add.rn.{ptx.HALVES[self.dtype]}x2 $0, $1, $2;",
            zip(self.words, other.words, strict=True),
        )
        words = [ptx.asm(text, *pair, outputs=[Uint32], pure=True)[0] for pair in pairs]
        return dataclasses.replace(self, words=words)

    def squares(self, chunk: int, word: int) -> Words:
        """Of the band's upper and lower rows."""
        return self.words[8 * chunk + word :: 4][:2]


class _Matrix(NamedTuple):
    """A warp's columns of an adapter's matrix, in squares by chunk, by octet of ranks and by word."""

    by_rank: list[list[Words]]  # Each square's rows are ranks.
    by_column: list[list[Words]]


class Bands:
    """Those of one block, whose warps go through them together."""

    def __init__(self, arch: Arch, strip: Strip, stages: int) -> None:
        problem, self._index = strip.problem, Int32(cute.arch.block_idx()[1])
        self.arch, self.strip, self._stages = arch, strip, stages
        self.dtype = problem.part.having(Role.READ, Role.WRITE)[0].dtype
        self._first, last = self._index * problem.height, (self._index + 1) * problem.height
        self._last = ptx.select(last < problem.bands, last, problem.bands)
        self._shared = ptx.shared_memory()
        self._stage_bytes = problem.part.stage_bytes(problem.tile)
        for step in range(stages - 1):
            self._request(Int32(step))
        self.matrices = {each: self._load(each) for each in problem.part.having(Role.MATRIX)}
        self.row_sums = RowSums(strip, self._shared + stages * self._stage_bytes)
        self.column_sums = {each: ColumnSum(strip, each) for each in problem.part.having(Role.COLUMN_SUM)}

    def __iter__(self) -> Iterator["Band"]:
        """A band's one barrier shows it its stage, and ends the use of the last band's."""
        for step in ptx.loop(0, self._last - self._first):
            cute.arch.cp_async_wait_group(self._stages - 2)
            cute.arch.sync_threads()
            self._request(step + (self._stages - 1))
            yield Band(self, self._first + step, self._stage(step))
            self.row_sums.add_up(self._first + step - 1, step > 0)
        cute.arch.sync_threads()
        self.row_sums.add_up(self._last - 1, True)
        for total in self.column_sums.values():
            total.leave(self._index)

    def _stage(self, step: Int32) -> Stage:
        return Stage(self.strip, self._shared + Int32(Uint32(step) % self._stages) * self._stage_bytes)

    def _request(self, step: Int32) -> None:
        self._stage(step).request(self._first + step, self._first + step < self._last)

    def _load(self, operand: Operand) -> _Matrix:
        """As it lies, and rounded here. The compiler drops whichever transposes are not used."""
        ranks = range(0, operand.rank, VECTOR)
        loaded = [[self._squares(operand, rank, column) for rank in ranks] for column in self.strip.chunks]
        turned = [[list(map(mma.transposed, squares)) for squares in chunk] for chunk in loaded]
        return _Matrix(turned, loaded) if operand.transposed else _Matrix(loaded, turned)

    def _squares(self, operand: Operand, rank: int, column: Int32) -> Words:
        """Of an octet of ranks and a chunk, from their first."""
        problem, lane, _ = self.strip
        if operand.transposed:
            first = column + (lane.row >> 1) * VECTOR + (lane.row & 1)
            places, count = [(rank + 2 * lane.quarter, first + 2 * word) for word in _WORDS], 2
        else:
            places, count = [(rank + lane.row, column + lane.quarter * VECTOR)], VECTOR
        size, words = count * operand.dtype.itemsize // 4, []
        for place in places:
            address, exists = problem.address(operand, *place), place[1] < problem.width
            words += ptx.load_vectors("ld.global", address, size, min(size, VECTOR_BYTES // 4), exists)
        return (
            words if operand.dtype == self.dtype else ptx.pack(ptx.unpack(words, operand.dtype), self.dtype)
        )


class Band:
    def __init__(self, bands: Bands, index: Int32, stage: Stage) -> None:
        self._bands, self._index, self._stage = bands, index, stage
        self._strip, self._dtype, self._chunks = (
            bands.strip,
            bands.dtype,
            range(bands.strip.problem.tile.chunks),
        )

    def load(self, operand: Operand) -> Piece:
        """An absent operand stays so."""
        return ABSENT if operand is None else self._piece(self._stage.wide(operand))

    def store(self, operand: Operand, piece: Piece) -> None:
        for index, (address, exists) in enumerate(self._strip.vectors(operand, self._index)):
            ptx.store("st.global.v4.b32", address, piece.words[4 * index :][:4], exists)

    def rounded(self, fragment: Fragment) -> Piece:
        return self._piece(ptx.pack(fragment.values, self._dtype))

    def mask(self, seeds: Operand | None, subsequence: Float32, threshold: Float32) -> Words | None:
        """With 16 ones for each value that dropout keeps. The threshold must be a finite fp16's bits."""
        if seeds is None:
            return None
        places = itertools.product(self._strip.columns, self._stage.seeds(seeds))
        words = [word for column, seed in places for word in dropout.draw(column >> 3, seed, subsequence)]
        # Positive floats sort as their bits do, so one instruction compares both halves.
        text = "{ .reg .b32 a; abs.f16x2 a, $1; set.geu.u32.f16x2 $0, a, $2; }"
        return [
            ptx.asm(text, word, Int32(threshold) * 0x10001, outputs=[Uint32], pure=True)[0] for word in words
        ]

    def reduce(self, low: Operand, piece: Piece, matrix: Operand, scale: Float32) -> None:
        """Make `low` the wide matrix times `matrix.T`, scaled."""
        for octet in range(low.octets):
            total, squares = mma.zeros(), self._bands.matrices[matrix].by_rank
            for chunk, word in itertools.product(self._chunks, _WORDS[::2]):
                left = piece.squares(chunk, word) + piece.squares(chunk, word + 1)
                total = mma.multiply(self._dtype, left, squares[chunk][octet][word : word + 2], total)
            self._bands.row_sums.offer(self._index, low, octet, total)
        self._bands.row_sums.scales[low] = scale

    def expand(self, low: Operand, matrix: Operand) -> Piece:
        """`low @ matrix`."""
        lefts, words = self._stage.thin(low), Words()
        for squares in self._bands.matrices[matrix].by_column:
            padded, totals = [*squares, [Uint32(0)] * 4], [mma.zeros() for _ in _WORDS]
            for word, (index, left) in itertools.product(_WORDS, enumerate(lefts)):
                right = [padded[2 * index][word], padded[2 * index + 1][word]]
                totals[word] = mma.multiply(self._dtype, left, right, totals[word])
            upper, lower = zip(*(ptx.pack(total, self._dtype) for total in totals), strict=True)
            words += *upper, *lower
        return self._piece(words)

    def accumulate(self, total: Operand, low: Operand, piece: Piece) -> None:
        """Add `low.T` times the wide matrix to a COLUMN_SUM."""
        lefts = self._stage.thin(low, transposes=True)
        for chunk, word in itertools.product(self._chunks, _WORDS):
            right = list(map(mma.transposed, piece.squares(chunk, word)))
            for left, sums in zip(lefts, self._bands.column_sums[total].totals[chunk], strict=True):
                sums[word].set(mma.multiply(self._dtype, left, right, sums[word].get()))

    def _piece(self, words: Words) -> Piece:
        return Piece(self._bands.arch, self._dtype, words)
