"""Turns an epilogue into an implementation for the dispatcher."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cutekernels.core.operands import Operands, Role
from cutekernels.core.sizes import round_up
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import Reason, dtype_name
from cutekernels.dispatch.signature import Refusal, Signature
from cutekernels.engines.cute import tuning
from cutekernels.engines.cute.gemm import switch
from cutekernels.engines.cute.gemm.heuristics import Rules
from cutekernels.engines.cute.gemm.launch import launch
from cutekernels.engines.cute.gemm.plan import ALIGNMENT, GemmPlan, Grouping, Loop, Operand, Term, pitch_of
from cutekernels.engines.cute.gemm.tile import LINE_BYTES, MMA_K_BYTES, Tile
from cutekernels.engines.cute.kernel import Kernel, name_of
from cutekernels.engines.cute.occupancy import on_card
from cutekernels.engines.cute.plan import Key, split_options
from cutekernels.replay.recording import Recording
from cutekernels.replay.specs import TensorSpec

_MATRICES = (Role.MATRIX, Role.READ, Role.WRITE)

Tiling = Callable[[int, Signature | None], Tile]  # The built-in tile for K; for a usual call if given None.


@dataclasses.dataclass(frozen=True)
class GemmKernel(Kernel):
    """Its body is the epilogue, which takes the bands, the options and the operands.

    The rows of a WRITE operand are written to the next multiple of ALIGNMENT, so they must have that room.
    """

    tile_type = Tile

    terms: tuple[Term, ...]  # Any but the first may be absent in a call.
    tiling: Tiling
    transposed: bool | None  # Of the right operands. With None they may all lie either way.
    grouping: Grouping | None
    is_narrow: bool  # As in a plan. Its result is small enough to be stored in fp32 too.

    def plan(self, signature: Signature, arch: Arch) -> GemmPlan | Refusal:
        """No refusal depends on the number of rows."""
        specs, arch = signature.tensors, on_card(arch, signature.device)
        first, rules = specs[self.terms[0].left], self._rules(arch)
        if rules.loop is None:
            kind = "grouped GEMM" if self.grouping else "GEMM"
            return Refusal(Reason.ARCHITECTURE, f"the {kind} has no main loop for {arch}")
        if refusal := self._refusal(signature):
            return refusal
        width = int(first.shape[0 if self.grouping is Grouping.SUMS else 1])  # Never the number of tokens.
        key = Key(signature.op, self.name, width, dtype_name(first.dtype))
        tuned, off = self._tuned(key, signature, rules)
        tile = tuned or rules.fitted(self.tiling(key.width, signature), switch.trial.columns)
        if fault := rules.fault(tile):
            return Refusal(Reason.SHAPE, f"this card has no room for the GEMM: {fault}")
        thin = [_thin(term, specs) for term in self.terms[1:] if term.left in specs]
        return GemmPlan(
            kernel=self.path,
            name=signature.kernel_name,
            tile=dataclasses.replace(tile, library=False),
            slower=tile.library,
            off=off,
            loop=rules.loop,
            key=key,
            tuned=tuned is not None,
            inputs=rules.inputs,
            stages=rules.stages(tile),
            terms=(self.terms[0]._replace(depth=LINE_BYTES // first.itemsize), *thin),
            grouping=self.grouping,
            is_narrow=self.is_narrow,
            operands=tuple(self._operand(name, signature) for name in specs),
            **split_options(signature.options),
        )

    def launch(self, plan: GemmPlan, signature: Signature, steps: Recording) -> None:
        launch(plan, signature, steps)

    def fault(self, key: Key, arch: Arch, tile: Tile) -> str | None:
        return self._rules(arch).fault(tile)

    def candidates(self, key: Key, arch: Arch) -> list[Tile]:
        rules = self._rules(arch)
        return rules.candidates(rules.fitted(self.tiling(key.width, None)))

    def _tuned(self, key: Key, signature: Signature, rules: Rules) -> tuple[Tile | None, str]:
        """Any tuned tile, and why the main loop is off, if it is."""
        is_guarded = rules.loop is Loop.SM100
        if is_guarded and switch.trial.columns:
            return tuning.tile_on_trial(key), ""
        stamp = switch.stamp_of(self) if is_guarded else None
        tile = tuning.tile_for(self, key, signature.device, rules.arch, stamp)
        columns = signature.tensors[str(self.terms[0].right[0])].shape[-2]
        return tile, switch.why_off(key, columns) if is_guarded and tile is None else ""

    def _rules(self, arch: Arch) -> Rules:
        counts = len(self.terms[0].right), len(self.operands.named(Role.READ))
        return Rules(*counts, self.transposed is not False, self.grouping, self.is_narrow, arch)

    def _operand(self, name: str, signature: Signature) -> Operand:
        role, spec = self.operands.roles[name], signature.tensors[name]
        numbers = int(spec.shape[1]) if role is Role.ROW_INPUT and spec.ndim > 1 else 1
        return Operand(name, role, spec.dtype, numbers, self._is_transposed(name, signature))

    def _is_transposed(self, name: str, signature: Signature) -> bool:
        """Whether the kernel takes this operand as a transposed matrix."""
        if any(name in term.right for term in self.terms):
            first = signature.tensors[str(self.terms[0].right[0])]
            return first.strides[-2] == 1 if self.transposed is None else self.transposed
        if self.grouping is not Grouping.SUMS or self.operands.roles[name] not in _MATRICES:
            return False
        return name == self.terms[0].left or signature.tensors[name].strides[-2] == 1

    def _refusal(self, signature: Signature) -> Refusal | None:
        rights = {name for term in self.terms for name in term.right}
        for name in self.operands.named(*_MATRICES):
            if (spec := signature.tensors.get(name)) is None:
                continue
            may_be_wide = self.is_narrow and self.operands.roles[name] is Role.WRITE
            if spec.dtype not in (torch.bfloat16, torch.float16, *[torch.float32] * may_be_wide):
                return Refusal(Reason.DTYPE, f"the GEMM takes 16-bit operands, not {dtype_name(spec.dtype)}")
            is_transposed = self._is_transposed(name, signature)
            if 0 in (spec.shape if name in rights else [spec.shape[-2 if is_transposed else -1]]):
                return Refusal(Reason.SHAPE, f"{name} is empty")
            if not _is_aligned(spec, is_transposed):
                detail = f"the rows of {name} do not lie at multiples of {ALIGNMENT} bytes"
                return Refusal(Reason.LAYOUT, detail)
        return None


def gemm_kernel(
    operands: type[Operands[Any]],
    *terms: Term,
    tiling: Tiling,
    transposed: bool | None = False,
    grouping: Grouping | None = None,
    narrow: bool = False,
) -> Callable[[Callable[..., None]], GemmKernel]:
    """With `transposed`, the right operands are contiguous along N."""
    return lambda body: GemmKernel(name_of(body), body, operands, terms, tiling, transposed, grouping, narrow)


def _thin(term: Term, specs: Mapping[str, TensorSpec]) -> Term:
    left, first = specs[term.left], specs[next(filter(None, term.right))]
    k, own = int(left.shape[1]), int(first.shape[-1])
    depth = min(round_up(k, MMA_K_BYTES // left.itemsize), LINE_BYTES // left.itemsize)
    return term._replace(depth=depth, split=own if own < k else 0)


def _is_aligned(matrix: TensorSpec, transposed: bool) -> bool:
    along, layers = -2 if transposed else -1, (stride * matrix.itemsize for stride in matrix.strides[:-2])
    is_dense = matrix.strides[along] == 1 or matrix.shape[along] == 1
    distances = pitch_of(matrix, transposed), matrix.misalignment, *layers
    return is_dense and not any(each % ALIGNMENT for each in distances)
