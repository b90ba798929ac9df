"""Routing without running."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from cutekernels._compat import run_backward, tree_leaves, tree_map_only
from cutekernels.dispatch.arch import Arch, arch_of
from cutekernels.dispatch.context import set_to
from cutekernels.dispatch.meta import WithoutValues, autocast_for_meta, on_meta, with_meta_state
from cutekernels.dispatch.records import Call, Trace


class Rehearsal(NamedTuple):
    """While one is set, calls on meta tensors are routed as if they were on `device`, and not run."""

    device: torch.device
    arch: Arch | None
    calls: list[Call]


rehearsal: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)


def explain(op: Callable[..., Any], /, *args: Any, arch: str | None = None, **kwargs: Any) -> Trace:
    """The calls that `op(*args, **kwargs)` would make under the current backend. Needs no GPU.

    `op` may be a model, whose own tensors are neither read nor copied. The backward pass is included when an
    input or a parameter requires a gradient. Without `arch`, real tensors are routed for their own device,
    and meta tensors for the current GPU if there is one.
    """
    if not callable(op):
        raise TypeError(f"op must be a model, or a function such as cutekernels.rms_norm; got {op!r}")
    parameters = list(op.parameters()) if isinstance(op, Module) else []
    devices = [tensor.device for tensor in _tensors((args, kwargs, parameters)) if not tensor.is_meta]
    device = devices[0] if devices else torch.device("cuda" if torch.cuda.is_available() else "meta")
    dry = Rehearsal(device, arch_of(device) if arch is None else Arch.parse(arch), [])
    args, kwargs = tree_map_only(torch.Tensor, on_meta, (args, kwargs))

    with set_to(rehearsal, dry), torch.autograd.set_multithreading_enabled(False):
        if isinstance(op, Module):
            with_meta_state(op, lambda: _run_model(op, args, kwargs, device))
        elif (outputs := _differentiable(op(*args, **kwargs))) and (
            inputs := _differentiable((args, kwargs))
        ):
            torch.autograd.grad(outputs, inputs, list(map(torch.empty_like, outputs)), allow_unused=True)
    return Trace(dry.calls)


def _run_model(model: Module, args: Any, kwargs: Any, device: torch.device) -> None:
    try:
        with (
            WithoutValues(device.type),
            torch.compiler.set_stance("force_eager"),
            autocast_for_meta(device.type),
        ):
            outputs = tuple(_differentiable(model(*args, **kwargs)))
            # `torch.autograd.backward` would leave the mode, and a checkpoint would recompute without it.
            upstream = tuple(map(torch.empty_like, outputs))
            run_backward(outputs, upstream, False, False, (), allow_unreachable=True, accumulate_grad=True)
    except RuntimeError as error:
        error.add_note(
            "explain ran the model on meta tensors. If it needs real ones, use cutekernels.trace()."
        )
        raise


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _differentiable(tree: Any) -> list[torch.Tensor]:
    return [tensor for tensor in _tensors(tree) if tensor.requires_grad]
