"""A language model's head, patched so that it can put off its logits and compute the loss instead."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels.integrations.classes import Change, become, patched_class, stock_class
from cutekernels.integrations.forwards import hooks_of
from cutekernels.integrations.lazy import LazyLogits
from cutekernels.integrations.projection import Projection

DEFERS = "_cutekernels_defers"  # While this attribute is true, the head returns LazyLogits.


def head_problem(head: Any) -> str | None:
    """Why the loss cannot be fused with this head, if it cannot."""
    if not isinstance(head, torch.nn.Linear) or type(head).forward not in (torch.nn.Linear.forward, _project):
        return f"the head is a {type(head).__module__}.{type(head).__name__}, not a plain torch.nn.Linear"
    if (kind := type(head.weight).__name__) not in ("Parameter", "Tensor", "DTensor", "FakeTensor"):
        return f"the head's weight is a {kind}, not a plain tensor"
    for hook in hooks_of(head):
        if not (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp"):
            return "the head has a hook or a forward of its own, which must see the logits"
    return None


def adopt(head: Any) -> None:
    """Patch a plain head. Its hooks may go away, so they are judged on each call."""
    if isinstance(head, torch.nn.Linear) and stock_class(type(head)).forward is torch.nn.Linear.forward:
        become(head, patched_class(stock_class(type(head)), HEAD))


def may_defer(head: Any) -> bool:
    problem = head_problem(head)
    if problem is None and type(head).forward is not _project:
        problem = "the head was replaced after cutekernels.patch"
    if problem is not None and not torch.compiler.is_compiling():
        warnings.warn(f"cutekernels builds the full logits for the loss: {problem}", stacklevel=1)
    return problem is None


def _project(self: Any, input: Tensor, criterion: Callable[..., Tensor] | None = None) -> Tensor:
    if criterion is None:
        return F.linear(input, self.weight, self.bias)
    return criterion(input, self.weight, self.bias)


def _call(self: Any, input: Tensor) -> Any:
    """Ahead of FSDP's hooks, which would gather the weight for nothing."""
    if self._cutekernels_defers:
        return LazyLogits(Projection(self, input))
    return torch.nn.Module.__call__(self, input)


_ATTRIBUTES = {DEFERS: False, "forward": _project, "__call__": _call}
HEAD = Change("head", "loss", "", lambda stock: _ATTRIBUTES, lambda stock: None)
