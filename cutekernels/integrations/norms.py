"""Norms: PyTorch's own, and those that a model defines, whose style a probe finds."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels import nn
from cutekernels.core.tensors import autocast_dtype
from cutekernels.integrations.classes import (
    Change,
    Promise,
    UnsafeError,
    change_of,
    has_torchs_forward,
    while_patched,
)
from cutekernels.integrations.forwards import layers
from cutekernels.integrations.probes import (
    are_close,
    numbers,
    probing,
    remembered,
    run_plainly,
    settings_of,
    stand_in,
)
from cutekernels.ops.norm import layer_norm, rms_norm

_TORCH_NORMS: dict[str, tuple[Any, Any]] = {
    "rms_norm": (torch.nn.RMSNorm, nn.run_rms_norm),
    "layer_norm": (torch.nn.LayerNorm, nn.LayerNorm.forward),
    "group_norm": (torch.nn.GroupNorm, nn.GroupNorm.forward),
}
_TELLTALES = {"rsqrt", "rms_norm", "layer_norm"}
_WRITTEN_EPS = (1e-5, 1e-6)  # For a norm that has its eps in its code.
_ANY_WIDTH = 16


class NormStyle(NamedTuple):
    op: str  # "rms_norm" or "layer_norm".
    eps: str | float  # The attribute that holds it, or its value.
    offset: float
    weighted: bool
    biased: bool
    casting_mode: str = "fp32"
    widens: bool = False  # Whether the result takes the dtype of a wider weight.

    def weight_of(self, module: Any) -> Any:
        return module.weight if self.weighted else None

    def eps_of(self, module: Any) -> float:
        return getattr(module, self.eps) if isinstance(self.eps, str) else self.eps

    def keeps_dtype(self, module: Any, x: Tensor) -> bool:
        """Under autocast, the next product would only narrow a wider result again."""
        return not self.widens or x.dtype == module.weight.dtype or autocast_dtype(x) is not None

    def run(self, module: Any, x: Tensor) -> Tensor:
        weight, eps = self.weight_of(module), self.eps_of(module)
        if self.op == "rms_norm":
            y = rms_norm(x, weight, eps, offset=self.offset, casting_mode=self.casting_mode)
        else:
            scale = weight + self.offset if self.offset else weight
            y = layer_norm(x, scale, module.bias if self.biased else None, eps)
        return y if self.keeps_dtype(module, x) else y.to(torch.result_type(y, weight))


@dataclasses.dataclass(frozen=True)
class Norm(Change):
    names = (*_TORCH_NORMS, "llama_norm", "gemma_norm", "own_norm")

    style: NormStyle | None = None  # None for PyTorch's norms and ours.

    @classmethod
    def revived(cls, module: Module, stock: Any, name: str) -> Change:
        return prove_norm(module, stock)

    def attributes(self, stock: Any) -> dict[str, Any]:
        style = self.style

        def forward(module: Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
            assert style is not None
            return style.run(module, *args, *kwargs.values())

        if style is not None:
            return {"forward": while_patched(stock, forward)}
        ours = stock.forward if self.name == "own_norm" else _TORCH_NORMS[self.name][1]
        return {"forward": while_patched(stock, ours)}


def style_of(module: Module) -> NormStyle | None:
    """That of a patched norm."""
    change = change_of(module)
    return change.style if isinstance(change, Norm) else None


def may_be_norm(module: Module, stock: Any) -> bool:
    """Whether to try the proof."""
    if issubclass(stock, tuple(base for base, _ in _TORCH_NORMS.values())):
        return True
    if next(module.children(), None) is not None or has_torchs_forward(stock):
        return False
    code = getattr(inspect.unwrap(stock.forward), "__code__", None)
    return "norm" in stock.__name__.lower() or not _TELLTALES.isdisjoint(code.co_names if code else ())


def prove_norm(module: Module, stock: Any) -> Norm:
    if issubclass(stock, (nn.RMSNorm, nn.LayerNorm, nn.GroupNorm)):
        return Norm("own_norm")  # It only gains a name for its records.
    for op, (base, _) in _TORCH_NORMS.items():
        homes = {getattr(each, "__globals__", {}).get("__name__") for each in layers(stock.forward)}
        if stock.forward is base.forward and homes == {base.__module__}:
            return Norm(op, (Promise("norm", op),))
    if len(inspect.signature(stock.forward).parameters) != 2:
        raise UnsafeError("its forward takes more than the input")
    style = _find_style(_Likeness.of(module, stock))
    return Norm("gemma_norm" if style.offset else "llama_norm", (Promise("norm", style.op),), style)


class _Likeness(NamedTuple):
    """All that a probe is given of a norm. A forward pass that needs more fails the probe."""

    stock: Any
    settings: tuple[tuple[str, Any], ...]
    parameters: tuple[str, ...]
    width: int

    @classmethod
    def of(cls, module: Module, stock: Any) -> "_Likeness":
        settings = settings_of(module)
        shape: tuple[int, ...] = ()
        if isinstance(declared := vars(module).get("normalized_shape"), (tuple, list)):
            shape = settings["normalized_shape"] = tuple(declared)
        parameters = tuple(
            name for name in ("weight", "bias") if isinstance(getattr(module, name, 0), Tensor)
        )
        shape = getattr(module, parameters[0]).shape if parameters else shape
        if len(shape) > 1:
            raise UnsafeError(f"it normalises or scales by {len(shape)} dimensions")
        # ZeRO-3 leaves an empty tensor in a parameter's place.
        return cls(stock, tuple(settings.items()), parameters, sum(shape) or _ANY_WIDTH)

    def build(self, style: NormStyle, dtype: torch.dtype, training: bool = True) -> Any:
        settings = {"weight": None, "bias": None} | dict(self.settings) | {"training": training}
        module = stand_in(self.stock, settings)
        for seed, name in enumerate(self.parameters, 1):
            vars(module)[name] = numbers(self.width, seed=seed).to(dtype)
        if isinstance(style.eps, str):
            vars(module)[style.eps] = 3e-6
        return module

    def candidates(self) -> Iterator[NormStyle]:
        weighted, biased = "weight" in self.parameters, "bias" in self.parameters
        ops = ("layer_norm",) if biased else ("rms_norm", "layer_norm")
        held: list[str | float] = [name for name, value in self.settings if isinstance(value, float)]
        for eps, op, offset in itertools.product([*held, *_WRITTEN_EPS], ops, (0.0, 1.0)[: 1 + weighted]):
            yield NormStyle(op, eps, offset, weighted, biased)
            if weighted and not (offset or biased):  # It may keep a weight that it does not use.
                yield NormStyle(op, eps, offset, weighted=False, biased=False)


@remembered
def _find_style(likeness: _Likeness) -> NormStyle:
    with probing():
        for style in likeness.candidates():
            if _fits(likeness, style):
                return _with_roundings(likeness, style)
    raise UnsafeError("its forward is neither an RMSNorm nor a LayerNorm over the last dimension")


def _fits(likeness: _Likeness, style: NormStyle) -> bool:
    """On inputs so small that eps matters, and on large ones."""
    for training, size, rows in ((True, 2e-3, (2, 3)), (False, 50.0, (5,)), (True, 1.0, (2, 3, 2))):
        module, x = (
            likeness.build(style, torch.float32, training),
            size * (numbers(*rows, likeness.width) + 1),
        )
        if not are_close(run_plainly(likeness.stock.forward, module, x), _formula(style, module, x)):
            return False
    return True


def _with_roundings(likeness: _Likeness, style: NormStyle) -> NormStyle:
    """Where it rounds in 16 bits, and which dtype it returns when its input's and its weight's differ."""
    x, half, full = numbers(64, likeness.width), torch.bfloat16, torch.float32

    def result(dtype: torch.dtype, weights: torch.dtype) -> Any:
        return run_plainly(likeness.stock.forward, likeness.build(style, weights), x.to(dtype))

    alike, narrower, wider = result(half, half), result(full, half), result(half, full)
    if getattr(alike, "dtype", half) != half or getattr(narrower, "dtype", full) != full:
        raise UnsafeError("its result does not have its input's dtype")
    if alike is not None and style.op == "rms_norm":
        module = likeness.build(style, half)
        styles = (style._replace(casting_mode=mode) for mode in ("fp32", "llama"))
        style = max(styles, key=lambda each: int((_formula(each, module, x.to(half)) == alike).sum()))
    return style._replace(widens=getattr(wider, "dtype", half) == full)


def _formula(style: NormStyle, module: Any, x: Tensor) -> Tensor:
    y = x.float() - (x.float().mean(-1, keepdim=True) if style.op == "layer_norm" else 0.0)
    y = y * (y.square().mean(-1, keepdim=True) + style.eps_of(module)).rsqrt()
    if style.casting_mode == "llama":
        y = y.to(x.dtype).float()
    if style.weighted:
        y = y * (style.offset + module.weight.float())
    return (y + module.bias if style.biased else y).to(x.dtype)
