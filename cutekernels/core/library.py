"""An op as `torch.library` ops, for `torch.compile`, fake tensors and dispatch modes.

Each pass is a functional, opaque op. Calls are routed and recorded inside it, so compiled graphs record too.
It has no autograd kernel, which would cost each call from a compiled graph 8 to 14 µs. Instead a third op,
which tracing takes apart, joins the two passes in an `autograd.Function`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import torch

from cutekernels import _source
from cutekernels.core.definition import Definition
from cutekernels.core.prepared import Prepared, prepare
from cutekernels.core.tensors import Tensors, wants_gradients
from cutekernels.dispatch.caller import call_as, caller
from cutekernels.dispatch.choice import Request
from cutekernels.dispatch.routes import describe, find_route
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
        self._choice_arguments = [*_declare(op.options_type), "str backend", "bool strict", "str source"]

        def allocate_gradients(inputs: Tensors, options: Any, needs: Sequence[bool]) -> Tensors:
            return op.allocate_gradients(needs, inputs, in_place=False)

        forward = self._define_pass(op.name, op.forward_task, [], op.allocate)
        self._backward = self._define_pass(
            f"{op.name}_backward", op.backward_task, ["bool[] needs"], allocate_gradients
        )
        self._applies = {
            op.forward_task: self._joined(forward, differentiate),
            op.backward_task: _without_derivative(op.name, self._backward),
        }
        self._forward = self._define(f"{op.name}_with_autograd", op.forward_task, [])
        self._forward.implement(self._applies[op.forward_task], "CompositeImplicitAutograd")

    def forward(self, request: Request, options: Any, inputs: Tensors) -> Tensors:
        return self._forward.call(*inputs, *_flatten(options), *request, _SOURCE)

    def backward(self, request: Request, options: Any, needs: Sequence[bool], inputs: Tensors) -> Tensors:
        backward = self._applies[self._op.backward_task] if torch.is_grad_enabled() else self._backward.call
        outputs = backward(*inputs, list(needs), *_flatten(options), *request, _SOURCE)
        if not self._op.is_variadic:
            return outputs
        present = iter(outputs)
        return tuple(next(present) if need else None for need in needs)

    def _define(self, name: str, task: Task, extras: list[str]) -> "_LibraryOp":
        kind = _ListOp if self._op.is_variadic else _LibraryOp
        return kind(name, task, extras + self._choice_arguments)

    def _define_pass(
        self, name: str, task: Task, extras: list[str], allocate: Callable[..., Tensors]
    ) -> "_LibraryOp":
        choices_at = -len(self._choice_arguments)
        extras_at = choices_at - len(extras)

        def empty_outputs(*args: Any) -> Tensors:
            return allocate(args[:extras_at], self._choices(args).options, *args[extras_at:choices_at])

        def first_call(inputs: Tensors, args: tuple[Any, ...]) -> Prepared:
            return prepare(task, inputs, empty_outputs(*args), *self._choices(args))

        def run(*args: Any) -> Tensors:
            inputs = args[:extras_at]
            if wants_gradients(inputs):  # A graph that was traced below autograd is being trained.
                return self._applies[task](*args)
            if caller.get() is not None:  # A graph is no one module's: identical layers share it.
                return call_as(None, run, *args)
            settings = [tuple(each) if type(each) is list else each for each in args[extras_at:]]
            return find_route(describe(inputs, task, *settings), first_call, inputs, args).run(inputs)

        defined = self._define(name, task, extras)
        defined.implement(run, "CompositeExplicitAutograd")
        torch.library.register_fake(defined.overload, defined.as_kernel(empty_outputs), lib=_LIBRARY)
        return defined

    def _joined(self, defined: "_LibraryOp", differentiate: Callable[..., Tensors]) -> Callable[..., Any]:
        op, choices_at = self._op, -len(self._choice_arguments)

        def forward(ctx: Any, *args: Any) -> Tensors:
            outputs, choices = defined.call(*args), self._choices(args)
            ctx.state = choices, False
            ctx.set_materialize_grads(op.fills_gradients)
            ctx.save_for_backward(*op.save(args[:choices_at], outputs, choices.options))
            return outputs

        def backward(ctx: Any, *grads: Any) -> Tensors:
            needs = ctx.needs_input_grad
            return *differentiate(ctx, needs[:choices_at], grads), *(None for _ in needs[choices_at:])

        return autograd_function(op.name, forward, backward).apply

    def _choices(self, args: Sequence[Any]) -> _Choices:
        *options, backend, strict, _ = args[-len(self._choice_arguments) :]
        return _Choices(Request(backend, strict), _nest(self._op.options_type, iter(options)))


class _LibraryOp:
    """On our side of it, each input is an argument of its own, and the outputs are a tuple."""

    def __init__(self, name: str, task: Task, others: list[str]) -> None:
        """`others` declares the arguments that follow the inputs."""
        inputs, outputs = self._declarations(task)
        schema = f"{name}({', '.join([f'Tensor {task.inputs[0]}', *inputs, *others])}) -> {outputs}"
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        self.overload, self._others_at = getattr(torch.ops.cutekernels, name).default, -len(others)

    def implement(self, function: Callable[..., Tensors], key: str) -> None:
        _LIBRARY.impl(self.overload, self.as_kernel(function), key)

    def call(self, *args: Any) -> Tensors:
        returned = self.overload(*args)
        return tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)

    def as_kernel(self, function: Callable[..., Tensors]) -> Callable[..., Any]:
        def kernel(*args: Any) -> Any:
            outputs = function(*args)
            return outputs if len(outputs) > 1 else outputs[0]

        return kernel

    def _declarations(self, task: Task) -> tuple[list[str], str]:
        """Of the inputs after the first, and of the outputs. PyTorch takes None for an absent output."""
        inputs = [f"Tensor? {name}" for name in task.inputs[1:]]
        return inputs, f"({', '.join('Tensor' for _ in task.outputs)})"


class _ListOp(_LibraryOp):
    """PyTorch has the inputs after the first in one list, and the outputs that are present in another."""

    def call(self, *args: Any) -> Tensors:
        return tuple(self.overload(args[0], list(args[1 : self._others_at]), *args[self._others_at :]))

    def as_kernel(self, function: Callable[..., Tensors]) -> Callable[..., Any]:
        return lambda first, rest, *others: [t for t in function(first, *rest, *others) if t is not None]

    def _declarations(self, task: Task) -> tuple[list[str], str]:
        return ["Tensor?[] tensors"], "Tensor[]"


def autograd_function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), methods)


def _without_derivative(name: str, defined: _LibraryOp) -> Callable[..., Any]:
    """For a backward pass under `create_graph=True`."""

    def refuse(ctx: Any, *grads: Any) -> Tensors:
        raise RuntimeError(f"cutekernels.{name} has no second derivative")

    return autograd_function(f"{name}_backward", lambda ctx, *args: defined.call(*args), refuse).apply


# A library op takes nested options as one argument for each plain value, or tuple of numbers.

_fields = functools.cache(get_type_hints)


def _declare(kind: Any, name: str = "") -> list[str]:
    if get_origin(kind) is tuple:
        return [f"{get_args(kind)[0].__name__}[] {name}"]
    if not issubclass(kind, tuple):
        return [f"{kind.__name__} {name}"]
    return [argument for field, inner in _fields(kind).items() for argument in _declare(inner, field)]


def _flatten(options: Any) -> list[Any]:
    if type(options) is tuple:
        return [list(options)]
    if not isinstance(options, tuple):
        return [options]
    return [value for inner in options for value in _flatten(inner)]


def _nest(kind: Any, values: Iterator[Any]) -> Any:
    if get_origin(kind) is tuple:
        return tuple(next(values))
    if not issubclass(kind, tuple):
        return next(values)
    return kind(*(_nest(inner, values) for inner in _fields(kind).values()))
