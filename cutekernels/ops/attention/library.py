"""What the two GPU backends have in common: each calls a library whose tensors are token-major."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from cutekernels.core.layout import zero_outputs
from cutekernels.core.operands import OUTPUTS, STRIDED
from cutekernels.core.sizes import round_up
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import Reason, dtype_name
from cutekernels.dispatch.signature import Refusal, Signature
from cutekernels.ops.attention.operands import AttentionOptions, Forward, empty_heads
from cutekernels.replay.recording import Recording

VECTOR = 8  # Elements in 16 bytes. Head sizes, strides and addresses are multiples of it.
MAX_HEAD_SIZE = 256
MAX_SAMPLES = 65_535  # They are a dimension of the grid.
_OF_VALUES = "value", "y", "dy", "dvalue"
_SOURCES = {"dquery": "query", "dkey": "key", "dvalue": "value"}


@dataclasses.dataclass(frozen=True)
class LibraryPlan:
    library: str
    head_size: int  # This and the next are the kernel's. Smaller heads are padded with zeros.
    value_size: int
    options: AttentionOptions
    copies: tuple[str, ...] = ()  # The operands that pass through a copy.

    def __str__(self) -> str:
        sizes = " and ".join(map(str, dict.fromkeys((self.head_size, self.value_size))))
        return f"{self.library}, head size {sizes}" + f", copies {', '.join(self.copies)}" * bool(self.copies)


class Library(abc.ABC):
    """The implementation of both passes. Each refuses whatever the other would."""

    name: str

    @abc.abstractmethod
    def refusal(self, signature: Signature, arch: Arch) -> Refusal | None:
        """For a reason that is this library's alone."""

    @abc.abstractmethod
    def kernel_sizes(self, size: int, value_size: int, is_grouped: bool, arch: Arch) -> tuple[int, int]:
        """The head sizes of the kernel that takes these multiples of VECTOR."""

    @abc.abstractmethod
    def step(self, signature: Signature) -> Callable[..., None]:
        """A function that takes the operands that are present, by name.

        Heads are [batch, tokens, heads, size]. With boundaries, they and `lse` have no batch.
        """

    def plan(self, signature: Signature, arch: Arch | None) -> LibraryPlan | Refusal:
        t = signature.operands
        if arch is None:
            return Refusal(Reason.DEVICE, f"the tensors are on {signature.device}, not on an NVIDIA GPU")
        if t.query.dtype not in (torch.bfloat16, torch.float16):
            detail = f"query is {dtype_name(t.query.dtype)}; {self.name} takes float16 and bfloat16"
            return Refusal(Reason.DTYPE, detail)
        if refusal := self.refusal(signature, arch) or self.beyond(signature, MAX_HEAD_SIZE):
            return refusal
        if (t.query.shape[0] if t.cu_queries is None else t.cu_queries.shape[0] - 1) > MAX_SAMPLES:
            return Refusal(Reason.SHAPE, f"{self.name} takes at most {MAX_SAMPLES} samples")
        size, value_size = (round_up(int(each.shape[3]), VECTOR) for each in (t.query, t.value))
        is_grouped = t.query.shape[1] != t.key.shape[1]
        plan = LibraryPlan(
            self.name, *self.kernel_sizes(size, value_size, is_grouped, arch), signature.options
        )
        copies = (name for name in signature.tensors if not _is_addressable(plan, signature, name))
        return dataclasses.replace(plan, copies=tuple(copies))

    def beyond(self, signature: Signature, limit: int) -> Refusal | None:
        size = max(signature.operands.query.shape[3], signature.operands.value.shape[3])
        if size <= limit:
            return None
        return Refusal(Reason.SHAPE, f"a head size of {size} exceeds the {limit} that {self.name} takes")

    def launch(self, plan: LibraryPlan, signature: Signature, steps: Recording) -> None:
        t = signature.operands
        if t.query.numel() and t.value.numel():
            with _staged(plan, signature, steps) as operands:
                return steps.add(self.step(signature), **operands)
        zero_outputs(signature, steps)
        if isinstance(t, Forward) and t.sinks is None:
            steps.add(Tensor.fill_, t.lse, -math.inf)
        elif isinstance(t, Forward):
            steps.add(Tensor.copy_, t.lse, t.sinks.unsqueeze(1))


def _size_of(plan: LibraryPlan, name: str) -> int:
    return plan.value_size if name in _OF_VALUES else plan.head_size


def _is_addressable(plan: LibraryPlan, signature: Signature, name: str) -> bool:
    spec = signature.tensors[name]
    if signature.operands.roles[name] not in STRIDED:
        return spec.is_contiguous() and spec.dtype != torch.int64
    *leading, last = spec.strides[signature.operands.cu_queries is not None :]
    is_aligned = not spec.misalignment % 16 and all(stride and not stride % VECTOR for stride in leading)
    return is_aligned and last == 1 and spec.shape[3] == _size_of(plan, name)


@contextlib.contextmanager
def _staged(plan: LibraryPlan, signature: Signature, steps: Recording) -> Iterator[dict[str, Any]]:
    """The operands as a step takes them, with the copies that the plan calls for around it."""
    given: dict[str, Any] = dict(signature.tensors)
    staged, roles = dict(given), signature.operands.roles
    for name in plan.copies:
        spec = given[name]
        if roles[name] not in STRIDED:
            staged[name] = spec.new_empty(
                spec.shape, spec.dtype if spec.dtype.is_floating_point else torch.int32
            )
            steps.add(Tensor.copy_, staged[name], spec)
            continue
        staged[name] = empty_heads(spec, _size_of(plan, name))
        if roles[name] not in OUTPUTS:
            if spec.shape[3] != _size_of(plan, name):
                steps.add(Tensor.zero_, staged[name])
            steps.add(Tensor.copy_, staged[name].narrow(3, 0, spec.shape[3]), spec)
    # The libraries always give all three gradients.
    spare = {name: empty_heads(staged[of]) for name, of in _SOURCES.items() if name in roles}
    views: dict[str, Any] = spare | staged
    for name, spec in views.items():
        view = spec.transpose(1, 2) if spec.ndim == 4 else spec
        is_packed = spec.ndim > 1 and "cu_queries" in given
        views[name] = view.as_strided(view.shape[1:], view.strides[1:]) if is_packed else view
    yield views
    for name in plan.copies:
        if roles[name] in OUTPUTS:
            steps.add(Tensor.copy_, given[name], staged[name].narrow(3, 0, given[name].shape[3]))
