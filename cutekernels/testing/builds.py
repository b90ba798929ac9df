"""The CuTe launches that cases make on an architecture. Needs no GPU."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cutekernels as ck
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.dispatch.records import Call
from cutekernels.ops._cute.plan import RowPlan
from cutekernels.ops._steps import StepPlans
from cutekernels.testing.cases import Case
from cutekernels.testing.parity import named_outputs

Launch = tuple[RowPlan, ...]


class PlanClass(NamedTuple):
    """Plans of one class go through the same loads, stores and barriers."""

    kernel: str
    aligned: bool
    clustered: bool
    in_parts: bool
    persistent: bool
    across_warps: bool
    ranked: bool

    @classmethod
    def of(cls, plan: RowPlan) -> "PlanClass":
        tile = plan.tile
        shape = plan.cluster > 1, tile.parts > 1, tile.resident > 0, bool(plan.sums) and tile.strips > 1
        return cls(plan.key.kernel, plan.aligned, *shape, plan.ranked)


def explained(case: Case, arch: str) -> ck.Trace:
    """The calls that a case would make if it asked for CuTe DSL."""

    def used(**arguments: Any) -> list[Any]:
        outputs = named_outputs(case, case.op.function(**arguments))
        return [output for name, output in outputs.items() if name not in case.unused]

    with ck.use_backend(CUTEDSL):
        return ck.explain(used, arch=arch, **case.arguments("meta"))


def launches(case: Case, arch: str) -> list[Launch]:
    """The plans of each launch, in both passes."""
    return launches_in(explained(case, arch))


def launches_in(calls: Iterable[Call]) -> list[Launch]:
    found: list[Launch] = []
    for call in calls:
        plan = call.plan if isinstance(call.plan, StepPlans) else StepPlans((call.plan,), False)
        steps = tuple(step for step in plan.steps if isinstance(step, RowPlan) and step.width)
        found += [steps] if plan.side_by_side and steps else [(step,) for step in steps]
    return list({repr(plans): plans for plans in found}.values())


def representatives(cases: Sequence[Case], arch: str) -> Iterator[tuple[Case, list[Launch]]]:
    """Few cases that have every class of plan among them, each with the launches of the classes that it adds.

    Every op also keeps a case for each of its dtypes and paths.
    """
    seen: set[object] = set()
    filled = (case for case in cases if math.prod(case.shape))
    # Narrow rows would prove the least, and large cases take minutes under the sanitizer.
    for case in sorted(filled, key=lambda case: (math.prod(case.shape) > 2**21, case.shape[-1] < 64)):
        new = []
        for launch in launches(case, arch):
            if (kind := PlanClass.of(launch[0])) not in seen:
                seen.add(kind)
                new.append(launch)
        traits = {(case.op.name, case.dtype), (case.op.name, case.path)}
        if new or traits - seen:
            seen |= traits
            yield case, new
