"""What other libraries bind as `forward` on a module's instance, where it hides that of the class.

Accelerate binds its hooks and wrappers there, and leaves the class's own forward behind when it removes them.
The `kernels` library binds Hub kernels there, and does so again at each `train()` and `eval()`.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from cutekernels._compat import has_global_hooks, has_own_hooks, registered_hooks


def layers(function: Any) -> Iterator[Any]:
    """A function or method's function, and then each that it wraps."""
    while function is not None:
        yield getattr(function, "__func__", function)
        function = getattr(function, "__wrapped__", None)


def innermost_slot(module: Module) -> str:
    """The attribute that calls end at. Accelerate's hooks call `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def is_own(module: Module, forward: Any) -> bool:
    """Whether this is the forward of the module's class, or a function inside its decorators."""
    return getattr(forward, "__self__", None) is module and forward.__func__ in layers(type(module).forward)


def is_hub_kernel(forward: Any) -> bool:
    if (kernels := sys.modules.get("kernels")) is None or not hasattr(kernels, "LayerRepository"):
        return False
    loaded = getattr(sys.modules[kernels.LayerRepository.__module__], "_CACHED_LAYER", {})
    return any(getattr(forward, "__func__", None) is layer.forward for layer in loaded.values())


def hides_forward(module: Module) -> bool:
    """Whether a stranger's forward on the instance keeps calls from reaching that of a new class."""
    forward = vars(module).get(innermost_slot(module))
    return not (forward is None or is_own(module, forward) or is_hub_kernel(forward))


def hooks_of(module: Module) -> list[Any]:
    """Whatever expects to see the module called."""
    bound = "forward" in module.__dict__ and not is_own(module, module.forward)
    return [module.forward, *registered_hooks(module)] if bound else registered_hooks(module)


def is_hooked(*modules: Module) -> bool:
    """Whether `hooks_of` any has something, in a fraction of the time."""
    for module in modules:
        if has_own_hooks(module) or ("forward" in module.__dict__ and not is_own(module, module.forward)):
            return True
    return has_global_hooks()
