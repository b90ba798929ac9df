"""Plans made for Blackwell, run on whichever GPU is here. On Hopper these are the portable twins."""

import pytest
import torch

import cutekernels as ck
from cutekernels.dispatch import stage
from cutekernels.dispatch.arch import Arch
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.parity import check_accuracy
from cutekernels.testing.table import OPS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("view", ["contiguous", "one-in"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(700, 48), (700, 1040), (300, 5120), (40, 65536)], ids=str)
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_256_bit_plan(op, shape, dtype, view, monkeypatch, fresh_routes):
    monkeypatch.setattr(stage, "arch_of", lambda device: Arch(12, 0))  # Its limits fit every chip.
    case = Case(op, shape, NATIVE, dtype, views={"x": view, f"d{op.outputs[0]}": view})
    with ck.trace() as calls:
        check_accuracy(case, "nvidia-cutedsl", "cuda")
    assert {call.plan.tile.vector * dtype.itemsize for call in calls} == {32}
