"""The grouped GEMMs of the epilogue form."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from cutekernels.engines.cute.gemm.kernel import gemm_kernel
from cutekernels.engines.cute.gemm.plan import Grouping, Term
from cutekernels.engines.cute.gemm.tile import Tile
from cutekernels.ops.experts.operands import ACTIVATE_PRODUCT, DIFFERENTIATE_PRODUCT, PROJECT, SUM_PRODUCTS
from cutekernels.ops.glu.nvidia_cutedsl import Gated
from cutekernels.ops.glu.operands import GluOptions

if TYPE_CHECKING:
    from cutekernels.engines.cute.fragment import Fragment
    from cutekernels.engines.cute.gemm.epilogue import Band

_BARE = Term("x", ("matrices",))


def _store(bands: Iterable["Band"], t: Any) -> None:
    for band in bands:
        for piece in band:
            piece.store(t.y, *piece.results)


def _with_weights(bands: Iterable["Band"], t: Any) -> list[tuple["Band", "Fragment"]]:
    """All are loaded first. To hide a later load, the assembler would run ahead and spill."""
    return [(band, band.number(t.weights)) for band in bands]


@gemm_kernel(PROJECT, _BARE, tiling=lambda k, call: Tile(), transposed=None, grouping=Grouping.ROWS)
def project(bands: Iterable["Band"], options: None, t: Any) -> None:
    _store(bands, t)


@gemm_kernel(
    SUM_PRODUCTS, Term("x", ("rows",)), tiling=lambda m, call: Tile(), transposed=True, grouping=Grouping.SUMS
)
def sum_products(bands: Iterable["Band"], options: None, t: Any) -> None:
    _store(bands, t)


@gemm_kernel(
    ACTIVATE_PRODUCT,
    Term("x", ("gate_weight", "up_weight")),
    tiling=lambda k, call: Tile(),
    grouping=Grouping.ROWS,
)
def activate_product(bands: Iterable["Band"], options: GluOptions, t: Any) -> None:
    for band, weight in _with_weights(bands, t):
        for piece in band:
            gate, up = piece.results
            gated = Gated(options, piece.store(t.gate, gate), piece.store(t.up, up))
            piece.store(t.y, gated.opened * gated.up * weight)


@gemm_kernel(
    DIFFERENTIATE_PRODUCT,
    _BARE,
    tiling=lambda k, call: Tile(128, 128, ahead=2 if k < 2048 else 1, panel=8),
    transposed=True,
    grouping=Grouping.ROWS,
)
def differentiate_product(bands: Iterable["Band"], options: GluOptions, t: Any) -> None:
    for band, weight in _with_weights(bands, t):
        total = band.filled(0.0)
        for piece in band:
            [dy], gated = piece.results, Gated(options, piece.load(t.gate), piece.load(t.up))
            activation = (gated.opened * gated.up).settled()
            total = piece.thread_sum(activation * dy, total)
            # The weight comes last, or the assembler would weigh all the accumulators at the start.
            piece.store(t.dup, dy * gated.up_slope * weight)
            if t.y:
                piece.store(t.y, activation * weight)
            piece.store(t.dgate, dy * gated.up * gated.gate_slope * weight)
        band.record(t.dweights, band.sum(total))
