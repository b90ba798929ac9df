import pytest
import torch

import cutekernels as ck
from cutekernels.testing import expect_fallback, expect_native

X = torch.ones(2, 8, requires_grad=True)


def test_no_call_is_a_failure():
    for expectation in (expect_native(), expect_fallback("shape")):
        with pytest.raises(AssertionError, match="no call was made"), expectation:
            pass
    with (
        pytest.raises(AssertionError, match="no backward call"),
        expect_fallback("device", to="torch", phase="backward"),
    ):
        ck.rms_norm(X)


@pytest.mark.parametrize(
    "expectation",
    [
        expect_native,
        lambda: expect_native("torch"),
        lambda: expect_fallback("device"),
        lambda: expect_fallback("dtype", to="torch"),
    ],
)
def test_a_call_elsewhere_fails_and_is_described(expectation):
    with (
        pytest.raises(AssertionError, match=r"rms_norm forward on torch; nvidia-cutedsl refused \(device\)"),
        expectation(),
    ):
        ck.rms_norm(X)


def test_phase_confines_the_expectation():
    y = ck.rms_norm(X)
    with ck.use_backend("torch"), expect_native("torch", phase="forward") as calls:
        (y + ck.rms_norm(X)).sum().backward()
    assert any(call.fallbacks for call in calls)


def test_one_stray_among_many_fails():
    def calls():
        ck.rms_norm(X)
        with ck.use_backend("torch"):
            ck.rms_norm(X)

    with pytest.raises(AssertionError, match="1 of 2"), expect_native("torch"):
        calls()


def test_an_error_in_the_block_is_not_hidden():
    with pytest.raises(ZeroDivisionError), expect_native():
        _ = 1 / 0


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (lambda: expect_native("auto"), "backend"),
        (lambda: expect_native(phase="back"), "phase"),
        (lambda: expect_fallback("size"), "reason"),
        (lambda: expect_fallback("shape", to="cuda"), "to"),
    ],
)
def test_bad_arguments(make, argument):
    with pytest.raises(ValueError, match=f"^{argument} must be"), make():
        pass
