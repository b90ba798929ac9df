"""A new token count is planned by no one, and is launched as if it had been."""

import dataclasses
import gc
import weakref

import pytest
import torch

import cutekernels as ck
from cutekernels.dispatch import task
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import launching
from cutekernels.engines.cute.gemm import launch as gemm_launch
from cutekernels.engines.cute.row import launch as row_launch
from cutekernels.engines.cute.thin import kernel as thin_kernel
from cutekernels.engines.cute.window import kernel as window_kernel
from cutekernels.replay import programs
from cutekernels.replay.programs import forget_programs
from cutekernels.replay.symbols import Size
from cutekernels.testing.accuracy import assert_same_bits
from cutekernels.testing.parity import both_passes
from cutekernels.testing.table import GATED_DELTA_RULE, KERNEL_OPS, MOE_MLP, OPS, PROJECTIONS

each_case = pytest.mark.parametrize(
    "case",
    [
        *(op.case(1, 64) for op in OPS),
        *(op.case(1, 64, options={"precision": each}) for op in PROJECTIONS for each in ("fp8", "mxfp8")),
    ],
    ids=str,
)


@pytest.fixture
def recordings(monkeypatch, fresh_routes):
    made, real = [], programs.Recording
    monkeypatch.setattr(programs, "Recording", lambda tensors: made.append(None) or real(tensors))
    return made


def results(case, batch, device="cpu"):
    case = dataclasses.replace(case, shape=case.op.shape(batch, 64))
    return both_passes(case, case.arguments(device))


@pytest.mark.native_speed
@each_case
def test_new_lengths_replay_and_give_the_bits_of_a_first_call(case, target, recordings):
    if target.device == "cuda" and case.options.get("precision") == "mxfp8":
        case = dataclasses.replace(case, options={"precision": "fp8"})  # Only Blackwell has the other.
    for batch in range(100, 116):  # Parts of a tensor may lie at any of a few alignments.
        results(case, batch, target.device)
    recordings.clear()
    replayed = [results(case, batch, target.device) for batch in range(116, 122)]
    assert not recordings
    forget_programs()
    for name, first in results(case, 121, target.device).items():
        assert_same_bits(name, replayed[-1][name], first)


@pytest.fixture
def launches(monkeypatch, fresh_routes):
    """CPU tensors get an H100's CuTe plans. Each launch is noted, and not run."""
    noted = []

    def launcher(plans, device):
        assert not any(isinstance(leaf, Size) for plan in plans for leaf in leaves(plan))
        return lambda values, *addresses: noted.append((plans, values, len(addresses)))

    monkeypatch.setattr(launching, "launcher", launcher)
    for module in (task, row_launch):
        monkeypatch.setattr(module, "arch_of", lambda device: Arch(9, 0))
    for module in (row_launch, gemm_launch, thin_kernel, window_kernel):
        monkeypatch.setattr(
            module, "resident_clusters", lambda device, cluster, blocks, room: 132 * blocks // cluster
        )
    return noted


def leaves(value):
    parts = vars(value) if dataclasses.is_dataclass(value) else value
    parts = parts.values() if isinstance(parts, dict) else parts
    return (
        [leaf for part in parts for leaf in leaves(part)]
        if parts is not value or isinstance(value, tuple)
        else [value]
    )


@pytest.mark.compiler
@pytest.mark.parametrize("op", [op for op in (*KERNEL_OPS, GATED_DELTA_RULE) if op is not MOE_MLP], ids=str)
def test_cute_kernels_get_the_arguments_of_a_first_call(op, launches, recordings):
    batches, case = [5, 7, 1, 2, 64, 65, 300, 32, 1531, 1533], op.case(1, 64)

    def launched(batch):
        launches.clear()
        results(case, batch)
        return list(launches)

    replayed = list(map(launched, batches))
    recordings.clear()
    assert launched(1529)
    assert not recordings
    for batch, found in zip(batches, replayed, strict=True):
        forget_programs()
        assert found == launched(batch)


def test_records_have_each_calls_own_shapes(recordings):
    with ck.trace() as calls:
        for rows in (5, 6, 7):
            ck.rms_norm(torch.ones(rows, 8))
    assert ([call.shapes for call in calls], len(recordings)) == ([((5, 8),), ((6, 8),), ((7, 8),)], 1)


def test_a_new_count_of_rows_to_divide_by_replays(recordings):
    student, teacher = torch.randn(2, 5, 8).log_softmax(-1)
    losses = [ck.jsd_loss_and_grad(student, teacher, n_non_ignore=count)[0] * count for count in (3, 4, 5)]
    assert len(recordings) == 1
    torch.testing.assert_close(losses[0], losses[2])


def test_a_subclass_of_tensor_replays(recordings):
    x = torch.ones(5, 8).as_subclass(type("Tagged", (torch.Tensor,), {}))
    for _ in range(3):
        ck.rms_norm(x)
    assert len(recordings) == 1


def test_a_refused_argument_is_not_kept():
    kept = weakref.ref(eps := torch.ones(()))
    with pytest.raises(TypeError, match=r"^eps"):
        ck.rms_norm(torch.ones(5, 8), None, eps)
    del eps
    gc.collect()
    assert kept() is None


def test_checks_hold_for_every_length(fresh_routes):
    for rows in (5, 6):
        ck.swiglu(torch.ones(rows, 8), torch.ones(rows, 8))
    with pytest.raises(ValueError, match=r"^b must have shape \(7, 8\) .* got \(6, 8\)"):
        ck.swiglu(torch.ones(7, 8), torch.ones(6, 8))


def test_memory_stays_bounded_over_100_000_lengths(python):
    script = """
        import gc, sys, torch, cutekernels as ck
        from cutekernels.ops.norm import reference

        object.__setattr__(reference.rms_forward, "function", lambda options, operands: None)
        x = torch.empty(100_100, 2)
        for rows in range(100_100):
            ck.rms_norm(x[:rows])
            if rows in (99, 100_099):
                gc.collect()
                print(sys.getallocatedblocks())
    """
    before, after = map(int, python(script)().split())
    assert after - before < 1000
