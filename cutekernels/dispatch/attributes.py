"""Puts a model's modules back as they were, after a pass that only inspects it."""

import contextlib
from collections.abc import Iterator

from torch.nn import Module


@contextlib.contextmanager
def attributes_kept(model: Module) -> Iterator[None]:
    """Each module gets back its class and its attributes. A change inside an attribute stays."""
    modules = [(each, type(each), dict(vars(each))) for each in model.modules()]
    try:
        yield
    finally:
        for module, kind, attributes in modules:
            object.__setattr__(module, "__class__", kind)
            vars(module).clear()
            vars(module).update(attributes)
