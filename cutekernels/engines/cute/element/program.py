"""The CuTe DSL entry points of an element kernel, and what its body is given."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.element.plan import ElementPlan
from cutekernels.engines.cute.jit import name_kernel
from cutekernels.engines.cute.plan import Compiled
from cutekernels.engines.cute.ptx import Value


class Element(NamedTuple):
    """A warp holds 32 adjacent ones. All its threads run the body, even those past the last element."""

    index: Int64
    count: Int64

    @property
    def exists(self) -> Boolean:
        return self.index < self.count

    def choose(self, condition: Boolean, chosen: Value, otherwise: Value) -> Value:
        return ptx.select(condition, chosen, otherwise)

    def among_equals(self, value: Int64) -> tuple[Int64, Int64]:
        """Of the warp's elements that have this 32-bit value: how many come before this one, and in all."""
        text = (
            "{ .reg .b32 equal, before; match.any.sync.b32 equal, $2, -1; mov.b32 before, %lanemask_lt; "
            "and.b32 before, before, equal; popc.b32 $0, before; popc.b32 $1, equal; }"
        )
        before, total = ptx.asm(text, Int32(value), outputs=[Int32, Int32])
        return Int64(before), Int64(total)


class Array(NamedTuple):
    """An operand's elements in order. In registers, integers are Int64 and the others are Float32."""

    address: Int64
    dtype: torch.dtype

    def load(self, index: Int64, wanted: Boolean) -> Value:
        """Zero where it is not wanted."""
        if self.dtype == torch.int64:
            return ptx.load_int64("ld.global", self._address_of(index), wanted)
        value = ptx.load_element(self._address_of(index), self.dtype, wanted)
        return value if self.dtype.is_floating_point else Int64(value)

    def store(self, index: Int64, value: Value, wanted: Boolean) -> None:
        ptx.store_element(self._address_of(index), value, self.dtype, wanted)

    def _address_of(self, index: Int64) -> Int64:
        return self.address + index * self.dtype.itemsize


def build(plans: Sequence[ElementPlan], arch: Arch, compile_: Callable[..., Compiled]) -> Compiled:
    [plan] = plans
    name_kernel(ElementProgram.elements, plan.name)
    fixed, addresses = (Int64(0), *[Float32(0)] * len(plan.scalars)), [Int64(0)] * len(plan.operands)
    return compile_(ElementProgram(plan).launch, (fixed, cute.runtime.make_fake_stream(), *addresses))


class ElementProgram:
    """`fixed` holds the number of elements, and then the float options."""

    def __init__(self, plan: ElementPlan) -> None:
        self.plan, self.kernel = plan, pkgutil.resolve_name(plan.kernel)

    @cute.jit(preprocess=False)
    def launch(self, fixed: Sequence[Value], stream: CUstream, *addresses: Int64) -> None:
        threads = self.plan.tile.threads
        grid = [Int32((fixed[0] - 1) // threads + 1), 1, 1]
        self.elements(fixed, addresses).launch(grid=grid, block=[threads, 1, 1], use_pdl=True, stream=stream)

    @cute.kernel(preprocess=False)
    def elements(self, fixed: Sequence[Value], addresses: Sequence[Int64]) -> None:
        cute.arch.griddepcontrol_wait()
        index = Int64(cute.arch.block_idx()[0]) * self.plan.tile.threads + Int64(cute.arch.thread_idx()[0])
        located = zip(self.plan.operands, addresses, strict=True)
        present = {name: Array(address, dtype) for (name, dtype), address in located}
        operands = self.kernel.operands.given(present)
        self.kernel.body(Element(index, fixed[0]), self.plan.unpack_options(iter(fixed[1:])), operands)
