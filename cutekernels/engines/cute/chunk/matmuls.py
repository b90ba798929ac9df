"""Matmuls of a warp's band, in blocks of 16×16 from registers or from shared memory."""

import abc
import dataclasses
import operator
from collections.abc import Sequence

from cutlass import Float32

from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import mma, ptx
from cutekernels.engines.cute.chunk.plan import BAND, DTYPE
from cutekernels.engines.cute.fragment import Fragment
from cutekernels.engines.cute.ptx import Words

_AHEAD = 4  # Blocks of a right operand that are loaded before they are needed.


class Operand(abc.ABC):
    """A block is four squares, downwards first."""

    arch: Arch
    columns: int

    @abc.abstractmethod
    def as_left(self, across: int) -> Words:
        """A block of the first band."""

    @abc.abstractmethod
    def as_right(self, down: int, across: int) -> Words:
        """A block, with each of its squares transposed."""

    def has_block(self, down: int, across: int) -> bool:
        return True

    def __matmul__(self, right: "Operand") -> Fragment:
        return self.times(right)

    def times(self, right: "Operand", plus: Fragment | None = None) -> Fragment:
        return right.after(self, plus)

    def after(self, left: "Operand", plus: Fragment | None) -> Fragment:
        return multiply([left], self, [plus or Fragment(self.arch, [Float32(0)] * (self.columns // 2))])[0]


@dataclasses.dataclass
class Band(Operand):
    """A band in registers that is rounded to be an operand."""

    arch: Arch
    values: Words

    def __post_init__(self) -> None:
        self.columns = len(self.values) // 4 * BAND

    def as_left(self, across: int) -> Words:
        return self.values[4 * across :][:4]

    def as_right(self, down: int, across: int) -> Words:
        return list(map(mma.transposed, self.as_left(across)))

    def widened(self) -> Fragment:
        return Fragment(self.arch, ptx.unpack(self.values, DTYPE))

    def merged(self, other: "Band") -> "Band":
        """The sum of two that are nowhere both other than +0."""
        return Band(self.arch, list(map(operator.or_, self.values, other.values)))


def multiply(lefts: Sequence[Operand], right: Operand, plus: Sequence[Fragment]) -> list[Fragment]:
    totals, own = [list(each.values) for each in plus], dict[int, list[Words]]()
    downs, acrosses = range(lefts[0].columns // BAND), range(right.columns // BAND)
    blocks = [(down, across) for down in downs for across in acrosses if right.has_block(down, across)]

    def load(down: int, across: int) -> Words:
        if down not in own:
            own[down] = [each.as_left(down) for each in lefts]
        return right.as_right(down, across)

    loaded = [load(*each) for each in blocks[:_AHEAD]]
    for at, (down, across) in enumerate(blocks):
        loaded += [load(*each) for each in blocks[at + _AHEAD :][:1]]
        for left, total in zip(own[down], totals, strict=True):
            for half in (0, 1):
                sums = slice(first := 8 * across + 4 * half, first + 4)
                total[sums] = mma.multiply(DTYPE, left, loaded[at][2 * half :][:2], total[sums])
    return [Fragment(right.arch, total) for total in totals]
