"""What the causal convolution promises at the boundaries of samples, and beside PyTorch's."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import cutekernels as ck
from cutekernels.testing.accuracy import assert_same_bits
from cutekernels.testing.views import laid_out

CHANNELS = 32  # Whole steps of AVX-512. PyTorch's sigmoid on a CPU rounds what is left over differently.


def draw(tokens, device, seed=0, width=4):
    """An input, a weight and an upstream gradient."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (1, tokens, CHANNELS), (CHANNELS, width), (1, tokens, CHANNELS)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def draw_samples(seed):
    """Slices, most of them about as short as the width."""
    lengths = random.Random(seed).choices((0, 1, 2, 3, 4, 5, 13, 29, 32, 70), k=9)
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(lengths, initial=0))))


def both_passes(x, weight, dy, boundaries=None):
    x = x.detach().requires_grad_()
    cu_seqlens = None if boundaries is None else torch.tensor(boundaries, device=x.device)
    y = ck.causal_conv1d(x, weight, activation="silu", cu_seqlens=cu_seqlens)
    return y.detach(), *torch.autograd.grad(y, x, dy)


@pytest.mark.parametrize("seed", range(4))
def test_a_sample_between_nans_has_the_bits_that_it_has_alone(target, seed):
    samples = draw_samples(seed)
    x, weight, dy = draw(samples[-1].stop, target.device, seed, width=(4, 4, 3, 2)[seed])
    for sample in samples[seed % 2 :: 2]:
        x[:, sample] = dy[:, sample] = torch.nan
    together = both_passes(x, weight, dy, [0, *(sample.stop for sample in samples)])
    for sample in samples[1 - seed % 2 :: 2]:
        alone = both_passes(x[:, sample], weight, dy[:, sample])
        for name, found, expected in zip(("y", "dinput"), together, alone, strict=True):
            assert expected.isfinite().all()
            torch.testing.assert_close(found[:, sample], expected, rtol=0, atol=0, msg=f"{name} at {sample}")


def test_the_rows_of_a_batch_are_samples(target):
    x, weight, dy = draw(35, target.device)
    rows = both_passes(x.view(5, 7, -1), weight, dy.view(5, 7, -1))
    for found, expected in zip(rows, both_passes(x, weight, dy, range(0, 36, 7)), strict=True):
        assert_same_bits("a batch", found.view_as(expected), expected)


def test_a_nan_reaches_only_the_windows_that_hold_it(target):
    x, weight, dy = draw(40, target.device)
    x[0, 14, 3] = torch.nan
    y, _ = both_passes(x, weight, dy)
    assert y.isnan().nonzero().tolist() == [[0, token, 3] for token in range(14, 18)]


@pytest.mark.parametrize(
    "boundaries", [[0], [5, 9], [0, 1000], [-7, 20, 40], [40, 20, 0], [2**31 - 1, -(2**31), 2**40, 3]]
)
def test_wrong_boundaries_read_nothing_outside_the_tensors(target, boundaries):
    x, weight, dy = draw(40, target.device)
    x, dy = (F.pad(each, (0, 0, 8, 8), value=torch.nan)[:, 8:-8] for each in (x, dy))
    assert all(each.isfinite().all() for each in both_passes(x, weight, dy, boundaries))


def test_it_equals_pytorchs_convolution():
    x, weight, _ = draw(9, "cpu")
    x, bias = laid_out(x, "columns-first"), weight[:, 0]
    expected = F.conv1d(x.mT, weight[:, None], bias, padding=3, groups=CHANNELS)[..., :9].mT
    torch.testing.assert_close(ck.causal_conv1d(x, weight, bias), expected)


def test_autocast_rounds_the_input_and_keeps_the_gradients_dtypes(target):
    x, weight, dy = (each.requires_grad_() for each in draw(9, target.device))
    with torch.autocast(target.device, torch.bfloat16):
        y = ck.causal_conv1d(x, weight)
    assert_same_bits("y", y, ck.causal_conv1d(x.bfloat16(), weight))
    assert {each.dtype for each in torch.autograd.grad(y, (x, weight), dy.bfloat16())} == {torch.float32}


def test_a_frozen_weight_leaves_the_backward_pass_no_sums_and_no_input_to_read():
    x = torch.empty(1, 40, CHANNELS, device="meta", requires_grad=True)
    _, backward = ck.explain(ck.causal_conv1d, x, torch.empty(CHANNELS, 4, device="meta"), arch="sm_90")
    assert [operand.name for operand in backward.plan.operands] == ["dy", "weight", "dx"]
