"""The CuTe DSL entry points of a chunk kernel."""

import dataclasses
import itertools
import pkgutil
from collections.abc import Callable, Sequence

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cutekernels.core.operands import OUTPUTS
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute.chunk.arrays import Array
from cutekernels.engines.cute.chunk.block import Block
from cutekernels.engines.cute.chunk.plan import ChunkPlan
from cutekernels.engines.cute.chunk.tensor_maps import TensorMap
from cutekernels.engines.cute.jit import first_without_spills, name_kernel
from cutekernels.engines.cute.plan import Compiled
from cutekernels.engines.cute.ptx import Value
from cutekernels.replay.specs import dense_strides


def build(plans: Sequence[ChunkPlan], arch: Arch, compile_: Callable[..., Compiled]) -> Compiled:
    """The cap on registers gives way before it makes the kernel spill. That changes no result."""
    [plan] = plans
    dims = sum(each.open_dims for each in plan.operands)
    fixed = (*[Int32(0)] * (1 + dims), *[Int64(0)] * dims, *[Float32(0)] * len(plan.scalars))

    def attempt(min_blocks: int, flags: str) -> Compiled:
        name_kernel(ChunkProgram.chunks, plan.name)
        arguments = fixed, cute.runtime.make_fake_stream(), *[Int64(0)] * len(plan.operands)
        return compile_(ChunkProgram(plan, arch, min_blocks).launch, arguments, flags)

    return first_without_spills(attempt, range(plan.tile.resident, 1, -1), otherwise=1)


class ChunkProgram:
    """`fixed` holds the number of blocks, the open sizes, the open strides in bytes, and the floats."""

    def __init__(self, plan: ChunkPlan, arch: Arch, min_blocks: int) -> None:
        self.plan, self.arch, self.min_blocks = plan, arch, min_blocks
        self.kernel = pkgutil.resolve_name(plan.kernel)

    @cute.jit(preprocess=False)
    def launch(self, fixed: Sequence[Value], stream: CUstream, *addresses: Int64) -> None:
        (arrays, _), roles = self._unpack(fixed, addresses), self.kernel.operands.roles
        maps = [
            TensorMap.make(
                (each := arrays[name]).address, each.shape, each.strides, buffer, roles[name] in OUTPUTS
            )
            for name, buffer in self.plan.space.mapped.items()
        ]
        self.chunks(fixed, addresses, maps).launch(
            grid=[fixed[0], 1, 1],
            block=[self.plan.tile.threads, 1, 1],
            smem=self.plan.shared_bytes,
            min_blocks_per_mp=self.min_blocks,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel(preprocess=False)
    def chunks(self, fixed: Sequence[Value], addresses: Sequence[Int64], maps: Sequence[TensorMap]) -> None:
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        arrays, options = self._unpack(fixed, addresses)
        for name, each in zip(self.plan.space.mapped, maps, strict=True):
            arrays[name] = dataclasses.replace(arrays[name], map=each)
        self.kernel.body(Block(self.plan, self.arch), options, self.kernel.operands.given(arrays))

    def _unpack(self, fixed: Sequence[Value], addresses: Sequence[Int64]) -> tuple[dict[str, Array], object]:
        operands, values, arrays = self.plan.operands, iter(fixed[1:]), {}
        sizes, strides = ([[*itertools.islice(values, o.open_dims)] for o in operands] for _ in range(2))
        for operand, address, size, stride in zip(operands, addresses, sizes, strides, strict=True):
            shape, dense = (*size, *operand.inner), dense_strides(operand.inner)
            steps, dims = (*stride, *(each * operand.dtype.itemsize for each in dense)), range(len(shape))
            arrays[operand.name] = Array(address, operand.dtype, shape, steps, (0,) * len(dims), tuple(dims))
        return arrays, self.plan.unpack_options(values)
