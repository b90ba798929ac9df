"""The table's cases without a GPU: on the `torch` backend, and on Triton in its interpreter."""

import math

import pytest

from cutekernels.testing.parity import check_accuracy
from cutekernels.testing.table import CASES


def smaller_than(elements):
    """The larger cases are there to fill a GPU, and would take minutes here."""
    return [case for case in CASES if math.prod(case.shape) < elements]


@pytest.mark.parametrize("case", smaller_than(2_000_000), ids=str)
def test_torch_backend(case):
    check_accuracy(case, "torch", "cpu")


@pytest.mark.interpreter
@pytest.mark.parametrize("case", smaller_than(70_000), ids=str)
def test_interpreted_triton(case):
    check_accuracy(case, "nvidia-triton", "cpu")
