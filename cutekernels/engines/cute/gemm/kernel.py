"""Turns an epilogue into an implementation for the dispatcher."""

import dataclasses
from collections.abc import Callable

import torch

from cutekernels.core.operands import Operands, Role
from cutekernels.core.sizes import round_up
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import Reason, dtype_name
from cutekernels.dispatch.signature import Launcher, Refusal, Signature, TensorSpec
from cutekernels.engines.cute import tuning
from cutekernels.engines.cute.gemm.heuristics import Rules
from cutekernels.engines.cute.gemm.plan import ALIGNMENT, GemmPlan, Operand, Term, pitch_of
from cutekernels.engines.cute.gemm.tile import MMA_DEPTH, STEP_DEPTH, Tile
from cutekernels.engines.cute.kernel import Kernel, name_of
from cutekernels.engines.cute.occupancy import on_card
from cutekernels.engines.cute.plan import Key, split_options

_HOPPER = Arch(9, 0)

Tiling = Callable[[int, Signature | None], Tile]  # The built-in tile for K; for a usual call if given None.


@dataclasses.dataclass(frozen=True)
class GemmKernel(Kernel):
    """Its body is the epilogue, which takes the bands, the options and the operands as attributes.

    The rows of a WRITE operand are written to the next multiple of ALIGNMENT, so they must have that room.
    """

    tile_type = Tile

    operands: Operands
    terms: tuple[Term, ...]  # Any but the first may be absent in a call.
    tiling: Tiling
    transposed: bool

    def plan(self, signature: Signature, arch: Arch) -> GemmPlan | Refusal:
        """No refusal depends on the number of rows."""
        specs, arch = signature.tensors, on_card(arch, signature.device)
        first = specs[self.terms[0].left]
        if refusal := self._refusal(signature, arch):
            return refusal
        key = Key(signature.op, self.name, first.shape[1], dtype_name(first.dtype))
        tuned, rules = tuning.tile_for(self, key, signature.device, arch), self._rules(arch)
        built_in = self.tiling(key.width, signature)
        tile = tuned or dataclasses.replace(built_in, cluster=min(built_in.cluster, arch.max_cluster))
        if fault := rules.fault(tile):
            return Refusal(Reason.SHAPE, f"this card has no room for the GEMM: {fault}")
        thin = [
            term._replace(depth=min(round_up(specs[term.left].shape[1], MMA_DEPTH), STEP_DEPTH))
            for term in self.terms[1:]
            if term.left in specs
        ]
        return GemmPlan(
            kernel=f"{self.body.__module__}:{self.body.__name__}",
            name=signature.kernel_name,
            tile=dataclasses.replace(tile, library=False),
            slower=tile.library,
            key=key,
            tuned=tuned is not None,
            inputs=rules.inputs,
            stages=rules.stages(tile),
            terms=(self.terms[0], *thin),
            transposed=self.transposed,
            operands=tuple(self._operand(name, signature) for name in specs),
            **split_options(signature.options),
        )

    def build(self, plan: GemmPlan, signature: Signature) -> Launcher:
        from cutekernels.engines.cute.gemm.launch import launcher

        return launcher(plan, signature)

    def fault(self, key: Key, arch: Arch, tile: Tile) -> str | None:
        return self._rules(arch).fault(tile)

    def candidates(self, key: Key, arch: Arch) -> list[Tile]:
        return self._rules(arch).candidates(self.tiling(key.width, None))

    def _rules(self, arch: Arch) -> Rules:
        return Rules(len(self.terms[0].right), len(self.operands.named(Role.READ)), self.transposed, arch)

    def _operand(self, name: str, signature: Signature) -> Operand:
        role, (shape, _, dtype, _) = self.operands.roles[name], signature.tensors[name]
        return Operand(name, role, dtype, shape[1] if role is Role.ROW_INPUT and len(shape) > 1 else 1)

    def _refusal(self, signature: Signature, arch: Arch) -> Refusal | None:
        if arch != _HOPPER:
            return Refusal(Reason.ARCHITECTURE, f"the GEMM has no main loop for {arch}")
        rights = {name for term in self.terms for name in term.right}
        for name in self.operands.named(Role.FACTOR, Role.READ, Role.WRITE):
            if (spec := signature.tensors.get(name)) is None:
                continue
            if spec.dtype not in (torch.bfloat16, torch.float16):
                return Refusal(Reason.DTYPE, f"the GEMM takes 16-bit factors, not {dtype_name(spec.dtype)}")
            if 0 in spec.shape[name not in rights :]:
                return Refusal(Reason.SHAPE, f"{name} is empty")
            if not _is_aligned(spec, along=0 if self.transposed and name in rights else 1):
                return Refusal(
                    Reason.LAYOUT, f"the rows of {name} do not lie at multiples of {ALIGNMENT} bytes"
                )
        return None


def gemm_kernel(
    operands: Operands, *terms: Term, tiling: Tiling, transposed: bool = False
) -> Callable[[Callable[..., None]], GemmKernel]:
    """With `transposed`, the right factors are contiguous along N."""
    return lambda body: GemmKernel(name_of(body), body, operands, terms, tiling, transposed)


def _is_aligned(matrix: TensorSpec, along: int) -> bool:
    is_dense = matrix.strides[along] == 1 or matrix.shape[along] == 1
    return is_dense and not pitch_of(matrix, along) % ALIGNMENT and not matrix.misalignment % ALIGNMENT
