"""Hopper's `wgmma`, in which four warps share one read of the right operand, and go on while it runs."""

import functools
from collections.abc import Sequence

from cutlass import Float32, Int32, Int64

from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.chunk.plan import BAND, DTYPE, GRANULE, GRANULE_BYTES, MatrixBuffer
from cutekernels.engines.cute.fragment import Fragment
from cutekernels.engines.cute.ptx import Words

_SWIZZLES = {128: 1, 64: 2}  # A descriptor's code, by the pitch.


def describe(buffer: MatrixBuffer, address: Int32) -> Int64:
    """The descriptor of a right operand that starts there."""
    panel, square = (rows * buffer.pitch // GRANULE_BYTES for rows in (buffer.rows, GRANULE))
    high = square | _SWIZZLES[buffer.pitch] << 30
    low = (address >> 4) + (panel << 16)
    return ptx.asm(f"mov.b64 $0, {{$1, {high}}};", low, outputs=[Int64], pure=True)[0]


class Queue:
    """The matmuls that have been started. They end in that order."""

    def __init__(self, arch: Arch) -> None:
        self.arch, self._started = arch, 0

    def start(
        self,
        left: Sequence[Words],
        right: Sequence[Int64],
        columns: int,
        is_transposed: bool,
        plus: Fragment | None,
    ) -> "Pending":
        """The operands have an entry for each 16 terms. Without `plus`, the first overwrites the sums."""
        count, kind = columns // 2, ptx.HALVES[DTYPE]
        sums = plus.registers if isinstance(plus, Pending) else plus.values if plus else []
        opcode, lines = f"wgmma.mma_async.sync.aligned.m64n{columns}k{BAND}.f32.{kind}.{kind}", []
        for at in range(len(left)):
            first = count + len(sums) + 5 * at
            operands = f"{ptx.registers(0, count)}, {ptx.registers(first, 4)}, ${first + 4}"
            lines.append(f"{opcode} {operands}, {int(bool(at or sums))}, 1, 1, {int(not is_transposed)};")
        text = " ".join(["wgmma.fence.sync.aligned;", *lines, "wgmma.commit_group.sync.aligned;"])
        inputs = [
            each for words, descriptor in zip(left, right, strict=True) for each in (*words, descriptor)
        ]
        self._started += 1
        return Pending(
            self, self._started, ptx.asm(text, *sums, *inputs, outputs=[Float32] * count, updates=len(sums))
        )

    def wait(self, number: int, registers: Sequence[Float32]) -> list[Float32]:
        text = f"wgmma.wait_group.sync.aligned {self._started - number};"
        return ptx.asm(text, *registers, outputs=[Float32] * len(registers), updates=len(registers))


class Pending(Fragment):
    """The result of a matmul, which is waited for where its values are first used."""

    def __init__(self, queue: Queue, number: int, registers: Sequence[Float32]) -> None:
        vars(self).update(arch=queue.arch)
        self._queue, self._number, self.registers = queue, number, registers

    @functools.cached_property
    def values(self) -> list[Float32]:
        return self._queue.wait(self._number, self.registers)
