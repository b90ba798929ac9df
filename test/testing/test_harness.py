"""The harness must fail when it should. Each fault is planted on a pretend GPU and on a real one."""

import ast
import inspect
from pathlib import Path

import pytest
import torch

import cutekernels as ck
from cutekernels.ops.norm import rms
from cutekernels.testing import (
    oracles,
)
from cutekernels.testing.accuracy import tolerance
from cutekernels.testing.cases import NATIVE, TOO_WIDE, Case
from cutekernels.testing.parity import check_parity
from cutekernels.testing.table import FUSED_ADD_RMS_NORM, OPS

CASE = Case(FUSED_ADD_RMS_NORM, (33, 1024), NATIVE)


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.compiler), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request, pretend_gpu):
    if request.param == "cpu":
        pretend_gpu("sm_100")
    return request.param


def test_passes_with_nothing_planted(device):
    with ck.trace() as calls:
        check_parity(CASE, device)
    assert [call.backend for call in calls] == ["nvidia-cutedsl"] * 2 + ["nvidia-triton"] * 2


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_forced_fallback_fails(device, plant, phase):
    plant("nvidia-cutedsl", phase, refuse=True)
    with pytest.raises(AssertionError, match=f"(?s)every {phase} call to be native.*planted"):
        check_parity(CASE, device)


def test_a_declared_fallback_that_does_not_happen_fails(device):
    with pytest.raises(AssertionError, match="to be a fallback to nvidia-triton"):
        check_parity(Case(CASE.op, CASE.shape, TOO_WIDE), device)


@pytest.mark.parametrize("backend", ["nvidia-cutedsl", "nvidia-triton"])
@pytest.mark.parametrize(
    ("phase", "tamper", "message"),
    [
        ("forward", lambda t: t.y.mul_(1.03), "y on {} against float64"),
        ("forward", lambda t: t.y[-1, -1:].fill_(torch.nan), "y on {} against float64: 1 of"),
        ("forward", lambda t: t.s.view(torch.int16)[0, :1].add_(1), "s on {} against float64: 1 of"),
        ("forward", lambda t: t.residual.data.neg_(), "residual after the call on {}"),
        ("backward", lambda t: t.dx.sub_(t.ds), "dx on {} against float64"),
        ("backward", lambda t: t.dweight.zero_(), "dweight on {} is all zeros"),
        ("backward", lambda t: t.dy.data.neg_(), "dy after the call on {}"),
    ],
)
def test_a_wrong_kernel_fails(device, plant, backend, phase, tamper, message):
    plant(backend, phase, tamper=tamper)
    with pytest.raises(AssertionError, match=message.format(backend)):
        check_parity(CASE, device)


def test_a_dropped_gradient_fails(device, monkeypatch):
    monkeypatch.setattr(rms._RmsNorm, "differentiate", rms.Op.differentiate)
    with pytest.raises(AssertionError, match="dresidual on nvidia-cutedsl is missing"):
        check_parity(CASE, device)


def test_tolerance_is_twice_the_formulas_error_plus_an_ulp_of_the_row():
    truth = torch.tensor([[1.0, 5.0], [0.25, 0.0]], dtype=torch.float64)
    formula = truth.float() + torch.tensor([[2.0**-6, 0], [0, 0]])
    assert tolerance(truth, formula, torch.bfloat16).flatten().tolist() == [2**-5 + 2**-5, 2**-5 + 2**-9]


@pytest.mark.parametrize(
    "path", sorted(Path(oracles.__file__).parent.glob("*oracles.py")), ids=lambda p: p.stem
)
def test_the_oracles_import_nothing_of_ours(path):
    imports = [
        node
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert imports
    assert not any(
        "cutekernels" in ast.unparse(node).replace(oracles.__name__, "") or getattr(node, "level", 0)
        for node in imports
    )


def test_every_public_op_is_in_the_table():
    public = {
        name
        for name in ck.__all__
        if inspect.isfunction(op := getattr(ck, name)) and op.__module__.startswith("cutekernels.ops")
    }
    assert public == {op.name for op in OPS}


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("'-q'", 5, "1 cases that need a GPU were left out"),
        ("'--require-gpu'", 1, "--require-gpu forbids a skip"),
    ],
)
def test_a_missing_gpu_is_counted_or_under_require_gpu_fails(python, flags, status, message):
    cell = "test/cutedsl/test_shape_fallbacks.py::test_float64_goes_to_torch"
    script = f"import pytest; raise SystemExit(pytest.main(['{cell}', {flags}]))"
    output = python(script, CUDA_VISIBLE_DEVICES="")(status)
    assert message in output
    assert "cases passed: 0 native, 0 fallback, 0 other GPU, 0 CPU" in output
