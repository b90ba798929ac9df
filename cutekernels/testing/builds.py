"""The CuTe launches that cases make on an architecture. Needs no GPU."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import cutekernels as ck
from cutekernels._compiling import launches_in
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.engines.cute.plan import Launch
from cutekernels.testing.cases import Case
from cutekernels.testing.parity import named_outputs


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


def representatives(cases: Sequence[Case], arch: str) -> Iterator[tuple[Case, list[Launch]]]:
    """Few cases that have every class of plan among them, each with the launches of the classes that it adds.

    A class is a kernel and the traits of its plan. Every op also keeps a case for each of its dtypes and
    paths.
    """
    seen: set[object] = set()
    filled = (case for case in cases if math.prod(case.shape))
    # Narrow rows would prove the least, and large cases take minutes under the sanitizer.
    for case in sorted(filled, key=lambda case: (math.prod(case.shape) > 2**21, case.shape[-1] < 64)):
        new = []
        for launch in launches(case, arch):
            if (kind := (launch[0].key.kernel, launch[0].traits)) not in seen:
                seen.add(kind)
                new.append(launch)
        traits = {(case.op.name, case.dtype), (case.op.name, case.path)}
        if new or traits - seen:
            seen |= traits
            yield case, new
