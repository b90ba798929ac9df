"""Time the host's part of each op, forward plus backward, on token counts that it has and has not seen."""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from bench import report, stored
from cutekernels.testing.cases import OpSpec, Shape
from cutekernels.testing.parity import named_outputs, trainable
from cutekernels.testing.table import ATTENTION, CAUSAL_CONV1D, GROUP_NORM, OPS, QK_NORM, ROPE
from cutekernels.testing.typical import typical_case

_TOKENS, _WIDTH = range(130, 1000), 256  # Too little to keep the GPU busy.
_WARM_UP = 40


def _shape(op: OpSpec, tokens: int) -> Shape:
    """cuBLAS remembers the shapes that it has seen, so no two ops with matmuls share a width."""
    if op in (ROPE, QK_NORM, ATTENTION):
        return 1, 4, tokens, 64
    if op.is_delta_rule:
        return 1, tokens, 2, 64
    if op == CAUSAL_CONV1D:
        return 1, tokens, _WIDTH
    if op.has_matmuls:
        return tokens, 128, 32 * OPS.index(op)
    return (tokens, 32, 8) if op == GROUP_NORM else (tokens, _WIDTH)


def both_passes(op: OpSpec, tokens: int) -> Callable[[], None]:
    case = typical_case(op, _shape(op, tokens))
    arguments, call = case.arguments("cuda"), op.function
    with torch.no_grad():
        like = named_outputs(case, call(**case.arguments("meta")))
    inputs, upstream = list(trainable(arguments).values()), case.upstream(like, "cuda")

    def run() -> None:
        outputs = named_outputs(case, call(**arguments))
        if inputs:
            torch.autograd.grad([outputs[name] for name in upstream], inputs, list(upstream.values()))

    return run


def _plain_linear(tokens: int) -> Callable[[], object]:
    """It shows what cuBLAS itself takes to choose the kernels for new shapes."""
    x, weight, upstream = (
        torch.ones(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for shape in ((tokens, 128), (_WIDTH, 128), (tokens, _WIDTH))
    )
    return lambda: torch.autograd.grad(F.linear(x, weight), (x, weight), upstream)


def _microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)


def measure(calls: Sequence[Callable[[], object]]) -> dict[str, float]:
    """Each new length takes turns with one that came before it."""
    with torch.autograd.set_multithreading_enabled(False):
        for call in calls[:_WARM_UP]:
            call()
        pairs = [
            (_microseconds(seen), _microseconds(new))
            for seen, new in zip(calls, calls[_WARM_UP:], strict=False)
        ]
    seen, new = zip(*pairs, strict=True)
    return {"seen": statistics.median(seen), "new": statistics.median(new), "mean_new": statistics.mean(new)}


def show(results: stored.Report) -> None:
    table = report.table("host µs", "seen length", "new length", "ratio", "new length, mean")
    for name, each in results["host"].items():
        ratio = f"{each['new'] / each['seen']:.2f}"
        table.add_row(name, f"{each['seen']:.0f}", f"{each['new']:.0f}", ratio, f"{each['mean_new']:.0f}")
    report.terminal().print(report.heading(results), table, sep="\n")


def main(argv: list[str] | None = None) -> int:
    ops = {op.name: op for op in OPS}
    parser = argparse.ArgumentParser(prog="python -m bench.lengths", description=__doc__)
    parser.add_argument("--op", nargs="+", choices=ops, default=list(ops), help="default: all")
    report.declare_files(parser, "lengths.json")
    args = parser.parse_args(argv)
    if args.show:
        stored.use_or_exit(parser, args.show, "host", show)
        return 0
    report.check_destination(parser, args.json)
    report.check_gpu(parser)

    results = report.describe_run(repeats := 100) | {"host": {}}
    lengths = random.Random(0).sample(_TOKENS, _WARM_UP + repeats)
    results["host"]["PyTorch's linear"] = measure([_plain_linear(tokens) for tokens in lengths])
    for name in args.op:
        calls = [both_passes(ops[name], tokens) for tokens in lengths]
        results["host"][name] = measure(calls)
        report.save(results, args.json)
    show(results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
