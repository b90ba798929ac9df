"""The accuracy bound must refuse wrong results. Each op's right ones are spoilt in turn, in many ways."""

import math

import pytest
import torch

from cutekernels.core.precision import PRECISIONS
from cutekernels.testing.accuracy import assert_same_results, assert_within, tolerance
from cutekernels.testing.parity import compare, expect, run
from cutekernels.testing.table import OPS, PROJECTIONS, SOFTMAX, SWIGLU, delta_rule
from cutekernels.testing.table.common import DTYPES
from cutekernels.testing.table.loss_ops import (
    CROSS_ENTROPY,
    FUSED_LINEAR_CROSS_ENTROPY,
    FUSED_LINEAR_LOGPROB,
    JSD,
    KL_DIV,
    LOGPROB,
)
from cutekernels.testing.typical import typical_case

CASES = [
    # Without a loss scale, some fp16 gradients are subnormal.
    *(
        op.case(4 if op.mixes_tokens else 64, 448, dtype=dtype, hidden=128, loss_scale=16.0)
        for op in OPS
        for dtype in DTYPES
    ),
    *(op.case(64, 448, hidden=128, options={"precision": each}) for op in PROJECTIONS for each in PRECISIONS),
    *(delta_rule.packed(dtype=dtype, options=delta_rule.STATES, loss_scale=16.0) for dtype in DTYPES),
]
SLIGHT_SCALES = {torch.bfloat16: 1.02, torch.float16: 1.005, torch.float32: 1.0001}


def times(factor, where=lambda rows: True):
    return lambda rows: rows.where(~torch.as_tensor(where(rows)), rows * factor)


def small(rows):
    """Under a sixteenth of their row's largest."""
    return rows.abs() < rows.abs().amax(1, keepdim=True) / 16


def smallest(rows):
    """A tenth of each row."""
    return rows.abs() < rows.abs().quantile(0.1, 1, keepdim=True)


def median_row(rows):
    sizes = rows.norm(dim=1, keepdim=True)
    return sizes == sizes[sizes > 0].median()


def median_column(rows):
    return median_row(rows.T).T


def median_value(rows):
    return median_row(rows.reshape(-1, 1)).view_as(rows)


def noisy(spread):
    generator = torch.Generator().manual_seed(0)
    return lambda rows: rows * (1 + spread * torch.randn(rows.shape, generator=generator))


def faults(case):
    is_8_bit = "precision" in case.options
    return {
        "scaled by 1.05": times(1.05),
        "scaled by 0.95": times(0.95),
        "scaled slightly": times(1.035 if is_8_bit else SLIGHT_SCALES[case.dtype]),
        "small values zero": times(0, small),
        "small values doubled": times(2, small),
        "smallest values zero": times(0, smallest),
        "smallest values doubled": times(2, smallest),
        "one row zero": times(0, median_row),
        "one row scaled": times(1.25, median_row),
        "one column zero": times(0, median_column),
        "one column scaled": times(1.5, median_column),
        "noise": noisy(0.05 if is_8_bit else 0.03),
        "one NaN": times(math.nan, median_value),
        "one infinity": times(math.inf, median_value),
    }


def spoilt(result, fault):
    return fault(torch.atleast_2d(result).flatten(0, -2).double()).reshape(result.shape).to(result.dtype)


def passes(name, result, expected):
    try:
        compare("torch", {name: result}, {name: expected[name]})
    except AssertionError:
        return False
    return True


def right_results(case):
    results, expected = run(case, "torch", "cpu"), expect(case, "cpu")
    compare("torch", results, expected)
    return results, expected


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_fault_in_each_result_fails(case):
    results, expected = right_results(case)
    outcomes = {
        f"{name}: {title}": passes(name, wrong, expected)
        for name, right in results.items()
        for title, fault in faults(case).items()
        if not torch.equal(wrong := spoilt(right, fault), right)  # A scalar has no small values.
    }
    assert len(outcomes) >= 10 * len(results)
    assert not [fault for fault, has_passed in outcomes.items() if has_passed]


@pytest.mark.parametrize(
    ("op", "shape", "name"),
    [
        (CROSS_ENTROPY, (8, 128256), "dinput"),
        (LOGPROB, (8, 32000), "dlogits"),
        (FUSED_LINEAR_CROSS_ENTROPY, (8, 32, 32000), "dweight"),
        (FUSED_LINEAR_LOGPROB, (8, 32, 32000), "dweight"),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_gradient_that_is_right_only_at_the_targets_fails(op, shape, name, dtype):
    case = typical_case(op, shape, dtype)
    (results, expected), target = right_results(case), case.arguments("cpu")["target"]
    at = (target,) if op.is_fused_linear else (torch.arange(len(target)), target)
    assert not passes(name, torch.zeros_like(results[name]).index_put(at, results[name][at]), expected)


@pytest.mark.parametrize("op", [SOFTMAX, CROSS_ENTROPY, KL_DIV, JSD], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_gradient_whose_far_tail_is_flushed_fails(op, dtype):
    case = op.case(4, 4096, dtype=dtype, spread=4.0)
    (results, expected), name = right_results(case), f"d{case.rows[0]}"
    flushed = times(0, lambda rows: rows.abs() < 1e-9 * rows.abs().amax(1, keepdim=True))
    assert not passes(name, spoilt(results[name], flushed), expected)


@pytest.mark.parametrize(
    ("op", "name"), [(CROSS_ENTROPY, "dinput"), (FUSED_LINEAR_CROSS_ENTROPY, "dbias")], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_gradient_without_the_even_term_of_label_smoothing_fails(op, name, dtype):
    smoothing, classes = 0.05, 8192
    case = op.case(4, classes, dtype=dtype, options={"label_smoothing": smoothing, "reduction": "sum"})
    results, expected = right_results(case)
    [upstream] = case.upstream({"loss": results["loss"]}, "cpu").values()
    rows = math.prod(case.shape[:-1]) if op.is_fused_linear else 1
    assert not passes(
        name, (results[name].float() + rows * upstream * smoothing / classes).to(dtype), expected
    )


def test_an_overflow_of_the_formula_does_not_widen_the_tolerance():
    truth = torch.tensor([[1.0, 2.0], [1e6, 1.0]], dtype=torch.float64)
    assert tolerance(truth, truth.float(), torch.float16)[0].item() == 2**-9


def test_only_the_right_infinity_passes_where_the_truth_overflows():
    results, expected = right_results(SWIGLU.case(8, 256, dtype=torch.float16, spread=300.0))
    y = results["y"]
    assert y.isinf().any()
    for wrong in (y.nan_to_num(), y.where(y.isfinite(), -y), y.where(y.isinf(), 1.05 * y)):
        assert not passes("y", wrong, expected)


def test_nan_on_both_sides_fails():
    case = SOFTMAX.case(2, 64, blocked=1.0)
    results, expected = run(case, "torch", "cpu"), expect(case, "cpu")
    assert results["y"].isnan().all()
    assert expected["y"].truth.isnan().all()
    assert not passes("y", results["y"], expected)


def test_nothing_to_compare_fails():
    results, expected = right_results(SOFTMAX.case(2, 64))
    with pytest.raises(AssertionError, match="nothing to compare"):
        compare("torch", results, {})
    with pytest.raises(AssertionError, match="nothing to compare"):
        assert_same_results({}, {})
    with pytest.raises(AssertionError, match=r"got \['dx', 'y'\], not \['y'\]"):
        compare("torch", results, {"y": expected["y"]})
    with pytest.raises(AssertionError, match=r"y has torch.Size\(\[0\]\)"):
        assert_within("y", torch.ones(0), torch.ones(1), 1.0)
