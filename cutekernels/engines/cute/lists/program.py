"""The CuTe DSL entry points of a list kernel, and what its body is given.

The body is traced for each element that a thread has. The first load from a list fetches all that the thread
will need of it, so a whole chunk's loads are in flight together.
"""

import functools
import operator
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from cutekernels.core.lists import ADDRESSES, CHUNK_BYTES, FIRST_CHUNK, SIZE, SUMS_FOR_A_CHUNK
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.jit import name_kernel
from cutekernels.engines.cute.lists.plan import ListPlan
from cutekernels.engines.cute.plan import Compiled
from cutekernels.engines.cute.ptx import Value

_VECTOR_BYTES = 16


class Element:
    """The values at one index of one place in the lists, as Float32."""

    def __init__(
        self, load: Callable[[str], Float32], number: Callable[[int], Float32], dtype: torch.dtype
    ) -> None:
        """`number(column)` reads the row that the operand `numbers` has for this place."""
        self.load, self.number, self._dtype = load, number, dtype
        self.stored: dict[str, Float32] = {}
        self.summand = Float32(0)  # For the operand `sums`.

    def root(self, value: Float32) -> Float32:
        return ptx.function("sqrt.approx", value)

    def reciprocal(self, value: Float32) -> Float32:
        return ptx.function("rcp.approx", value)

    def dithered(self, value: Float32, dither: Float32) -> Float32:
        """Cut to bf16, after a whole number has been added to its bits."""
        return ((value.bitcast(Int32) + Int32(dither)) & -(2**16)).bitcast(Float32)

    def rounded(self, value: Float32) -> Float32:
        """As a list would hold it."""
        return ptx.unpack(ptx.pack([value, value], self._dtype), self._dtype)[0]


def build(plans: Sequence[ListPlan], arch: Arch, compile_: Callable[..., Compiled]) -> Compiled:
    [plan] = plans
    name_kernel(ListProgram.chunks, plan.name)
    fixed, addresses = (Int64(0), *[Float32(0)] * len(plan.scalars)), [Int64(0)] * len(plan.operands)
    return compile_(ListProgram(plan).launch, (fixed, cute.runtime.make_fake_stream(), *addresses))


class ListProgram:
    """`fixed` holds the number of chunks, and then the float options."""

    def __init__(self, plan: ListPlan) -> None:
        self.plan = plan

    @cute.jit(preprocess=False)
    def launch(self, fixed: Sequence[Value], stream: CUstream, *addresses: Int64) -> None:
        grid, block = [Int32(fixed[0]), 1, 1], [self.plan.tile.threads, 1, 1]
        self.chunks(fixed, addresses).launch(grid=grid, block=block, use_pdl=True, stream=stream)

    @cute.kernel(preprocess=False)
    def chunks(self, fixed: Sequence[Value], addresses: Sequence[Int64]) -> None:
        cute.arch.griddepcontrol_wait()
        operands = dict(zip(self.plan.operands, addresses, strict=True))
        _Chunk(self.plan, self.plan.unpack_options(iter(fixed[1:])), operands).run()


class _Chunk:
    """As one thread sees it."""

    def __init__(self, plan: ListPlan, options: Any, operands: Mapping[str, Int64]) -> None:
        self._plan, self._options, self._operands = plan, options, operands
        self._body = pkgutil.resolve_name(plan.kernel).body
        self._index, self._thread = Int64(cute.arch.block_idx()[0]), cute.arch.thread_idx()[0]
        self._place = Int64(ptx.load("ld.global.b32", operands["places"] + 4 * self._index)[0])
        columns = ADDRESSES + len(options.lists)
        first = operands["table"] + 8 * columns * self._place
        row = [ptx.load_int64("ld.global", first + 8 * column, True) for column in range(columns)]
        start = (self._index - row[FIRST_CHUNK]) * CHUNK_BYTES
        self._left = (
            row[SIZE] * plan.dtype.itemsize - start
        )  # Bytes, from the chunk's start to its tensor's end.
        self._starts = {name: each + start for name, each in zip(options.lists, row[ADDRESSES:], strict=True)}

    def run(self) -> None:
        total = ptx.Variable([Float32(0)])
        is_aligned = functools.reduce(operator.or_, self._starts.values()) % _VECTOR_BYTES == 0
        is_usual = is_aligned & (self._left >= CHUNK_BYTES)
        with ptx.when(is_usual):
            total.set([self._by_vectors()])
        with ptx.when(~is_usual):
            self._by_elements(total)
        if "sums" in self._operands:
            address = self._operands["sums"] + 4 * (SUMS_FOR_A_CHUNK * self._index + self._thread // 32)
            ptx.store(
                "st.global.b32", address, ptx.butterfly(operator.add, total.get(), 32), self._thread % 32 == 0
            )

    def _by_vectors(self) -> Float32:
        dtype, number, total = self._plan.dtype, functools.cache(self._number), Float32(0)
        step = self._plan.tile.threads * _VECTOR_BYTES
        offsets = [self._thread * _VECTOR_BYTES + each for each in range(0, CHUNK_BYTES, step)]

        @functools.cache
        def vectors(name: str) -> list[ptx.Words]:
            return [ptx.load("ld.global.v4.b32", self._starts[name] + each, 4) for each in offsets]

        def value(vector: int, lane: int, name: str) -> Float32:
            return ptx.unpack(vectors(name)[vector], dtype)[lane]

        for vector, offset in enumerate(offsets):
            lanes = range(_VECTOR_BYTES // dtype.itemsize)
            elements = [self._visit(functools.partial(value, vector, lane), number) for lane in lanes]
            total = sum((each.summand for each in elements), total)
            for name in elements[0].stored:
                words = ptx.pack([each.stored[name] for each in elements], dtype)
                ptx.store("st.global.v4.b32", self._starts[name] + offset, words)
        return total

    def _by_elements(self, total: ptx.Variable) -> None:
        """For a tensor's end, and for one that is not aligned."""
        dtype, size = self._plan.dtype, self._plan.dtype.itemsize
        end = Int32(ptx.select(Boolean(self._left < CHUNK_BYTES), self._left, CHUNK_BYTES))

        def value(offset: Int32, name: str) -> Float32:
            return ptx.unpack(ptx.load(f"ld.global.u{8 * size}", self._starts[name] + offset), dtype)[0]

        for offset in ptx.loop(self._thread * size, end, self._plan.tile.threads * size):
            element = self._visit(functools.partial(value, offset), self._number)
            total.set([total.get()[0] + element.summand])
            for name, each in element.stored.items():
                ptx.store(
                    f"st.global.b{8 * size}", self._starts[name] + offset, ptx.pack([each, each], dtype)[:1]
                )

    def _visit(self, load: Callable[[str], Float32], number: Callable[[int], Float32]) -> Element:
        self._body(element := Element(load, number, self._plan.dtype), self._options)
        return element

    def _number(self, column: int) -> Float32:
        address = self._operands["numbers"] + 4 * (self._options.columns * self._place + column)
        return ptx.load("ld.global.b32", address)[0].bitcast(Float32)
