"""An op as a pair of `torch.library` ops, for `torch.compile`, fake tensors and dispatch modes.

They are functional and opaque. Calls are routed and recorded inside them, so compiled graphs record too.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor
from torch._C import _is_torch_function_mode_enabled
from torch.autograd import profiler

from cutekernels._source import SOURCE_HASH
from cutekernels.dispatch.choice import Request
from cutekernels.dispatch.stage import Route, Stage
from cutekernels.ops._routes import describe, remember, routes
from cutekernels.ops._tensors import Tensors, is_differentiated

if TYPE_CHECKING:
    from cutekernels.ops._op import Op

_ABSENT = torch.uint8  # A library op cannot return None, so it returns an empty tensor of this dtype.


class _Choices(NamedTuple):
    request: Request
    options: Any


class LibraryDoor:
    """Each op takes its pass's inputs, the options, the request and the hash of the package's source.

    The hash is there because the disk cache of `torch.compile` would not notice a changed backward formula.
    """

    def __init__(self, op: "Op") -> None:
        self.op = op
        self._forward = self._define(op.name, op.forward_stage, [], op.allocate)
        self._forward.register_autograd(self._differentiate, setup_context=self._save)

        def allocate_gradients(inputs: Tensors, options: Any, needs: Sequence[bool]) -> Tensors:
            return op.allocate_gradients(needs, inputs, in_place=False)

        self._backward = self._define(
            f"{op.name}_backward", op.backward_stage, ["bool[] needs"], allocate_gradients
        )
        self._backward.register_autograd(self._refuse)

    def forward(self, request: Request, options: Any, inputs: Tensors) -> Tensors:
        return _restore(self._forward(*inputs, *_flatten(options), *request, SOURCE_HASH))

    def backward(self, request: Request, options: Any, needs: Sequence[bool], inputs: Tensors) -> Tensors:
        return _restore(self._backward(*inputs, list(needs), *_flatten(options), *request, SOURCE_HASH))

    def _define(self, name: str, stage: Stage, extras: list[str], allocate: Callable[..., Tensors]) -> Any:
        count = len(stage.inputs)
        choices_at = count + len(extras)

        def fake(*args: Any) -> Tensors:
            options = self._choices(args[choices_at:]).options
            return _fill(allocate(args[:count], options, *args[count:choices_at]), args[0])

        def key_of(args: tuple[Any, ...]) -> Hashable | None:
            return describe(args[:count], stage, *map(tuple, args[count:choices_at]), args[choices_at:])

        def run(route: Route, args: tuple[Any, ...]) -> Tensors:
            outputs = allocate(args[:count], route.options, *args[count:choices_at])
            route.run(args[:count] + outputs)
            return _fill(outputs, args[0])

        def real(*args: Any) -> Tensors:
            key = key_of(args)
            if (route := routes.get(key)) is None:
                request, options = self._choices(args[choices_at:])
                tensors = args[:count] + allocate(args[:count], options, *args[count:choices_at])
                route = remember(key, stage.route(request, options, tensors), args[0])
            return run(route, args)

        def shortcut(*args: Any, **kwargs: Any) -> Any:
            """Compiled graphs call this. PyTorch's dispatcher would triple the host time of a known call."""
            watched = profiler._is_profiler_enabled or _is_torch_function_mode_enabled()
            route = None if kwargs or watched else routes.get(key_of(args))
            if route is None or is_differentiated(args[:count]):
                return dispatch(*args, **kwargs)
            return run(route, args)

        first, *others = stage.inputs
        arguments = [f"Tensor {first}", *(f"Tensor? {other}" for other in others), *extras]
        arguments += [*_declare(self.op.options_type), "str backend", "bool strict", "str source"]
        schema = f"({', '.join(arguments)}) -> ({', '.join('Tensor' for _ in stage.outputs)})"
        definition = torch.library.custom_op(f"cutekernels::{name}", real, mutates_args=(), schema=schema)
        definition.register_fake(fake)
        dispatch, definition._opoverload._op = definition._opoverload._op, shortcut
        return definition

    def _choices(self, values: Sequence[Any]) -> _Choices:
        *options, backend, strict, _ = values
        return _Choices(Request(backend, strict), _nest(self.op.options_type, iter(options)))

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        count = len(self.op.forward_stage.inputs)
        ctx.state = self._choices(inputs[count:]), False
        ctx.set_materialize_grads(self.op.fills_gradients)
        ctx.save_for_backward(*self.op.save(inputs[:count], _restore(output)))

    def _differentiate(self, ctx: Any, *grads: Any) -> Tensors:
        count, needs = len(self.op.forward_stage.inputs), ctx.needs_input_grad
        return *self.op.differentiate(ctx, needs[:count], _restore(grads)), *(None for _ in needs[count:])

    def _refuse(self, ctx: Any, *grads: Any) -> Tensors:
        raise RuntimeError(f"cutekernels.{self.op.name} has no second derivative")


# A library op takes nested options as one argument for each plain value.

_fields = functools.cache(get_type_hints)


def _declare(kind: Any, name: str = "") -> list[str]:
    if not issubclass(kind, tuple):
        return [f"{kind.__name__} {name}"]
    return [argument for field, inner in _fields(kind).items() for argument in _declare(inner, field)]


def _flatten(options: Any) -> list[Any]:
    return (
        [value for inner in options for value in _flatten(inner)] if isinstance(options, tuple) else [options]
    )


def _nest(kind: Any, values: Iterator[Any]) -> Any:
    return (
        kind(*(_nest(inner, values) for inner in _fields(kind).values()))
        if issubclass(kind, tuple)
        else next(values)
    )


def _fill(outputs: Tensors, like: Tensor) -> Any:
    """Outputs as a library op returns them: a single one bare."""
    filled = tuple(like.new_empty(0, dtype=_ABSENT) if output is None else output for output in outputs)
    return filled if len(filled) > 1 else filled[0]


def _restore(returned: Any) -> Tensors:
    outputs = (returned,) if isinstance(returned, Tensor) else returned
    return tuple(None if output is None or output.dtype == _ABSENT else output for output in outputs)
