"""Runs a model on meta tensors, which have shapes and no values."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from cutekernels.dispatch.attributes import attributes_kept
from cutekernels.dispatch.context import set_to


def _no_indices(tensor: Tensor, as_tuple: bool = False) -> Any:
    indices = tensor.new_empty((0, tensor.ndim), dtype=torch.int64)
    return indices.unbind(1) if as_tuple else indices


# A model asks for values mostly to find a shortcut, such as a mask with no padding. It finds none.
_ANSWERS: dict[Any, Callable[..., Any]] = {
    Tensor.__bool__: lambda tensor: False,
    Tensor.__contains__: lambda tensor, element: False,
    Tensor.item: lambda tensor: False if tensor.dtype == torch.bool else 0,
    Tensor.nonzero: _no_indices,
    torch.nonzero: _no_indices,
}
_AUTOCAST = {F.linear, F.scaled_dot_product_attention, torch.matmul, Tensor.matmul, Tensor.__matmul__}
# Each of these refuses the device type "meta", which it takes at this place among its arguments.
_BY_DEVICE_TYPE = [
    (torch.autocast, "__init__", 1),
    (torch, "is_autocast_enabled", 0),
    (torch, "get_autocast_dtype", 0),
]
_stand_in = ContextVar("stand_in", default="meta")


class _Replaced:
    lock, undo, users = threading.Lock(), contextlib.ExitStack(), 0


_replaced = _Replaced()


def on_meta(tensor: Tensor) -> Tensor:
    """With the same strides and alignment."""
    elements = tensor.untyped_storage().nbytes() // tensor.itemsize
    storage = torch.empty(elements, dtype=tensor.dtype, device="meta")
    view = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return view.detach().requires_grad_(tensor.requires_grad)


def with_meta_state(model: Module, function: Callable[[], None]) -> None:
    """Call `function` while meta tensors stand in for the model's parameters and buffers."""
    holder, stand_in = _Holder(model, function), functools.cache(on_meta)
    # Each module comes once. One that is swapped under two names would be left with its stand-ins.
    state = {
        name: stand_in(tensor)
        for prefix, module in holder.named_modules()
        for named in (module.named_parameters, module.named_buffers)
        for name, tensor in named(prefix, recurse=False, remove_duplicate=False)
    }
    with attributes_kept(model):
        for (
            module
        ) in model.modules():  # What it stores for later, such as a table, must not outlast the call.
            own = vars(module)
            own.update({name: each.copy() for name, each in own.items() if type(each) is list})
        torch.func.functional_call(holder, state, (), tie_weights=False)


class _Holder(Module):
    def __init__(self, model: Module, function: Callable[[], None]) -> None:
        super().__init__()
        self.model, self.forward = model, function


class WithoutValues(TorchFunctionMode):
    """Answers a model's questions about values, and does for its matmuls what autocast would."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _ANSWERS and args[0].is_meta:
            return _ANSWERS[function](*args, **kwargs or {})
        if function.__name__ == "_grouped_mm":  # On meta tensors it takes bf16 alone.
            left, right, *rest = args
            return function(left.bfloat16(), right.bfloat16(), *rest, **kwargs or {}).to(left.dtype)
        if function in _AUTOCAST and (dtype := autocast_dtype_on(self._device_type)):
            args = [t.to(dtype) if isinstance(t, Tensor) and t.is_floating_point() else t for t in args]
        try:
            return function(*args, **kwargs or {})
        except NotImplementedError as error:
            raise ValueError(
                f"op needs values for {function.__name__}. Run it under cutekernels.trace() instead."
            ) from error


@contextlib.contextmanager
def autocast_for_meta(device_type: str) -> Iterator[None]:
    """A model that reads or sets autocast for its tensors' device gets that of `device_type`.

    No mode sees those calls, so the functions are replaced for as long as any thread is in this block.
    """
    with _replaced.lock:
        for owner, name, place in () if _replaced.users else _BY_DEVICE_TYPE:
            _replaced.undo.callback(setattr, owner, name, function := getattr(owner, name))
            setattr(owner, name, _redirected(function, place))
        _replaced.users += 1
    try:
        with set_to(_stand_in, "cpu" if device_type == "meta" else device_type):
            yield
    finally:
        with _replaced.lock:
            _replaced.users -= 1
            if not _replaced.users:
                _replaced.undo.close()


def _redirected(function: Callable[..., Any], place: int) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if args[place : place + 1] == ("meta",):
            args = (*args[:place], _stand_in.get(), *args[place + 1 :])
        elif kwargs.get("device_type") == "meta":
            kwargs["device_type"] = _stand_in.get()
        return function(*args, **kwargs)

    return call


def autocast_dtype_on(device_type: str) -> torch.dtype | None:
    is_on = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None
