"""The accuracy that every backend must reach."""

from collections.abc import Mapping

import torch
from torch import Tensor

FP32_ULPS = 4


def tolerance(truth: Tensor, formula: Tensor, dtype: torch.dtype) -> Tensor:
    """For each row: twice the formula's error, plus a unit in the last place of the row's largest value.

    `truth` is the float64 result and `formula` the float32 one. An fp32 result gets FP32_ULPS units.
    """
    if not truth.numel():
        return truth
    info = torch.finfo(dtype)
    truth, formula = (t.where(truth.isfinite(), 0.0) for t in (truth, formula))
    largest = truth.abs().amax(-1, keepdim=True).clamp(min=info.smallest_normal)
    ulp = info.eps * largest.log2().floor().exp2()
    return 2 * (formula.to(dtype).double() - truth).abs().max() + ulp * (FP32_ULPS if info.bits >= 32 else 1)


def assert_within(label: str, actual: Tensor, expected: Tensor, bound: Tensor | float) -> None:
    error = (actual.double() - expected.double()).abs()
    wrong = ~(error <= bound) & (actual != expected)  # NaN is wrong; the right infinity is not.
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        allowed = torch.as_tensor(bound).expand_as(error)[at]
        raise AssertionError(
            f"{label}: {int(wrong.sum())} of {wrong.numel()} values are wrong; at {at} it is "
            f"{actual[at].item():.9g}, not {expected[at].item():.9g} ± {allowed.item():.3g}"
        )


def assert_same_bits(label: str, actual: Tensor, expected: Tensor) -> None:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(
            f"{label}: {actual.dtype} {actual.shape} is not {expected.dtype} {expected.shape}"
        )
    kind = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    if differing := int((actual.view(kind) != expected.view(kind)).sum()):
        raise AssertionError(f"{label}: {differing} of {actual.numel()} values differ in their bits")


def assert_same_results(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    if actual.keys() != expected.keys():
        raise AssertionError(f"got {sorted(actual)}, not {sorted(expected)}")
    for name, value in expected.items():
        assert_same_bits(name, actual[name], value)
