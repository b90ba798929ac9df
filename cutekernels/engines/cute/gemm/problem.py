"""What a launch tells its kernel. All that the host can work out is here, where it takes no register."""

import itertools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64

from cutekernels.engines.cute.gemm.plan import GemmPlan, Operand
from cutekernels.engines.cute.ptx import Value


class Problem(NamedTuple):
    m: Value
    n: Value  # Of each result.
    clusters: Value
    tiles: Value  # This and the next three count a cluster's tiles as one.
    down: Value
    group_down: Value  # In each group of rows but the last.
    group_tiles: Value
    ks: Sequence[Value]  # Of each term.
    steps: Sequence[Value]  # The same in steps.
    pitches: Mapping[str, Value]  # The bytes from one row of each operand to the next.
    options: SimpleNamespace
    addresses: Mapping[str, Value]

    @classmethod
    def unpack(cls, plan: GemmPlan, fixed: Any, addresses: Any) -> "Problem":
        """`fixed` has the fields in order."""
        values, names = iter(fixed), [operand.name for operand in plan.operands]
        sizes, ks, steps = (list(itertools.islice(values, count)) for count in _counts(plan))
        pitches = dict(zip(names, values, strict=False))
        located = dict(zip(names, addresses, strict=True))
        return cls._make([*sizes, ks, steps, pitches, plan.unpack_options(values), located])

    def row_address(self, operand: Operand, row: Value) -> Value:
        return self.addresses[operand.name] + Int64(row) * self.pitches[operand.name]


def placeholders(plan: GemmPlan) -> tuple[tuple[Value, ...], list[Value]]:
    """Of the right types for `Problem.unpack`."""
    addresses, scalars = [Int64(0)] * len(plan.operands), [Float32(0)] * len(plan.scalars)
    return (*[Int32(0)] * sum(_counts(plan)), *addresses, *scalars), addresses


def _counts(plan: GemmPlan) -> tuple[int, ...]:
    return Problem._fields.index("ks"), len(plan.terms), len(plan.terms)
