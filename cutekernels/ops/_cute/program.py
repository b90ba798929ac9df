"""The CuTe DSL entry points: one host function, which launches a body and then its second stage."""

import itertools
import pkgutil
from types import SimpleNamespace
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from cutekernels.dispatch.arch import Arch
from cutekernels.ops._cute.column_sum import SecondStage
from cutekernels.ops._cute.plan import RowPlan
from cutekernels.ops._cute.rows import Memory, Rows
from cutekernels.ops._cute.thread import Thread
from cutekernels.ops._operands import Role


class RowProgram:
    """`fixed` holds the number of clusters, of rows, the sizes, the strides and the float options.

    `addresses` holds one for each operand present, and then one for the partials of any column sums.
    """

    def __init__(self, plan: RowPlan, arch: Arch) -> None:
        self.plan, self.arch = plan, arch
        self.kernel = pkgutil.resolve_name(plan.kernel)
        self.second_stage = SecondStage(plan)

    def placeholders(self) -> tuple[Any, ...]:
        """Arguments of the right types for compiling `launch`."""
        plan = self.plan
        counts = 1 + plan.levels * (1 + len(plan.having(Role.READ, Role.WRITE)))
        fixed = (Int32(0), *[Int64(0)] * counts, *[Float32(0)] * len(plan.scalars))
        addresses = [Int64(0)] * (len(plan.operands) + bool(plan.having(Role.COLUMN_SUM)))
        return fixed, cute.runtime.make_fake_stream(), *addresses

    @cute.jit(preprocess=False)
    def launch(self, fixed: Any, stream: Any, *addresses: Any) -> None:
        tile, second = self.plan.tile, self.second_stage
        self.rows(fixed, addresses).launch(
            grid=[fixed[0] * tile.cluster, 1, 1],
            block=[tile.threads, 1, 1],
            cluster=[tile.cluster, 1, 1] if tile.cluster > 1 else None,
            smem=self.plan.shared_bytes,
            # Without a bound, the assembler would spill a realigning kernel to fit more blocks.
            min_blocks_per_mp=tile.resident or int(not self.plan.aligned),
            # Left to choose the carveout for several blocks, the compiler would ask a GPU.
            preferred_smem_carveout=100 if tile.resident > 1 else None,
            stream=stream,
        )
        if self.plan.having(Role.COLUMN_SUM):
            # A dependent launch: its blocks start early and wait, which hides the gap between the kernels.
            self.column_sums(fixed, addresses).launch(
                grid=[second.blocks, 1, 1],
                block=[second.threads, 1, 1],
                smem=second.shared_bytes,
                use_pdl=True,
                stream=stream,
            )

    @cute.kernel(preprocess=False)
    def rows(self, fixed: Any, addresses: Any) -> None:
        memory, options = self._unpack(fixed, addresses)
        if memory.partials:
            cute.arch.griddepcontrol_launch_dependents()
        present = {operand.name: operand for operand in self.plan.operands}
        roles = self.kernel.operands.roles
        operands = [present.get(name) for name, role in roles.items() if role is not Role.MASK]
        self.kernel.body(Rows(Thread(self.plan, self.arch), memory), options, *operands)

    @cute.kernel(preprocess=False)
    def column_sums(self, fixed: Any, addresses: Any) -> None:
        memory, _ = self._unpack(fixed, addresses)
        cute.arch.griddepcontrol_wait()
        for operand, partials in memory.partials.items():
            self.second_stage.trace(operand, partials, memory.clusters, memory.addresses[operand])

    def _unpack(self, fixed: Any, addresses: Any) -> tuple[Memory, SimpleNamespace]:
        plan, values = self.plan, iter(fixed)
        clusters, rows = next(values), next(values)
        sizes = list(itertools.islice(values, plan.levels))
        strides = {
            op: list(itertools.islice(values, plan.levels)) for op in plan.having(Role.READ, Role.WRITE)
        }
        options = SimpleNamespace(**dict(zip(plan.scalars, values, strict=True)), **plan.constants)
        partials = {
            operand: addresses[-1] + Int64(clusters) * (4 * index * plan.tile.columns)
            for index, operand in enumerate(plan.having(Role.COLUMN_SUM))
        }
        located = dict(zip(plan.operands, addresses, strict=False))
        return Memory(clusters, rows, sizes, strides, located, partials), options
