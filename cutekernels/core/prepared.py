"""What calls that `describe` alike need only once: their route, and the layouts of their outputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from cutekernels.core.tensors import Tensors, maker
from cutekernels.dispatch.choice import Request
from cutekernels.dispatch.task import Task


class Prepared(NamedTuple):
    route: Any
    makers: tuple[Callable[[Tensor], Tensor] | None, ...]  # With None for an absent output.

    def allocate(self, inputs: Tensors) -> Tensors:
        outputs: Tensors = ()
        for make in self.makers:  # A comprehension takes longer.
            outputs += (make and make(inputs[0]),)
        return outputs

    def run(self, inputs: Tensors) -> Tensors:
        outputs = self.allocate(inputs)
        self.route.run(inputs + outputs)
        return outputs


def prepare(task: Task, inputs: Tensors, outputs: Tensors, request: Request, options: Any) -> Prepared:
    """The outputs are empty tensors that share no memory."""
    makers = tuple(None if each is None else maker(each, inputs[0]) for each in outputs)
    return Prepared(task.new_route(inputs + outputs, request, options), makers)
