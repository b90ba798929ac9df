"""Warnings and errors for fallbacks."""

import inspect
import warnings

import pytest
import torch

import cutekernels as ck

X = torch.ones(2, 8, requires_grad=True)


def test_a_named_backend_warns_once_for_each_op_phase_and_reason_at_the_callers_line():
    ck.set_backend("nvidia-cutedsl")
    with warnings.catch_warnings(record=True, action="always") as caught, ck.trace() as calls:
        for rows in (1, 2, 2):
            line = inspect.currentframe().f_lineno
            y = ck.rms_norm(X[:rows])
            y.sum().backward()
            ck.fused_add_rms_norm(X, X)
    assert {warning.category for warning in caught} == {ck.FallbackWarning}
    assert [(w.filename, w.lineno - line) for w in caught] == [(__file__, 1), (__file__, 2), (__file__, 3)]
    assert str(caught[1].message).startswith(
        "rms_norm backward runs on torch: nvidia-cutedsl refused (device)"
    )
    assert [call.reason for call in calls] == ["device"] * 9


def test_code_run_by_exec_is_a_caller_too():
    ck.set_backend("nvidia-cutedsl")
    with pytest.warns(ck.FallbackWarning) as caught:
        exec(compile("ck.rms_norm(X)", "<cell>", "exec"), {"ck": ck, "X": X, "__name__": "__main__"})
    assert caught[0].filename == "<cell>"


@pytest.mark.compiler
def test_a_new_reason_warns_again(pretend_gpu):
    pretend_gpu("sm_100")
    ck.set_backend("nvidia-cutedsl")
    with pytest.warns(ck.FallbackWarning, match="dtype"):
        ck.rms_norm(X.double())
    with pytest.warns(ck.FallbackWarning, match="shape"):
        ck.rms_norm(torch.ones(600_000))


def test_auto_records_but_does_not_warn():
    with warnings.catch_warnings(action="error"), ck.testing.expect_fallback("device", to="torch"):
        ck.rms_norm(X)


def test_a_warning_turned_into_an_error_raises_every_time():
    ck.set_backend("nvidia-triton")
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(ck.FallbackWarning):
            ck.rms_norm(X)


@pytest.mark.parametrize("backend", ["auto", "nvidia-cutedsl", "nvidia-triton"])
def test_strict_raises_before_any_work(backend):
    out = torch.zeros(2, 8)
    ck.set_backend(backend, strict=True)
    for _ in range(2):
        with pytest.raises(
            ck.FallbackError, match=r"rms_norm forward: .* refused \(device\): the tensors are on cpu"
        ):
            ck.rms_norm(X.detach(), out=out)
    assert not out.any()
    assert not ck.summary()
