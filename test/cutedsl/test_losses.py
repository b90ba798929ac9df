"""The losses: CuTe DSL against Triton, and both against float64."""

import pytest
import torch

import cutekernels as ck
from cutekernels.testing.parity import check_parity, named_outputs, run
from cutekernels.testing.table import LOSSES, cases_of
from cutekernels.testing.table.loss_ops import FUSED_LINEAR
from cutekernels.testing.table.losses import kl_grid

pytestmark = pytest.mark.gpu

TARGETED = [op for op in LOSSES if op.labels == "target"]


@pytest.mark.parametrize("case", cases_of(*LOSSES), ids=str)
def test_native(case):
    check_parity(case)


def test_kl_div_over_the_grid_at_a_real_vocabulary(request):
    for case in kl_grid((1, 2, 32000)):  # Compiles while other tests still have the GPU.
        check_parity(case)
    request.getfixturevalue("most_of_the_gpu")
    for case in kl_grid((1, 4096, 32000)):
        check_parity(case)


@pytest.mark.parametrize("wrong", [-1, 1271, 2**31 + 5, -(2**62)])
@pytest.mark.parametrize("op", TARGETED, ids=lambda op: op.name)
def test_a_target_out_of_range_gives_nan_in_its_row_alone(op, wrong, gpu_target):
    case = op.case(3, 1271, options=op.unreduced, shapes=dict.fromkeys(op.constants, (1271,)))
    expected, arguments = run(case, *gpu_target), case.arguments("cuda")
    arguments["target"][1, 0] = wrong
    outputs = named_outputs(case, op.function(**arguments))
    torch.autograd.backward(list(outputs.values()), list(case.upstream(outputs, "cuda").values()))
    first = case.rows[0]
    for name, result in (outputs | {f"d{first}": arguments[first].grad}).items():
        assert result[1, 0].isnan().all(), name
        assert torch.equal(result[::2], expected[name][::2]), name


def test_a_row_index_out_of_range_is_left_out(gpu_target):
    logits, target = torch.randn(4, 1271, device="cuda"), torch.arange(4, device="cuda")
    result = ck.logprob(logits, target, row_indices=torch.tensor([2, 4, -1, 2**40], device="cuda"))
    assert torch.equal(result, ck.logprob(logits, target) * (target == 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op", LOSSES, ids=lambda op: op.name)
def test_nothing_waits_for_the_device(op, dtype, gpu_target):
    case = op.case(3, 1271, dtype=dtype, ignored=0.3 if op.labels else 0.0)
    arguments = case.arguments("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = named_outputs(case, op.function(**arguments))[op.outputs[0]].sum()
        if op.differentiable:
            loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("chunk_size", [1024, 128])
@pytest.mark.parametrize("op", FUSED_LINEAR, ids=lambda op: op.name)
def test_memory_does_not_grow_with_tokens_times_vocabulary(op, chunk_size):
    def extra_bytes(tokens):
        case = op.case(tokens // 2, 32000, options={"chunk_size": chunk_size}, hidden=64)
        arguments = case.arguments("cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with ck.testing.expect_native():
            named_outputs(case, op.function(**arguments))[op.outputs[0]].sum().backward()
        return torch.cuda.max_memory_allocated() - before

    extra_bytes(4096)  # cuBLAS allocates its workspaces once.
    added_logits = (16384 - 4096) * 32000 * 2
    assert extra_bytes(16384) - extra_bytes(4096) < added_logits / 50
