"""An op with matrix products, whose options say how many tensors it has."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cutekernels.core.composite import Names, Pass
from cutekernels.core.op import Op
from cutekernels.core.tensors import Tensors
from cutekernels.dispatch.choice import Request
from cutekernels.dispatch.records import LIBRARY

Ending = Callable[[], None]  # The rest of a pass.


class VariadicOp(Op):
    """Its passes take the Pass, the options, and one tuple of their inputs and then their outputs."""

    is_variadic, fills_gradients, public_outputs = True, False, None
    forward_operands = backward_operands = Names(("input",), ())

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._apply = functools.partial(_apply_and_end, self._apply)

    @abc.abstractmethod
    def forward(self, run: Pass, options: Any, tensors: Tensors) -> Ending:
        """Fill the outputs that are saved, and return the function that fills the others."""

    @abc.abstractmethod
    def backward(self, run: Pass, options: Any, tensors: Tensors) -> None: ...

    def _task(self, phase: str, operands: Any) -> Any:
        return _WholePass(self.name, phase, getattr(self, phase), *operands)


class _Route(NamedTuple):
    request: Request
    options: Any
    start: Callable[[Tensors], Ending | None]

    def run(self, tensors: Tensors) -> None:
        if end := self.start(tensors):
            end()


@dataclasses.dataclass(frozen=True, eq=False)
class _WholePass:
    op: str
    phase: str
    function: Callable[[Pass, Any, Tensors], Ending | None]
    inputs: tuple[str]
    outputs: tuple[()]

    def new_route(self, tensors: Tensors, request: Request, options: Any) -> _Route:
        run = Pass(self.op, self.phase, request, LIBRARY)
        return _Route(request, options, functools.partial(self.function, run, options))


def _apply_and_end(apply: Callable[..., Tensors], state: tuple[_Route, bool], *inputs: Any) -> Tensors:
    """Autograd saves the tensors before the pass ends.

    A checkpoint stops recomputing once it has all the saved tensors, and so skips a layer's last product.
    """
    (request, options, start), endings = state[0], list[Any]()
    outputs = apply(
        (_Route(request, options, lambda tensors: endings.append(start(tensors))), False), *inputs
    )
    with torch.no_grad():
        endings.pop()()
    return outputs
