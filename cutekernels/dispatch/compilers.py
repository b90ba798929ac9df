"""Imports a backend's compiler. With a warm kernel cache, that is most of what a first call costs."""

import contextlib
import functools
import gc
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from cutekernels.dispatch.choice import CUTEDSL, TRITON

_MODULES = {CUTEDSL: ("cutlass.cute", "tvm_ffi", "cuda.bindings.driver"), TRITON: ("triton",)}


@functools.cache
def import_problem(backend: str) -> str | None:
    """Import the backend's compiler, and say what went wrong if that fails."""
    # CuTe DSL's bridge to JAX would import JAX wherever that is installed, which takes seconds.
    if backend == CUTEDSL and "jax" not in sys.modules:
        sys.modules.setdefault("cutlass.jax", _Deferred("cutlass.jax"))
    with _no_collections():
        for module in _MODULES[backend]:
            try:
                importlib.import_module(module)
            except Exception as error:  # A broken install can raise anything.
                return f"importing {module} failed: {type(error).__name__}: {error}"
    return None


class _Deferred(types.ModuleType):
    """Stands in for a package until something in it is used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__path__", "__all__"):  # Tools ask all modules for these.
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Each would go through all that PyTorch and transformers hold, and find nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
