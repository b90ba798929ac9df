"""Optimisers."""

import collections
import contextlib
import math
import operator
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from cutekernels.core.checks import FLOATS, check_flag, check_positive
from cutekernels.core.sharded import is_sharded, sum_over_shards
from cutekernels.ops.adamw import Batch, Settings
from cutekernels.ops.adamw.operands import LISTS
from cutekernels.replay.programs import PLAIN_CLASSES

_OWN_OPTIONS = "max_grad_norm", "compensated"
UNSERVED = "amsgrad", "maximize", "differentiable"  # Of PyTorch's.
_gradient_of, _dtype_of = map(operator.attrgetter, ("grad", "dtype"))
_step_of = operator.itemgetter("step")


class AdamW(torch.optim.AdamW):
    """PyTorch's AdamW with clipping, in two passes over the gradients. The two can load each other's state.

    Args:
        params, lr, betas, eps, weight_decay: Those of `torch.optim.AdamW`.
        max_grad_norm: Each step scales the gradients to at most this norm, and leaves `.grad` as it is.
        compensated: A 16-bit parameter keeps what rounding took from its updates, and so follows fp32.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
        compensated: bool = True,
    ) -> None:
        self.max_grad_norm = None if max_grad_norm is None else _check_limit(max_grad_norm)
        self.compensated = check_flag("compensated", compensated)
        super().__init__(params, lr, betas, eps, weight_decay)
        self._start()

    def _start(self) -> None:
        self.grad_norm: Tensor | None = None  # Before clipping, in the last step that clipped.
        self._next_clip: tuple[Tensor, weakref.ref[Tensor]] | None = None  # With a gradient that it is for.
        self._shares: dict[Hashable, _Share] = {}

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in _OWN_OPTIONS}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "grad_norm"):  # It was unpickled, and not given a state dict.
            self._start()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if own := [name for name in _OWN_OPTIONS if name in param_group]:
            raise ValueError(f"{own[0]} is for the whole optimiser; got it in a parameter group")
        with warnings.catch_warnings():  # PyTorch only warns. Two blocks would race.
            warnings.filterwarnings("error", ".*duplicate parameters")
            try:
                super().add_param_group(param_group)
            except UserWarning:
                raise ValueError("params must not hold a parameter twice") from None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        (torch.compiler.disable(self._step) if torch.compiler.is_compiling() else self._step)()
        return loss

    def clip_next_step(self, max_grad_norm: float) -> Tensor:
        """In place of `clip_grad_norm_`, for a loop that wants the norm before it steps. Returns that."""
        with self._taken():
            clip = self._clip(_check_limit(max_grad_norm))
        if (gradient := self._first_gradient()) is not None:
            self._next_clip = clip, weakref.ref(gradient)
        assert self.grad_norm is not None
        return self.grad_norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._next_clip = None
        super().zero_grad(set_to_none)

    def _step(self) -> None:
        with self._taken() as shares:
            clip, measured = self._next_clip or (None, None)
            if measured is None or measured() is not self._first_gradient():
                clip = None if self.max_grad_norm is None else self._clip(self.max_grad_norm)
            for step in [share.ready(self.state, settings, clip) for share, settings in shares]:
                step()
        self._next_clip = None

    def _first_gradient(self) -> Tensor | None:
        weights = (each for group in self.param_groups for each in group["params"])
        return next((each.grad for each in weights if each.grad is not None), None)

    @contextlib.contextmanager
    def _taken(self) -> Iterator[list[tuple["_Share", Settings]]]:
        """Outside the block, nothing here keeps a gradient or a moment alive."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a step of cutekernels.optim.AdamW cannot be captured in a CUDA graph")
        found = dict(self._find_shares())
        self._shares = {key: self._shares.get(key) or _Share() for key in found}
        try:
            with torch.inference_mode(False), torch.no_grad():
                for key, (_, parameters) in found.items():
                    self._shares[key].take(parameters, self.compensated)
                yield [(self._shares[key], settings) for key, (settings, _) in found.items()]
        finally:
            for each in self._shares.values():
                each.release()

    def _find_shares(self) -> Iterator[tuple[Hashable, tuple[Settings, list[Tensor]]]]:
        for index, group in enumerate(self.param_groups):
            if unserved := [name for name in UNSERVED if group.get(name)]:
                raise ValueError(f"{unserved[0]} must be False; got True in parameter group {index}")
            first, second = map(float, group["betas"])
            settings = Settings(group["lr"], (first, second), group["eps"], group["weight_decay"])
            for key, parameters in _by_kind(
                [each for each in group["params"] if each.grad is not None]
            ).items():
                yield (index, key), (settings, parameters)

    def _clip(self, max_grad_norm: float) -> Tensor:
        """What `clip_grad_norm_` would multiply by."""
        first, *others = [each.sum_of_squares() for each in self._shares.values()] or [torch.zeros(())]
        self.grad_norm = sum((each.to(first.device) for each in others), first).sqrt().float()
        return (max_grad_norm / (self.grad_norm + 1e-6)).clamp_(max=1)


def _check_limit(max_grad_norm: float) -> float:
    """Infinity only measures the norm."""
    return math.inf if max_grad_norm == math.inf else check_positive("max_grad_norm", max_grad_norm)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")


def _by_kind(parameters: list[Tensor]) -> dict[Hashable, list[Tensor]]:
    """By dtype, device and sharding. Most groups have one kind, and then need no loop."""
    is_plain = set(PLAIN_CLASSES).issuperset(map(type, parameters))
    if is_plain and len({*map(_dtype_of, parameters)}) == len({*map(Tensor.get_device, parameters)}) == 1:
        return {(parameters[0].dtype, parameters[0].device): parameters}
    found: dict[Hashable, list[Tensor]] = collections.defaultdict(list)
    for each in parameters:
        found[each.dtype, each.device, *_placement_of(each)].append(each)
    return found


def _placement_of(parameter: Any) -> tuple[Hashable, ...]:
    if is_sharded(parameter):
        return parameter.device_mesh, parameter.placements
    if hasattr(parameter, "__tensor_flatten__"):
        raise TypeError(f"params must be plain tensors or DTensors; got a {type(parameter).__name__}")
    return ()


class _Share:
    """The parameters of one group that have a gradient, and agree in dtype, device and sharding."""

    def __init__(self) -> None:
        self._batch: Batch | None = None
        self._steps = torch.empty(0)  # Each parameter's `step` is a view of it, at one of the addresses.
        self._addresses: list[int] = []
        self._weights: Sequence[Tensor] = ()

    def take(self, parameters: Sequence[Tensor], compensated: bool) -> None:
        """Only their gradients, so that the norm can start while the rest is gathered."""
        if (first := parameters[0]).dtype not in FLOATS:
            raise TypeError(f"params must be real floating-point tensors; got {first.dtype}")
        self._weights, names = parameters, LISTS if compensated and first.itemsize == 2 else LISTS[:-1]
        gradients = self._local([*map(_gradient_of, parameters)])
        if not (self._batch and self._batch.names == names and self._batch.take("gradient", gradients)):
            self._batch = Batch(self._local(parameters), names)
            self._batch.admit("gradient", gradients)

    def release(self) -> None:
        self._weights = ()
        if self._batch:
            self._batch.release()

    def sum_of_squares(self) -> Tensor:
        assert self._batch
        return sum_over_shards(self._batch.sum_of_squares(), self._weights[0])

    def ready(self, state: dict[Tensor, Any], settings: Settings, clip: Tensor | None) -> Callable[[], None]:
        assert self._batch
        states, device, lr = [*map(state.__getitem__, self._weights)], self._weights[0].device, settings.lr
        for name in self._batch.names[1:]:
            given = self._weights if name == "weight" else _state_of(name, states, self._weights)
            if not self._batch.take(name, tensors := self._local(given)):
                self._batch.admit(name, tensors)
        self._gather_steps(states, device)
        if isinstance(lr, Tensor):
            settings = settings._replace(lr=_moved(lr.reshape(()), device))
        launch = self._batch.ready(self._steps, settings, clip if clip is None else clip.to(device))

        def step() -> None:
            launch()
            torch.autograd.graph.increment_version(self._weights)

        return step

    def _local(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        first = self._weights[0]
        return [_shard_of(each, first) for each in tensors] if is_sharded(first) else tensors

    def _gather_steps(self, states: Sequence[dict[str, Any]], device: torch.device) -> None:
        with contextlib.suppress(KeyError, TypeError):  # One is missing, or is a number.
            if [*map(Tensor.data_ptr, map(_step_of, states))] == self._addresses:
                return
        given = [torch.as_tensor(each.get("step", 0), dtype=torch.float32) for each in states]
        if len({each.device for each in given}) > 1:
            given = [_moved(each, device) for each in given]
        self._steps = _moved(torch.stack(given), device)
        for each, step in zip(states, views := self._steps.unbind(), strict=True):
            each["step"] = step
        self._addresses = [*map(Tensor.data_ptr, views)]


def _state_of(name: str, states: Sequence[dict[str, Any]], parameters: Sequence[Tensor]) -> list[Tensor]:
    try:
        return [*map(operator.itemgetter(name), states)]
    except KeyError:
        for each, parameter in zip(states, parameters, strict=True):
            if name not in each:
                each[name] = torch.zeros_like(parameter)
        return _state_of(name, states, parameters)


def _shard_of(tensor: Any, like: Any) -> Tensor:
    if tensor.placements != like.placements:  # Only a gradient can be, as a partial sum is.
        tensor = tensor.redistribute(placements=like.placements)
    shard = tensor.to_local()
    return shard.wait() if hasattr(shard, "wait") else shard
