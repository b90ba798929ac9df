"""Builds FlashAttention-4's kernels for the calls that we plan to it. Needs no GPU.

    python test/helpers/flash_builds.py sm_100

The compiler rejects a kernel that needs more shared memory than the architecture has.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

import cutekernels as ck
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import flash
from cutekernels.ops.attention.ahead import compile_pass, passes_in

KEY_HEADS = 8


class Row(NamedTuple):
    size: int = 128
    value_size: int | None = None
    group: int = 4  # Heads of queries for each head of keys.
    samples: int = 4
    queries: int = 4096  # This and the next are each sample's.
    keys: int | None = None
    is_packed: bool = True
    is_causal: bool = True
    window: int | None = None
    softcap: float | None = None
    sinks: torch.dtype | None = None
    deterministic: bool = False
    dtype: torch.dtype = torch.bfloat16

    def calls(self, arch: Arch) -> ck.Trace:
        def heads(count, tokens, size):
            batch, tokens = (1, self.samples * tokens) if self.is_packed else (self.samples, tokens)
            return torch.empty(batch, count, tokens, size, dtype=self.dtype, device="meta").requires_grad_()

        keys, count = self.keys or self.queries, KEY_HEADS * self.group
        query, key = heads(count, self.queries, self.size), heads(KEY_HEADS, keys, self.size)
        value = heads(KEY_HEADS, keys, self.value_size or self.size)
        options = {"is_causal": self.is_causal, "window": self.window, "softcap": self.softcap}
        if self.sinks:
            options["sinks"] = query.new_empty(count, dtype=self.sinks)
        if self.is_packed:
            ends = [query.new_empty(self.samples + 1, dtype=torch.int32) for _ in range(2)]
            options |= {"cu_seqlens": ends, "max_seqlen": (self.queries, keys)}
        torch.use_deterministic_algorithms(self.deterministic)
        try:
            with ck.use_backend("nvidia-cutedsl"):
                return ck.explain(ck.attention, query, key, value, arch=str(arch), **options)
        finally:
            torch.use_deterministic_algorithms(False)


# On sm_10x, lengths and groups choose among schedulers, and among ways to put several heads in a tile.
EVERYWHERE = (
    Row(),
    Row(group=1, is_packed=False, is_causal=False),
    Row(group=7, window=128, keys=5000, dtype=torch.float16),
    Row(group=2, samples=300, queries=20, is_causal=False),
    Row(group=8, is_packed=False, samples=32, queries=1024),
    Row(is_packed=False, queries=1, keys=4000),
)
NOT_ON_SM_12X = (
    Row(group=2, window=128, softcap=30.0, sinks=torch.bfloat16, deterministic=True),
    Row(group=1, softcap=30.0, sinks=torch.float32, dtype=torch.float16),
    Row(group=6, is_packed=False, deterministic=True),
    Row(group=1, is_packed=False, queries=100, window=50, deterministic=True),
)


def table() -> Iterator[Row]:
    """Each row at the head sizes of real models, and two rows in turn at each other size."""
    for row in EVERYWHERE + NOT_ON_SM_12X:
        yield from (row._replace(size=size) for size in (64, 128, 256))
        yield row._replace(size=192, value_size=128, group=1)
    turns = itertools.cycle(EVERYWHERE[:5]), itertools.cycle(NOT_ON_SM_12X)
    for size in sorted(set(range(8, 128, 8)) - {64}):
        yield from (next(rows)._replace(size=size) for rows in turns)


def build(row: Row, arch: Arch) -> str:
    """Both passes. Says what became of the call, and raises if a kernel does not build."""
    flash.pretend(target := flash.Target(arch))
    calls = row.calls(arch)
    for each in passes_in(calls):
        compile_pass(target, each)
    return f"refused ({calls[0].reason})" if calls[0].reason else "built"


def main(arch: Arch) -> int:
    failures = 0
    for row in table():
        try:
            outcome = build(row, arch)
        except Exception as error:
            outcome, failures = f"FAILED: {error!r}", failures + 1
        changes = {name: each for name, each in row._asdict().items() if each != getattr(Row(), name)}
        print(arch, changes, outcome, flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(Arch.parse(sys.argv[1])))
