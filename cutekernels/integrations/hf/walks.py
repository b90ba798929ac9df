"""Shortens a trainer's walks through all of a model's modules, which take as long as a replayed pass."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.nn import Module, Parameter

from cutekernels._compat import own_parameters, submodules
from cutekernels.integrations.rewrite.subclasses import stock_class


def train(layer: Module, mode: bool = True) -> Module:
    """For a patched layer. A trainer calls it before each pass."""
    stock, (_, *inner) = stock_class(layer).train, _within(layer)
    is_set = layer.training is mode and all(each.training is mode and _trains_plainly(each) for each in inner)
    return layer if is_set and stock is Module.train else stock(layer, mode)


def count_operations(
    count: Callable[[Any], int], trainer: Any, last: dict[str, Any], inputs: Mapping[str, Any]
) -> int:
    """For `Trainer.floating_point_ops`. Once in each step, it looks whether to count anew."""
    name = getattr(trainer.model, "main_input_name", "input_ids")
    if name not in inputs or not (tokens := inputs[name]).numel():
        return count(inputs)
    step = trainer.is_in_train and (id(trainer.state), trainer.state.global_step)
    if not step or step != last.get("step"):
        parameters = parameters_of(trainer.model)
        if (sizes := [*map(id, parameters), *(each.numel() for each in parameters)]) != last.get("sizes"):
            last.update(sizes=sizes, per_token=count(inputs) // tokens.numel())
        last["step"] = step
    return last["per_token"] * tokens.numel()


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
