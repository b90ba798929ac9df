"""Plans made for Blackwell, run on whichever GPU is here. On Hopper these are the portable twins."""

import pytest
import torch

import cutekernels as ck
from cutekernels.dispatch.arch import Arch
from cutekernels.testing.borrowed_plans import plans_for
from cutekernels.testing.parity import check_accuracy
from cutekernels.testing.table import CAUSAL_CONV1D, KERNEL_OPS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("batch", "width", "dtype", "view"),
    [
        (350, 48, torch.bfloat16, "contiguous"),
        (350, 1120, torch.float32, "one-in"),
        (150, 5248, torch.bfloat16, "one-in"),
        (20, 65520, torch.bfloat16, "contiguous"),
    ],
    ids=str,
)
@pytest.mark.parametrize("op", [op for op in KERNEL_OPS if op != CAUSAL_CONV1D], ids=lambda op: op.name)
def test_256_bit_plan(op, batch, width, dtype, view):
    views = dict.fromkeys([op.case(batch, width).rows[0], f"d{op.outputs[0]}"], view)
    with plans_for(Arch(12, 0)), ck.trace() as calls:  # Its limits fit every chip.
        check_accuracy(op.case(batch, width, dtype=dtype, views=views), "nvidia-cutedsl", "cuda")
    first = next(call for call in calls if not (call.is_product or call.op.endswith((".order", ".adapter"))))
    for call in [first] if op.has_matmuls else calls:
        assert str(call.plan).startswith(f"vector={32 // call.dtypes[0].itemsize} ")
