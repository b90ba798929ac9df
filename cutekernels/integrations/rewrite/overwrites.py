"""Keeps what an op saves for the backward pass safe from a model that overwrites it later.

A stock norm saves an fp32 copy of its input, so `h += mlp(norm(h))` trains. Our ops save `h` itself. Always
copying would cost every model a pass over its activations, so a model is watched to learn if it needs that.
"""

import contextlib
from contextvars import ContextVar

import torch
from torch import Tensor

from cutekernels._compat import is_transforming, saved_tensors_hooks, version_of
from cutekernels.dispatch.context import set_to

_learns = ContextVar("learns", default=True)


def not_learning() -> contextlib.AbstractContextManager[None]:
    """For passes that say nothing of training, as they have dropout off."""
    return set_to(_learns, False)


class Mark:
    """A tensor's count of changes, without its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._alias, self._changes = tensor.detach(), version_of(tensor)
        self._alias.data = tensor.new_empty(0)

    @property
    def is_overwritten(self) -> bool:
        return version_of(self._alias) != self._changes


class Watch:
    """For one place in a model. It copies until a backward pass has found the tensor untouched.

    After that, autograd raises for an overwrite. A checkpoint would not, so there the watch goes on, and
    the recomputation copies.
    """

    def __init__(self) -> None:
        self._is_trusted = self._is_overwritten = False
        self._last: Mark | None = None

    def safe(self, tensor: Tensor, *parameters: Tensor | None, is_result: bool = False) -> Tensor:
        """An input or its copy, for an op that also takes these parameters; or an op's result or its copy."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return tensor
        if self._last is not None and self._last.is_overwritten:
            self._is_overwritten = True
        copies = self._is_overwritten or not self._is_trusted
        if not copies and saved_tensors_hooks() is None:
            return tensor
        is_plain = type(tensor) is Tensor and not (
            tensor.is_inference() or tensor.is_meta or tensor.is_nested or is_transforming()
        )
        if not is_plain or not any(getattr(each, "requires_grad", False) for each in (tensor, *parameters)):
            return tensor
        copy = tensor.clone() if copies else tensor
        mark = self._last = Mark(copy if is_result else tensor)
        if copy.requires_grad and _learns.get() and not (self._is_trusted or self._is_overwritten):
            copy.register_hook(lambda gradient: self._settle(mark))
        return copy

    def _settle(self, mark: Mark) -> None:
        self._is_trusted = True
        self._is_overwritten |= mark.is_overwritten
