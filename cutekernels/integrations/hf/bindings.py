"""Patches and unpatches a module, among the forwards that other libraries bind on its instance.

Accelerate binds its hooks and wrappers there, and leaves the class's own forward behind when it removes them.
The `kernels` library binds Hub kernels there, and does so again at each `train()` and `eval()`.
"""

import inspect
import sys
from typing import Any

from torch.nn import Module

from cutekernels._compat import registered_hooks
from cutekernels.integrations.hf.checkpointing import members_for
from cutekernels.integrations.probes.trials import Proof
from cutekernels.integrations.rewrite import Function
from cutekernels.integrations.rewrite.guards import home_of
from cutekernels.integrations.rewrite.hooks import is_own
from cutekernels.integrations.rewrite.subclasses import PREFIX, Change, become, change_of

_HUB_KERNEL = "_cutekernels_hub_kernel"  # Where a Hub kernel waits while its module is patched.


def apply_change(module: Module, change: Change) -> None:
    _become(module, change)
    change.adopt(module)


def undo_change(module: Module) -> None:
    if change_of(module) is not None:
        _become(module, None)
        forget_patch(module)


def forget_patch(module: Module) -> None:
    for name in [name for name in vars(module) if name.startswith(PREFIX)]:
        del vars(module)[name]


def restore_change(module: Module, change: Change) -> None:
    """For a module that was just unpickled, and whose attributes are already those of a patched one."""
    become(module, change, _methods)


def hiding_forward(module: Module) -> Function | None:
    """Any stranger's forward on the instance, which would keep calls from reaching that of a new class."""
    forward = vars(module).get(_innermost_slot(module))
    return None if forward is None or is_own(module, forward) or _is_hub_kernel(forward) else forward


def hub_kernel_of(module: Module) -> Function | None:
    """The Hub kernel that the module runs, or would run if it were not patched."""
    return next(filter(_is_hub_kernel, map(vars(module).get, (_innermost_slot(module), _HUB_KERNEL))), None)


def obstacle_to(proof: Proof, module: Module) -> str | None:
    """Why an op could not do the module's work after `patch`, when any Hub kernel will have given way."""
    has_only_kernel = _is_hub_kernel(getattr(module, "forward", None)) and not registered_hooks(module)
    return None if has_only_kernel else proof.problem_of(module)


def takes_hub_kernels(module: Module) -> bool:
    return hasattr(type(module), "kernel_layer_name")


def has_hub_functions(module: Module) -> bool:
    """Whether a Hub kernel has taken the place of a function that its stock forward calls."""
    functions = vars(module).get("_kernel_funcs", {}).values()
    return any(_is_hub_kernel(vars(each).get("forward")) for each in functions)


def awaits_hub_kernels(model: Module) -> bool:
    """transformers binds them when the model is next put in training or evaluation mode on a GPU."""
    return any(vars(module).get("_use_kernels") for module in model.modules())


def stock_function(function: object) -> object:
    """`kernels` turns a function into a module, so that a Hub kernel can take its place."""
    if not (isinstance(function, Module) and home_of(type(function).forward).startswith("kernels.")):
        return function
    return inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)


def is_needless_wrapper(wrapper: Function, called: list[object]) -> bool:
    """That of `kernels` only picks functions from the Hub, which costs time where none is left to call."""
    calls_hub = any(hasattr(each, "kernel_layer_name") for each in called)
    return home_of(wrapper).startswith("kernels.") and not calls_hub


def _innermost_slot(module: Module) -> str:
    """The attribute that calls end at. Accelerate's hooks call `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _is_hub_kernel(forward: object) -> bool:
    if (kernels := sys.modules.get("kernels")) is None or not hasattr(kernels, "LayerRepository"):
        return False
    loaded = getattr(sys.modules[kernels.LayerRepository.__module__], "_CACHED_LAYER", {})
    return any(getattr(forward, "__func__", None) is layer.forward for layer in loaded.values())


def _become(module: Module, change: Change | None) -> None:
    """A Hub kernel gives way to a patched class, and returns with a stock one."""
    attributes, slot, is_hidden = vars(module), _innermost_slot(module), hiding_forward(module) is not None
    kernel = hub_kernel_of(module)
    attributes.pop(_HUB_KERNEL, None)
    become(module, change, _methods)
    if is_hidden:
        return
    attributes.pop(slot, None)
    if kernel is not None:
        attributes[slot if change is None else _HUB_KERNEL] = kernel
    if slot != "forward":
        attributes.setdefault(slot, type(module).forward.__get__(module))


def _methods(stock: type[Module]) -> dict[str, object]:
    """Those of a patched class that keep the patch in force."""

    def set_attribute(module: Any, name: str, value: Any) -> None:
        if name != "forward":
            stock.__setattr__(module, name, value)
        elif _is_hub_kernel(value):
            vars(module)[_HUB_KERNEL] = value
        elif is_own(module, value):
            vars(module).pop(name, None)
        else:
            vars(module)[name] = module._cutekernels_change.chain(module, value)

    def kernel_condition(module: Module) -> bool:
        """`kernels` asks this before it chooses anew, and it may then choose none."""
        vars(module).pop(_HUB_KERNEL, None)
        return getattr(stock, "kernel_condition", lambda module: True)(module)

    return {"__setattr__": set_attribute, "kernel_condition": kernel_condition, **members_for(stock)}
