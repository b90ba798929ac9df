"""A pass made of several kernels, or of one kernel on rearranged operands.

A script is written with ordinary views, but it runs only on meta tensors and only once for a signature.
A real call then costs no views: each kernel is given its operands' addresses and knows their strides.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels.core.operands import Operands, Role, operands
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.signature import Launcher, Refusal, Signature, TensorSpec


class Invocation(NamedTuple):
    kernel: Any  # An implementation, with its `operands`.
    options: Any
    # Views that start at the first element of an operand, or of a temporary that the script allocated.
    tensors: dict[str, Tensor | None]


def invoke(kernel: Any, options: Any = None, /, **tensors: Tensor | None) -> Invocation:
    return Invocation(kernel, options, tensors)


@dataclasses.dataclass(frozen=True)
class SequencePlan:
    plans: tuple[Any, ...]
    side_by_side: bool
    shortcut: bool = False

    @property
    def tuned(self) -> bool:
        return any(getattr(plan, "tuned", False) for plan in self.plans)

    def __str__(self) -> str:
        return (" beside " if self.side_by_side else ", then ").join(map(str, self.plans))


class _Bound(NamedTuple):
    kernel: Any
    signature: Signature
    # For each of the kernel's operands: an index into the pass's, None and the temporaries.
    sources: list[int]


@dataclasses.dataclass(frozen=True)
class KernelSequence:
    """The implementation of a pass, from its script: a function of the options and the operands."""

    script: Callable[..., Iterable[Invocation]]
    operands: Operands
    side_by_side: bool = (
        False  # The invocations are independent uses of one kernel, which can share a launch.
    )
    shortcut: "KernelSequence | None" = None  # Taken instead, if it invokes any kernel and none refuses.

    def plan(self, signature: Signature, arch: Arch | None) -> SequencePlan | Refusal:
        short = self.shortcut and self.shortcut.plan(signature, arch)
        if isinstance(short, SequencePlan) and short.plans:
            return dataclasses.replace(short, shortcut=True)
        plans = tuple(bound.kernel.plan(bound.signature, arch) for bound in self._bind(signature)[0])
        return next(
            (plan for plan in plans if isinstance(plan, Refusal)), SequencePlan(plans, self.side_by_side)
        )

    def build(self, plan: SequencePlan, signature: Signature) -> Launcher:
        if plan.shortcut and self.shortcut:
            return self.shortcut.build(plan, signature)
        invocations, temporaries = self._bind(signature)
        calls = [(each, bound.signature) for each, bound in zip(plan.plans, invocations, strict=True)]
        if self.side_by_side:
            launches = [
                (
                    invocations[0].kernel.build_together(calls),
                    [i for bound in invocations for i in bound.sources],
                )
            ]
        else:
            launches = [
                (bound.kernel.build(*call), bound.sources)
                for bound, call in zip(invocations, calls, strict=True)
            ]
        device = signature.device

        def launch(*tensors: Tensor | None) -> None:
            tensors += (None, *[torch.empty(size, dtype=dtype, device=device) for size, dtype in temporaries])
            for launch_kernel, sources in launches:
                launch_kernel(*[tensors[source] for source in sources])

        return launch

    def _bind(self, signature: Signature) -> tuple[list[_Bound], list[tuple[int, torch.dtype]]]:
        """The invocations, and the size and dtype of each temporary. A view is traced back by its storage."""
        specs = [signature.tensors.get(name) for name in self.operands.roles]
        given = [
            spec and torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="meta")
            for spec in specs
        ]
        absent = len(given)
        places = {meta.untyped_storage(): index for index, meta in enumerate(given) if meta is not None}
        bound: list[_Bound] = []
        temporaries: list[tuple[int, torch.dtype]] = []
        for kernel, options, tensors in self.script(signature.options, *given):
            sources, views = dict.fromkeys(kernel.operands.roles, absent), {}
            for name in sources:
                if (view := tensors.get(name)) is None:
                    continue
                assert not view.storage_offset()
                if (storage := view.untyped_storage()) not in places:
                    temporaries.append((storage.nbytes() // view.itemsize, view.dtype))
                    places[storage] = absent + len(temporaries)
                sources[name] = places[storage]
                spec = specs[sources[name]] if sources[name] < absent else None
                views[name] = TensorSpec.of(view)._replace(misalignment=spec.misalignment if spec else 0)
            bound.append(
                _Bound(kernel, signature._replace(tensors=views, options=options), list(sources.values()))
            )
        return bound, temporaries


@dataclasses.dataclass(frozen=True)
class CopyPlan:
    copies: tuple[str, ...]

    def __str__(self) -> str:
        return f"copies:{self.copies[0]}"


class _CopyKernel:
    """A kernel that copies an operand, whose name is its options, to a temporary."""

    operands = operands(source=Role.READ, target=Role.WRITE)

    def plan(self, signature: Signature, arch: Arch | None) -> CopyPlan:
        return CopyPlan((signature.options,))

    def build(self, plan: CopyPlan, signature: Signature) -> Launcher:
        source, target = (spec[:2] for spec in signature.tensors.values())
        return lambda operand, temporary: temporary.as_strided(*target).copy_(operand.as_strided(*source))


COPY = _CopyKernel()
