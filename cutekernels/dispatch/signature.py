"""A call described without its tensors, and what a backend makes of one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import Reason

MAX_ALIGNMENT = 32


def address_of(tensor: torch.Tensor) -> int:
    """A meta tensor's storage counts as starting at 0."""
    return int(tensor.storage_offset()) * tensor.itemsize if tensor.is_meta else tensor.data_ptr()


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int  # The first element's address, modulo MAX_ALIGNMENT.

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, address_of(tensor) % MAX_ALIGNMENT)


class Signature(NamedTuple):
    tensors: Mapping[str, TensorSpec]  # Inputs, then outputs. Absent ones are left out.
    options: Any  # The op's NamedTuple of plain values.
    device: torch.device
    op: str = ""  # The name that the call is recorded under.
    phase: str = ""

    @property
    def kernel_name(self) -> str:
        """How the names of the call's kernels begin, in a profiler."""
        return f"cutekernels_{self.op.replace('.', '_')}_{self.phase}"


class Refusal(NamedTuple):
    reason: Reason
    detail: str  # Names the value and the limit.


Launcher = Callable[..., object]
"""Takes a task's inputs and then its outputs, with None for absent ones, and fills the outputs."""
BY_ADDRESS = "by_address"
"""An attribute of a launcher that asks its tensors for `data_ptr()` and nothing else."""


class Implementation(Protocol):
    """One backend's code for one task. It never falls back, warns or touches autograd."""

    def plan(self, signature: Signature, arch: Arch | None) -> Any:
        """A frozen dataclass that says how the call would run, or a Refusal. Needs no GPU or compiler."""

    def build(self, plan: Any, signature: Signature) -> Launcher:
        """The launcher for every call with this signature."""
