"""Seeded random shapes, strides and dtypes for every op. Those that mix tokens have theirs in ops/."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cutekernels.testing.parity import check_accuracy
from cutekernels.testing.table import OPS
from cutekernels.testing.table.common import DTYPES
from cutekernels.testing.views import VIEWS


@st.composite
def cases(draw, op, widest):
    near_powers = st.builds(
        lambda power, step: 2**power + step, st.integers(3, widest.bit_length() - 1), st.integers(-2, 2)
    )
    width = draw(
        st.integers(1, 40)
        | near_powers
        | st.integers(1, widest)
        | st.integers(1, widest // 8).map((8).__mul__)
    )
    batch = draw(st.integers(2, 9 if widest > 600 else 3))
    # A projection rounds at other points than its formula, so their largest errors compare only over many
    # values. An fp32 result has no last place to cover the rest, and is left to the table's cells.
    case = op.case(batch + 16, width + 256) if op.is_projection else op.case(batch, width)
    dtypes = {name: draw(st.sampled_from(DTYPES)) for name in op.parameters}
    # These arguments must share a dtype, but for the residual.
    tables = [name for name in op.tables if name != op.indices]
    for names in (case.rows, tables, ["residual"] if "residual" in case.rows else []):
        dtypes |= dict.fromkeys(names, draw(st.sampled_from(DTYPES)))
    if op.is_projection:
        dtypes = dict.fromkeys(dtypes, draw(st.sampled_from([torch.bfloat16, torch.float16])))
    if op.is_fused_linear:
        case = dataclasses.replace(case, options={"chunk_size": draw(st.sampled_from([None, 3, 8]))})
    viewed = [*case.rows, *op.tables, *(f"d{name}" for name in op.outputs)]
    views = {name: draw(st.sampled_from(list(VIEWS))) for name in viewed}
    return dataclasses.replace(case, dtypes=dtypes, views=views)


@pytest.mark.parametrize("op", [op for op in OPS if not op.mixes_tokens], ids=lambda op: op.name)
@settings(max_examples=12)
@given(data=st.data())
def test_random_case(op, target, data):
    check_accuracy(data.draw(cases(op, 65534 if target.device == "cuda" else 600)), *target)
