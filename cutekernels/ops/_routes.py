"""Routes, remembered. At small sizes host time is the whole cost, so a repeated call only looks one up."""

from collections.abc import Hashable
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from cutekernels.dispatch.choice import Request
from cutekernels.dispatch.signature import MAX_ALIGNMENT
from cutekernels.dispatch.stage import Route
from cutekernels.ops._tensors import Tensors

MAX_ROUTES = 8192  # Each new sequence length makes a new route, though not a new kernel.

routes: dict[Hashable, Route] = {}

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def describe(tensors: Tensors, *settings: Any) -> Hashable | None:
    """All that a call's argument checks and route depend on.

    None unless these are plain tensors in plain eager execution: anything else has to see a library op.
    """
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or _are_functorch_transforms_active():
        return None
    for t in tensors:
        if t is None:
            settings += (None,)
        elif type(t) in _PLAIN:
            settings += (
                t.shape,
                t.stride(),
                t.dtype,
                t.device,
                t.requires_grad,
                t.data_ptr() % MAX_ALIGNMENT,
            )
        else:
            return None
    return settings


def remember(key: Hashable, route: Route, first: torch.Tensor) -> Route:
    if key is not None and not first.is_meta:  # `explain` routes meta tensors for any architecture.
        if len(routes) >= MAX_ROUTES:
            routes.clear()
        routes[key] = route
    return route


def find_route(stage: Any, request: Request, options: Any, tensors: Tensors) -> Route:
    """The route of a stage's inputs followed by its outputs. A strict refusal is raised here."""
    key = describe(tensors, stage, request, options)
    return routes.get(key) or remember(key, stage.route(request, options, tensors), tensors[0])


def run_stage(stage: Any, request: Request, options: Any, tensors: Tensors) -> None:
    find_route(stage, request, options, tensors).run(tensors)
