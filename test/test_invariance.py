"""A row's results are the same bits whatever batch it is in, wherever it lies and whatever surrounds it."""

import pytest
import torch

import cutekernels as ck
from cutekernels.testing.accuracy import assert_same_bits
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.parity import differentiate, named_outputs
from cutekernels.testing.table import CAUSAL_CONV1D, GROUP_NORM, OPS
from cutekernels.testing.views import laid_out

# `jsd` is a mean; `jsd_loss_and_grad` gives its rows. Ops with products depend on a library.
# The delta rule has this test among its own.
ROW_WISE = [op for op in OPS if op.unreduced is not None and not (op.has_matmuls or op.mixes_tokens)]
WIDTHS = [3, 128, 1000, 4099, 20000]
# fp32 results show a change in the order of a sum, which rounding to bf16 mostly hides.
SAMPLES = [*((width, torch.float32) for width in WIDTHS), (128, torch.bfloat16), (4099, torch.bfloat16)]


def batch_size(target, width):
    return min(3000, 2**23 // width) if target.device == "cuda" else max(2, min(6, 2**12 // width))


def results_for(case, device, rows, view="contiguous"):
    """The row-wise results of running only `rows` of the case's batch."""
    arguments = case.arguments(device)
    with torch.no_grad():
        upstream = case.upstream(named_outputs(case, case.op.function(**arguments)), device)
    shared = set(case.op.parameters)
    for name in (*case.rows, *case.op.tables):
        arguments[name] = laid_out(arguments[name].detach()[rows], view).requires_grad_(
            arguments[name].requires_grad
        )
    outputs = named_outputs(case, case.op.function(**arguments))
    gradients = differentiate(
        outputs, arguments, {name: laid_out(g[rows], view) for name, g in upstream.items()}
    )
    return outputs | {name: gradient for name, gradient in gradients.items() if name[1:] not in shared}


@pytest.mark.parametrize(("width", "dtype"), SAMPLES, ids=str)
@pytest.mark.parametrize("op", ROW_WISE, ids=lambda op: op.name)
def test_batch_position_and_alignment(op, width, dtype, kernel_target):
    if op == CAUSAL_CONV1D:  # Its channels are independent, so wider rows would only take longer.
        width = min(width, 1000)
    count, device = batch_size(kernel_target, width), kernel_target.device
    case = op.case(count, width, dtype=dtype, options=op.unreduced)
    whole = results_for(case, device, slice(None))
    shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()
    for rows, view in [
        ([count - 1], "contiguous"),
        (shuffled, "one-in"),
        (shuffled[: count // 2], "odd-stride"),
    ]:
        for name, result in results_for(case, device, rows, view).items():
            assert_same_bits(f"{name}, {view}", result, whole[name][rows])


def test_channels_last_samples(kernel_target):
    case = Case(GROUP_NORM, (5, 16, 24, 24), NATIVE, torch.float32)
    whole = results_for(case, kernel_target.device, slice(None), "channels-last")
    for name, result in results_for(case, kernel_target.device, [3], "channels-last").items():
        assert_same_bits(name, result, whole[name][[3]])


@pytest.mark.parametrize("shape", [(7, 80, 3), (2, 4200, 3)], ids=str)
def test_group_norm_samples_with_many_channels(shape, kernel_target):
    case = Case(GROUP_NORM, shape, NATIVE, torch.float32)
    whole = results_for(case, kernel_target.device, slice(None))
    for name, result in results_for(case, kernel_target.device, [-1]).items():
        assert_same_bits(name, result, whole[name][[-1]])


@pytest.mark.parametrize("width", WIDTHS)
def test_padding_changes_no_valid_row_and_not_the_weight_gradient(width, kernel_target):
    count, device = batch_size(kernel_target, width), kernel_target.device
    generator = torch.Generator(device).manual_seed(0)
    x, dy = torch.randn(2, count, width, device=device, generator=generator).bfloat16()
    weight = torch.randn(width, device=device, generator=generator).requires_grad_()

    def padded(mask):
        rows, upstream = torch.full((2, len(mask), width), torch.nan, dtype=x.dtype, device=device)
        rows[mask], upstream[mask] = x, dy
        rows = rows.detach().requires_grad_()
        y = ck.rms_norm(rows, weight, row_mask=mask)
        dx, dweight = torch.autograd.grad(y, (rows, weight), upstream)
        assert not y[~mask].any()
        assert not dx[~mask].any()
        return y[mask], dx[mask], dweight

    expected = padded(torch.ones(count, dtype=torch.bool, device=device))
    scattered = torch.randperm(2 * count, device=device, generator=generator)
    for mask in (torch.arange(count + 2, device=device) >= 2, scattered < count, scattered.sort()[0] < count):
        for name, result, wanted in zip(("y", "dx", "dweight"), padded(mask), expected, strict=True):
            assert_same_bits(name, result, wanted)
