"""The softmaxes in CuTe DSL.

Each thread takes exponentials against its own largest value, and partial sums are rescaled as they meet.
A row then costs one reduction, and one exponential for each element.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cutekernels.ops._cute.backend import row_kernel
from cutekernels.ops._cute.plan import Operand
from cutekernels.ops._plan import REREADING, REREADING_ONE_INPUT
from cutekernels.ops.softmax.operands import BACKWARD, FORWARD, SoftmaxOptions, along_dim

if TYPE_CHECKING:
    from cutekernels.ops._cute.fragment import Fragment
    from cutekernels.ops._cute.reduce import Lanes
    from cutekernels.ops._cute.row import Row
    from cutekernels.ops._cute.rows import Rows


def exponentials(part: "Row", X: Operand) -> tuple["Fragment", "Fragment"]:
    """The thread's largest value, and the exponentials of its values less that one."""
    x = part.inside(part.load(X), padding=-math.inf)
    top = x.thread_max()
    return top, (x - top).exp()


def merge_exponentials(lanes: "Lanes", top: "Fragment", *sums: "Fragment") -> list["Fragment"]:
    peak = lanes.max(top)
    rescale = (top - peak).exp()
    return [peak, *(lanes.sum(partial * rescale) for partial in sums)]


@row_kernel(FORWARD, REREADING_ONE_INPUT, sums=2)
def softmax_forward(rows: "Rows", options: SoftmaxOptions, X: Operand, Y: Operand) -> None:
    def measure(part: "Row") -> Sequence["Fragment"]:
        top, e = exponentials(part, X)
        return top, e.thread_sum()

    for row in rows:
        peak, total = row.reduce(measure, (-math.inf, 0.0), merge_exponentials)
        for part in row.parts():
            if options.log:
                part.store(Y, part.load(X) - peak - total.log())
            else:
                top, e = exponentials(part, X)
                part.store(Y, e * ((top - peak).exp() * total.reciprocal()))


@row_kernel(BACKWARD, REREADING, sums=3)
def softmax_backward(rows: "Rows", options: SoftmaxOptions, X: Operand, DY: Operand, DX: Operand) -> None:
    def measure(part: "Row") -> Sequence["Fragment"]:
        (top, e), dy = exponentials(part, X), part.load(DY)
        return top, e.thread_sum(), (dy if options.log else e * dy).thread_sum()

    def merge(lanes: "Lanes", top: "Fragment", total: "Fragment", pull: "Fragment") -> list["Fragment"]:
        if options.log:
            return [*merge_exponentials(lanes, top, total), lanes.sum(pull)]
        return merge_exponentials(lanes, top, total, pull)

    for row in rows:
        peak, total, pull = row.reduce(measure, (-math.inf, 0.0, 0.0), merge)
        for part in row.parts():
            (top, e), dy = exponentials(part, X), part.load(DY)
            share = (top - peak).exp() * total.reciprocal()
            part.store(DX, dy - e * (share * pull) if options.log else e * share * (dy - pull / total))


forward = along_dim(softmax_forward)
backward = along_dim(softmax_backward)
