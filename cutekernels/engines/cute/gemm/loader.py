"""Brings the operands to the stages with TMA, which fills whatever lies past an edge with zeros.

A stage holds a k-tile of the left operand and one of the right, in boxes whose rows are 128 bytes and are
swizzled as the tensor cores read them. Each block of a cluster loads some rows of each right box, for all. In
a 2-CTA MMA each block instead loads half of the right operand's rows, and keeps them to itself.

A grouped matmul's right operand has a third dimension, which picks a group's own matrix. Where the groups
divide the sum, it instead slides a window along the one matrix. The window starts where the group does and
the last k-tile ends with the group, so any other rows of the first k-tile lie before an edge. (To put the
edge after the group, the window's base would have to lie before the matrix, and TMA faults if that is
unmapped.)
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Int16, Int32
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, tcgen05, warpgroup

from cutekernels.dispatch.arch import SWIZZLE_BYTES
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.gemm.plan import ALIGNMENT, GemmPlan, Grouping, Loop, Term
from cutekernels.engines.cute.gemm.problem import Problem
from cutekernels.engines.cute.gemm.scheduler import WorkTile
from cutekernels.engines.cute.gemm.tile import CTA_GROUP, LINE_BYTES

ELEMENTS = {torch.bfloat16: cutlass.BFloat16, torch.float16: cutlass.Float16}

TensorMap = tuple[cute.CopyAtom, cute.Tensor]  # A TMA atom, and the coordinates that it copies from.


class _Matrix(NamedTuple):
    name: str
    k: Int32
    is_right: bool


def major_modes(plan: GemmPlan) -> list[OperandMajorMode]:
    return [OperandMajorMode.MN if each else OperandMajorMode.K for each in plan.transposed[:2]]


def staged_layout(plan: GemmPlan, rows: int, transposed: bool = False) -> cute.ComposedLayout:
    """Of a k-tile of `rows` rows of an operand."""
    kind = warpgroup.SmemLayoutAtomKind.MN_SW128 if transposed else warpgroup.SmemLayoutAtomKind.K_SW128
    atom = warpgroup.make_smem_layout_atom(kind, ELEMENTS[plan.dtype])
    return cute.tile_to_shape(atom, (rows, plan.tile_k), order=(1, 0))


def staged(plan: GemmPlan, address: Int32, rows: int, transposed: bool = False) -> cute.Tensor:
    """The tensor at this address in a stage."""
    layout, element = staged_layout(plan, rows, transposed), ELEMENTS[plan.dtype]
    pointer = cute.make_ptr(element, address, cutlass.AddressSpace.smem, assumed_align=SWIZZLE_BYTES)
    return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, element), layout.outer)


def tensor_maps(plan: GemmPlan, problem: Problem) -> list[TensorMap]:
    """On the host: what TMA must know of each operand."""
    maps, itemsize = [], plan.dtype.itemsize
    for name, k, is_right in _matrices(plan, problem):
        address, pitches = problem.addresses[name], [problem.pitches[name]]
        size = problem.n if is_right else problem.m
        shape: tuple[Int32, ...] = (k, size) if plan.transposed[is_right] else (size, k)
        if plan.grouping is Grouping.SUMS:  # Window `i` starts at row `i`.
            shape, pitches = (*shape, k + 1), 2 * pitches
        elif is_right and plan.grouping is Grouping.ROWS:
            shape, pitches = (*shape, problem.groups), [*pitches, problem.layers[name]]
        pointer = cute.make_ptr(ELEMENTS[plan.dtype], address, cutlass.AddressSpace.gmem, assumed_align=16)
        pitch, *layer = (cute.assume(each // itemsize, divby=ALIGNMENT // itemsize) for each in pitches)
        matrix = cute.make_tensor(pointer, cute.make_layout(shape, stride=(pitch, 1, *layer)))
        rows, copy = _box_rows(plan, is_right), _copy_op(plan, is_right)
        layout = staged_layout(plan, rows)
        atom, coordinates = cpasync.make_tiled_tma_atom(copy, matrix, layout, (rows, plan.tile_k))
        maps.append((atom, coordinates))
    return maps


class Loader:
    def __init__(self, plan: GemmPlan, problem: Problem, maps: Sequence[TensorMap]) -> None:
        self._plan, self._problem = plan, problem
        self._maps = {matrix.name: each for matrix, each in zip(_matrices(plan, problem), maps, strict=True)}

    def prefetch_maps(self) -> None:
        for atom, _ in self._maps.values():
            cpasync.prefetch_descriptor(atom)

    def load(self, term: Term, work: WorkTile, k_tile: Int32, stage: Int32, barrier: cute.Pointer) -> None:
        """Start the copies of one k-tile. With the cluster's others and any gather, they fill the stage."""
        plan, windows, layers = self._plan, [], []
        k = k_tile * plan.tile_k - work.lead
        if work.group:
            windows = [work.group.start] if plan.grouping is Grouping.SUMS else []
            layers = windows or [work.group.index]
        if not plan.is_gathered(term):
            self._load_matrix(term.left, False, (work.row, k, *windows), stage, barrier)
        for first in range(0, plan.tile.n, rows := _right_rows(plan)):
            name, column = term.right[first // plan.width], work.column + first % plan.width
            if name is None:  # A result that the term leaves out gets zeros, from past another's end.
                name, column = next(filter(None, term.right)), self._problem.n
            target = stage + plan.left_bytes + (0 if plan.loop is Loop.SM100 else first * LINE_BYTES)
            with ptx.when(not plan.is_two_cta or cute.arch.block_idx_in_cluster() == first // rows):
                own = k - term.split * (first // plan.width)
                self._load_matrix(name, True, (column, own, *layers), target, barrier)

    def _load_matrix(
        self, name: str, is_right: bool, corner: tuple[Int32, ...], target: Int32, barrier: cute.Pointer
    ) -> None:
        """`corner` is the first row of the operand, the first index along K, and any third coordinate."""
        plan, (first, k, *layer) = self._plan, corner
        is_shared = is_right and _sharers(plan) > 1
        own = Int32(cute.arch.block_idx_in_cluster()) * _box_rows(plan, is_right) if is_shared else 0
        if plan.transposed[is_right]:
            for offset in range(0, _right_rows(plan) if is_right else plan.tile.m, plan.tile_k):
                box = target + (offset + own) * LINE_BYTES
                self._copy(name, is_right, (k + own, first + offset, *layer), box, barrier)
        else:
            self._copy(name, is_right, (first + own, k, *layer), target + own * LINE_BYTES, barrier)

    def _copy(
        self, name: str, is_right: bool, corner: tuple[Int32, ...], target: Int32, barrier: cute.Pointer
    ) -> None:
        plan, (atom, coordinates), rows = self._plan, self._maps[name], _box_rows(self._plan, is_right)
        matrix = cute.domain_offset(corner, coordinates)[(None, None, 0)[: len(corner)]]
        box = cute.local_tile(matrix, (rows, plan.tile_k), (0, 0))
        whole = (cute.group_modes(each, 0, 2) for each in (staged(plan, target, rows), box))
        shared, source = cpasync.tma_partition(atom, 0, cute.make_layout(1), *whole)
        blocks = {"mcast_mask": Int16(2**plan.tile.cluster - 1)} if _is_multicast(plan, is_right) else {}
        cute.copy(atom, source, shared, tma_bar_ptr=barrier, **blocks)


def _matrices(plan: GemmPlan, problem: Problem) -> Iterator[_Matrix]:
    for term, k in zip(plan.terms, problem.ks, strict=True):
        if not plan.is_gathered(term):
            yield _Matrix(term.left, k, False)
        ks = (term.split, k - term.split) if term.split else (k,) * len(term.right)
        yield from (_Matrix(name, own, True) for name, own in zip(term.right, ks, strict=True) if name)


def _box_rows(plan: GemmPlan, is_right: bool) -> int:
    if not is_right:
        return plan.tile_k if plan.transposed.left else plan.tile.m
    return (plan.tile_k if plan.transposed.right else _right_rows(plan)) // _sharers(plan)


def _right_rows(plan: GemmPlan) -> int:
    """Those that are loaded together: one result's, or the half that is one block's in a 2-CTA MMA."""
    return plan.tile.n // CTA_GROUP if plan.is_two_cta else plan.width


def _sharers(plan: GemmPlan) -> int:
    """The blocks that each load a part of those."""
    return 1 if plan.is_two_cta else plan.tile.cluster


def _is_multicast(plan: GemmPlan, is_right: bool) -> bool:
    return is_right and plan.tile.cluster > 1 and plan.loop is not Loop.SM100


def _copy_op(plan: GemmPlan, is_right: bool) -> cpasync.TmaCopyOp:
    if _is_multicast(plan, is_right):
        return cpasync.CopyBulkTensorTileG2SMulticastOp()
    # Both blocks of a 2-CTA MMA count their bytes on the first one's barrier.
    group = tcgen05.CtaGroup.TWO if plan.loop is Loop.SM100 else tcgen05.CtaGroup.ONE
    return cpasync.CopyBulkTensorTileG2SOp(group)
