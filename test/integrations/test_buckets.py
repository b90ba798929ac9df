"""The fixed shapes that graphs take, and the choice of which to capture."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cutekernels.dispatch.context import set_to
from cutekernels.integrations.decoder import pacing
from cutekernels.integrations.decoder.buckets import Bucket, FixedPacking
from cutekernels.integrations.decoder.packing import Packing
from cutekernels.integrations.decoder.prefixes import find_firsts

ROWS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=40), min_size=1, max_size=20)


@given(ROWS, st.integers(0, 2))
def test_a_bucket_holds_the_same_samples_and_keeps_its_spare_tokens_apart(rows, wider):
    real = np.arange(40) < np.array([*map(len, rows)])[:, None]
    ids = np.array([row + [0] * (40 - len(row)) for row in rows])
    packing = Packing(real, real & (real.cumsum(1) == 1), find_firsts(real, [ids]), torch.device("cpu"))
    bucket = Bucket(*(each << wider for each in Bucket.of(packing)))
    fixed = FixedPacking(bucket, bucket.table_for(packing))

    def samples(rows, tokens):
        heads = torch.arange(tokens).view(1, 1, -1, 1)
        sides = zip((heads, rows.with_prefixes(heads)), rows.cu_seqlens_on("cpu"), strict=True)
        parts = (each.flatten().split(ends.diff().tolist()) for each, ends in sides)
        return [
            (queries.tolist(), keys.tolist()) for queries, keys in zip(*parts, strict=True) if len(queries)
        ]

    spare = [*range(packing.tokens, bucket.tokens)]
    assert samples(fixed, bucket.tokens) == samples(packing, packing.tokens) + [(spare, spare)] * bool(spare)
    assert fixed.sources.tolist() == [*range(packing.tokens)] + [0] * len(spare)


def simulate(lengths, host, seconds_per_token):
    """The time that a run takes, as a share of an eager one's, and its captures."""
    pacer, captured, spent, eager = pacing.Pacer(), set(), 0, 0
    for length in lengths:
        needed = Bucket(1, 16, 1).widened(length)
        eager += (alone := max(host, seconds_per_token * length))
        if (bucket := pacer.choose(needed, ample=2000)) is None:
            pacer.note_eager(needed, host, alone)
            spent += alone
            continue
        pacer.note_replay(bucket, seconds_per_token * bucket.tokens)
        spent += seconds_per_token * bucket.tokens + pacing._CAPTURE * host * (
            (pacer.largest, bucket) not in captured
        )
        captured.add((pacer.largest, bucket))
    return spent / eager, len(captured)


@pytest.mark.parametrize("seed", range(5))
def test_captures_pay_for_themselves(seed):
    lengths = np.random.default_rng(seed).lognormal(6, 0.5, 1000)
    assert simulate(lengths[:30], 0.1, 2e-5)[0] < 0.6
    share, captures = simulate(lengths, 0.1, 2e-5)
    assert share < 0.15
    assert captures <= 2 * pacing._MOST_GRAPHS
    assert simulate(lengths, 0.1, 2.5e-4)[0] < 1.01
    assert simulate(lengths, 0.001, 2e-5) == (1, 0)


def test_no_capture_comes_too_late_in_a_run_whose_end_is_known():
    lengths = np.random.default_rng(0).lognormal(8.3, 0.2, (20, 30))
    blind = np.mean([simulate(run, 0.1, 1e-5) for run in lengths], 0)

    def knowing(run):
        left = iter(run)
        with set_to(pacing.passes_left, left.__length_hint__):
            return simulate(left, 0.1, 1e-5)

    assert all(np.mean([knowing(run.tolist()) for run in lengths], 0) < blind)


def test_batches_that_keep_growing_cost_only_a_few_captures():
    assert simulate(range(100, 30_000, 30), 0.1, 2e-5)[0] < 1
