"""Leads a call of one of TRL's heads to our op, or lets TRL's function run and says why.

The function keeps its name in TRL's module. Its caller gets code in which that global has another name, and
a router stands there.
"""

import dataclasses
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor
from torch.nn import Module

from cutekernels.dispatch.choice import current
from cutekernels.dispatch.context import set_to
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.dispatch.signal import FallbackError
from cutekernels.integrations.hf.trl_heads import Arguments, HeadKind, TrlHead, entry_of
from cutekernels.integrations.rewrite.subclasses import PREFIX, as_caller


@dataclasses.dataclass
class Route:
    """For one pass of a patched model."""

    kind: HeadKind
    head: Module  # The calls are recorded as its own.
    is_demanded: bool  # Whether `patch` was given `loss=True`.
    problem_of: Callable[[Arguments], str | None]
    results_of: Callable[..., tuple[Tensor | None, ...]]  # Takes the arguments as keywords.
    is_reached: bool = False


_open: ContextVar[Route | None] = ContextVar("open", default=None)


def rerouted(caller: FunctionType, head: TrlHead) -> CodeType:
    """Its code, with a router in the head's place."""
    caller.__globals__[PREFIX + head.name] = _Router(caller.__globals__, head)
    return _renamed(caller.__code__, lambda name: PREFIX + name if name == head.name else name)


def unrouted(caller: FunctionType) -> CodeType:
    return _renamed(caller.__code__, lambda name: name.removeprefix(PREFIX))


def _renamed(code: CodeType, rename: Callable[[str], str]) -> CodeType:
    names = tuple(map(rename, code.co_names))
    return code if names == code.co_names else code.replace(co_names=names)


def is_open(head: Module) -> bool:
    return (route := _open.get()) is not None and route.head is head


def follow(route: Route, call: Callable[[], object], why_unreached: str) -> object:
    with set_to(_open, route):
        outputs = call()
    if not route.is_reached:
        as_caller(route.head, lose_fusion, route.kind.op, why_unreached)
    return outputs


def pass_by(kind: HeadKind, head: Module, call: Callable[[], object], why: str) -> object:
    """For a head that has no router."""
    as_caller(head, lose_fusion, kind.op, f"TRL computes the head itself, because {why}")
    return call()


def problem_with(weights: Iterable[Tensor], scales: Iterable[float], *kinds: str) -> str | None:
    """`kinds` names any classes of tensor that are served beside the plain ones."""
    for weight in weights:
        if hasattr(weight, "ds_id"):
            return "ZeRO-3 must gather the weight again in the backward pass"
        if (kind := type(weight).__name__) not in ("Parameter", "Tensor", *kinds):
            return f"the head's weight is a {kind}"
    return None if all(each > 0 for each in scales) else "the logit scale is not positive"


class _Router:
    """Stands where TRL's function did. That may be an autograd function, which is called by `apply`."""

    def __init__(self, scope: dict[str, Any], head: TrlHead) -> None:
        self._scope, self._head = scope, head

    def __getattr__(self, name: str) -> object:
        return getattr(self._scope[self._head.name], name)

    def apply(self, *args: object, **kwargs: object) -> object:
        # A copy of the model may share the caller, unpatched.
        if (route := _open.get()) is not None and route.kind is self._head.kind:
            route.is_reached, op = True, route.kind.op
            problem = self._change(args, kwargs)
            if problem and current.request.strict and route.is_demanded:
                raise FallbackError(
                    f"{op} cannot serve TRL's head: {problem}. Pass loss=None, or use strict=False."
                )
            if not (problem := problem or _problem(route, given := self._head.bind(args, kwargs))):
                results = as_caller(route.head, route.results_of, **given)
                return *results, *(None,) * (self._head.results - len(results))
            as_caller(route.head, lose_fusion, op, f"{problem}, so TRL's own head runs")
        return entry_of(self._scope[self._head.name])(*args, **kwargs)

    __call__ = apply

    def _change(self, args: tuple[object, ...], kwargs: Arguments) -> str | None:
        """How the call differs from those of the releases that we know."""
        if name := self._head.guards.changed():
            return f"TRL's {name} was changed after cutekernels.patch"
        kind = self._head.kind
        for name, value in self._head.bind(args, kwargs).items():
            default = self._head.signature.parameters[name].default
            is_default = value is default or (type(value) is type(default) and value == default)
            if name not in (*kind.needed, *kind.optional, *kind.unserved) and not is_default:
                return f"it takes no {name}"
        return None


def _problem(route: Route, given: Arguments) -> str | None:
    unserved = [name for name in route.kind.unserved if given.get(name) is not None]
    return f"it takes no {unserved[0]}" if unserved else route.problem_of(given)
