"""`rms_norm`: CuTe DSL against Triton, and both against float64."""

import pytest

from cutekernels.testing.cases import NATIVE
from cutekernels.testing.parity import check_parity
from cutekernels.testing.table import RMS_NORM, cases_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", [case for case in cases_of(RMS_NORM) if case.path == NATIVE], ids=str)
def test_native(case):
    check_parity(case)
