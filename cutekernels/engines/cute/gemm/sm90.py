"""Hopper's main loop: one warp produces stages, and two warpgroups consume them with `wgmma`.

To gather the left factor, the whole of the producer's warpgroup works.

A block's steps are numbered through all its tiles, and a step's number gives its stage and phase.
"""

from collections.abc import Callable, Iterator
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32, pipeline
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from cutekernels.dispatch.arch import WARP
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.gemm.gather import gather_for
from cutekernels.engines.cute.gemm.groups import scheduler_for
from cutekernels.engines.cute.gemm.loader import ELEMENTS, SWIZZLE_BYTES, Loader, staged
from cutekernels.engines.cute.gemm.plan import MAX_STAGES, GemmPlan, Grouping, Term
from cutekernels.engines.cute.gemm.problem import Problem
from cutekernels.engines.cute.gemm.quads import Quads, TransposingQuads
from cutekernels.engines.cute.gemm.scheduler import Place
from cutekernels.engines.cute.gemm.tile import (
    CONSUMERS,
    LINE_BYTES,
    MMA_DEPTH,
    MMA_ROWS,
    WARPGROUP,
)
from cutekernels.engines.cute.ptx import Value

_GROUP_WARPS = WARPGROUP // WARP


class MainLoop:
    def __init__(self, plan: GemmPlan, problem: Problem, loader: Loader) -> None:
        self._plan, self._problem, self._loader = plan, problem, loader
        # A shuffle keeps each in a uniform register. Otherwise it is derived anew at each step.
        shared = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=SWIZZLE_BYTES).toint())
        self._shared, self._warp = (
            Int32(cute.arch.shuffle_sync(each, 0)) for each in (shared, cute.arch.warp_idx())
        )

    def run(self, epilogue: Callable[[Quads, Any], None]) -> None:
        """`epilogue` is traced once, and is given how a warp holds its part of a tile, and the values."""
        self._make_barriers()
        cute.arch.griddepcontrol_wait()
        producer_registers, consumer_registers = (40, 232) if self._plan.gathers else (24, 240)
        with ptx.when(self._warp < _GROUP_WARPS):
            cute.arch.setmaxregister_decrease(producer_registers)
            with ptx.when(self._plan.gathers or self._warp == 0):
                self._produce()
        with ptx.when(self._warp >= _GROUP_WARPS):
            cute.arch.setmaxregister_increase(consumer_registers)
            self._consume(epilogue)

    def _make_barriers(self) -> None:
        """Each stage has one for being full and one for being empty. Each consumer has one for its turn."""
        plan, tile = self._plan, self._plan.tile
        first = cute.make_ptr(
            cutlass.Int64, self._shared + plan.barriers_offset, cutlass.AddressSpace.smem, assumed_align=8
        )
        readers = tile.cluster * _GROUP_WARPS * (1 if tile.pingpong else CONSUMERS)
        self._turns = first + 2 * MAX_STAGES
        with ptx.when(self._warp == 0):
            self._loader.prefetch_maps()
            with cute.arch.elect_one():
                for consumer in range(CONSUMERS):
                    cute.arch.mbarrier_init(self._turns + consumer, _GROUP_WARPS)
        self._pipeline = pipeline.PipelineTmaAsync.create(
            barrier_storage=first,
            num_stages=plan.stages,
            producer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, 1 + WARPGROUP * plan.gathers),
            consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, readers),
            tx_count=plan.stage_bytes - plan.left_bytes * plan.gathers,
            cta_layout_vmnk=cute.make_layout((1, tile.cluster, 1, 1)),
        )

    def _produce(self) -> None:
        plan, scheduler = self._plan, scheduler_for(self._plan, self._problem)
        for place in scheduler:
            gather = gather_for(plan, self._problem, place) if plan.gathers else None
            for term, step, number in self._each_step(place, scheduler.steps):
                state = self._state(number, is_producer=True)
                full = self._pipeline.producer_get_barrier(state)
                if gather:  # Each thread arrives on the barrier once its copies have landed.
                    self._pipeline.sync_object_empty.wait(state.index, state.phase)
                    gather.copy(step, self._stage(state))
                    ptx.asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", Int32(full.toint()))
                with ptx.when(not gather or self._warp == number & (_GROUP_WARPS - 1)):  # They take turns.
                    self._pipeline.producer_acquire(state)
                    self._loader.load(term, place, step, self._stage(state), full)
        if plan.gathers:
            ptx.asm("cp.async.wait_all;")
        # A block must outlive the other blocks' arrivals on its barriers.
        for late in range(plan.stages if plan.tile.cluster > 1 else 0):
            state = self._state(scheduler.steps + late, is_producer=True)
            self._pipeline.sync_object_empty.wait(state.index, state.phase)

    def _consume(self, epilogue: Callable[[Quads, Any], None]) -> None:
        tile, warp = self._plan.tile, self._warp - _GROUP_WARPS
        consumer = Int32(Uint32(warp) // _GROUP_WARPS)
        first_row = 0 if tile.pingpong else consumer * tile.consumer_rows
        buffers = self._shared + self._plan.buffers_offset + warp * self._plan.warp_bytes
        # They outlive each tile, which makes the assembler keep an epilogue's updates in the same registers.
        accumulators = cute.make_rmem_tensor(
            self._mma().partition_shape_C((tile.consumer_rows, tile.n)), Float32
        )
        layout = TransposingQuads if self._plan.transposed.results else Quads
        for place in (scheduler := scheduler_for(self._plan, self._problem)):
            with ptx.when(not tile.pingpong or (place.turn & 1) == consumer):
                own = place._replace(row=place.row + first_row)
                problem = self._problem.within(self._plan, place.group)
                quads = layout(self._plan, problem, own, warp & (_GROUP_WARPS - 1), buffers)
                for rows in self._heights(problem.m - own.row):
                    self._multiply(place, scheduler.steps, consumer, first_row, rows, accumulators)
                epilogue(quads, accumulators)

    def _heights(self, remaining: Value) -> Iterator[int]:
        """The rows that a consumer multiplies, each in its own branch. A group may end in a short tile."""
        whole = self._plan.tile.consumer_rows
        if self._plan.grouping is not Grouping.ROWS:
            yield whole
            return
        with ptx.when(remaining > whole - MMA_ROWS):
            yield whole
        with ptx.when(remaining <= whole - MMA_ROWS):
            yield whole - MMA_ROWS

    def _multiply(
        self, place: Place, first: Value, consumer: Value, first_row: Value, rows: int, accumulators: Any
    ) -> None:
        """A stage is released one step late, so that the tensor cores always have the next step queued."""
        tile = self._plan.tile
        if tile.pingpong:  # A new barrier lets a wait for phase 1 pass, so consumer 0 starts.
            cute.arch.mbarrier_wait(self._turns + consumer, ((place.turn + 1) >> 1 & 1) ^ 1)
        for term, _, number in self._each_step(place, first):
            self._pipeline.consumer_wait(state := self._state(number))
            if rows:
                self._issue(term, self._stage(state), first_row, rows, accumulators, adds=number > first)
            warpgroup.wait_group(1)
            with ptx.when(number > first):
                self._pipeline.consumer_release(self._state(number - 1))
        if tile.pingpong:
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive(self._turns + (consumer ^ 1))
        warpgroup.wait_group(0)
        self._pipeline.consumer_release(self._state(sum(place.steps, first) - 1))

    def _issue(
        self, term: Term, stage: Value, first_row: Value, rows: int, accumulators: Any, adds: Value
    ) -> None:
        plan, mma = self._plan, self._mma()
        accumulators = cute.make_tensor(accumulators.iterator, mma.partition_shape_C((rows, plan.tile.n)))
        left = staged(plan, stage + first_row * LINE_BYTES, rows, plan.transposed.left)
        right = staged(plan, stage + plan.left_bytes, plan.tile.n, plan.transposed.right)
        left = mma.make_fragment_A(mma.get_slice(0).partition_A(left))
        right = mma.make_fragment_B(mma.get_slice(0).partition_B(right))
        warpgroup.fence()
        for at in range(term.depth // MMA_DEPTH):
            mma.set(warpgroup.Field.ACCUMULATE, Boolean(at > 0 or term is not plan.terms[0] or adds))
            cute.gemm(mma, accumulators, left[None, None, at], right[None, None, at], accumulators)
        warpgroup.commit_group()

    def _mma(self) -> Any:
        plan, element = self._plan, ELEMENTS[self._plan.dtype]
        factors = plan.transposed.left, plan.transposed.right
        majors = (OperandMajorMode.MN if each else OperandMajorMode.K for each in factors)
        return hopper_helpers.make_trivial_tiled_mma(
            element, element, *majors, Float32, (1, 1, 1), (MMA_ROWS, plan.tile.n)
        )

    def _each_step(self, place: Place, first: Value) -> Iterator[tuple[Term, Value, Value]]:
        """Each term, its step, and that step's number, which counts from `first`."""
        for term, steps in zip(self._plan.terms, place.steps, strict=True):
            for step in ptx.loop(0, steps):
                yield term, step, first + step
            first += steps

    def _state(self, number: Value, is_producer: bool = False) -> Any:
        """The producer waits for the lap before its own to be consumed."""
        stages = self._plan.stages
        index, lap = Int32(Uint32(number) % stages), Int32(Uint32(number) // stages)
        return pipeline.PipelineState(stages, number, index, (lap & 1) ^ int(is_producer))

    def _stage(self, state: Any) -> Value:
        return self._shared + state.index * self._plan.stage_bytes
