"""A differentiable op, and its eager door. `_library` is the door for whatever traces calls."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from cutekernels.dispatch.choice import CUTEDSL, TORCH, TRITON, current
from cutekernels.dispatch.stage import Route, Stage
from cutekernels.ops._checks import check_flag
from cutekernels.ops._library import LibraryDoor
from cutekernels.ops._operands import Operands
from cutekernels.ops._routes import describe, remember, routes, run_stage
from cutekernels.ops._sharded import Cut, is_sharded, on_shards
from cutekernels.ops._tensors import (
    Tensors,
    empty_gradients,
    empty_like,
    is_differentiated,
    realised,
    shares_memory,
)

_MODULES = {CUTEDSL: "nvidia_cutedsl", TRITON: "nvidia_triton", TORCH: "reference"}


class Op(abc.ABC):
    """A subclass says what the op accepts, allocates and saves. Its backends do the arithmetic."""

    family: ClassVar[str]  # The package that holds the backend modules.
    options_type: ClassVar[Any]  # A NamedTuple of floats, ints, bools, strings and such NamedTuples.
    forward_operands: ClassVar[Any]  # Operands; or for a composite op, Names.
    backward_operands: ClassVar[Any]
    fills_gradients: ClassVar[bool] = True  # Whether an unused output's gradient is zeros, not None.
    public_outputs: ClassVar[int] = 2  # No more of the forward pass's outputs reach the caller.

    def __init__(self, name: str, argument_names: Sequence[str] = ()) -> None:
        """`argument_names` are the public names of the inputs, if they are not the operands'."""
        self.name, self.argument_names = name, argument_names or self.forward_operands.inputs
        self.forward_stage = self._stage("forward", self.forward_operands)
        self.backward_stage = self._stage("backward", self.backward_operands)
        self._apply = _autograd_function(self)
        self._library = LibraryDoor(self)

    @abc.abstractmethod
    def check(self, inputs: Tensors, settings: tuple[Any, ...]) -> Any:
        """Raise for bad arguments, or return the options. Runs once for calls that `describe` alike."""

    def allocate(self, inputs: Tensors, options: Any) -> Tensors:
        """Empty outputs of the forward pass."""
        return (empty_like(inputs[0]),)

    def save(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """What the backward pass needs from the forward pass."""
        return inputs

    def backward_inputs(self, needs: Sequence[bool], saved: Tensors, grads: Tensors) -> Tensors:
        """The inputs of the backward pass."""
        return *saved, *grads

    def allocate_gradients(self, needs: Sequence[bool], inputs: Tensors, in_place: bool) -> Tensors:
        """Empty outputs of the backward pass, with None for those that nothing needs."""
        return empty_gradients(needs, inputs)

    def input_gradients(self, needs: Sequence[bool], outputs: Tensors) -> Tensors:
        """One gradient for each input of the forward pass, from the outputs of the backward pass."""
        return outputs

    def cuts(self, inputs: Tensors, options: Any) -> Sequence[Cut]:
        """The ways in which ranks can share out the work on DTensors, the best first."""
        return ()

    def call_sharded(self, inputs: Tensors, settings: tuple[Any, ...], options: Any) -> Tensors:
        return on_shards(self, inputs, options, lambda shards, _: self(shards, settings))

    def __call__(self, inputs: Tensors, settings: tuple[Any, ...], in_place: bool = False) -> Tensors:
        request = current.request
        try:
            key = describe(inputs, self, request, settings, in_place)
            route = None if key is None else routes.get(key)
        except (TypeError, RuntimeError):  # A bad argument, which the checks will name.
            key = route = None
        if route is None:
            if key is None:
                inputs = tuple(map(realised, inputs))
            options = self.check(inputs, settings)
            check_flag("in_place", in_place)
            if key is None and is_sharded(*inputs):
                return self.call_sharded(inputs, settings, options)
            if key is None:
                return self._library.forward(request, options, inputs)
            route = self.forward_stage.route(request, options, inputs + self.allocate(inputs, options))
            remember(key, route, inputs[0])
        if is_differentiated(inputs):
            return self._apply((route, in_place), *inputs)
        outputs = self.allocate(inputs, route.options)
        route.run(inputs + outputs)
        return outputs

    def into(self, out: Tensor, inputs: Tensors, options: Any) -> Tensor:
        """Write the first output to `out`, for checked arguments and an op whose other outputs are absent."""
        direct = describe((*inputs, out)) is not None and not is_differentiated(inputs)
        if not direct or any(shares_memory(out, tensor) for tensor in inputs):
            return out.copy_(self._library.forward(current.request, options, inputs)[0])
        absent = (None,) * (len(self.forward_stage.outputs) - 1)
        run_stage(self.forward_stage, current.request, options, (*inputs, out, *absent))
        torch.autograd.graph.increment_version(out)
        return out

    def differentiate(self, ctx: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
        """The backward pass of either door. `ctx.state` holds the forward pass's choices."""
        forward, in_place = ctx.state
        inputs = self.backward_inputs(needs, ctx.saved_tensors, grads)
        request, options = forward.request, forward.options
        key = describe(inputs, self.backward_stage, request, options, needs, in_place)
        # Under create_graph=True the library op leaves a node that refuses a second derivative.
        if key is None or torch.is_grad_enabled():
            outputs = self._library.backward(request, options, needs, inputs)
        else:
            outputs = self.allocate_gradients(needs, inputs, in_place)
            tensors = inputs + outputs
            route = routes.get(key) or remember(
                key, self.backward_stage.route(request, options, tensors), inputs[0]
            )
            route.run(tensors)
        return self.input_gradients(needs, outputs)

    def _stage(self, phase: str, operands: Operands) -> Any:
        return kernel_stage(self.name, phase, self.family, operands)


def kernel_stage(op: str, phase: str, family: str, operands: Operands) -> Stage:
    """A stage that each backend module of the package `family` implements."""
    paths = {backend: f"{family}.{module}:{operands.kernel}" for backend, module in _MODULES.items()}
    return Stage(op, phase, operands.inputs, operands.outputs, paths)


def _autograd_function(op: Op) -> Any:
    def forward(ctx: Any, state: tuple[Route, bool], *inputs: Any) -> Tensors:
        outputs = op.allocate(inputs, state[0].options)
        state[0].run(inputs + outputs)
        ctx.state = state
        ctx.set_materialize_grads(op.fills_gradients)
        ctx.save_for_backward(*op.save(inputs, outputs))
        return outputs

    def backward(ctx: Any, *grads: Any) -> Tensors:
        return None, *op.differentiate(ctx, ctx.needs_input_grad[1:], grads)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(op.name.title().replace("_", ""), (torch.autograd.Function,), methods)
    # Function.apply adds microseconds of functorch handling, and such calls take the other door.
    return super(torch.autograd.Function, function).apply
