"""The instructions that only Blackwell has, each beside its portable twin.

A twin gives the same bits, so a plan made for Blackwell can be tested on Hopper.
"""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Float32

from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.ptx import Value, Words


def arithmetic(arch: Arch, name: str, *operands: Sequence[Value]) -> list[Value]:
    """Elementwise "add", "mul" or "fma": rounded to nearest, with denormals kept."""
    count = len(operands[0])
    if arch.packed_math and count % 2 == 0:
        packed = getattr(cute.arch, f"{name}_packed_f32x2")
        pairs = ([(values[i], values[i + 1]) for values in operands] for i in range(0, count, 2))
        return [Float32(value) for pair in pairs for value in packed(*pair, rnd="rn", ftz=False)]
    return [ptx.function(f"{name}.rn", *values) for values in zip(*operands, strict=True)]


def load_global(arch: Arch, address: Value, count: int, predicate: Value, *, reused: bool) -> Words:
    """`count` aligned words, up to 256 bits at a time. `reused` memory must not be written by the kernel."""
    piece = min(count, arch.access_bytes // 4)
    # No streaming hint: on Hopper, `L1::no_allocate` and `evict_first` each slow a pass by about 5%.
    opcode = f"ld.global{'.nc' if reused else ''}{ptx.vector_suffix(piece)}"
    return [
        word for i in range(0, count, piece) for word in ptx.load(opcode, address + 4 * i, piece, predicate)
    ]


def store_global(arch: Arch, address: Value, words: Words, predicate: Value) -> None:
    """Aligned words, up to 256 bits at a time."""
    piece = min(len(words), arch.access_bytes // 4)
    for i in range(0, len(words), piece):
        ptx.store(f"st.global{ptx.vector_suffix(piece)}", address + 4 * i, words[i : i + piece], predicate)
