"""The other ops inside a layer: CuTe DSL against Triton, and both against float64."""

import pytest

from cutekernels.testing.cases import NATIVE
from cutekernels.testing.parity import check_parity
from cutekernels.testing.table import FUSED_ADD_RMS_NORM, LAYER_OPS, MOE_MLP, PROJECTIONS, RMS_NORM, cases_of

pytestmark = pytest.mark.gpu

GAP_OPS = [op for op in (*LAYER_OPS, *PROJECTIONS, MOE_MLP) if op not in (RMS_NORM, FUSED_ADD_RMS_NORM)]


@pytest.mark.parametrize("case", [case for case in cases_of(*GAP_OPS) if case.path == NATIVE], ids=str)
def test_native(case):
    check_parity(case)
