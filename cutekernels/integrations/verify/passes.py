"""Forward and backward passes of a model that can be compared with each other, and that leave no trace.

A deep model magnifies each rounding, until two right passes in bf16 give gradients a tenth apart. So later
passes are held to the first one: where a tensor or its gradient enters or leaves a patched module, theirs is
noted for comparison, and the first pass's takes its place. Each difference then comes from one module.
"""

import collections
import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch.overrides import TorchFunctionMode

from cutekernels._compat import accumulation_hooks
from cutekernels.core.sharded import is_sharded
from cutekernels.core.tensors import autocast_dtype
from cutekernels.dispatch.attributes import attributes_kept
from cutekernels.dispatch.context import set_to
from cutekernels.integrations.decoder.packing import Packing, packings
from cutekernels.integrations.rewrite.overwrites import not_learning
from cutekernels.integrations.verify.packed import but_for_padding, swap_packed

_LARGEST_COPIED_BUFFER = 2**22  # Elements. Larger ones are quantised weights or tables, which no pass writes.
_Unary = Callable[[Tensor], Tensor]
_Noted = tuple[Tensor, Packing | None]  # With the packing that the layers were last given.


class Results(NamedTuple):
    """All on the CPU."""

    loss: Tensor
    gradients: dict[str, Tensor]
    activations: dict[str, Tensor]  # What enters and leaves the held modules, and the gradients of that.


class Dither:
    """Moves tensors by about one rounding, as another kernel would."""

    def __init__(self, seed: int, is_scaled: bool = False) -> None:
        """With `is_scaled`, the rounding is to 8 bits."""
        self._generator, self._is_scaled = torch.Generator().manual_seed(seed), is_scaled
        self.eps = 0.0  # Of the coarsest dtype that it has met.
        self.called: set[Module] = set()

    def __call__(self, tensor: Tensor) -> Tensor:
        eps = torch.finfo(autocast_dtype(tensor) or tensor.dtype).eps
        self.eps = max(self.eps, eps)
        offsets = torch.rand(tensor.shape, generator=self._generator, device="cpu").to(tensor.device) - 0.5
        size = torch.finfo(torch.float8_e4m3fn).eps if self._is_scaled else eps
        return (tensor + tensor * (size * offsets)).to(tensor.dtype)

    def hook(self, module: Module, inputs: object, outputs: object) -> object:
        self.called.add(module)
        return _on_hidden_states(self, outputs)


class Runner:
    """Each pass starts from the same state, with dropout off, and chooses the first pass's experts."""

    def __init__(
        self, models: Mapping[str, Module], loss: Callable[[], object], held: Mapping[str, Module]
    ) -> None:
        """`models` are by the prefix of their names."""
        self._models, self._loss, self._held = models, loss, held
        self._choices: list[_Noted] | None = None
        self._first: dict[str, _Noted] | None = None

    def run(self, dither: _Unary = lambda tensor: tensor) -> Results:
        """`dither` gets what enters each held module."""
        model, holder = ModuleList(self._models.values()), _Holder(self._first or {})
        with state_kept(model), _fresh_gradients(model), torch.enable_grad():
            for module in model.modules():
                module.training = False  # `eval()` may do more, such as bind Hub kernels.
            with (
                holder.hooked(self._held, dither),
                _SameChoices(self._choices) as choices,
                set_to(packings, []),
            ):
                loss = self._loss()
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
                raise ValueError(
                    f"loss must give one number from the outputs, or batch hold labels; got {got}"
                )
            if loss.requires_grad:
                loss.backward()
            if self._first is None:
                self._first, self._choices = holder.noted, choices.made
            parameters = (p for prefix, one in self._models.items() for p in one.named_parameters(prefix))
            gradients = {name: _on_cpu(each.grad) for name, each in parameters if each.grad is not None}
            return Results(_on_cpu(loss), gradients, {name: each for name, (each, _) in holder.noted.items()})


def _last_packing() -> Packing | None:
    return next(reversed(packings.get() or ()), None)


class _Holder:
    def __init__(self, first: Mapping[str, _Noted]) -> None:
        self._first, self.noted = first, dict[str, _Noted]()

    def hooked(self, modules: Mapping[str, Module], dither: _Unary) -> contextlib.ExitStack:
        hooks = contextlib.ExitStack()
        for name, module in modules.items():
            enter, leave = functools.partial(self._enter, name, dither), functools.partial(self._leave, name)
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
        return hooks

    def _enter(self, name: str, dither: _Unary, module: Module, *given: object) -> tuple[Any, ...]:
        """`given` are the positional arguments and the keywords."""

        def hold(tensor: Tensor) -> Tensor:
            return dither(self._hold(f"{name} input", tensor))

        return tuple(_on_hidden_states(hold, each) for each in given)

    def _leave(self, name: str, module: Module, inputs: object, outputs: object) -> object:
        return _on_hidden_states(functools.partial(self._hold, f"{name} output"), outputs)

    def _hold(self, place: str, tensor: Tensor) -> Tensor:
        names = (place if count == 1 else f"{place} {count}" for count in itertools.count(1))
        name = next(name for name in names if name not in self.noted)  # A module may be called again.
        held = self._swap(name, packing := _last_packing(), tensor)
        if held.requires_grad:
            swap = functools.partial(self._swap, f"{name} gradient", packing)
            held.register_hook(lambda grad: None if grad is None else swap(grad, is_gradient=True))
        return held

    def _swap(self, name: str, packing: Packing | None, tensor: Tensor, is_gradient: bool = False) -> Tensor:
        self.noted[name], held = (_on_cpu(tensor), packing), tensor.clone()
        if name in self._first:
            first, packing = self._first[name]
            if first.shape == held.shape:
                self.noted[name] = but_for_padding(self.noted[name][0], first, packing), packing
                held.detach().copy_(first)
            elif packing and swap_packed(packed := first.clone(), held.detach(), packing, is_gradient):
                self.noted[name] = packed, packing
        return held


def _on_hidden_states(function: _Unary, values: Any) -> Any:
    """A module's arguments or results, with the function applied to the first of them."""
    if type(values) is tuple and values:
        return _on_hidden_states(function, values[0]), *values[1:]
    if type(values) is dict and "hidden_states" in values:
        return values | {"hidden_states": _on_hidden_states(function, values["hidden_states"])}
    return function(values) if type(values) is Tensor and values.is_floating_point() else values


@contextlib.contextmanager
def state_kept(model: Module) -> Iterator[None]:
    """Each module gets back its class, its attributes and its buffers, and the generators their state."""
    devices = sorted({each.device.index for each in model.parameters() if each.is_cuda})
    contents = [(each, each.clone()) for each in model.buffers() if each.numel() <= _LARGEST_COPIED_BUFFER]
    drawn = random.getstate()
    try:
        with attributes_kept(model), torch.random.fork_rng(devices), not_learning():
            yield
    finally:
        random.setstate(drawn)
        for buffer, before in contents:
            buffer.data.copy_(before)


@contextlib.contextmanager
def _fresh_gradients(model: Module) -> Iterator[None]:
    """An optimiser that steps in the backward pass waits meanwhile."""
    kept = [(each, each.grad, dict(accumulation_hooks(each))) for each in model.parameters()]
    for parameter, _, _ in kept:
        parameter.grad = None
        accumulation_hooks(parameter).clear()
    try:
        yield
    finally:
        for parameter, gradient, hooks in kept:
            parameter.grad = gradient
            accumulation_hooks(parameter).update(hooks)


def _on_cpu(tensor: Any) -> Tensor:
    return (tensor.full_tensor() if is_sharded(tensor) else tensor).detach().to_dense().to("cpu", copy=True)


class _SameChoices(TorchFunctionMode):
    """A rounding can tip a router's `topk`, and another expert then gives quite another gradient."""

    def __init__(self, earlier: list[_Noted] | None) -> None:
        self._earlier, self.made = collections.deque(earlier or ()), list[_Noted]()

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk):
            return result
        if self._earlier:
            (earlier, packing), indices = self._earlier.popleft(), result.indices.clone()
            if earlier.shape == indices.shape:
                indices = earlier
            elif packing:
                swap_packed(earlier.clone(), indices, packing)
            given = dict(zip(("input", "k", "dim"), args, strict=False)) | (kwargs or {})
            result = type(result)((given["input"].gather(given.get("dim", -1), indices), indices.clone()))
        self.made.append((result.indices.clone(), _last_packing()))  # A router may mask its indices in place.
        return result
