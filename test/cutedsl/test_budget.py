"""What a B200 can issue for each byte that it moves, against what the kernels ask of it."""

import pytest

from bench import budget
from bench.machine_code import Instruction

pytestmark = pytest.mark.compiler

# These exceed it by up to this factor. docs/hardware.md says why.
BOUND_BY_ARITHMETIC = {"divergence.jsd_forward": 1.12, "divergence.logits_forward": 1.12}


@pytest.mark.parametrize("op", budget.OPS)
def test_kernels_stay_within_a_b200s_budget(op):
    allowed = [each / budget.BYTES_PER_CLOCK["sm_100"] for each in budget.PER_CLOCK]
    kernels = dict(budget.kernels([op], "sm_100"))
    assert kernels
    estimates = budget.estimates(list(kernels.values()), "sm_100")
    for (title, plan), (*counts, in_flight) in zip(kernels.items(), estimates, strict=True):
        assert counts[0] > 0.25, f"{title}: the loop was not found"
        for count, most in zip(counts, allowed, strict=True):
            assert count <= most * BOUND_BY_ARITHMETIC.get(plan.key.kernel, 1), title
        assert in_flight >= 40 * 1024, title


def test_loops_are_weighted_and_rare_branches_left_out():
    [(_, plan), *_] = budget.kernels(["kl_div"], "sm_100")
    lines = ["S2R", "LDG.E.128", "@BRA 0x40", "FSEL", "MUFU.EX2", "@BRA 0x10", "EXIT", "NOP"]
    code = [
        Instruction(16 * index, line.startswith("@"), *line.lstrip("@").partition(" ")[::2])
        for index, line in enumerate(lines)
    ]
    assert budget.executed(code, plan) == {"S2R": 1, "LDG": 7, "BRA": 14, "MUFU": 7, "EXIT": 1}
