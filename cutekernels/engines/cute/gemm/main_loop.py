"""What all main loops share: a pipeline of stages in shared memory, and the warp that fills it.

A block's k-tiles are numbered through all its tiles, and a k-tile's number gives its stage and phase.
"""

import abc
from collections.abc import Callable, Iterator

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32, pipeline

from cutekernels.dispatch.arch import SWIZZLE_BYTES
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.gemm.gather import gather_for
from cutekernels.engines.cute.gemm.groups import scheduler_for
from cutekernels.engines.cute.gemm.layout import AccumulatorLayout
from cutekernels.engines.cute.gemm.loader import Loader
from cutekernels.engines.cute.gemm.plan import GemmPlan, Term
from cutekernels.engines.cute.gemm.problem import Problem
from cutekernels.engines.cute.gemm.scheduler import Scheduler, WorkTile
from cutekernels.engines.cute.gemm.tile import GROUP_WARPS

Epilogue = Callable[[AccumulatorLayout, cute.Tensor], None]


class MainLoop(abc.ABC):
    _ab_pipeline: pipeline.PipelineAsync  # Of the operands' stages, which `_make_barriers` makes.

    def __init__(self, plan: GemmPlan, problem: Problem, loader: Loader) -> None:
        self._plan, self._problem, self._loader = plan, problem, loader
        # A shuffle keeps each in a uniform register. Otherwise it is derived anew for each k-tile.
        shared = ptx.shared_memory(SWIZZLE_BYTES)
        self._shared, self._warp = (
            Int32(cute.arch.shuffle_sync(each, 0)) for each in (shared, cute.arch.warp_idx())
        )

    def run(self, epilogue: Epilogue) -> None:
        """`epilogue` is traced once."""
        self._make_barriers()
        cute.arch.griddepcontrol_wait()
        is_busy = self._plan.gathers or self._plan.is_two_cta
        producer_registers, consumer_registers = (40, 232) if is_busy else (24, 240)
        with ptx.when(self._warp < GROUP_WARPS):
            cute.arch.setmaxregister_decrease(producer_registers)
            self._supply()
        with ptx.when(self._warp >= GROUP_WARPS):
            cute.arch.setmaxregister_increase(consumer_registers)
            self._consume(epilogue)

    @abc.abstractmethod
    def _make_barriers(self) -> None: ...

    @abc.abstractmethod
    def _consume(self, epilogue: Epilogue) -> None:
        """The work of the consumers."""

    def _scheduler(self) -> Scheduler:
        """Each warp that goes through the tiles makes its own."""
        return scheduler_for(self._plan, self._problem)

    def _supply(self) -> None:
        """The work of the first warpgroup. To gather the left operand takes all of it."""
        with ptx.when(self._plan.gathers or self._warp == 0):
            self._produce()

    def _produce(self) -> None:
        plan, scheduler = self._plan, self._scheduler()
        for work in scheduler:
            gather = gather_for(plan, self._problem, work) if plan.gathers else None
            for term, k_tile, number in self._k_loop(work, scheduler.k_tiles):
                state = state_at(number, plan.stages, is_producer=True)
                full = self._ab_pipeline.producer_get_barrier(state)
                if gather:  # Each thread arrives on the barrier once its copies have landed.
                    self._ab_pipeline.sync_object_empty.wait(state.index, state.phase)
                    if plan.is_gathered(term):
                        gather.copy(k_tile, self._stage(state))
                    ptx.asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", Int32(full.toint()))
                with ptx.when(not gather or self._warp == number & (GROUP_WARPS - 1)):  # They take turns.
                    if gather and not plan.is_gathered(term):  # TMA brings the whole of this stage.
                        with cute.arch.elect_one():
                            cute.arch.mbarrier_expect_tx(full, plan.left_bytes)
                    self._ab_pipeline.producer_acquire(state)
                    self._loader.load(term, work, k_tile, self._stage(state), full)
        if plan.gathers:
            ptx.asm("cp.async.wait_all;")
        if plan.tile.cluster > 1:
            producer_tail(self._ab_pipeline, scheduler.k_tiles)

    def _k_loop(self, work: WorkTile, first: Int32) -> Iterator[tuple[Term, Int32, Int32]]:
        """Each term, its k-tile, and that k-tile's number, which counts from `first`."""
        for term, k_tiles in zip(self._plan.terms, work.k_tiles, strict=True):
            for k_tile in ptx.loop(0, k_tiles):
                yield term, k_tile, first + k_tile
            first += k_tiles

    def _stage(self, state: pipeline.PipelineState) -> Int32:
        return self._shared + state.index * self._plan.stage_bytes

    def _buffers_of(self, warp: Int32) -> Int32:
        """`warp` counts from the consumers' first."""
        return self._shared + self._plan.buffers_offset + warp * self._plan.warp_bytes

    def _barriers(self) -> cute.Pointer:
        address = self._shared + self._plan.barriers_offset
        return cute.make_ptr(cutlass.Int64, address, cutlass.AddressSpace.smem, assumed_align=8)


def state_at(number: Int32, stages: int, is_producer: bool = False) -> pipeline.PipelineState:
    """Of a pipeline at its use of this number. The producer waits for the lap before to be consumed."""
    index, lap = Int32(Uint32(number) % stages), Int32(Uint32(number) // stages)
    return pipeline.PipelineState(stages, number, index, (lap & 1) ^ int(is_producer))


def producer_tail(stages: pipeline.PipelineAsync, uses: Int32) -> None:
    """Wait until all is consumed. A block must outlive the other blocks' arrivals on its barriers."""
    for late in range(stages.num_stages):
        state = state_at(uses + late, stages.num_stages, is_producer=True)
        stages.sync_object_empty.wait(state.index, state.phase)


def arrivals(count: int) -> pipeline.CooperativeGroup:
    """How many complete a phase of a barrier."""
    return pipeline.CooperativeGroup(pipeline.Agent.Thread, count)
