"""The CuTe DSL entry points: one host function, which launches a body and then any final sums."""

import pkgutil
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32

from cutekernels.core.operands import Role
from cutekernels.core.sizes import ceil_div
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.final_sum import FinalSum
from cutekernels.engines.cute.jit import first_without_spills, name_kernel
from cutekernels.engines.cute.plan import Compiled
from cutekernels.engines.cute.ptx import Value
from cutekernels.engines.cute.window.plan import WindowPlan
from cutekernels.engines.cute.window.run import Memory, Run


def build(plans: Sequence[WindowPlan], arch: Arch, compile_: Callable[..., Compiled]) -> Compiled:
    """The cap on registers gives way before it makes the kernel spill. That changes no result."""
    [plan] = plans
    fixed = (*[Int32(0)] * 4, *[Int64(0)] * len(plan.operands), *[Float32(0)] * len(plan.scalars))
    addresses = [Int64(0)] * (len(plan.operands) + len(plan.having(Role.COLUMN_SUM)))

    def attempt(resident: int, flags: str) -> Compiled:
        name_kernel(WindowProgram.runs, plan.name)
        name_kernel(WindowProgram.column_sums, f"{plan.name}_column_sums")
        launch = WindowProgram(plan, arch, resident).launch
        return compile_(launch, (fixed, cute.runtime.make_fake_stream(), *addresses), flags)

    return first_without_spills(attempt, [plan.tile.resident, 3 * plan.tile.resident // 4], otherwise=1)


class WindowProgram:
    """`fixed` holds Memory's four numbers, a pitch for each operand, and the float options.

    `addresses` holds one for each operand, and then one for the partials of each column sum.
    """

    def __init__(self, plan: WindowPlan, arch: Arch, resident: int) -> None:
        self.plan, self.arch, self.resident = plan, arch, resident
        self.kernel = pkgutil.resolve_name(plan.kernel)
        widths = {each: plan.channels * each.per_channel for each in plan.having(Role.COLUMN_SUM)}
        self.sums = {operand: FinalSum(width, width) for operand, width in widths.items()}

    @cute.jit(preprocess=False)
    def launch(self, fixed: Sequence[Value], stream: CUstream, *addresses: Int64) -> None:
        plan = self.plan
        # Per cent. The rest is L1, which the copies of narrow vectors pass through.
        carveout = ceil_div(100 * plan.shared_bytes, self.arch.shared_bytes_each(self.resident))
        self.runs(fixed, addresses).launch(
            grid=[fixed[0] * plan.across, 1, 1],
            block=[plan.tile.threads, 1, 1],
            smem=plan.shared_bytes,
            min_blocks_per_mp=self.resident,
            preferred_smem_carveout=min(carveout + 10, 100),
            use_pdl=True,
            stream=stream,
        )
        if self.sums:
            self.column_sums(fixed, addresses).launch(
                grid=[sum(each.blocks for each in self.sums.values()), 1, 1],
                block=[FinalSum.threads, 1, 1],
                smem=FinalSum.shared_bytes,
                use_pdl=True,
                stream=stream,
            )

    @cute.kernel(preprocess=False)
    def runs(self, fixed: Sequence[Value], addresses: Sequence[Int64]) -> None:
        cute.arch.griddepcontrol_wait()
        if self.sums:
            cute.arch.griddepcontrol_launch_dependents()
        memory, options = self._unpack(fixed, addresses)
        operands = self.kernel.operands.given({operand.name: operand for operand in self.plan.operands})
        self.kernel.body(Run(self.plan, self.arch, memory), options, operands)

    @cute.kernel(preprocess=False)
    def column_sums(self, fixed: Sequence[Value], addresses: Sequence[Int64]) -> None:
        cute.arch.griddepcontrol_wait()
        memory, block = self._unpack(fixed, addresses)[0], cute.arch.block_idx()[0]
        for each, final in self.sums.items():
            with ptx.when(Uint32(block) < final.blocks):
                final.trace(block, memory.partials[each], memory.runs, memory.addresses[each], each.dtype)
            block -= final.blocks

    def _unpack(self, fixed: Sequence[Value], addresses: Sequence[Int64]) -> tuple[Memory, SimpleNamespace]:
        (runs, length, tokens, spacing), values, places = fixed[:4], iter(fixed[4:]), iter(addresses)
        pitches = {operand: next(values) for operand in self.plan.operands}
        located = {operand: next(places) for operand in self.plan.operands}
        partials = dict(zip(self.sums, places, strict=True))
        memory = Memory(runs, length, tokens, spacing, pitches, located, partials)
        return memory, self.plan.unpack_options(values)
