"""The calls that a case makes of compiled kernels, on a card with room for one cluster. Needs no GPU."""

import contextlib
from typing import NamedTuple
from unittest import mock

from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.dispatch.task import Task
from cutekernels.engines.cute import launching
from cutekernels.engines.cute.plan import Launch
from cutekernels.replay.programs import forget_programs
from cutekernels.replay.specs import TensorSpec
from cutekernels.replay.symbols import Quotient
from cutekernels.testing.builds import explained

_SIZE_THEIR_GRIDS = "gemm.launch", "row.launch", "thin.kernel", "window.kernel"
_SPAN = 2**26  # The addresses that each tensor has to itself. The verifier counts them in 32 bits.


class KernelCall(NamedTuple):
    plans: Launch
    arch: Arch
    values: list[float]
    tensors: list[TensorSpec]

    @property
    def addresses(self):
        """Views of one tensor overlap as they would on a card. No memory is behind them."""
        storages = [each.untyped_storage() for each in self.tensors]
        starts = [(1 + storages.index(each)) * _SPAN for each in storages]
        return [start + int(each.offset) for start, each in zip(starts, self.tensors, strict=True)]

    @property
    def names(self):
        """Of the operands. Any tensors after those hold partial sums."""
        parts = (part for plan in self.plans for part in getattr(plan, "parts", [plan]))
        return [operand.name for part in parts for operand in part.operands]


class _Steps:
    """Stands in for a Recording, and keeps only the launches."""

    def __init__(self, arch):
        self.arch, self.calls = arch, []

    def add(self, function, *args, **kwargs):
        if isinstance(function, tuple):
            values, *addresses = args
            tensors = [each.tensor for each in addresses]
            self.calls.append(KernelCall(function, self.arch, list(map(_number, values)), tensors))


def kernel_calls(case, arch):
    """A persistent grid is then a single cluster, whose pipelines go round with the least work."""
    steps, rehearse = _Steps(arch), Task.dispatch

    def dispatch(task, request, recording):
        rehearse(task, request, recording)
        call = task._resolve(request, task.signature, arch)
        if call.backend == CUTEDSL:
            task._implementation(CUTEDSL).launch(call.plan, task.signature, steps)

    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.object(Task, "dispatch", dispatch),
            mock.patch.object(launching, "launcher", lambda plans, device: tuple(plans)),
            mock.patch("cutekernels.engines.cute.row.launch.arch_of", return_value=arch),
            *(
                mock.patch(f"cutekernels.engines.cute.{module}.resident_clusters", return_value=1)
                for module in _SIZE_THEIR_GRIDS
            ),
        ):
            stack.enter_context(patch)
        forget_programs()  # A replay dispatches nothing.
        explained(case, str(arch))
    return steps.calls


def _number(value):
    if isinstance(value, Quotient):
        return value.dividend / int(value.divisor)
    return value if isinstance(value, float) else int(value)
