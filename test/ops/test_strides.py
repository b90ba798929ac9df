"""Which operands are addressed where they lie, and which are copied."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cutekernels.core.layout import lay_out, rank_rows, through_copies
from cutekernels.core.operands import Operands, Read, T, Update, Write
from cutekernels.dispatch.signature import Signature
from cutekernels.replay.programs import replay
from cutekernels.replay.recording import Recording
from cutekernels.testing.views import VIEWS, laid_out, storage_of


class Copy(Operands[T]):
    x: Read[T]
    y: Write[T]
    total: Update[T] = None


def layout_of(x, y):
    x, y = Recording((x, y)).tensors
    return lay_out(Signature(Copy(x=x, y=y), None, x.device), vector=8, levels=3, realigns=True)


@pytest.mark.parametrize(
    ("view", "sizes", "aligned", "copies"),
    [
        ("contiguous", (24,), True, ()),
        ("one-in", (24,), False, ()),
        ("padded", (24,), True, ()),
        ("odd-stride", (24,), False, ()),
        ("half", (24,), True, ()),
        ("sliced", (6, 4), True, ()),
        ("transposed", (2, 3, 4), True, ()),
        ("every-other", (24,), True, ("x",)),
        ("expanded", (24,), True, ("x",)),
    ],
)
def test_only_strided_columns_are_copied(view, sizes, aligned, copies):
    values = torch.zeros(2, 3, 4, 64, dtype=torch.bfloat16)
    layout = layout_of(laid_out(values, view), values)
    assert (layout.sizes, not layout.misaligned, tuple(layout.copies)) == (sizes, aligned, copies)


def test_the_gradient_of_a_sum_is_copied_as_one_row():
    values = torch.zeros(24, 64)
    assert layout_of(laid_out(values, "expanded"), values).strides["x"] == (0,)


@given(
    shape=st.lists(st.integers(1, 4), min_size=2, max_size=4),
    width=st.sampled_from([1, 3, 8]),
    views=st.tuples(st.sampled_from([*VIEWS, "expanded"]), st.sampled_from(list(VIEWS))),
    levels=st.integers(1, 3),
    realigns=st.booleans(),
)
def test_a_kernel_that_follows_the_layout_finds_every_row(shape, width, views, levels, realigns):
    x, y = (laid_out(torch.randn(*shape, width), view) for view in views)
    total = torch.ones(2 * width)[::2]

    def kernel(layout, tensors):
        for index in itertools.product(*map(range, layout.sizes)):
            rows = []
            for name in "xy":
                skipped = sum(i * s for i, s in zip(index, layout.strides[name], strict=True))
                start = tensors[name].storage_offset() + skipped
                rows.append(storage_of(tensors[name])[start : start + width])
                assert name in layout.misaligned or rows[-1].data_ptr() % 32 == 0
            rows[1].copy_(rows[0])
        tensors["total"].as_strided((width,), (1,)).add_(1.0)

    def record(steps):
        signature = Signature(Copy(**dict(zip(Copy.roles, steps.tensors, strict=True))), None, x.device)
        layout = lay_out(signature, vector=8, levels=levels, realigns=realigns)
        assert len(layout.sizes) <= levels
        assert not layout.misaligned or realigns or width % 8
        with through_copies(signature, layout.copies, steps) as tensors:
            steps.add(kernel, layout, tensors)

    replay(None, (x, y, total), record)
    assert torch.equal(x, y)
    assert (total == 2).all()


def test_rank_rows():
    assert rank_rows(torch.tensor([[False, True], [False, True]])).tolist() == [1, 3, ~0, ~2]
