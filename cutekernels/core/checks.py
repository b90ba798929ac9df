"""Argument checks. They run ahead of the dispatcher, so every backend gives the same errors."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from cutekernels.replay.specs import TensorSpec

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
AUTOCAST_FLOATS = FLOATS[:-1]  # It leaves float64 alone.
LARGEST = torch.finfo(torch.float32).max  # Kernels take their numbers in fp32.
SCALES = 1e-30, 1e30  # Between these, a factor and its reciprocal both leave fp32 some room.


def check_tensor(name: str, value: object, dtypes: Collection[torch.dtype] = FLOATS) -> None:
    if not isinstance(value, (Tensor, TensorSpec)):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}; got {value.dtype}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor; got a sparse or nested one")


def check_rows(name: str, value: Tensor) -> None:
    """A floating-point tensor whose last dimension is a row."""
    check_tensor(name, value)
    if not value.ndim:
        raise ValueError(f"{name} must have at least one dimension; got a scalar")


def check_classes(name: str, value: Tensor, dim: int = -1) -> None:
    check_rows(name, value)
    if not value.shape[dim]:
        raise ValueError(f"{name} must have at least one class; got shape {tuple(value.shape)}")


def check_constant(name: str, value: Tensor | None) -> None:
    if value is not None and value.requires_grad:
        raise ValueError(f"{name} must not require a gradient, since it gets none. Pass {name}.detach()")


def check_beside(
    name: str, value: Any, x: Tensor, shape: Sequence[int], dtypes: Collection[torch.dtype] = FLOATS
) -> None:
    """A tensor of the given shape, on the device of `x`."""
    check_tensor(name, value, dtypes)
    if value.shape != shape:
        raise ValueError(
            f"{name} must have shape {tuple(shape)} for an input of shape {tuple(x.shape)}; "
            f"got {tuple(value.shape)}"
        )
    check_device(name, value, x)


def check_sizes(
    name: str, value: Tensor, x: Tensor, dtypes: Collection[torch.dtype], **sizes: int | None
) -> int:
    """A tensor on the device of `x`, with these sizes, of which None is any. Returns its first size."""
    check_tensor(name, value, dtypes)
    if value.ndim != len(sizes) or any(
        size is not None and size != found for size, found in zip(sizes.values(), value.shape, strict=True)
    ):
        wanted = ", ".join(role if size is None else f"{role}={size}" for role, size in sizes.items())
        raise ValueError(f"{name} must have shape ({wanted}); got {tuple(value.shape)}")
    check_device(name, value, x)
    return value.shape[0]


def check_boundaries(cu_seqlens: Tensor, x: Tensor) -> None:
    """Those of the samples that lie end to end in `x`, whose first dimension is the batch."""
    check_tensor("cu_seqlens", cu_seqlens, (torch.int32, torch.int64))
    check_device("cu_seqlens", cu_seqlens, x)
    if cu_seqlens.ndim != 1 or not cu_seqlens.shape[0]:
        raise ValueError(f"cu_seqlens must have shape (samples + 1,); got {tuple(cu_seqlens.shape)}")
    if x.shape[0] != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1, with samples end to end; got {x.shape[0]}")


def check_device(name: str, value: Tensor, x: Tensor) -> None:
    if value.device != x.device:
        raise ValueError(f"{name} must be on the input's device, {x.device}; got {value.device}")


def check_unexpanded(name: str, value: Tensor) -> None:
    strides = tuple(map(value.stride, range(value.ndim)))
    if any(size > 1 and stride == 0 for size, stride in zip(value.shape, strides, strict=True)):
        raise ValueError(f"{name} must not be an expanded tensor; got strides {strides}")


def check_number(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> float:
    """A number that is finite in fp32, returned as a float."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}")
    if not -LARGEST <= (value if isinstance(value, int) else float(value)) <= LARGEST:
        raise ValueError(f"{name} must be finite in fp32, at most {LARGEST:.2g} in size; got {value}")
    _check_bounds(name, value := float(value), least, most)
    return value


def check_positive(name: str, value: object, least: float = 0.0, most: float = LARGEST) -> float:
    if (value := check_number(name, value)) <= 0:
        raise ValueError(f"{name} must be greater than 0; got {value}")
    _check_bounds(name, value, least, most)
    return value


def check_scale(name: str, value: object) -> float:
    """A number that a kernel may multiply or divide by."""
    return check_positive(name, value, *SCALES)


def check_integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    is_number = isinstance(value, (numbers.Real, torch.SymInt))
    if not is_number or value % 1 != 0:
        raise TypeError(f"{name} must be an integer; got {value!r}")
    _check_bounds(name, int(value), least, most)
    return int(value)


def _check_bounds(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {allowed}; got {value}")


def check_parameters(x: Tensor, size: int, **parameters: Tensor | None) -> None:
    """Each is None, or a vector of this size on the device of `x`."""
    for name, value in parameters.items():
        if value is not None:
            check_beside(name, value, x, (size,))


def check_casting_mode(value: object) -> bool:
    """Whether the normalised value is rounded before it is scaled."""
    check_choice("casting_mode", value, ("fp32", "llama", "gemma"))
    return value == "llama"


def check_flag(name: str, value: object) -> bool:
    if isinstance(value, Tensor) or value not in (True, False):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def check_choice(name: str, value: object, choices: Sequence[str | None]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
