"""Time the gated delta rule on the GPU, beside flash-linear-attention (FLA), which takes minutes to tune."""

import argparse
import functools
import gc
import importlib.util
import itertools
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from rich.table import Table
from torch import Tensor

import cutekernels as ck
from bench import report
from cutekernels._compat import sleep_on_gpu
from cutekernels._versions import installed_version
from cutekernels.testing.timing import SLEEP_CYCLES, device_microseconds

_HEAD_SIZE, _REPEATS = 128, 15
_OURS, _PEER = "nvidia-cutedsl", "fla"
_CONTENDERS = _OURS, "nvidia-triton", _PEER
_PASSES = "forward", "backward", "both"

Rule = Callable[..., Tensor]  # Of the query, the key, the value, the log-decay and beta.


class Batch(NamedTuple):
    key_heads: int
    heads: int
    rows: int
    lengths: tuple[int, ...]  # Of the samples in a row.


def _log_normal_lengths(tokens: int, median: int, sigma: float) -> tuple[int, ...]:
    draw, lengths = random.Random(0), []
    while tokens:
        lengths.append(min(tokens, 1 + int(median * draw.lognormvariate(0, sigma))))
        tokens -= lengths[-1]
    return tuple(lengths)


_SHORT = _log_normal_lengths(8192, 300, 0.4)
CASES = {
    "16/16 heads, 8,192": Batch(16, 16, 1, (8192,)),
    "16/16 heads, 8,192 packed": Batch(16, 16, 1, _SHORT),
    "16/32 heads, 8,192": Batch(16, 32, 1, (8192,)),
    "16/32 heads, 8,192 packed": Batch(16, 32, 1, _SHORT),
    # No kernel is tuned to these.
    "16/48 heads, 5,000 packed": Batch(16, 48, 1, _log_normal_lengths(5000, 400, 1.0)),
    "8/16 heads, 4×3,000": Batch(8, 16, 4, (3000,)),
}


def _ours(backend: str, boundaries: Tensor | None) -> Rule:
    cu_seqlens = None if boundaries is None else boundaries.cuda()

    def rule(*inputs: Tensor) -> Any:
        with ck.use_backend(backend, strict=True):
            return ck.gated_delta_rule(*inputs, normalize_qk=True, cu_seqlens=cu_seqlens)

    return rule


@functools.cache
def import_fla() -> Any:
    from fla.ops.common import chunk_o
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from triton.runtime import Autotuner

    # FLA's backward pass refuses some versions of Triton, which miscompile it. We take only its time.
    chunk_o.TRITON_ABOVE_3_7_1 = True
    # Most of its kernels would keep for packed samples the tiles that suit one long sample.
    for each in gc.get_objects():
        if issubclass(type(each), Autotuner):
            each.keys = [*each.keys, "IS_VARLEN"]
    return chunk_gated_delta_rule


def _fla(boundaries: Tensor | None) -> Rule:
    """Its fastest form saves the states for the backward pass. It keeps its tables of chunks."""
    rule, options = import_fla(), {"use_qk_l2norm_in_kernel": True, "disable_recompute": True}
    packing = {} if boundaries is None else {"cu_seqlens": boundaries.cuda(), "cu_seqlens_cpu": boundaries}
    return lambda *inputs: rule(*inputs, **options, **packing)[0]


def passes(contender: str, batch: Batch) -> dict[str, Callable[[], object]]:
    def draw(*shape: int) -> Tensor:
        return torch.randn(batch.rows, sum(batch.lengths), *shape, dtype=torch.bfloat16, device="cuda")

    torch.manual_seed(0)
    vectors = [draw(heads, _HEAD_SIZE) for heads in (batch.key_heads, batch.key_heads, batch.heads)]
    gates = F.logsigmoid(draw(batch.heads).float() + 3), draw(batch.heads).sigmoid()
    inputs, upstream = [each.requires_grad_() for each in (*vectors, *gates)], draw(batch.heads, _HEAD_SIZE)
    ends = [0, *itertools.accumulate(batch.lengths)]
    boundaries = torch.tensor(ends, dtype=torch.int32) if len(batch.lengths) > 1 else None
    rule = _fla(boundaries) if contender == _PEER else _ours(contender, boundaries)
    y = rule(*inputs)
    return {
        "forward": lambda: rule(*inputs),
        "backward": lambda: torch.autograd.grad(y, inputs, upstream, retain_graph=True),
        "both": lambda: torch.autograd.grad(rule(*inputs), inputs, upstream),
    }


def _microseconds(call: Callable[[], object]) -> float:
    call()
    # The longer sleep also hides the host's time for FLA's many launches.
    return device_microseconds(call, _REPEATS, lambda: sleep_on_gpu(2 * SLEEP_CYCLES))


def rule_table(results: dict[str, dict[str, dict[str, float]]]) -> Table:
    """Ours by pass, and the others for both passes."""
    others = [each for each in _CONTENDERS[1:] if any(each in found for found in results.values())]
    table = report.table(f"µs, bf16, head size {_HEAD_SIZE}", *_PASSES, *others, f"{_PEER} ÷ ours")
    for case, found in results.items():
        ours = found.get(_OURS, {})
        times = [*map(ours.get, _PASSES), *(found[each]["both"] for each in others)]
        ratio = f"{found[_PEER]['both'] / ours['both']:.2f}" if ours and _PEER in found else ""
        table.add_row(case, *(f"{each:,.0f}" if each else "" for each in times), ratio)
    return table


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.delta_rule", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_CONTENDERS, default=_CONTENDERS)
    parser.add_argument("--json", type=Path, default=Path("delta_rule.json"), help="default: %(default)s")
    args = parser.parse_args(argv)
    report.check_destination(parser, args.json)
    report.check_gpu(parser)
    if _PEER in args.only and not importlib.util.find_spec("fla"):
        parser.error("the benchmark needs FLA: pip install fla-core, or leave it out with --only")
    run = report.describe_run(_REPEATS)
    if _PEER in args.only:
        run["versions"]["fla-core"] = installed_version("fla-core") or "unknown"
    results = {}
    with torch.autograd.set_multithreading_enabled(False):
        for case, batch in CASES.items():
            results[case] = {
                contender: {name: _microseconds(call) for name, call in passes(contender, batch).items()}
                for contender in args.only
            }
            report.save(run | {"rules": results}, args.json)
    report.terminal().print(report.heading(run), rule_table(results), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
