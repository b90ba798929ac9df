"""All the state of some modules, in a form that one comparison of two lists checks in a few milliseconds."""

import enum
import functools
import inspect
import itertools
import operator
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels._compat import has_global_hooks, submodules, version_of
from cutekernels.integrations.rewrite import UnsafeError
from cutekernels.integrations.rewrite.subclasses import Change

_MOST_HOLDERS = 200_000
_IMMUTABLE = bool, int, float, str, bytes, type(None), frozenset, range, enum.Enum, torch.dtype, torch.device
Slot = tuple[dict[str, Any], str]  # Where a module holds a tensor.


class Snapshot:
    """It follows attributes, containers and plain objects such as a config."""

    def __init__(self, root: Module, children: Collection[str], libraries: Collection[str]) -> None:
        """Of `root`'s own children, only these are followed. Raises UnsafeError if it could miss a change.

        It has the members of all their classes, and the globals of those from `libraries`. It does not keep
        `root` alive, so `root` may hold it.
        """
        self._root, self._seen = weakref.ref(root), {id(root)}
        self._holders: list[Any] = []
        self._slots: list[Slot] = []
        self._numbers: list[Slot] = []  # A tensor could take the place of one, and equal it.
        self._code: list[object] = []
        self._empties: list[object] = []
        own = submodules(root)
        if any(isinstance(each, Tensor) for each in vars(root).values()):
            raise UnsafeError("it holds a tensor that is no parameter and no buffer")
        for name in children:
            self._frozen(own.get(name))
        self._states: list[object] = [
            {name: dict(own) if each is own else self._frozen(each) for name, each in vars(root).items()}
        ]
        for holder in self._holders:
            self._states.append(self._frozen(vars(holder)))
        self._types = self._types_of_numbers()
        self._kinds, self._has_global_hooks = [*map(type, (root, *self._holders))], has_global_hooks()
        classes = {base for kind in {*self._kinds} for base in kind.__mro__}
        homes = {each.__module__ for each in classes if each.__module__.partition(".")[0] in libraries}
        files = filter(None, map(sys.modules.get, {*homes, "torch.nn.functional"}))
        self._scopes = [*map(vars, (*classes, *files))]
        self._members = [*map(dict, self._scopes)]
        self.trained = [(held, name) for held, name in self._slots if held[name].requires_grad]
        self._untrained = [(held, name) for held, name in self._slots if not held[name].requires_grad]
        self._first_versions = self._versions_of(self.trained)

    @property
    def modules(self) -> list[Module]:
        """But for the root."""
        return [each for each in self._holders if isinstance(each, Module)]

    @property
    def helpers(self) -> list[object]:
        """All else that the modules hold and could call: functions, and other objects."""
        return self._code + [each for each in self._holders if not isinstance(each, (Module, Tensor))]

    @property
    def tensors(self) -> list[Tensor]:
        return [held[name] for held, name in self._slots]

    @property
    def has_stepped(self) -> bool:
        """Whether an optimiser is seen to have changed a weight since."""
        return self._versions_of(self.trained) != self._first_versions

    def is_of(self, root: Module) -> bool:
        return root is self._root()

    def holds(self) -> bool:
        if any(self._empties):
            return False
        holders = self._root(), *self._holders
        try:
            is_alike = self._kinds == [*map(type, holders)] and self._states == [*map(vars, holders)]
            is_alike = is_alike and self._types == self._types_of_numbers()
            return is_alike and self._members == self._scopes and self._has_global_hooks == has_global_hooks()
        except (RuntimeError, ValueError):  # A number has become a tensor or an array.
            return False

    def versions(self) -> list[int]:
        """They count the changes in place of each tensor that is not trained."""
        return self._versions_of(self._untrained)

    def storages(self) -> list[object]:
        """Those of the tensors as they now are, for whoever must keep them from being freed."""
        return [part.untyped_storage() for each in self.tensors for part in _parts_of(each)]

    @staticmethod
    def _versions_of(slots: list[Slot]) -> list[int]:
        return [held[name].is_inference() or version_of(held[name]) for held, name in slots]

    def _types_of_numbers(self) -> list[type]:
        return [*map(type, itertools.starmap(operator.getitem, self._numbers))]

    def _frozen(self, value: Any) -> object:
        """What equals the value for as long as that stays as it is."""
        if isinstance(value, _IMMUTABLE):
            return value
        if isinstance(value, (dict, set)) and not value:  # Most are, and identity is the fastest to compare.
            self._empties.append(value)
            return value
        if isinstance(value, dict):
            self._slots += [(value, name) for name, each in value.items() if isinstance(each, Tensor)]
            self._numbers += [(value, name) for name, each in value.items() if type(each) in (int, float)]
            return {name: self._frozen(each) for name, each in value.items()}
        if isinstance(value, (list, tuple, deque)):
            if any(isinstance(each, Tensor) for each in value):
                raise UnsafeError(f"its layers hold tensors in a {type(value).__name__}")
            kind = next(kind for kind in (list, tuple, deque) if isinstance(value, kind))
            return kind(map(self._frozen, value))
        if isinstance(value, set):
            return set(value)
        if isinstance(value, Change):
            return _Same(value)
        if isinstance(value, functools.partial):
            return _Partial(self._frozen(_Partial.parts_of(value)))
        if id(value) not in self._seen:
            self._seen.add(id(value))
            self._follow(value)
        return _Placed(value) if isinstance(value, Tensor) else value

    def _follow(self, value: object) -> None:
        """A quantised weight has its scales as attributes. A plain one's are none of a layer's business."""
        if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
            return self._code.append(value)
        if isinstance(value, Tensor) and not hasattr(value, "quant_state"):
            return
        if not hasattr(value, "__dict__") or len(self._holders) > _MOST_HOLDERS:
            raise UnsafeError(f"its layers hold a {type(value).__name__}, in which a change would not show")
        self._holders.append(value)


class _Same:
    def __init__(self, value: object) -> None:
        self._value = weakref.ref(value)

    def __eq__(self, other: object) -> bool:
        return other is self._value()


class _Partial:
    """TRL turns checkpointing off and on in each step, and transformers then makes its function anew."""

    def __init__(self, parts: object) -> None:
        self._parts = parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, functools.partial) and self._parts == self.parts_of(other)

    @staticmethod
    def parts_of(value: functools.partial[object]) -> object:
        return value.func, value.args, value.keywords


class _Placed:
    """Equals a tensor that a graph would read rightly: one in the same place."""

    def __init__(self, tensor: Tensor) -> None:
        self._place = _place_of(tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and _place_of(other) == self._place


def _place_of(tensor: Tensor) -> object:
    """A graph has taken a scalar on the host by its value."""
    if hasattr(tensor, "__tensor_flatten__"):
        return [*map(_place_of, _parts_of(tensor))]
    value = tensor.item() if not tensor.ndim and tensor.is_cpu else None
    return tensor.data_ptr(), tensor.requires_grad, tensor.dtype, tensor.shape, tensor.stride(), value


def _parts_of(tensor: Any) -> Iterator[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        yield from (each for part in parts if isinstance(part, Tensor) for each in _parts_of(part))
    else:
        yield tensor
