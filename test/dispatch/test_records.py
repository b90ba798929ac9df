"""`trace` and `summary`."""

import json
import threading

import pytest
import torch

import cutekernels as ck
from cutekernels.dispatch.arch import Arch
from cutekernels.testing.borrowed_plans import plans_for

X, WEIGHT = torch.ones(2, 8, dtype=torch.bfloat16, requires_grad=True), torch.ones(8)


def test_a_call_describes_itself():
    with ck.trace() as calls:
        ck.rms_norm(X, WEIGHT).sum().backward()
    forward, backward = calls
    assert (forward.op, forward.phase, backward.phase) == ("rms_norm", "forward", "backward")
    assert (forward.requested, forward.backend, forward.arch, forward.plan) == ("auto", "torch", None, None)
    assert (forward.shapes, forward.dtypes) == (((2, 8), (8,)), (torch.bfloat16, torch.float32))
    assert [fallback.backend for fallback in forward.fallbacks] == ["nvidia-cutedsl", "nvidia-triton"]
    assert forward.fallbacks[0].reason is ck.Reason.DEVICE
    assert list(calls[1:]) == [backward]


def test_traces_nest_see_every_thread_and_end():
    with ck.trace() as outer:
        with ck.trace() as inner:
            thread = threading.Thread(target=ck.rms_norm, args=[X])
            thread.start()
            thread.join()
        ck.rms_norm(X)
    ck.rms_norm(X)
    assert (len(outer), len(inner)) == (2, 1)


def test_json_format_1():
    with ck.use_backend("nvidia-triton"), ck.trace() as calls, pytest.warns(ck.FallbackWarning):
        ck.rms_norm(X, WEIGHT)
    detail = "the tensors are on cpu, not on an NVIDIA GPU"
    assert json.loads(calls.to_json()) == {
        "format": 1,
        "calls": [
            {
                "op": "rms_norm",
                "phase": "forward",
                "requested": "nvidia-triton",
                "backend": "torch",
                "fallbacks": [{"backend": "nvidia-triton", "reason": "device", "detail": detail}],
                "shapes": [[2, 8], [8]],
                "dtypes": ["bfloat16", "float32"],
                "arch": None,
                "plan": None,
                "module": None,
                "form": None,
            }
        ],
    }


@pytest.mark.compiler
def test_plans_print_and_serialise():
    calls = ck.explain(ck.rms_norm, X, WEIGHT, arch="sm_100")
    assert "native: vector=8" in str(calls)
    assert json.loads(calls.to_json())["calls"][0]["plan"]["tile"]["vector"] == 8


def test_summary_counts_by_path():
    for rows in (1, 2):
        ck.rms_norm(X[:rows]).sum().backward()
    with ck.use_backend("torch"):
        ck.rms_norm(X)
    counts = ck.summary()
    ck.reset_summary()
    assert counts == {
        ("rms_norm", "forward", "torch", "device"): 2,
        ("rms_norm", "backward", "torch", "device"): 2,
        ("rms_norm", "forward", "torch", None): 1,
    }
    assert "fallback (device): the tensors are not on an NVIDIA GPU" in str(counts)
    assert str(ck.summary()) == "no calls"


@pytest.mark.compiler
def test_records_and_counts_say_when_a_plan_is_another_architectures(pretend_gpu):
    pretend_gpu("sm_90")
    x = torch.ones(2, 64, dtype=torch.bfloat16)
    with plans_for(Arch(10, 0)), ck.trace() as calls:
        ck.rms_norm(x)
    assert (calls[0].arch, calls[0].planned_for, calls[0].plan.tile.vector) == ("sm_90", "sm_100", 16)
    assert json.loads(calls.to_json())["calls"][0]["planned_for"] == "sm_100"
    for text in (calls[0], calls, ck.summary()):
        assert "sm_100 plan, run on sm_90" in str(text)
    ck.reset_summary()
    with ck.trace() as calls:
        ck.rms_norm(x)
    assert (calls[0].planned_for, calls[0].plan.tile.vector) == (None, 8)
    assert "sm_100" not in str(ck.summary())


@pytest.mark.compiler
def test_tables_fit_80_columns_in_ascii_and_give_each_reason_once(pretend_gpu, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    pretend_gpu("sm_100")
    weight = torch.ones(264, 8, dtype=torch.bfloat16, requires_grad=True)
    with ck.trace() as calls:
        ck.fused_linear_cross_entropy(X, weight, torch.tensor([1, 2])).backward()
        ck.rms_norm(X.double()).sum().backward()
        ck.softmax(X.double())
    for text in (str(calls), str(ck.summary())):
        assert text.isascii()
        assert max(map(len, text.splitlines())) <= 80
        rows = [line for line in text.splitlines() if line.startswith("fused_linear_cross_entropy.")]
        assert all("native" in row or "product" in row for row in rows)
        assert "fused_linear_cross_entropy.weight_grad" in {row.split()[0] for row in rows}
        assert text.count("nvidia-cutedsl refused (dtype)") + text.count("fallback (dtype)") == 1
