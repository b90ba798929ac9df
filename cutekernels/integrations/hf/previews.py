"""The calls that a patched language model's training step will make, found on a twin with no values."""

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleList, Parameter

from cutekernels._compat import submodules
from cutekernels.dispatch.context import set_to
from cutekernels.dispatch.explain import explain
from cutekernels.dispatch.records import Call
from cutekernels.integrations.decoder.batches import assumes_padding
from cutekernels.integrations.hf import checkpointing
from cutekernels.integrations.hf.adapters import is_lora, weight_like
from cutekernels.integrations.hf.decoders import Decoder
from cutekernels.integrations.hf.dequantising import is_quantised
from cutekernels.integrations.probes.twins import childless_twin
from cutekernels.integrations.rewrite.subclasses import change_of
from cutekernels.optim import AdamW

Forward = Callable[[Any], object]  # Runs a twin, and returns what is differentiated.

_FEWEST_LAYERS = 2  # The first one's input may need no gradient.


def short_twin(model: Any) -> Module:
    """Patched as the model is. It has no hooks, and only as many layers as have every kind among them."""
    layers = {layer for each in model.modules() for layer in checkpointing.layers_of(each)}
    return _twin_of(model, layers, functools.cache(_stand_in), model.get_input_embeddings().weight.dtype)


def calls_of(twin: Module, forward: Forward, arch: str, autocast: torch.dtype | None) -> list[Call]:
    """Of both passes. A batch with a mask has some padding."""
    with torch.autocast("cpu", autocast or torch.bfloat16, bool(autocast)), set_to(assumes_padding, True):
        return [*explain(_Step(twin, forward), torch.empty(0, device="cpu"), arch=arch)]


def calls_of_adamw(twin: Module, arch: str) -> list[Call]:
    """A trainer's, with its clipping."""

    def step(dtype: torch.dtype) -> None:
        weight = Parameter(torch.empty(1, dtype=dtype, device="meta"))
        weight.grad = torch.empty_like(weight)
        AdamW([weight], max_grad_norm=1, compensated=False).step()

    dtypes = {each.dtype for each in twin.parameters() if each.requires_grad}
    return [call for dtype in dtypes for call in explain(step, dtype, arch=arch)]


class _Step(Module):
    def __init__(self, twin: Module, forward: Forward) -> None:
        super().__init__()
        self.twin, self._forward = twin, forward

    def forward(self, on_cpu: Tensor) -> object:
        """The tensor tells `explain` whose autocast to follow."""
        return self._forward(self.twin)


def _twin_of(
    module: Any, layers: set[Module], stand_in: Callable[[Tensor], Tensor], dtype: torch.dtype
) -> Module:
    """A quantised layer becomes a plain one of this dtype."""
    if is_quantised(module):
        rows, columns = weight_like(module).shape
        return Linear(columns, rows, module.bias is not None, "meta", dtype).requires_grad_(False)
    wraps_quantised = is_lora(module) and is_quantised(module.base_layer)
    kind = sys.modules["peft.tuners.lora"].Linear if wraps_quantised else type(module)
    twin, children = childless_twin(module, kind, stand_in), [*submodules(module).items()]
    if isinstance(change := change_of(module), Decoder):
        vars(twin).update(_cutekernels_change=change.afresh())
    if module in layers:  # A checkpoint needs no other kernels.
        vars(twin).update(gradient_checkpointing=False)
    if isinstance(module, ModuleList) and layers.issuperset(module):
        kinds = [*map(_kind_of, module)]
        del children[max([_FEWEST_LAYERS, *(kinds.index(each) + 1 for each in kinds)]) :]
    for name, child in children:
        submodules(twin)[name] = None if child is None else _twin_of(child, layers, stand_in, dtype)
    return twin


def _stand_in(tensor: Tensor) -> Tensor:
    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return Parameter(empty, tensor.requires_grad) if isinstance(tensor, Parameter) else empty


def _kind_of(layer: Module) -> Hashable:
    """Layers that agree in this need the same kernels."""
    tensors = ((name, each.shape, each.dtype, each.requires_grad) for name, each in layer.named_parameters())
    settings = (each for module in layer.modules() for each in vars(module).items())
    return *tensors, *(name for name, value in settings if value is None)
