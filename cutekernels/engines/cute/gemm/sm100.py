"""Blackwell's main loop: 2-CTA `tcgen05` MMAs into tensor memory.

Each block stages its own rows of the left operand, and half of the right. One warp of the first block, the
leader, issues the MMAs for both. Tensor memory has two accumulator stages, so the consumers take one into
their registers while the next is multiplied.

No card has run this file. `sm100_twin` runs all that lies around it on Hopper.
"""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, pipeline
from cutlass.cute.nvgpu import tcgen05

from cutekernels._compat import tensor_memory_allocator
from cutekernels.dispatch.arch import WARP
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.gemm import tensor_memory
from cutekernels.engines.cute.gemm.layout import AccumulatorLayout
from cutekernels.engines.cute.gemm.loader import ELEMENTS, major_modes, staged
from cutekernels.engines.cute.gemm.main_loop import Epilogue, MainLoop, arrivals, producer_tail, state_at
from cutekernels.engines.cute.gemm.plan import MAX_STAGES, Term
from cutekernels.engines.cute.gemm.tile import ACCUMULATOR_STAGES, CONSUMER_WARPS, CTA_GROUP, GROUP_WARPS

_MMA_WARP = 1
# Tensor memory is ordered with other threads only by a barrier that has these on its two sides.
_BEFORE_SYNC, _AFTER_SYNC = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"


class Sm100Loop(MainLoop):
    def _make_barriers(self) -> None:
        """The leader's barriers say when both blocks' stages are full, and an accumulator stage is empty."""
        plan, first, cta_layout = self._plan, self._barriers(), cute.make_layout((CTA_GROUP, 1, 1, 1))
        acc_barriers = first + 2 * MAX_STAGES
        dealloc_barrier = acc_barriers + 2 * ACCUMULATOR_STAGES
        with ptx.when(self._warp == 0):
            self._loader.prefetch_maps()
        self._tmem_barrier = pipeline.NamedBarrier(barrier_id=1, num_threads=(1 + CONSUMER_WARPS) * WARP)
        self._allocator = tensor_memory_allocator()(
            cute.recast_ptr(dealloc_barrier + 1, dtype=Int32),
            barrier_for_retrieve=self._tmem_barrier,
            allocator_warp_id=GROUP_WARPS,
            is_two_cta=True,
            two_cta_tmem_dealloc_mbar_ptr=dealloc_barrier,
        )
        self._acc_pipeline = pipeline.PipelineUmmaAsync.create(
            barrier_storage=acc_barriers,
            num_stages=ACCUMULATOR_STAGES,
            producer_group=arrivals(1),
            consumer_group=arrivals(CTA_GROUP * CONSUMER_WARPS),
            cta_layout_vmnk=cta_layout,
            defer_sync=True,
        )
        self._ab_pipeline = pipeline.PipelineTmaUmma.create(  # The cluster then waits for all the barriers.
            barrier_storage=first,
            num_stages=plan.stages,
            producer_group=arrivals(1),
            consumer_group=arrivals(1),
            tx_count=CTA_GROUP * plan.stage_bytes,
            cta_layout_vmnk=cta_layout,
        )

    def _supply(self) -> None:
        super()._supply()
        with ptx.when(self._warp == _MMA_WARP):
            self._sync()
            with ptx.when(self._ab_pipeline.is_leader_cta):
                self._multiply(self._allocator.retrieve_ptr(Float32))
            self._sync()

    def _multiply(self, tmem: cute.Pointer) -> None:
        """The tensor cores themselves release each stage and hand over each tile, once they are done."""
        plan, scheduler = self._plan, self._scheduler()
        for work in scheduler:
            acc_stage = state_at(work.number, ACCUMULATOR_STAGES, is_producer=True)
            self._acc_pipeline.producer_acquire(acc_stage)
            first, acc = scheduler.k_tiles, tmem + acc_stage.index * plan.tile.n
            for term, _, number in self._k_loop(work, first):
                self._ab_pipeline.consumer_wait(state := state_at(number, plan.stages))
                ptx.asm(_AFTER_SYNC)
                self._issue(term, self._stage(state), acc, adds=number > first)
                self._ab_pipeline.consumer_release(state)
            self._acc_pipeline.producer_commit(acc_stage)
        producer_tail(self._acc_pipeline, scheduler.tiles)

    def _issue(self, term: Term, stage: Int32, acc: cute.Pointer, adds: Boolean) -> None:
        plan, shape = self._plan, (CTA_GROUP * self._plan.tile.m, self._plan.tile.n)
        modes = tcgen05.CtaGroup.TWO, tcgen05.OperandSource.SMEM, *major_modes(plan)
        instruction = tcgen05.MmaF16BF16Op(ELEMENTS[plan.dtype], Float32, (*shape, plan.mma_k), *modes)
        mma = cute.make_tiled_mma(instruction)

        def own(address: Int32, rows: int, transposed: bool) -> cute.Tensor:
            """A block's share of an operand, cut into what each instruction reads."""
            return cute.tiled_divide(staged(plan, address, rows, transposed), (rows, plan.mma_k))

        left = mma.make_fragment_A(own(stage, plan.tile.m, plan.transposed.left))
        right = mma.make_fragment_B(
            own(stage + plan.left_bytes, plan.tile.n // CTA_GROUP, plan.transposed.right)
        )
        acc = cute.make_tensor(acc, mma.make_fragment_C(mma.partition_shape_C(shape)).layout)
        for k_block in range(term.depth // plan.mma_k):
            mma.set(tcgen05.Field.ACCUMULATE, Boolean(k_block > 0 or term is not plan.terms[0] or adds))
            cute.gemm(mma, acc, left[None, None, k_block], right[None, None, k_block], acc)

    def _consume(self, epilogue: Epilogue) -> None:
        plan, warp = self._plan, self._warp - GROUP_WARPS
        self._allocator.allocate(ACCUMULATOR_STAGES * plan.tile.n)
        self._sync()
        tmem, band = self._allocator.retrieve_ptr(Float32), tensor_memory.band_of(warp)
        accumulators = cute.make_rmem_tensor(plan.tile.n // 2, Float32)
        for work in self._scheduler():
            layout = AccumulatorLayout(plan, self._problem, work, band, self._buffers_of(warp))
            self._acc_pipeline.consumer_wait(acc_stage := state_at(work.number, ACCUMULATOR_STAGES))
            ptx.asm(_AFTER_SYNC)
            address = Int32(tmem.toint()) + tensor_memory.address(band, acc_stage.index * plan.tile.n)
            for index, value in enumerate(tensor_memory.load(address, plan.tile.n)):
                accumulators[index] = value
            ptx.asm(_BEFORE_SYNC)
            cute.arch.sync_warp()  # One lane arrives for all, so their loads must come before that.
            with cute.arch.elect_one():
                self._acc_pipeline.consumer_release(acc_stage)
            epilogue(layout, accumulators)
        self._allocator.relinquish_alloc_permit()
        self._sync()
        self._allocator.free(tmem)

    def _sync(self) -> None:
        """All of a block's warps that use tensor memory."""
        ptx.asm(_BEFORE_SYNC)
        ptx.sync_named_barrier(self._tmem_barrier.barrier_id, self._tmem_barrier.num_threads)
        ptx.asm(_AFTER_SYNC)
