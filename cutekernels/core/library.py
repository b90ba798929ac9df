"""An op as `torch.library` ops, for `torch.compile`, fake tensors and dispatch modes.

Each pass is a functional, opaque op. Calls are routed and recorded inside it, so compiled graphs record too.
It has no autograd kernel, which would cost each call from a compiled graph 8 to 14 µs. Instead a third op,
which tracing takes apart, joins the two passes in an `autograd.Function`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, get_type_hints

import torch

from cutekernels import _source
from cutekernels.core.definition import Definition
from cutekernels.core.tensors import Tensors, wants_gradients
from cutekernels.dispatch.caller import call_as, caller
from cutekernels.dispatch.choice import Request
from cutekernels.dispatch.routes import Route, describe, find_route
from cutekernels.dispatch.task import Task

_LIBRARY = torch.library.Library("cutekernels", "DEF")
# The disk cache of `torch.compile` would not notice a change in what a pass allocates or saves.
_SOURCE = _source.fingerprint(_source.modules_in("cutekernels.core", "cutekernels.ops"))


class _Choices(NamedTuple):
    request: Request
    options: Any


class LibraryDoor:
    """Each op takes its pass's inputs, then the options, the request and the source's fingerprint."""

    def __init__(
        self, op: Definition, differentiate: Callable[[Any, Sequence[bool], Tensors], Tensors]
    ) -> None:
        self._op = op

        def allocate_gradients(inputs: Tensors, options: Any, needs: Sequence[bool]) -> Tensors:
            return op.allocate_gradients(needs, inputs, in_place=False)

        forward = self._define_pass(op.name, op.forward_task, [], op.allocate)
        backward = self._define_pass(
            f"{op.name}_backward", op.backward_task, ["bool[] needs"], allocate_gradients
        )
        self._applies = {
            op.forward_task: self._joined(forward, differentiate),
            op.backward_task: _without_derivative(op.name, backward),
        }
        self._forward, self._backward = (
            _define(f"{op.name}_with_autograd", self._schema(op.forward_task, [])),
            backward,
        )
        _LIBRARY.impl(self._forward, self._applies[op.forward_task], "CompositeImplicitAutograd")

    def forward(self, request: Request, options: Any, inputs: Tensors) -> Tensors:
        return _as_tuple(self._forward(*inputs, *_flatten(options), *request, _SOURCE))

    def backward(self, request: Request, options: Any, needs: Sequence[bool], inputs: Tensors) -> Tensors:
        backward = self._applies[self._op.backward_task] if torch.is_grad_enabled() else self._backward
        return _as_tuple(backward(*inputs, list(needs), *_flatten(options), *request, _SOURCE))

    def _define_pass(self, name: str, task: Task, extras: list[str], allocate: Callable[..., Tensors]) -> Any:
        count = len(task.inputs)
        choices_at = count + len(extras)

        def new_route(inputs: Tensors, args: tuple[Any, ...]) -> Route:
            request, options = self._choices(args[choices_at:])
            return task.new_route(
                inputs + allocate(inputs, options, *args[count:choices_at]), request, options
            )

        def run(*args: Any) -> Any:
            inputs, given = args[:count], args[count:choices_at]
            if wants_gradients(inputs):  # A graph that was traced below autograd is being trained.
                return self._applies[task](*args)
            if caller.get() is not None:  # A graph is no one module's: identical layers share it.
                return call_as(None, run, *args)
            key = describe(inputs, task, *map(tuple, given), args[choices_at:])
            route = find_route(key, new_route, inputs, args)
            outputs = allocate(inputs, route.options, *given)
            route.run(inputs + outputs)
            return _as_returned(outputs)

        def fake(*args: Any) -> Any:
            options = self._choices(args[choices_at:]).options
            return _as_returned(allocate(args[:count], options, *args[count:choices_at]))

        overload = _define(name, self._schema(task, extras))
        _LIBRARY.impl(overload, run, "CompositeExplicitAutograd")
        torch.library.register_fake(overload, fake, lib=_LIBRARY)
        return overload

    def _joined(self, overload: Any, differentiate: Callable[..., Tensors]) -> Callable[..., Any]:
        op, count = self._op, len(self._op.forward_task.inputs)

        def forward(ctx: Any, *args: Any) -> Any:
            returned = overload(*args)
            ctx.state = self._choices(args[count:]), False
            ctx.set_materialize_grads(op.fills_gradients)
            ctx.save_for_backward(*op.save(args[:count], _as_tuple(returned)))
            return returned

        def backward(ctx: Any, *grads: Any) -> Tensors:
            needs = ctx.needs_input_grad
            return *differentiate(ctx, needs[:count], grads), *(None for _ in needs[count:])

        return autograd_function(op.name, forward, backward).apply

    def _schema(self, task: Task, extras: list[str]) -> str:
        """An absent output is None, which PyTorch takes for a Tensor."""
        first, *others = task.inputs
        arguments = [f"Tensor {first}", *(f"Tensor? {other}" for other in others), *extras]
        arguments += [*_declare(self._op.options_type), "str backend", "bool strict", "str source"]
        return f"({', '.join(arguments)}) -> ({', '.join('Tensor' for _ in task.outputs)})"

    def _choices(self, values: Sequence[Any]) -> _Choices:
        *options, backend, strict, _ = values
        return _Choices(Request(backend, strict), _nest(self._op.options_type, iter(options)))


def autograd_function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), methods)


def _without_derivative(name: str, overload: Any) -> Callable[..., Any]:
    """For a backward pass under `create_graph=True`."""

    def refuse(ctx: Any, *grads: Any) -> Tensors:
        raise RuntimeError(f"cutekernels.{name} has no second derivative")

    return autograd_function(f"{name}_backward", lambda ctx, *args: overload(*args), refuse).apply


def _define(name: str, schema: str) -> Any:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    return getattr(torch.ops.cutekernels, name).default


def _as_returned(outputs: Tensors) -> Any:
    return outputs if len(outputs) > 1 else outputs[0]


def _as_tuple(returned: Any) -> Tensors:
    return tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)


# A library op takes nested options as one argument for each plain value.

_fields = functools.cache(get_type_hints)


def _declare(kind: Any, name: str = "") -> list[str]:
    if not issubclass(kind, tuple):
        return [f"{kind.__name__} {name}"]
    return [argument for field, inner in _fields(kind).items() for argument in _declare(inner, field)]


def _flatten(options: Any) -> list[Any]:
    if not isinstance(options, tuple):
        return [options]
    return [value for inner in options for value in _flatten(inner)]


def _nest(kind: Any, values: Iterator[Any]) -> Any:
    if not issubclass(kind, tuple):
        return next(values)
    return kind(*(_nest(inner, values) for inner in _fields(kind).values()))
