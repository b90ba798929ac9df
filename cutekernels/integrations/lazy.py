"""Logits that are computed only if someone reads them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cutekernels.integrations.classes import hooks_of
from cutekernels.ops._sharded import is_sharded

Step = tuple[Any, ...]  # A method's name and its arguments.


@dataclasses.dataclass(slots=True)
class _Progress:
    differentiated: bool = False

    def __call__(self, gradient: Tensor) -> None:
        self.differentiated = True


class Projection:
    """A call of the head that has been put off."""

    def __init__(self, head: Any, hidden: Tensor) -> None:
        self.head, self.hidden = head, hidden
        self.device_type = "cpu" if hidden.is_meta else hidden.device.type
        self.autocasts = torch.is_autocast_enabled(self.device_type)
        self.dtype = torch.get_autocast_dtype(self.device_type) if self.autocasts else hidden.dtype
        self.loss: Tensor | None = None
        self.value: Tensor | None = None
        self._progress: _Progress | None = None

    def call_head(self, *criterion: Callable[..., Tensor]) -> Tensor:
        """With its hooks: under FSDP2 the head has its weight only during a call of its own."""
        return torch.nn.Module.__call__(self.head, self.hidden, *criterion)

    def watch(self, loss: Tensor) -> None:
        """After this loss's backward pass it is too late to compute."""
        self.loss = loss
        if torch.compiler.is_compiling():  # A graph cannot hold a hook that sets a flag.
            self.loss = loss.clone()  # The caller may scale the loss in place, which changes its node.
        elif loss.requires_grad:
            self._progress = _Progress()
            loss.register_hook(self._progress)

    def compute(self) -> Tensor:
        if self.value is None:
            if self._is_late():
                raise RuntimeError(
                    "outputs.logits was first read after the backward pass, when the weights may have moved. "
                    'Read it before, or pass logits="always" to cutekernels.patch.'
                )
            if is_sharded(self.head.weight) and not hooks_of(self.head):
                raise RuntimeError(
                    "outputs.logits was first read after FSDP had sharded the head's weight again. "
                    'Apply fully_shard to the head too, or pass logits="always" to cutekernels.patch.'
                )
            # A first reader under no_grad must not cost the second its gradient.
            trains = torch.is_grad_enabled() or (self.loss is not None and self.loss.requires_grad)
            autocast = torch.autocast(
                self.device_type, self.dtype if self.autocasts else None, self.autocasts
            )
            with torch.set_grad_enabled(trains), autocast:
                self.value = self.call_head()
        return self.value

    def _is_late(self) -> bool:
        if self._progress is not None:
            return self._progress.differentiated
        if self.loss is None or torch.compiler.is_compiling():
            return False
        try:  # A backward pass frees what the compiled graph saved.
            getattr(self.loss.grad_fn, "saved_tensors", None)
        except RuntimeError:
            return True
        return False


class LazyLogits:
    """Stands in for `outputs.logits`. Any PyTorch function, method or operator computes the real tensor.

    It is no subclass of Tensor, which would break a compiled graph.
    """

    def __init__(self, projection: Projection, steps: tuple[Step, ...] = ()) -> None:
        self._projection, self._steps = projection, steps
        self._value: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._projection.hidden.shape[:-1], self._projection.head.out_features))

    @property
    def ndim(self) -> int:
        return self._projection.hidden.ndim

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if ("float",) in self._steps else self._projection.dtype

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

    def float(self) -> "LazyLogits":
        """Accelerate calls this on every output."""
        return LazyLogits(self._projection, (*self._steps, ("float",)))

    # The model's own softcapping, which comes before its loss, is noted for the fused loss to apply.

    def __truediv__(self, other: Any) -> Any:
        return self._note("div", other)

    def __mul__(self, other: Any) -> Any:
        return self._note("mul", other)

    def _note(self, name: str, *args: Any) -> Any:
        if self._projection.loss is None and all(isinstance(arg, (int, float)) for arg in args):
            return LazyLogits(self._projection, (*self._steps, (name, *args)))
        return getattr(self._tensor(), name)(*args)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0]._note("tanh")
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
        if self._value is None:
            value = self._projection.compute()
            for name, *args in self._steps:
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


def unread_projection(logits: Any) -> tuple[Projection, float | None] | None:
    """The projection and the softcap, if these logits are no more than that and have not been computed."""
    if not isinstance(logits, LazyLogits) or logits._projection.value is not None:
        return None
    steps = logits._steps
    if not steps:
        return logits._projection, None
    cap = steps[0][-1]
    return (logits._projection, cap) if steps == (("div", cap), ("tanh",), ("mul", cap)) else None
