"""Brings the factors to the stages with TMA, which fills whatever lies past an edge with zeros.

A stage holds a step of the left factor and then one of the right, in boxes whose rows are 128 bytes and are
swizzled as the tensor cores read them. Each block of a cluster loads some rows of each right box, for all.

A grouped product's right factor has a third dimension, which picks a group's own matrix. Where the groups
divide the sum, it instead slides a window along the one matrix. The window ends where the group does, so the
rows after the group lie past an edge.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Int16, Int32, Int64
from cutlass.cute.nvgpu import cpasync, warpgroup

from cutekernels.engines.cute.gemm.plan import GemmPlan, Grouping, Term
from cutekernels.engines.cute.gemm.problem import Problem
from cutekernels.engines.cute.gemm.scheduler import Place
from cutekernels.engines.cute.gemm.tile import ITEMSIZE, LINE_BYTES, STEP_DEPTH
from cutekernels.engines.cute.ptx import Value

ELEMENTS = {torch.bfloat16: cutlass.BFloat16, torch.float16: cutlass.Float16}
SWIZZLE_BYTES = 1024  # The pattern repeats after eight rows.


class _Factor(NamedTuple):
    name: str
    k: Value
    is_right: bool


def staged_layout(plan: GemmPlan, rows: int, transposed: bool = False) -> Any:
    """Of a step of `rows` rows of a factor."""
    kind = warpgroup.SmemLayoutAtomKind.MN_SW128 if transposed else warpgroup.SmemLayoutAtomKind.K_SW128
    atom = warpgroup.make_smem_layout_atom(kind, ELEMENTS[plan.dtype])
    return cute.tile_to_shape(atom, (rows, STEP_DEPTH), order=(1, 0))


def staged(plan: GemmPlan, address: Value, rows: int, transposed: bool = False) -> Any:
    """The tensor at this address in a stage."""
    layout, element = staged_layout(plan, rows, transposed), ELEMENTS[plan.dtype]
    pointer = cute.make_ptr(element, address, cutlass.AddressSpace.smem, assumed_align=SWIZZLE_BYTES)
    return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, element), layout.outer)


def tensor_maps(plan: GemmPlan, problem: Problem) -> list[Any]:
    """On the host: what TMA must know of each factor."""
    maps = []
    for name, k, is_right in _factors(plan, problem):
        shape: tuple[Value, ...] = (problem.m, k)
        address, pitches = problem.addresses[name], [problem.pitches[name]]
        if is_right:
            shape = (k, problem.n) if plan.transposed.right else (problem.n, k)
        if is_right and plan.grouping is Grouping.ROWS:
            shape, pitches = (*shape, problem.groups), [*pitches, problem.layers[name]]
        elif is_right and plan.grouping is Grouping.SUMS:  # Window `i` is the `k` rows before row `i`.
            shape, pitches, address = (*shape, k + 1), 2 * pitches, address - Int64(k) * pitches[0]
        pointer = cute.make_ptr(ELEMENTS[plan.dtype], address, cutlass.AddressSpace.gmem, assumed_align=16)
        pitch, *layer = (cute.assume(each // ITEMSIZE, divby=8) for each in pitches)
        matrix = cute.make_tensor(pointer, cute.make_layout(shape, stride=(pitch, 1, *layer)))
        rows, is_shared = _box_rows(plan, is_right), is_right and plan.tile.cluster > 1
        copy = cpasync.CopyBulkTensorTileG2SMulticastOp() if is_shared else cpasync.CopyBulkTensorTileG2SOp()
        atom, coordinates = cpasync.make_tiled_tma_atom(
            copy, matrix, staged_layout(plan, rows), (rows, STEP_DEPTH)
        )
        maps.append((atom, coordinates))
    return maps


class Loader:
    def __init__(self, plan: GemmPlan, problem: Problem, maps: Sequence[Any]) -> None:
        self._plan, self._problem = plan, problem
        self._maps = {factor.name: each for factor, each in zip(_factors(plan, problem), maps, strict=True)}

    def prefetch_maps(self) -> None:
        for atom, _ in self._maps.values():
            cpasync.prefetch_descriptor(atom)

    def load(self, term: Term, place: Place, step: Value, stage: Value, barrier: Any) -> None:
        """Start the copies of one step. With the cluster's others and any gather, they fill the stage."""
        plan, k, rows = self._plan, step * STEP_DEPTH, _box_rows(self._plan, True)
        if not plan.gathers:
            self._copy(term.left, False, (place.row, k), stage, barrier)
        layer = [place.group.index] if place.group else []
        if place.group and plan.grouping is Grouping.SUMS:
            k, layer = k + self._problem.ks[0] - place.group.size, [place.group.end]
        own = Int32(cute.arch.block_idx_in_cluster()) * rows if plan.tile.cluster > 1 else 0
        for index, name in enumerate(term.right):
            # A result that the term leaves out gets zeros, from past the end of another's factor.
            source, column = name or next(filter(None, term.right)), place.column if name else self._problem.n
            target = stage + plan.left_bytes + (index * plan.width + own) * LINE_BYTES
            if plan.transposed.right:
                for offset in range(0, plan.width, STEP_DEPTH):
                    corner = k + own, column + offset, *layer
                    self._copy(source, True, corner, target + offset * LINE_BYTES, barrier)
            else:
                self._copy(source, True, (column + own, k, *layer), target, barrier)

    def _copy(
        self, name: str, is_right: bool, corner: tuple[Value, ...], target: Value, barrier: Any
    ) -> None:
        plan, (atom, coordinates), rows = self._plan, self._maps[name], _box_rows(self._plan, is_right)
        matrix = cute.domain_offset(corner, coordinates)[(None, None, 0)[: len(corner)]]
        box = cute.local_tile(matrix, (rows, STEP_DEPTH), (0, 0))
        whole = (cute.group_modes(each, 0, 2) for each in (staged(plan, target, rows), box))
        shared, source = cpasync.tma_partition(atom, 0, cute.make_layout(1), *whole)
        blocks = {"mcast_mask": Int16(2**plan.tile.cluster - 1)} if is_right and plan.tile.cluster > 1 else {}
        cute.copy(atom, source, shared, tma_bar_ptr=barrier, **blocks)


def _factors(plan: GemmPlan, problem: Problem) -> Iterator[_Factor]:
    for term, k in zip(plan.terms, problem.ks, strict=True):
        if not plan.gathers:
            yield _Factor(term.left, k, False)
        yield from (_Factor(name, k, True) for name in term.right if name)


def _box_rows(plan: GemmPlan, is_right: bool) -> int:
    if not is_right:
        return plan.tile.m
    return (STEP_DEPTH if plan.transposed.right else plan.width) // plan.tile.cluster
