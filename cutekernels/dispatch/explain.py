"""Routing without running."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from cutekernels._compat import tree_leaves, tree_map_only
from cutekernels.dispatch.arch import Arch, arch_of
from cutekernels.dispatch.records import Call, Trace


class Rehearsal(NamedTuple):
    """While one is set, calls on meta tensors are routed as if they were on `device`, and not run."""

    device: torch.device
    arch: Arch | None
    calls: list[Call]


rehearsal: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)


def explain(op: Callable[..., Any], /, *args: Any, arch: str | None = None, **kwargs: Any) -> Trace:
    """The calls that `op(*args, **kwargs)` would make under the current backend. Needs no GPU.

    The backward pass is included when an input requires a gradient. Without `arch`, real tensors are
    routed for their own device, and meta tensors for the current GPU if there is one.
    """
    if not callable(op):
        raise TypeError(f"op must be a function such as cutekernels.rms_norm; got {op!r}")
    devices = [tensor.device for tensor in _tensors((args, kwargs)) if not tensor.is_meta]
    device = devices[0] if devices else torch.device("cuda" if torch.cuda.is_available() else "meta")
    dry = Rehearsal(device, arch_of(device) if arch is None else Arch.parse(arch), [])
    args, kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
    token = rehearsal.set(dry)
    try:
        outputs = [output for output in _tensors(op(*args, **kwargs)) if output.requires_grad]
        inputs = [tensor for tensor in _tensors((args, kwargs)) if tensor.requires_grad]
        if outputs and inputs:
            grads = [torch.empty_like(output) for output in outputs]
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.grad(outputs, inputs, grads, allow_unused=True)
    finally:
        rehearsal.reset(token)
    return Trace(dry.calls)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    storage = torch.empty(
        tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device="meta"
    )
    view = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return view.detach().requires_grad_(tensor.requires_grad)
