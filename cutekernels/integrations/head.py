"""A language model's head, patched so that it can put off its logits and compute the loss instead."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels.integrations.classes import Change, apply_change, set_name, stock_class
from cutekernels.integrations.forwards import hooks_of
from cutekernels.integrations.lazy import LazyLogits
from cutekernels.integrations.projection import Projection, lose_loss


@dataclasses.dataclass(frozen=True)
class Head(Change):
    """While its `_cutekernels_defers` is true, it returns LazyLogits."""

    names = ("head",)

    def attributes(self, stock: Any) -> dict[str, Any]:
        return {"_cutekernels_defers": False, "forward": _project, "__call__": _call}


def linears_in(head: Any) -> list[Any]:
    """The head; or under PEFT's `modules_to_save`, its copies, one of which each call reaches."""
    if type(head).__name__ == "ModulesToSaveWrapper" and type(head).__module__.startswith("peft."):
        return [head.original_module, *head.modules_to_save.values()]
    return [head]


def head_problem(head: Any) -> str | None:
    """Why the loss cannot be fused with this head, if it cannot."""
    linears = linears_in(head)
    for linear in linears:
        kind = type(linear)
        if not isinstance(linear, torch.nn.Linear) or kind.forward not in (torch.nn.Linear.forward, _project):
            return f"the head is a {kind.__module__}.{kind.__name__}, not a plain torch.nn.Linear"
        if (name := type(linear.weight).__name__) not in ("Parameter", "Tensor", "DTensor", "FakeTensor"):
            return f"the head's weight is a {name}, not a plain tensor"
    hooks = [hook for linear in linears for hook in hooks_of(linear) if not _is_fsdps(hook)]
    if hooks or (linears[0] is not head and hooks_of(head)):
        return "the head has a hook or a forward of its own, which must see the logits"
    return None


def _is_fsdps(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp")


def adopt(head: Any, name: str | None) -> None:
    """Patch a plain head. Its hooks may go away, so they are judged on each call."""
    for linear in linears_in(head):
        if (
            isinstance(linear, torch.nn.Linear)
            and stock_class(type(linear)).forward is torch.nn.Linear.forward
        ):
            apply_change(linear, Head("head"))
            set_name(linear, name)


def may_defer(head: Any) -> bool:
    problem = head_problem(head)
    if problem is None and any(type(linear).forward is not _project for linear in linears_in(head)):
        problem = "the head was replaced after cutekernels.patch"
    if problem is not None:
        lose_loss(problem)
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
