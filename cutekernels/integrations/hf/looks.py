"""How a decoder's layers look now: all that a proof about them depends on, but for their code."""

from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import torch
from torch.nn import Identity, Linear, Module, ModuleDict, ParameterDict

from cutekernels._compat import DYNAMO, has_global_hooks, is_bare, is_compiled, registered_hooks, submodules
from cutekernels.integrations.hf import bindings
from cutekernels.integrations.hf.attention import can_reroute
from cutekernels.integrations.rewrite.guards import home_of
from cutekernels.integrations.rewrite.hooks import has_bound_forward, layers

SCALARS = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
SETTLED = frozenset({Linear, Identity, ModuleDict, ParameterDict})  # No setting changes what they do.
# Their layers are known.
LIBRARIES = "transformers", "peft", "bitsandbytes", "torchao", "kernels", "cutekernels"
COMPILED = "its attention is compiled"
_HOOKED = "a module among its layers has a hook or a forward of its own, which may expect the padded shape"
_HARMLESS_HOOKS = ("torch.distributed.fsdp", "transformers.utils.output_capturing", "cutekernels.")


class Look(NamedTuple):
    """At the layers as they are now."""

    settings: tuple[Hashable, ...]
    obstacle: str | None


def look_at(decoder: Module, children: Collection[str]) -> Look:
    """Each pass does this, for thousands of modules."""
    pending = [child for name, child in submodules(decoder).items() if name in children]
    settings: list[Any] = [_settings_of(decoder)[:-1], _settings_of(decoder.config)]  # Its change keeps this.
    obstacle = _HOOKED if has_global_hooks() else None
    for module in pending:
        if module is None:
            continue
        inner = submodules(module)
        pending += inner.values()
        settings.extend((kind := type(module), len(inner), kind in SETTLED or _settings_of(module)))
        if not is_bare(module):
            obstacle = _obstacle_in(module) or obstacle
            if obstacle == COMPILED:
                break
    return Look(tuple(settings), obstacle)


def _obstacle_in(module: Module) -> str | None:
    is_wrapped = has_bound_forward(module) and bindings.hub_kernel_of(module) is None
    if is_compiled(module) or (is_wrapped and DYNAMO in " ".join(map(home_of, layers(module.forward)))):
        # A graph could not hold a mask's boundaries, and each number of tokens would be a new shape.
        has_attention = any(map(can_reroute, module.modules()))
        return COMPILED if has_attention else "a module among its layers is compiled"
    return _HOOKED if is_wrapped or not has_only(_HARMLESS_HOOKS, module) else None


def has_only(packages: tuple[str, ...], module: Module) -> bool:
    """Of its hooks."""
    return all(home_of(hook).startswith(packages) for hook in registered_hooks(module))


def _settings_of(holder: object) -> tuple[Hashable, ...]:
    """With the lists, which name the active adapters, and the patch's own change."""
    own = vars(holder)
    scalars = [value for value in own.values() if type(value) in SCALARS]
    listed = [
        each for value in own.values() if type(value) is list for each in value if type(each) in SCALARS
    ]
    return *scalars, *listed, own.get("_cutekernels_change")
