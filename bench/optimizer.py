"""Time one step of AdamW with clipping: on a whole model's weights, and on the host for its adapters."""

import argparse
import functools
import importlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
from torch.nn import Parameter

import cutekernels as ck
from bench import report
from bench.schedule import attempt
from bench.shapes import SHAPES, build

Step = Callable[[], object]
_PEERS = {"optimi": "AdamW", "flashoptim": "FlashAdamW"}
_REPEATS = 9


def contenders(dtype: torch.dtype) -> Iterator[tuple[str, Callable[[list[Parameter]], Step]]]:
    def ours(backend: str, compensated: bool, weights: list[Parameter]) -> Step:
        return ck.use_backend(backend, strict=True)(
            ck.optim.AdamW(weights, max_grad_norm=1.0, compensated=compensated).step
        )

    def clipped(kind: Callable[..., torch.optim.Optimizer], weights: list[Parameter]) -> Step:
        optimizer = kind(weights, lr=1e-3)
        return lambda: (torch.nn.utils.clip_grad_norm_(weights, 1.0), optimizer.step())

    for backend in ("nvidia-cutedsl", "nvidia-triton"):
        yield backend, functools.partial(ours, backend, False)
        if dtype.itemsize == 2:
            yield f"{backend}, compensated", functools.partial(ours, backend, True)
    yield "PyTorch, fused", functools.partial(clipped, functools.partial(torch.optim.AdamW, fused=True))
    for module in filter(importlib.util.find_spec, _PEERS if dtype.itemsize == 2 else ()):
        yield module, functools.partial(clipped, getattr(importlib.import_module(module), _PEERS[module]))


def milliseconds(
    make: Callable[[list[Parameter]], Step], shapes: list[torch.Size], dtype: torch.dtype
) -> tuple[float, float]:
    """The medians until the GPU ends a step, and until the host returns from it."""
    weights = [Parameter(torch.randn(each, dtype=dtype, device="cuda")) for each in shapes]
    gradients = [[torch.randn_like(each) for each in weights] for _ in range(2)]
    step, times = make(weights), []
    for repeat in range(2 + _REPEATS):
        for each, gradient in zip(weights, gradients[repeat % 2], strict=True):
            each.grad = gradient
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        returned = time.perf_counter()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start, returned - start))
    whole, host = (1000 * statistics.median(each) for each in zip(*times[2:], strict=True))
    return whole, host


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.optimizer", description=__doc__)
    parser.parse_args(argv)
    report.check_transformers(parser)
    report.check_gpu(parser)
    model = build(SHAPES["Qwen3-1.7B"], torch.bfloat16, "meta")
    weights = [each.shape for each in model.parameters()]
    linears = [each for each in weights[1:] if len(each) == 2]
    adapters = [torch.Size(shape) for out, width in linears for shape in ((16, width), (out, 16))]
    table = report.table("tensors", "dtype", "contender", "ms", "host ms")
    for shapes, dtype in ((weights, torch.bfloat16), (weights, torch.float32), (adapters, torch.float32)):
        for name, make in contenders(dtype):
            found = attempt(milliseconds, make, shapes, dtype)
            figures = (found, "-") if isinstance(found, str) else (f"{each:.2f}" for each in found)
            table.add_row(str(len(shapes)), str(dtype).removeprefix("torch."), name, *figures)
    report.terminal().print(report.heading(report.describe_run(_REPEATS)), table, sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
