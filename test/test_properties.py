"""Seeded random shapes, strides and dtypes for every op."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.parity import check_accuracy
from cutekernels.testing.table import DTYPES, OPS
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
    shape = (*draw(st.lists(st.integers(2, 4), min_size=2, max_size=3)), width)
    inputs = list(op.inputs(shape))
    rows = [name for name in inputs if name not in op.parameters] + [f"d{name}" for name in op.outputs]
    return Case(
        op,
        shape,
        NATIVE,
        dtypes={name: draw(st.sampled_from(DTYPES)) for name in inputs},
        views={name: draw(st.sampled_from(list(VIEWS))) for name in rows},
    )


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
@settings(max_examples=25)
@given(data=st.data())
def test_random_case(op, target, data):
    check_accuracy(data.draw(cases(op, 65534 if target.device == "cuda" else 600)), *target)
