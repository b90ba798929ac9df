"""Logits that are computed only if someone reads them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutekernels._compat import tree_map_only
from cutekernels.integrations.projection import Projection

Operation = tuple[Any, ...]  # A method's name and its arguments.


class LazyLogits:
    """Stands in for `outputs.logits`. Any PyTorch function, method or operator computes the real tensor.

    It is no subclass of Tensor, which would break a compiled graph.
    """

    def __init__(self, projection: Projection, operations: tuple[Operation, ...] = ()) -> None:
        self._projection, self._operations = projection, operations
        self._value: Tensor | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`Function.apply` asks whether each argument is a tensor, just before it turns gradients off."""
        if "_projection" in vars(self):  # torch.compile also asks objects that it has not initialised.
            self._projection.note_caller()
        return LazyLogits

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._projection.hidden.shape[:-1], self._projection.head.out_features))

    @property
    def ndim(self) -> int:
        return self._projection.hidden.ndim

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if ("float",) in self._operations else self._projection.dtype

    @property
    def device(self) -> torch.device:
        return self._projection.hidden.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"LazyLogits(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    # What a model does to its logits before its loss is noted, for the fused loss to apply.

    def float(self) -> "LazyLogits":
        """Accelerate calls this on every output."""
        return LazyLogits(self._projection, (*self._operations, ("float",)))

    def contiguous(self, *args: Any, **kwargs: Any) -> Any:
        return self._tensor().contiguous(*args, **kwargs) if args or kwargs else self._note("contiguous")

    def tanh(self) -> Any:
        return self._note("tanh")

    def __truediv__(self, other: Any) -> Any:
        return self._note("div", other)

    def __mul__(self, other: Any) -> Any:
        return self._note("mul", other)

    __rmul__ = __mul__

    def _note(self, name: str, *args: Any) -> Any:
        is_open = self._projection.loss is None and self._projection.value is None
        if is_open and all(isinstance(arg, (int, float)) for arg in args):
            return LazyLogits(self._projection, (*self._operations, (name, *args)))
        return getattr(self._tensor(), name)(*args)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        args, kwargs = tree_map_only(cls, cls._tensor, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Libraries ask their arguments for many attributes, which must compute nothing.
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'LazyLogits' object has no attribute {name!r}")
        if callable(getattr(Tensor, name)):
            return functools.partial(_forwarding(name), self)
        return getattr(self._tensor(), name)

    def _tensor(self) -> Tensor:
        self._projection.check_reader()
        if self._value is None:
            with self._projection.modes_of_the_forward_pass():
                value = self._projection.compute()
                for name, *args in self._operations:
                    value = getattr(value, name)(*args)
            self._value = value
        return self._value


def _forwarding(name: str) -> Callable[..., Any]:
    def method(self: LazyLogits, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._tensor(), name)(*args, **kwargs)

    return method


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_OTHERS = ("neg", "pos", "abs", "getitem", "setitem", "iter", "array", "bool")
for _operator in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_COMPARISONS, *_OTHERS):
    if f"__{_operator}__" not in vars(LazyLogits):
        setattr(LazyLogits, f"__{_operator}__", _forwarding(f"__{_operator}__"))


def unread_projection(logits: Any) -> tuple[Projection, dict[str, Any]] | None:
    """The projection and the fused loss's keywords, if those give these logits and none were computed."""
    if not isinstance(logits, LazyLogits) or logits._projection.value is not None:
        return None
    # The logits z become `cap * tanh(z * numerator / denominator)`, or with no tanh just that argument.
    numerator, denominator, cap = 1.0, 1.0, None
    for name, *args in logits._operations:
        if (args and not 0 < args[0] < math.inf) or (name == "tanh" and cap is not None):
            return None
        if name == "tanh":
            cap = 1.0
        elif args and cap is not None:
            cap = cap * args[0] if name == "mul" else cap / args[0]
        elif name == "mul":
            numerator *= args[0]
        elif name == "div":
            denominator *= args[0]
    return logits._projection, {"softcap": cap, "logit_scale": numerator * (cap or 1.0) / denominator}
