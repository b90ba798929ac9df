"""An op, with its two doors.

Eager calls go through an `autograd.Function`, because a `torch.library` op would cost them several times the
host time. Whatever traces calls, such as `torch.compile`, goes through the ops in `library`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutekernels._compat import bare_apply
from cutekernels.core.checks import check_flag
from cutekernels.core.definition import Definition
from cutekernels.core.library import LibraryDoor, autograd_function
from cutekernels.core.prepared import Prepared, prepare
from cutekernels.core.sharded import is_sharded, on_shards
from cutekernels.core.tensors import Tensors, is_differentiated, realised, shares_memory
from cutekernels.dispatch.caller import call_as, caller
from cutekernels.dispatch.choice import Request, current
from cutekernels.dispatch.routes import describe, find_route


class Op(Definition):
    """A subclass fills in the Definition. Its backends do the arithmetic."""

    def __init__(self, name: str, argument_names: Sequence[str] = ()) -> None:
        super().__init__(name, argument_names)
        self._apply = self._eager_door()
        self._library = LibraryDoor(self, self.differentiate)

    def __call__(self, inputs: Tensors, settings: tuple[Any, ...], in_place: bool = False) -> Tensors:
        request = current.request
        if (key := describe(inputs, self, request, settings, in_place)) is None:
            inputs = tuple(map(realised, inputs))
            options = self._check_all(inputs, settings, in_place)
            if is_sharded(*inputs):
                return self.call_sharded(inputs, settings, options)
            return self._library.forward(request, options, inputs)
        prepared = find_route(key, self._prepare, inputs, request, settings, in_place)
        if is_differentiated(inputs):
            return self._apply((prepared, in_place), *inputs)
        return prepared.run(inputs)

    def call_sharded(self, inputs: Tensors, settings: tuple[Any, ...], options: Any) -> Tensors:
        return on_shards(self, inputs, options, lambda shards, _: self(shards, settings))

    def into(self, out: Tensor, inputs: Tensors, options: Any) -> Tensor:
        """Write the first output to `out`, for checked arguments and an op whose other outputs are absent."""
        direct = describe((*inputs, out)) is not None and not is_differentiated(inputs)
        if not direct or any(shares_memory(out, tensor) for tensor in inputs):
            return out.copy_(self._library.forward(current.request, options, inputs)[0])
        tensors = (*inputs, out, *(None,) * (len(self.forward_task.outputs) - 1))
        self.forward_task.route(tensors, current.request, options).run(tensors)
        torch.autograd.graph.increment_version(out)
        return out

    def differentiate(self, ctx: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
        """The backward pass of either door. `ctx.state` holds the forward pass's choices."""
        forward, in_place = ctx.state
        inputs = self.backward_inputs(needs, ctx.saved_tensors, grads)
        request, options, task = forward.request, forward.options, self.backward_task
        key = describe(inputs, task, request, options, needs, in_place)
        # Under create_graph=True, the other door leaves a node that refuses a second derivative.
        if key is None or torch.is_grad_enabled():
            outputs = self._library.backward(request, options, needs, inputs)
        else:
            outputs = self.allocate_gradients(needs, inputs, in_place)
            tensors = inputs + outputs
            find_route(key, task.new_route, tensors, request, options).run(tensors)
        return self.input_gradients(needs, outputs)

    def _check_all(self, inputs: Tensors, settings: tuple[Any, ...], in_place: bool) -> Any:
        options = self.check(inputs, settings)
        check_flag("in_place", in_place)
        return options

    def _prepare(
        self, inputs: Tensors, request: Request, settings: tuple[Any, ...], in_place: bool
    ) -> Prepared:
        options = self._check_all(inputs, settings, in_place)
        return prepare(self.forward_task, inputs, self.allocate(inputs, options), request, options)

    def _eager_door(self) -> Callable[..., Tensors]:
        """It takes what was prepared and `in_place` as one tuple, and then the inputs."""

        def forward(ctx: Any, given: tuple[Prepared, bool], *inputs: Any) -> Tensors:
            prepared, in_place = given
            outputs, route = prepared.run(inputs), prepared.route
            ctx.state, ctx.module = (route, in_place), caller.get()
            ctx.set_materialize_grads(self.fills_gradients)
            ctx.save_for_backward(*self.save(inputs, outputs, route.options))
            return outputs

        return bare_apply(autograd_function(self.name, forward, self._eager_backward))

    def _eager_backward(self, ctx: Any, *grads: Any) -> Tensors:
        if ctx.module is None:
            return None, *self.differentiate(ctx, ctx.needs_input_grad[1:], grads)
        return None, *call_as(ctx.module, self.differentiate, ctx, ctx.needs_input_grad[1:], grads)
