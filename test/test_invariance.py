"""A row's results are the same bits whatever batch it is in, wherever it lies and whatever surrounds it."""

import pytest
import torch

import cutekernels as ck
from cutekernels.testing.accuracy import assert_same_bits
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.parity import differentiate, named_outputs
from cutekernels.testing.table import OPS
from cutekernels.testing.views import laid_out

WIDTHS = [3, 128, 1000, 4099, 20000]
# fp32 results show a change in the order of a sum, which rounding to bf16 mostly hides.
DTYPES = [torch.bfloat16, torch.float32]


def batch_size(target, width):
    return min(3000, 2**23 // width) if target.device == "cuda" else max(3, min(20, 2**14 // width))


def results_for(case, device, rows, view="contiguous"):
    """The row-wise results of running only `rows` of the case's batch."""
    arguments = case.arguments(device)
    with torch.no_grad():
        upstream = case.upstream(named_outputs(case, case.op.function(**arguments)), device)
    shared = set(case.op.parameters)
    for name in arguments.keys() - shared:
        arguments[name] = laid_out(arguments[name].detach()[rows], view).requires_grad_()
    outputs = named_outputs(case, case.op.function(**arguments))
    gradients = differentiate(
        outputs, arguments, {name: laid_out(g[rows], view) for name, g in upstream.items()}
    )
    return outputs | {name: gradient for name, gradient in gradients.items() if name[1:] not in shared}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_batch_position_and_alignment(op, width, dtype, kernel_target):
    count, device = batch_size(kernel_target, width), kernel_target.device
    case = Case(op, (count, width), NATIVE, dtype)
    whole = results_for(case, device, slice(None))
    shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()
    for rows, view in [
        ([count - 1], "contiguous"),
        (shuffled, "one-in"),
        (shuffled[: count // 2], "odd-stride"),
    ]:
        for name, result in results_for(case, device, rows, view).items():
            assert_same_bits(f"{name}, {view}", result, whole[name][rows])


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
