"""Shortens a trainer's walks through all of a model's modules, which take as long as a replayed pass."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.nn import Module, Parameter

from cutekernels._compat import own_parameters, submodules
from cutekernels.integrations.hf.steps import Follower, stances
from cutekernels.integrations.hf.wrappers import is_transformers_own
from cutekernels.integrations.rewrite.guards import home_of
from cutekernels.integrations.rewrite.subclasses import stock_class

_STATUS, _DISABLED = "get_model_status", "disable_adapters"  # Of PEFT's model, and of its layers.


def train(layer: Module, mode: bool = True) -> Module:
    """For a patched layer. A trainer calls it before each pass."""
    if mode is True and (this := stances.get()) and this.vouched:
        return layer
    stock, (_, *inner) = stock_class(layer).train, _within(layer)
    is_set = layer.training is mode and all(each.training is mode and _trains_plainly(each) for each in inner)
    return layer if is_set and stock is Module.train else stock(layer, mode)


class Counter(Follower):
    """A model's operations for each token. Within a step, only the first pass looks whether to count anew."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: list[int] | None = None
        self._per_token = 0

    def operations(self, count: Callable[[Any], int], model: Module, inputs: Mapping[str, Any]) -> int:
        is_in_step, name = self._advance(inputs), getattr(model, "main_input_name", "input_ids")
        if name not in inputs or not (tokens := inputs[name].numel()):
            return count(inputs)
        if not (is_in_step and self._has_begun):
            parameters = parameters_of(model)
            if (sizes := [*map(id, parameters), *(each.numel() for each in parameters)]) != self._sizes:
                self._sizes, self._per_token = sizes, count(inputs) // tokens
            self._has_begun = True
        return self._per_token * tokens


def count_operations(
    count: Callable[[Any], int], trainer: Any, counter: Counter, inputs: Mapping[str, Any]
) -> int:
    """For `Trainer.floating_point_ops`. Another's count may not be in proportion to the tokens."""
    return counter.operations(count, trainer.model, inputs) if is_transformers_own(count) else count(inputs)


@contextlib.contextmanager
def disabling_quickly(trainer: Any, batch: object) -> Iterator[None]:
    """For a pass. PEFT's `disable_adapter` draws up a report on every layer, to read one field of it."""
    model = trainer.model
    is_pefts = home_of(getattr(type(model), _STATUS, None)).startswith("peft.") and _STATUS not in vars(model)
    if is_pefts:
        vars(model)[_STATUS] = functools.partial(_status_of, model)
    try:
        yield
    finally:
        if is_pefts:
            del vars(model)[_STATUS]


def _status_of(model: Module) -> object:
    caller = sys._getframe(1)
    if caller.f_code.co_name == "disable_adapter" and caller.f_globals["__name__"].startswith("peft."):
        modules = _within(model)
        kinds = {
            kind for kind in {*map(type, modules)} if isinstance(getattr(kind, _DISABLED, None), property)
        }
        if {getattr(each, _DISABLED) for each in modules if type(each) in kinds} == {False}:
            return _Enabled(model)
    return getattr(type(model), _STATUS)(model)


class _Enabled:
    """Stands for the report on a model whose adapters are all enabled."""

    enabled = True

    def __init__(self, model: Module) -> None:
        self._model = model

    def __getattr__(self, name: str) -> object:
        return getattr(getattr(type(self._model), _STATUS)(self._model), name)


def parameters_of(model: Module) -> list[Parameter]:
    """In any order, and perhaps with some twice."""
    return [one for each in _within(model) for one in own_parameters(each).values() if one is not None]


def _within(root: Module) -> list[Module]:
    """With itself, in any order."""
    found, parents = [root], set()
    for each in found:
        if (inner := submodules(each)) and id(each) not in parents:
            parents.add(id(each))
            found += [child for child in inner.values() if child is not None]
    return found


def _trains_plainly(module: Module) -> bool:
    return type(module).train is Module.train and "train" not in module.__dict__
