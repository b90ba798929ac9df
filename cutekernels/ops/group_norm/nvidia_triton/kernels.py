"""LayerNorm's kernel finds each channel's means. One more merges each group's, and a third finishes."""

import triton
import triton.language as tl
from torch import Tensor

from cutekernels.core.sizes import ceil_div, next_power_of_two
from cutekernels.engines.triton.kernel import Grid
from cutekernels.engines.triton.rows import (
    add_partials,
    load,
    locate,
    locate_block,
    new_partials,
    record,
    row_kernel,
    store,
    sum_columns,
)
from cutekernels.ops.group_norm.nvidia_triton import EitherPass
from cutekernels.ops.norm.nvidia_triton.layer import find_means

# A tile of the merge is `[ROWS, MEMBERS]`: a row for each of its groups, and a column for each channel.
_MAX_MEMBERS = 2048
_MIN_TILE = 256


def either_pass(grid: Grid, t: EitherPass[Tensor]) -> None:
    means = find_means(grid, t.x, weight=None)
    samples, groups = len(means) // grid.arguments["CHANNELS"], len(means) // grid.arguments["GROUP"]
    weights, biases = new_partials(samples, t.dweight), new_partials(samples, t.dbias)
    merged = means.new_empty((groups, 5))
    members = min(next_power_of_two(grid.arguments["GROUP"]), _MAX_MEMBERS)
    rows = ceil_div(_MIN_TILE, members)
    sums = {"means": means, "merged": merged, "weights": weights, "biases": biases}
    grid.launch(_merge, (ceil_div(groups, rows),), **sums, count=groups, MEMBERS=members, ROWS=rows)
    if t.out is not None:
        grid.launch(_finish, (grid.tiles * grid.blocks,), merged=merged)
    add_partials(grid, weights, t.dweight)
    add_partials(grid, biases, t.dbias)


@triton.jit
def _members(
    group: tl.tensor, present: tl.tensor, first: tl.tensor, GROUP: tl.constexpr, MEMBERS: tl.constexpr
) -> tuple:
    """The rows of x that hold each group's channels from `first` on, and which of them exist."""
    member = first + tl.arange(0, MEMBERS)[None, :]
    return group * GROUP + member, present & (member < GROUP)


@triton.jit
def _about(means: tl.tensor, row: tl.tensor, wanted: tl.tensor, mean: tl.tensor) -> tuple:
    """A channel's means of x - mean, of its square, of dy, and of dy * (x - mean)."""
    gap = tl.where(wanted, load(means, 5 * row, 0, wanted) - mean, 0.0)
    drift, squares = load(means, 5 * row, 1, wanted), load(means, 5 * row, 2, wanted)
    lift, overlap = load(means, 5 * row, 3, wanted), load(means, 5 * row, 4, wanted)
    return gap + drift, squares + gap * (gap + 2 * drift), lift, overlap + gap * lift


@row_kernel
def _merge(
    weight: tl.tensor, means: tl.tensor,
    merged: tl.tensor, centre: tl.tensor, rstd: tl.tensor, weights: tl.tensor, biases: tl.tensor,
    count: tl.int64, eps: tl.float32,
    CHANNELS: tl.constexpr, GROUP: tl.constexpr, MEMBERS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Three loops over the channels of `count` groups: for the mean, the moments and each one's results."""
    group, present, _ = locate(tl.program_id(0), count, None, ROWS)
    zeros = tl.zeros((ROWS, MEMBERS), tl.float32)
    total = zeros
    for first in range(0, GROUP, MEMBERS):
        row, wanted = _members(group, present, first, GROUP, MEMBERS)
        total += load(means, 5 * row, 0, wanted)
    mean = tl.div_rn(sum_columns(total), GROUP * 1.0)

    drifts, squares, lifts, overlaps = zeros, zeros, zeros, zeros
    for first in range(0, GROUP, MEMBERS):
        row, wanted = _members(group, present, first, GROUP, MEMBERS)
        terms = _about(means, row, wanted, mean)
        gain = 1.0 if weight is None else load(weight, row % CHANNELS, 0, wanted)
        drifts += terms[0]
        squares += terms[1]
        lifts += terms[2] * gain
        overlaps += terms[3] * gain
    drift, lift = sum_columns(drifts) / GROUP, sum_columns(lifts) / GROUP
    scale = tl.rsqrt(sum_columns(squares) / GROUP - drift * drift + eps)
    slope = (sum_columns(overlaps) / GROUP - drift * lift) * scale
    record(merged, group, present, present, (mean, drift, scale, lift, slope))

    for first in range(0, GROUP, MEMBERS):
        row, wanted = _members(group, present, first, GROUP, MEMBERS)
        terms = _about(means, row, wanted, mean)
        if centre is not None:
            tl.store(centre + row, mean + drift, wanted)
            tl.store(rstd + row, scale, wanted)
        if weights is not None:
            tl.store(weights + row, (terms[3] - drift * terms[2]) * scale * WIDTH, wanted)
        if biases is not None:
            tl.store(biases + row, terms[2] * WIDTH, wanted)


@row_kernel
def _finish(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, dy: tl.tensor, merged: tl.tensor, out: tl.tensor,
    x_stride: tl.int64, dy_stride: tl.int64, out_stride: tl.int64, count: tl.int64,
    CHANNELS: tl.constexpr, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    row, columns, wanted = locate_block(count, WIDTH, BLOCK, ROWS)
    group, present = row // GROUP, row < count
    centred = load(x, row * UNIT * x_stride, columns, wanted) - load(merged, 5 * group, 0, present)
    scale = load(merged, 5 * group, 2, present)
    normed = (centred - load(merged, 5 * group, 1, present)) * scale
    gain = 1.0 if weight is None else load(weight, row % CHANNELS, 0, present)
    if dy is None:
        result = normed * gain
        if bias is not None:
            result += load(bias, row % CHANNELS, 0, present)
    else:
        dnormed = load(dy, row * UNIT * dy_stride, columns, wanted) * gain
        lift, slope = load(merged, 5 * group, 3, present), load(merged, 5 * group, 4, present)
        result = (dnormed - lift - normed * slope) * scale
    store(out, row * UNIT * out_stride, columns, result, wanted)
