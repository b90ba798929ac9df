"""The table's cases without a GPU: on the `torch` backend, on Triton in its interpreter, and in Hopper's
epilogue form, where the real plans are made and each kernel's reference computes."""

import math

import pytest
from oracle import expected

from cutekernels.dispatch.choice import CUTEDSL, TORCH, TRITON
from cutekernels.testing import parity
from cutekernels.testing.table import ATTENTION, CASES

OWN = [
    case for case in CASES if case.op != ATTENTION
]  # Its cells are beside the imitations of its libraries.


def cells(case):
    """The larger cases are there to fill a GPU, and would take minutes here."""
    elements = math.prod(case.shape)
    if elements < 2_000_000:
        yield pytest.param(case, TORCH, id=f"torch-{case}")
        if case.form("forward", "sm_90") == "epilogue":
            yield pytest.param(case, CUTEDSL, id=f"epilogue-{case}", marks=pytest.mark.compiler)
    if elements < 70_000:
        yield pytest.param(case, TRITON, id=f"interpreter-{case}", marks=pytest.mark.interpreter)


@pytest.mark.parametrize(("case", "backend"), [cell for case in OWN for cell in cells(case)])
def test_a_case_takes_its_path_and_agrees_with_float64(case, backend, request):
    if backend == CUTEDSL:
        request.getfixturevalue("memory_of_nans")
        request.getfixturevalue("pretend_gpu")("sm_90")
    parity.compare(backend, parity.run(case, backend, "cpu"), expected(case))
