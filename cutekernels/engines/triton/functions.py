"""Elementwise functions that Triton lacks, or has only in a form too coarse for a loss."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from cutekernels.engines.triton.rows import INTERPRETED

LOWEST = tl.constexpr(-3.4028234e38)  # Finite, so that it can be taken from -inf.


@triton.jit
def floored(values: tl.tensor) -> tl.tensor:
    """With LOWEST for -inf and NaN, so that a factor of zero gives zero."""
    return tl.where(values > LOWEST, values, LOWEST)


@triton.jit
def log1p(values: tl.tensor) -> tl.tensor:
    total = values + 1
    return tl.log(total) + (values - (total - 1)) / total


@triton.jit
def sample_of(
    places: tl.tensor,
    cu_seqlens: tl.tensor,
    sample_count: tl.tensor,
    UNIT: tl.constexpr = 1,
    GAP: tl.constexpr = 0,
) -> tl.tensor:
    """The last sample that starts at or before each place, by bisection. Whatever the boundaries, it exists.

    Sample `s` starts at `cu_seqlens[s] // UNIT + s * GAP`.
    """
    sample, span = places * 0, sample_count.to(tl.int32)
    while span > 1:
        trial = sample + span // 2
        sample = tl.where(tl.load(cu_seqlens + trial) // UNIT + trial * GAP <= places, trial, sample)
        span -= span // 2
    return sample


# The interpreter has no libdevice.


@triton.jit
def tanh(values: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        result = (1 - 2 / (tl.exp(2 * values.to(tl.float64)) + 1)).to(tl.float32)
        result = tl.where(tl.abs(values) < 1e-4, values, result)  # There the difference would cancel.
    else:
        result = libdevice.tanh(values)
    return result


@triton.jit
def exact_exp(values: tl.tensor) -> tl.tensor:
    """`tl.exp` loses a bit for each doubling of its argument."""
    return tl.exp(values) if INTERPRETED else libdevice.exp(values)


@triton.jit
def weighted(weight: tl.tensor, values: tl.tensor) -> tl.tensor:
    """The product, which is zero at a weight of zero whatever the value."""
    return tl.where(weight == 0, 0.0, weight * values)
