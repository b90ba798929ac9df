"""Reads a projection, which may be one of PEFT's LoRA layers, as the tensors that `linear` takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Dropout, Identity, Linear

from cutekernels._compat import submodules
from cutekernels.core.tensors import autocast_dtype
from cutekernels.integrations.forwards import is_hooked
from cutekernels.ops.linear import Adapter

HOOKED = "a projection has a hook, as it does under tensor parallelism or as an FSDP unit"
SHARDED = "a projection's input or weight is a DTensor, or another kind than a plain tensor"
OWN_PRODUCT = "a projection is quantised, or is not a plain torch.nn.Linear"
VARIANT = "an adapter is DoRA, or another kind than plain LoRA on a linear layer"
UNASKED = "a projection has an adapter, and cutekernels.patch was given lora=False"
WIDER = (
    "PEFT runs adapters that are wider than their input at their own precision. "
    "The fast way is autocast, as in Trainer(bf16=True), or bf16 adapters"
)
BY_CHOICE = (VARIANT, UNASKED, WIDER)  # The user's choice of adapters, which is no fault of the patch.

_LORA_LAYERS = {
    ("peft.tuners.lora.layer", "Linear"),
    ("peft.tuners.lora.bnb", "Linear4bit"),
    ("peft.tuners.lora.bnb", "Linear8bitLt"),
    ("peft.tuners.lora.torchao", "TorchaoLoraLinear"),
}
# All that their forward passes name. One that names anything else may have state that we do not follow.
_LORA_NAMES = frozenset(
    """
    _check_forward_args pop VARIANT_KWARG_KEYS _mixed_batch_forward disable_adapters merged unmerge base_layer
    active_adapters keys lora_A lora_B lora_dropout scaling lora_variant forward _cast_input_dtype
    weight dtype to clone torch is_autocast_enabled
    """.split()  # noqa: SIM905
)
_PLAIN = ("Tensor", "Parameter", "FakeTensor")
_STORED = (*_PLAIN, "DTensor")


class Reading(NamedTuple):
    """A projection's result: that of `linear`, or `module`'s own plus the terms of any adapters."""

    module: Any
    weight: Any = None  # A tensor, unless the module has to be called.
    bias: Tensor | None = None
    adapters: tuple[Adapter, ...] = ()
    problem: str | None = None


def is_lora(module: Any) -> bool:
    """Whether it is any of the layers of PEFT's LoRA, even one that we cannot fuse."""
    return type(module).__module__.startswith("peft.tuners.lora.") and "base_layer" in submodules(module)


def is_plain(module: Any) -> bool:
    """A plain linear layer. Its weight may be a DTensor, which FSDP replaces for the length of a call."""
    return (
        type(module) is Linear
        and type(module.weight).__name__ in _STORED
        and module.weight.layout == torch.strided
    )


def problem_of(module: Any, lora: bool) -> str | None:
    """Why a projection has to be called as a module, whatever its input."""
    return _open(module, lora).problem


def read(module: Any, x: Any, lora: bool) -> Reading:
    """As the projection stands for this call. `lora` says whether adapters may be fused."""
    problem, base, active = _open(module, lora)
    weight = base.weight if type(base) is Linear else None
    if problem or type(x).__name__ not in _PLAIN or type(weight).__name__ == "DTensor":
        return Reading(module, problem=problem or SHARDED)
    weight, bias = (weight, base.bias) if type(weight).__name__ in _PLAIN else (None, None)
    if base is not module and (module.disable_adapters or module.merged):
        if module.disable_adapters and module.merged:
            module.unmerge()  # As its forward pass does.
        return Reading(base, weight, bias)
    autocast, adapters = autocast_dtype(x) if active else None, []
    for adapter, extra in active:
        dtype = adapter.a.dtype
        if type(adapter.a).__name__ not in _PLAIN or type(adapter.b).__name__ not in _PLAIN:
            return Reading(module, problem=SHARDED)
        if autocast is None and dtype != x.dtype and dtype.itemsize >= x.dtype.itemsize:
            return Reading(module, problem=WIDER)
        if extra is not None:
            bias = (extra * adapter.scale + (0 if bias is None else bias)).to(autocast or x.dtype)
        adapters.append(adapter)
    return Reading(base, weight, bias, tuple(adapters))


def has_wider_adapters(model: Any) -> bool:
    """Whether a 16-bit model has fp32 adapters, as PEFT makes them by default."""
    layers = (module for module in model.modules() if is_lora(module))
    return any(p.dtype == torch.float32 for layer in layers for p in layer.lora_A.parameters()) and any(
        p.dtype in (torch.bfloat16, torch.float16) for p in model.parameters()
    )


class _Opened(NamedTuple):
    problem: str | None
    base: Any = None  # The module that makes the main product.
    active: Sequence[tuple[Adapter, Tensor | None]] = ()  # Each with the bias that follows its `b`.


def _open(module: Any, lora: bool) -> _Opened:
    if is_hooked(module):
        return _Opened(HOOKED)
    kind = type(module)
    if not kind.__module__.startswith("peft."):
        return _Opened(None, module)
    if (kind.__module__, kind.__name__) not in _LORA_LAYERS:
        return _Opened(VARIANT)
    if not lora:
        return _Opened(UNASKED)
    if not _LORA_NAMES.issuperset(kind.forward.__code__.co_names):
        return _Opened("this version of PEFT has a forward pass that this release does not know")
    parts, active = submodules(module), []
    if type(base := parts["base_layer"]) is Linear and is_hooked(base):
        return _Opened(HOOKED)
    for name in module.active_adapters:
        if (a := submodules(parts["lora_A"]).get(name)) is None:
            continue
        b, dropout = submodules(parts["lora_B"])[name], submodules(parts["lora_dropout"])[name]
        if is_hooked(a) or is_hooked(b) or is_hooked(dropout):
            return _Opened(HOOKED)
        is_usual = type(a) is Linear and type(b) is Linear and type(dropout) in (Dropout, Identity)
        if name in module.lora_variant or not is_usual or a.bias is not None:
            return _Opened(VARIANT)
        rate = dropout.p if dropout.training and type(dropout) is Dropout else 0.0
        active.append((Adapter(a.weight, b.weight, module.scaling[name], rate), b.bias))
    return _Opened(None, base, active)
