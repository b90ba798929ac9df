"""Keeps the stock delta rule from losing the gradient of a strong decay.

Its PyTorch code takes differences of running sums of the log-decay. A token's difference with itself adds
a large term to the gradient and takes it away again, and in fp32 the true gradient goes with it. That happens
in the same way each time, so no dither shows the error.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode


def wide_decays(layers: Iterable[Module]) -> contextlib.ExitStack:
    """These stock Gated DeltaNet layers have float64 from those sums to their exponentials."""
    hooks, call = contextlib.ExitStack(), contextlib.ExitStack()

    def enter(*given: object) -> None:
        call.enter_context(_WideSums())

    for layer in layers:
        hooks.enter_context(layer.register_forward_pre_hook(enter))
        hooks.enter_context(layer.register_forward_hook(lambda *given: call.close(), always_call=True))
    return hooks


class _WideSums(TorchFunctionMode):
    _has_summed = False

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function is Tensor.cumsum and args[0].dtype == torch.float32 and args[0].ndim == 4:
            self._has_summed, args = True, (args[0].double(), *args[1:])  # `[batch, heads, chunks, tokens]`
        result = function(*args, **kwargs or {})
        return result.float() if function is Tensor.exp and self._has_summed else result
