"""Streams, CUDA graphs, other devices, repeated calls and very large tensors."""

import gc
import itertools
import math

import pytest
import torch

import cutekernels as ck
from cutekernels.testing.accuracy import assert_same_bits, assert_same_results
from cutekernels.testing.parity import (
    check_accuracy,
    declared_path,
    differentiate,
    named_outputs,
    run,
    tensors_in,
)
from cutekernels.testing.table import GROUP_NORM, OPS, RMS_NORM, SOFTMAX
from cutekernels.testing.table.loss_ops import CROSS_ENTROPY, FUSED_LINEAR_CROSS_ENTROPY

CASES = [
    *(op.case(350, 4099 + 128) for op in OPS),
    # Rows within a warp, across a cluster, masked, and read twice.
    RMS_NORM.case(1500, 128),
    RMS_NORM.case(50, 32768),
    RMS_NORM.case(350, 4096, masked=True),
    SOFTMAX.case(5, 200_001),
    GROUP_NORM.case(8, 4096, views={"x": "channels-last"}),
    CROSS_ENTROPY.case(
        20, 131072, ignored=0.3, shapes={"weight": (131072,)}, options={"return_metrics": True}
    ),
    FUSED_LINEAR_CROSS_ENTROPY.case(550, 50257, dtype=torch.float16, options={"chunk_size": 1024}),
]


def stepper(case, arguments):
    upstream = case.upstream(named_outputs(case, case.op.function(**arguments)), "cuda")

    def step():
        outputs = named_outputs(case, case.op.function(**arguments))
        return {
            name: t.detach() for name, t in (outputs | differentiate(outputs, arguments, upstream)).items()
        }

    return step


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_thousand_calls_on_two_streams_repeat_bitwise(case, gpu_target):
    expected = run(case, *gpu_target)
    streams, steps, differences = [torch.cuda.Stream(), torch.cuda.Stream()], [], []
    for stream in streams:
        with torch.cuda.stream(stream):
            steps.append(stepper(case, case.arguments("cuda")))
    for _ in range(500):
        for stream, step in zip(streams, steps, strict=True):
            with torch.cuda.stream(stream):
                differences += [(result != expected[name]).any() for name, result in step().items()]
    torch.cuda.synchronize()
    assert not torch.stack(differences).any()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_launches_follow_the_current_stream(case, gpu_target):
    expected = run(case, *gpu_target)
    with torch.cuda.stream(torch.cuda.Stream()):
        arguments, values = case.arguments("cuda", seed=1), case.arguments("cuda")
        step = stepper(case, arguments)
        torch.cuda._sleep(50_000_000)  # A launch on any other stream would overtake the copies.
        for name, tensor in tensors_in(arguments).items():
            tensor.detach().copy_(values[name].detach())
        assert_same_results(step(), expected)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_cuda_graph_replays_on_new_data_and_records_nothing(case, gpu_target):
    expected, values = run(case, *gpu_target), case.arguments("cuda")
    arguments, graph = case.arguments("cuda", seed=1), torch.cuda.CUDAGraph()
    step = stepper(case, arguments)
    gc.collect()  # Destroying an earlier graph during the capture would spoil it.
    with declared_path(case, gpu_target.backend), torch.cuda.graph(graph):
        results = step()
    for name, tensor in tensors_in(arguments).items():
        tensor.detach().copy_(values[name].detach())
    with ck.trace() as calls:
        graph.replay()
    assert not calls
    assert_same_results(results, expected)


@pytest.mark.gpu
def test_first_calls_on_autograds_thread_and_during_capture(python):
    script = """
        import torch, cutekernels as ck

        class Late(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, dy: ck.rms_norm(dy, eps=0.0))

        ck.set_backend("nvidia-cutedsl", strict=True)
        x = torch.ones(4, 32768, device="cuda", requires_grad=True)
        dy = torch.full_like(x, 3.0)
        torch.testing.assert_close(torch.autograd.grad(Late.apply(x), x, dy)[0], x)

        weight, graph = torch.ones(32768, device="cuda", requires_grad=True), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            [dweight] = torch.autograd.grad(ck.rms_norm(x.detach(), weight, eps=0.0), weight, dy)
        graph.replay()
        torch.testing.assert_close(dweight, 12 * weight)
    """
    python(script)()


@pytest.mark.gpu
def test_threads_that_make_a_first_call_together(python):
    script = """
        import faulthandler, threading, torch, cutekernels as ck
        from concurrent.futures import ThreadPoolExecutor

        def normalise(x):
            together.wait()
            return ck.rms_norm(x, eps=0.0)

        faulthandler.dump_traceback_later(120, exit=True)
        ck.set_backend("nvidia-cutedsl", strict=True)
        together = threading.Barrier(4)
        with ThreadPoolExecutor(4) as threads:
            for width in range(64, 128, 8):
                x = torch.ones(4, width, device="cuda")
                for y in threads.map(normalise, [x] * 4):
                    torch.testing.assert_close(y, x)
    """
    python(script)()


@pytest.mark.gpu
def test_the_cards_limits_are_asked_for():
    from cutekernels.engines.cute.occupancy import limits_of, resident_clusters

    limits, card = limits_of(0), torch.cuda.get_device_properties(0)
    assert limits.threads == card.max_threads_per_multi_processor
    assert limits.shared_kib * 1024 == card.shared_memory_per_multiprocessor
    assert resident_clusters(0, limits.cluster, 1, card.shared_memory_per_block_optin) >= 1
    if card.multi_processor_count >= 128 and card.major in (9, 10):
        assert limits.cluster == 16


@pytest.mark.two_gpus
@pytest.mark.parametrize("case", CASES, ids=str)
def test_tensors_on_a_device_that_is_not_current(case, gpu_target):
    check_accuracy(case, gpu_target.backend, "cuda:1")
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    "op", [op for op in OPS if not (op.labels or op.is_projection or op.mixes_tokens)], ids=lambda op: op.name
)
def test_more_than_2_to_the_31_elements(op, gpu_target, request):
    """A small batch, repeated: the first, middle and last repeats get a gradient, and must match it."""
    case = op.case(3, 4099 + 128, dtypes=dict.fromkeys(op.parameters, torch.float32), options=op.unreduced)
    repeats = 2**31 // math.prod(case.shape) + 2

    def results(count):
        arguments = case.arguments("cuda")
        for name in (*case.rows, *op.tables):
            batch = arguments[name].detach()
            arguments[name] = batch.repeat(count, *[1] * (batch.ndim - 1)).requires_grad_(
                name == case.rows[0]
            )
        outputs = named_outputs(case, op.function(**arguments))
        upstream = {name: torch.zeros_like(output) for name, output in outputs.items()}
        for name, repeat in itertools.product(outputs, {0, count // 2, count - 1}):
            upstream[name].unflatten(0, (count, -1))[repeat] = outputs[name].detach()[:3]
        return outputs | differentiate(outputs, arguments, upstream)

    def compare(small, large):
        assert large[op.outputs[0]].numel() > 2**31
        for name, result in large.items():
            if name[1:] in op.parameters:
                torch.testing.assert_close(result / 3, small[name], rtol=1e-3, atol=1e-4)
            else:
                for repeat in (0, repeats // 2, repeats - 1):
                    assert_same_bits(name, result.unflatten(0, (repeats, -1))[repeat], small[name])

    small = results(1)
    request.getfixturevalue("most_of_the_gpu")
    compare(small, results(repeats))


@pytest.mark.parametrize("op", [op for op in OPS if op.labels], ids=lambda op: op.name)
def test_more_than_2_to_the_31_logits(op, gpu_target, request):
    """A small batch, repeated with all but three repeats ignored, must match the three alone."""
    case = op.case(3, 4099 + 125, options={"chunk_size": 2**20} if op.is_fused_linear else {})
    repeats = 2**31 // math.prod(case.shape) + 2

    def results(count):
        arguments, kept = case.arguments("cuda"), [0, count // 2, count - 1]
        for name in (*case.rows, *op.tables):
            batch = arguments[name]
            arguments[name] = (
                batch.detach().expand(count, *batch.shape).contiguous().requires_grad_(batch.requires_grad)
            )
        labels, arguments[op.labels] = arguments[op.labels], torch.full_like(arguments[op.labels], -100)
        arguments[op.labels][kept] = labels[kept]
        outputs = named_outputs(case, op.function(**arguments))
        found = outputs | differentiate(
            outputs, arguments, {name: torch.ones_like(t) for name, t in outputs.items()}
        )
        return {
            name: (t[kept] if t.ndim and name[1:] not in op.parameters else t).detach()
            for name, t in found.items()
        }

    small = results(3)
    request.getfixturevalue("most_of_the_gpu")
    for name, result in results(repeats).items():
        # cuBLAS may round a few logits the other way in a larger product.
        torch.testing.assert_close(
            result,
            small[name],
            rtol=0,
            atol=small[name].abs().max().item() * (2**-6 if op.is_fused_linear else 2**-22),
        )
