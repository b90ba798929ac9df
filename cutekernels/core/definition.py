"""What an op accepts, allocates and saves. That is the same on every backend and through either door."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from cutekernels.core.operands import Operands
from cutekernels.core.tensors import Tensors, empty_gradients, empty_like
from cutekernels.dispatch.choice import CUTEDSL, TORCH, TRITON
from cutekernels.dispatch.task import Task

_MODULES = {CUTEDSL: "nvidia_cutedsl", TRITON: "nvidia_triton", TORCH: "reference"}


class Cut(NamedTuple):
    """A way to divide a call among ranks: the dimension that is cut in each input, and in the results."""

    inputs: tuple[int | None, ...]  # None where each rank needs the whole.
    results: int | None


class Definition(abc.ABC):
    family: ClassVar[str]  # The package that holds the backend modules.
    options_type: ClassVar[Any]  # A NamedTuple of numbers, strings, tuples of numbers and such NamedTuples.
    forward_operands: ClassVar[Any]  # Operands; or for a composite op, Names.
    backward_operands: ClassVar[Any]
    fills_gradients: ClassVar[bool] = True  # Whether an unused output's gradient is zeros, not None.
    public_outputs: ClassVar[int | None] = 2  # No more of the forward pass's outputs reach the caller.
    # Whether the options set the number of tensors. Then no output of the forward pass is absent, and the
    # backward pass has one for each input of the forward pass, which is absent unless it is needed.
    is_variadic: ClassVar[bool] = False

    def __init__(self, name: str, argument_names: Sequence[str] = ()) -> None:
        """`argument_names` are the public names of the inputs, if they are not the operands'."""
        self.name, self.argument_names = name, argument_names or self.forward_operands.inputs
        self.forward_task = self._task("forward", self.forward_operands)
        self.backward_task = self._task("backward", self.backward_operands)

    @abc.abstractmethod
    def check(self, inputs: Tensors, settings: tuple[Any, ...]) -> Any:
        """Raise for bad arguments, or return the options. Runs once for calls that `describe` alike."""

    def allocate(self, inputs: Tensors, options: Any) -> Tensors:
        """Empty outputs of the forward pass. Calls that `describe` alike get others of the same layouts."""
        return (empty_like(inputs[0]),)

    def save(self, inputs: Tensors, outputs: Tensors, options: Any) -> Tensors:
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
        """The ways in which ranks can divide the work on DTensors, the best first."""
        return ()

    def names_of(self, options: Any) -> Sequence[str]:
        """The public name of each input."""
        return self.argument_names

    def _task(self, phase: str, operands: Any) -> Any:
        return kernel_task(self.name, phase, self.family, operands)


def kernel_task(op: str, phase: str, family: str, operands: Operands, form: str | None = None) -> Task:
    """A task that the backend modules of the package `family` implement."""
    paths = {backend: f"{family}.{module}:{operands.kernel}" for backend, module in _MODULES.items()}
    if not operands.has_triton:
        del paths[TRITON]
    return Task(op, phase, operands.inputs, operands.outputs, paths, form)
