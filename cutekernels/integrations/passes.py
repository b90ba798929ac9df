"""Forward and backward passes of a model that can be compared with each other, and that leave no trace."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from cutekernels._compat import accumulation_hooks
from cutekernels.core.sharded import is_sharded
from cutekernels.core.tensors import autocast_dtype

_LARGEST_COPIED_BUFFER = 2**22  # Elements. Larger ones are quantised weights or tables, which no pass writes.


class Results(NamedTuple):
    loss: Tensor
    gradients: dict[str, Tensor]  # On the CPU.


class Runner:
    """Each pass starts from the same state, with dropout off, and chooses the first pass's experts."""

    def __init__(self, model: Module, batch: Mapping[str, Any], loss: Callable[[Any], Any]) -> None:
        self._model, self._batch, self._loss = model, batch, loss
        self._choices: list[Tensor] | None = None

    def run(self) -> Results:
        model = self._model
        devices = sorted({each.device.index for each in model.parameters() if each.is_cuda})
        with state_kept(model), _fresh_gradients(model), torch.random.fork_rng(devices), torch.enable_grad():
            for module in model.modules():
                module.training = False  # `eval()` may do more, such as bind Hub kernels.
            with _SameChoices(self._choices) as choices:
                loss = self._loss(model(**self._batch))
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
                raise ValueError(
                    f"loss must give one number from the outputs, or batch hold labels; got {found}"
                )
            self._choices = choices.made
            if loss.requires_grad:
                loss.backward()
            gradients = {name: _on_cpu(p.grad) for name, p in model.named_parameters() if p.grad is not None}
            return Results(_on_cpu(loss), gradients)


@contextlib.contextmanager
def state_kept(model: Module) -> Iterator[None]:
    """Each module gets back its class, its attributes and its buffers."""
    modules = [
        (each, type(each), dict(vars(each)), dict(each.named_buffers(recurse=False)))
        for each in model.modules()
    ]
    contents = [(each, each.clone()) for each in model.buffers() if each.numel() <= _LARGEST_COPIED_BUFFER]
    try:
        yield
    finally:
        for module, kind, attributes, buffers in modules:
            object.__setattr__(module, "__class__", kind)
            vars(module).clear()
            vars(module).update(attributes)
            for name, buffer in buffers.items():
                setattr(module, name, buffer)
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
    return (tensor.full_tensor() if is_sharded(tensor) else tensor).detach().to_dense().cpu()


class _SameChoices(TorchFunctionMode):
    """A rounding can tip a router's `topk`, and another expert then gives quite another gradient."""

    def __init__(self, earlier: list[Tensor] | None) -> None:
        self._earlier, self.made = collections.deque(earlier or ()), list[Tensor]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk):
            return result
        if self._earlier and (indices := self._earlier.popleft()).shape == result.indices.shape:
            given = dict(zip(("input", "k", "dim"), args, strict=False)) | (kwargs or {})
            result = type(result)((given["input"].gather(given.get("dim", -1), indices), indices.clone()))
        self.made.append(result.indices.clone())  # A router may mask its indices in place.
        return result


class Dither:
    """A forward hook that moves a module's result by about one rounding, as another kernel would."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self.eps = 0.0  # Of the coarsest dtype that it has met.
        self.called: set[Module] = set()

    def __call__(self, module: Module, inputs: Any, outputs: Any) -> Any:
        self.called.add(module)
        result = outputs[0] if type(outputs) is tuple else outputs
        if not (isinstance(result, Tensor) and result.is_floating_point()) or is_sharded(result):
            return outputs
        eps = torch.finfo(autocast_dtype(result) or result.dtype).eps
        self.eps = max(self.eps, eps)
        offsets = torch.rand(result.shape, generator=self._generator, device="cpu").to(result.device) - 0.5
        moved = (result + result * (eps * offsets)).to(result.dtype)
        return (moved, *outputs[1:]) if type(outputs) is tuple else moved
