"""Reads a projection, which may be one of PEFT's LoRA layers, as the tensors that `linear` takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Dropout, Identity, Linear, Parameter

from cutekernels._compat import submodules, weight_and_bias
from cutekernels.core.tensors import Tensors, autocast_dtype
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
PLAIN = ("Tensor", "Parameter", "FakeTensor")  # The names of the classes of tensor that an op takes.
STORED = (*PLAIN, "DTensor")
_Active = Sequence[tuple[Adapter, Tensor | None]]  # Each with the bias that follows its `b`.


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
        and type(module.weight).__name__ in STORED
        and module.weight.layout == torch.strided
    )


def problem_of(module: Any, lora: bool) -> str | None:
    """Why a projection has to be called as a module, whatever its input."""
    return _open(module, lora)[0]


def read_unadapted(modules: Sequence[Any], x: Any) -> Tensors | None:
    """The usual case of `read`, in less host time: each plain layer's weight and then its bias. Else None."""
    tensors: Tensors = ()
    for module in modules:
        if type(module) is not Linear:
            return None
        tensors += weight_and_bias(module)
        if type(tensors[-2]) is not Parameter:
            return None
    return tensors if type(x) is Tensor and not is_hooked(*modules) else None


def read(modules: Sequence[Any], x: Any, lora: bool) -> list[Reading]:
    """As the projections stand for this call. `lora` says whether adapters may be fused."""
    if type(x).__name__ not in PLAIN:
        return [Reading(module, problem=problem_of(module, lora) or SHARDED) for module in modules]
    readings = []
    for module in modules:
        problem, base, active = _open(module, lora)
        weight, bias = weight_and_bias(base) if type(base) is Linear else (None, None)
        if (kind := type(weight).__name__) not in PLAIN:
            weight = bias = None
        if problem or kind == "DTensor":
            readings.append(Reading(module, problem=problem or SHARDED))
        elif base is module:
            readings.append(Reading(base, weight, bias))
        else:
            readings.append(_adapted(module, Reading(base, weight, bias), active, x))
    return readings


def _adapted(layer: Any, base: Reading, active: _Active, x: Tensor) -> Reading:
    is_off, is_merged = layer.disable_adapters, layer.merged
    if is_off or is_merged:
        if is_off and is_merged:
            layer.unmerge()  # As its forward pass does.
        return base
    autocast, bias, adapters = autocast_dtype(x), base.bias, []
    for adapter, extra in active:
        if type(adapter.a).__name__ not in PLAIN or type(adapter.b).__name__ not in PLAIN:
            return Reading(layer, problem=SHARDED)
        if autocast is None and adapter.a.dtype != x.dtype and adapter.a.itemsize >= x.itemsize:
            return Reading(layer, problem=WIDER)
        if extra is not None:
            bias = (extra * adapter.scale + (0 if bias is None else bias)).to(autocast or x.dtype)
        adapters.append(adapter)
    return Reading(base.module, base.weight, bias, tuple(adapters))


def has_wider_adapters(model: Any) -> bool:
    """Whether a 16-bit model has fp32 adapters, as PEFT makes them by default."""
    layers = (module for module in model.modules() if is_lora(module))
    return any(p.dtype == torch.float32 for layer in layers for p in layer.lora_A.parameters()) and any(
        p.dtype in (torch.bfloat16, torch.float16) for p in model.parameters()
    )


def _open(module: Any, lora: bool) -> tuple[str | None, Any, _Active]:
    """Any problem; else the module that makes the main product, and the adapters."""
    kind = type(module)
    if is_hooked(module):
        return HOOKED, None, ()
    if not kind.__module__.startswith("peft."):
        return None, module, ()
    if problem := _problem_of_class(kind, lora):
        return problem, None, ()
    parts, active = submodules(module), []
    if type(base := parts["base_layer"]) is Linear and is_hooked(base):
        return HOOKED, None, ()
    for name in module.active_adapters:
        if (a := submodules(parts["lora_A"]).get(name)) is None:
            continue
        b, dropout = submodules(parts["lora_B"])[name], submodules(parts["lora_dropout"])[name]
        if is_hooked(a, b, dropout):
            return HOOKED, None, ()
        is_usual = type(a) is Linear and type(b) is Linear and type(dropout) in (Dropout, Identity)
        if name in module.lora_variant or not is_usual:
            return VARIANT, None, ()
        (down, inner_bias), (up, bias) = weight_and_bias(a), weight_and_bias(b)
        if inner_bias is not None:
            return VARIANT, None, ()
        rate = dropout.p if type(dropout) is Dropout and dropout.training else 0.0
        active.append((Adapter(down, up, module.scaling[name], rate), bias))
    return None, base, active


def _problem_of_class(kind: Any, lora: bool) -> str | None:
    if (kind.__module__, kind.__name__) not in _LORA_LAYERS:
        return VARIANT
    if not lora:
        return UNASKED
    if not _LORA_NAMES.issuperset(kind.forward.__code__.co_names):
        return "this version of PEFT has a forward pass that this release does not know"
    return None
