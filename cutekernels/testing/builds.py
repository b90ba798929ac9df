"""The CuTe launches that a case makes on an architecture. Needs no GPU."""

import cutekernels as ck
from cutekernels.ops._cute.plan import RowPlan
from cutekernels.ops._steps import StepPlans
from cutekernels.testing.cases import Case


def launches(case: Case, arch: str) -> list[tuple[RowPlan, ...]]:
    """The plans of each launch, in both passes."""
    found: list[tuple[RowPlan, ...]] = []
    for call in ck.explain(case.op.function, arch=arch, **case.arguments("meta")):
        plan = call.plan if isinstance(call.plan, StepPlans) else StepPlans((call.plan,), False)
        steps = tuple(step for step in plan.steps if isinstance(step, RowPlan))
        found += [steps] if plan.side_by_side else [(step,) for step in steps]
    return list({repr(plans): plans for plans in found}.values())
