"""The CuTe DSL entry points: one host function, which launches a body and then any final sums."""

import itertools
import pkgutil
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32

from cutekernels.core.operands import STRIDED, Role
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.final_sum import FinalSum
from cutekernels.engines.cute.jit import first_without_spills, name_kernel
from cutekernels.engines.cute.plan import Compiled
from cutekernels.engines.cute.ptx import Value
from cutekernels.engines.cute.row.plan import RowPlan
from cutekernels.engines.cute.row.reading import Memory
from cutekernels.engines.cute.row.rows import Rows
from cutekernels.engines.cute.row.thread import Thread


def build(plans: Sequence[RowPlan], arch: Arch, compile_: Callable[..., Compiled]) -> Compiled:
    """A cap on registers gives way before it makes the kernel spill. That changes no result.

    A persistent grid has no such way out, since it counts on its blocks all being resident.
    """

    def attempt(min_blocks: int, flags: str = "") -> Compiled:
        program = RowProgram(plans, arch, min_blocks)
        name_kernel(RowProgram.rows, plans[0].name)
        name_kernel(RowProgram.column_sums, f"{plans[0].name}_column_sums")
        return compile_(program.launch, program.placeholders(), flags)

    min_blocks = min(plans[0].min_blocks, arch.max_blocks(plans[0].tile.threads))
    if plans[0].tile.resident:
        return attempt(min_blocks)
    capped = [blocks for blocks in (min_blocks, 3 * min_blocks // 4) if blocks > 1]
    return first_without_spills(attempt, capped, otherwise=1)


class RowProgram:
    """Each plan gets its own run of blocks.

    For each plan in turn, `fixed` holds the numbers of clusters, batches and rows, the offset of its
    partials, the sizes, the strides and the float options; and `addresses` holds one for each operand
    present. The address of the partials of any column sums comes last.
    """

    def __init__(self, plans: Sequence[RowPlan], arch: Arch, min_blocks: int) -> None:
        self.plans, self.arch, self.min_blocks = plans, arch, min_blocks
        self.kernel = pkgutil.resolve_name(plans[0].kernel)
        self.sums_columns = any(plan.having(Role.COLUMN_SUM) for plan in plans)

    def placeholders(self) -> tuple[object, ...]:
        """Arguments of the right types for compiling `launch`."""
        fixed = []
        for plan in self.plans:
            counts = 2 + plan.levels * (1 + len(plan.having(*STRIDED)))
            fixed += [Int32(0), Int32(0), *[Int64(0)] * counts, *[Float32(0)] * len(plan.scalars)]
        addresses = [Int64(0)] * (sum(len(plan.operands) for plan in self.plans) + self.sums_columns)
        return tuple(fixed), cute.runtime.make_fake_stream(), *addresses

    @cute.jit(preprocess=False)
    def launch(self, fixed: Sequence[Value], stream: CUstream, *addresses: Int64) -> None:
        tile, cluster, members = self.plans[0].tile, self.plans[0].cluster, self._unpack(fixed, addresses)
        # Per cent. Loads straight to registers need the rest as L1.
        carveout = 100 if tile.resident or tile.stages else 14
        self.rows(fixed, addresses).launch(
            grid=[sum(member.blocks for member in members), 1, 1],
            block=[tile.threads, 1, 1],
            cluster=[cluster, 1, 1] if cluster > 1 else None,
            smem=max(plan.shared_bytes for plan in self.plans),
            # Without a bound, the assembler may spill to fit more blocks.
            min_blocks_per_mp=self.min_blocks,
            # Left to choose the carveout for several blocks, the compiler would ask a GPU.
            preferred_smem_carveout=carveout if self.min_blocks > 1 else None,
            # A dependent launch: its blocks start early and wait, which hides the gap between kernels.
            use_pdl=True,
            stream=stream,
        )
        if self.sums_columns:
            final = FinalSum(self.plans[0].width, self.plans[0].tile.columns)
            sums = sum(len(member.memory.partials) for member in members)
            self.column_sums(fixed, addresses).launch(
                grid=[final.blocks * members[0].memory.batches, sums, 1],
                block=[final.threads, 1, 1],
                smem=final.shared_bytes,
                use_pdl=True,
                stream=stream,
            )

    @cute.kernel(preprocess=False)
    def rows(self, fixed: Sequence[Value], addresses: Sequence[Int64]) -> None:
        cute.arch.griddepcontrol_wait()
        if self.sums_columns:
            cute.arch.griddepcontrol_launch_dependents()
        block = cute.arch.block_idx()[0]
        for plan, memory, options, blocks in self._unpack(fixed, addresses):
            operands = self.kernel.operands.given({operand.name: operand for operand in plan.operands})
            # Even one plan needs this branch. Without it the assembler may lift a read-only load (`.nc`)
            # above the wait.
            with ptx.when(Uint32(block) < Uint32(blocks)):
                place = blocks - 1 - block if plan.backwards else block
                self.kernel.body(Rows(Thread(plan, self.arch, place), memory), options, operands)
            block -= blocks

    @cute.kernel(preprocess=False)
    def column_sums(self, fixed: Sequence[Value], addresses: Sequence[Int64]) -> None:
        cute.arch.griddepcontrol_wait()
        members = self._unpack(fixed, addresses)
        sums = [(member, operand) for member in members for operand in member.memory.partials]
        for index, ((plan, memory, _, _), operand) in enumerate(sums):
            with ptx.when(len(sums) == 1 or cute.arch.block_idx()[1] == index):
                final, block = FinalSum(plan.width, plan.tile.columns), cute.arch.block_idx()[0]
                partials, output = memory.partials[operand], memory.addresses[operand]
                if plan.batched:
                    batch, block = Int64(block // final.blocks), block % final.blocks
                    partials += batch * Int64(memory.clusters) * (4 * plan.tile.columns)
                    output += batch * (plan.width * operand.itemsize)
                final.trace(block, partials, memory.clusters, output, operand.dtype)

    def _unpack(self, fixed: Sequence[Value], addresses: Sequence[Int64]) -> list["_Member"]:
        values, places, members = iter(fixed), iter(addresses), []
        for plan in self.plans:
            clusters, batches, rows, offset = itertools.islice(values, 4)
            sizes = list(itertools.islice(values, plan.levels))
            strides = {each: list(itertools.islice(values, plan.levels)) for each in plan.having(*STRIDED)}
            options = plan.unpack_options(values)
            partials = {
                operand: addresses[-1] + offset + Int64(batches * clusters) * (4 * index * plan.tile.columns)
                for index, operand in enumerate(plan.having(Role.COLUMN_SUM))
            }
            located = dict(zip(plan.operands, places, strict=False))
            memory = Memory(clusters, batches, rows, sizes, strides, located, partials)
            blocks = batches * clusters * (plan.tile.cluster * plan.spread)
            members.append(_Member(plan, memory, options, blocks))
        return members


class _Member(NamedTuple):
    plan: RowPlan
    memory: Memory
    options: SimpleNamespace
    blocks: Int32
