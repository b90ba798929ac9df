"""Reads a projection, which may be one of PEFT's LoRA layers, as the tensors that `linear` takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels.core.tensors import autocast_dtype
from cutekernels.integrations.forwards import hooks_of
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


class Reading(NamedTuple):
    """A projection's result: that of `linear`, or `module`'s own plus the terms of any adapters."""

    module: Any
    weight: Any = None  # A tensor, unless the module has to be called.
    bias: Tensor | None = None
    adapters: tuple[Adapter, ...] = ()
    problem: str | None = None


def is_lora(module: Any) -> bool:
    """Whether it is any of the layers of PEFT's LoRA, even one that we cannot fuse."""
    return type(module).__module__.startswith("peft.tuners.lora.") and hasattr(module, "base_layer")


def is_plain(module: Any) -> bool:
    """A plain linear layer. Its weight may be a DTensor, which FSDP replaces for the length of a call."""
    return type(module) is torch.nn.Linear and type(module.weight).__name__ in (*_PLAIN, "DTensor")


def problem_of(module: Any, lora: bool) -> str | None:
    """Why a projection has to be called as a module, whatever its input."""
    if hooks_of(module):
        return HOOKED
    kind = type(module)
    if not kind.__module__.startswith("peft."):
        return None
    if (kind.__module__, kind.__name__) not in _LORA_LAYERS:
        return VARIANT
    if not lora:
        return UNASKED
    if not all(name in _LORA_NAMES for name in kind.forward.__code__.co_names):
        return "this version of PEFT has a forward pass that this release does not know"
    if is_plain(base := module.base_layer) and hooks_of(base):
        return HOOKED
    for name in _active(module):
        a, b, dropout = parts = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
        if hooks_of(a) or hooks_of(b) or hooks_of(dropout):
            return HOOKED
        if name in module.lora_variant or not _are_usual(*parts):
            return VARIANT
    return None


def read(module: Any, x: Any, lora: bool) -> Reading:
    """As the projection stands for this call. `lora` says whether adapters may be fused."""
    if problem := problem_of(module, lora) or (None if _are_plain(x) else SHARDED):
        return Reading(module, problem=problem)
    if not is_lora(module):
        return _read_base(module)
    if module.disable_adapters and module.merged:
        module.unmerge()  # As its forward pass does.
    base = _read_base(module.base_layer)
    if base.problem or module.disable_adapters or module.merged:
        return base._replace(module=module) if base.problem else base
    autocast, bias, adapters = autocast_dtype(x), base.bias, []
    for name in _active(module):
        a, b, dropout = module.lora_A[name].weight, module.lora_B[name], module.lora_dropout[name]
        if not _are_plain(a, b.weight):
            return Reading(module, problem=SHARDED)
        if autocast is None and a.dtype != x.dtype and a.dtype.itemsize >= x.dtype.itemsize:
            return Reading(module, problem=WIDER)
        scale, drops = module.scaling[name], dropout.training and type(dropout) is torch.nn.Dropout
        adapters.append(Adapter(a, b.weight, scale, dropout.p if drops else 0.0))
        if b.bias is not None:
            bias = (b.bias * scale if bias is None else bias + b.bias * scale).to(autocast or x.dtype)
    return Reading(base.module, base.weight, bias, tuple(adapters))


def has_wider_adapters(model: Any) -> bool:
    """Whether a 16-bit model has fp32 adapters, as PEFT makes them by default."""
    layers = (module for module in model.modules() if is_lora(module))
    return any(p.dtype == torch.float32 for layer in layers for p in layer.lora_A.parameters()) and any(
        p.dtype in (torch.bfloat16, torch.float16) for p in model.parameters()
    )


def _read_base(module: Any) -> Reading:
    if not is_plain(module):
        return Reading(module)
    weight = module.weight
    return Reading(module, weight, module.bias) if _are_plain(weight) else Reading(module, problem=SHARDED)


def _active(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _are_usual(a: Any, b: Any, dropout: Any) -> bool:
    return (
        is_plain(a)
        and is_plain(b)
        and a.bias is None
        and type(dropout) in (torch.nn.Dropout, torch.nn.Identity)
    )


def _are_plain(*tensors: Any) -> bool:
    return all(type(each).__name__ in _PLAIN and each.layout == torch.strided for each in tensors)
