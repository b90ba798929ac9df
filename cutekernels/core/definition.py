"""What an op declares. That is the same on every backend, and on the eager and the custom-op path."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor

from cutekernels.core.operands import Role, roles_in
from cutekernels.core.passes import Pass
from cutekernels.core.records import flatten, leaves, nest
from cutekernels.core.tensors import Tensors, empty_like
from cutekernels.core.tiles import Tiling
from cutekernels.dispatch.choice import Request
from cutekernels.replay.recording import Recording

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")
Options = TypeVar("Options")


class Result(NamedTuple):
    """The Outputs of most ops."""

    y: Tensor


class NoResult(NamedTuple):
    """Those of an op that only updates its inputs."""


class Context(NamedTuple, Generic[Inputs, Outputs]):
    """What a backward pass is given."""

    inputs: Inputs  # This and the next have None for what was not saved.
    outputs: Outputs
    upstream: Outputs  # The results' gradients, with None for an unused one. At least one is used.
    needs: Sequence[bool]  # Whether each input needs a gradient.
    overwrites: bool  # Whether the caller lets it reuse memory, and no other backward pass can follow.


class Cut(NamedTuple):
    """A way to divide a call among ranks: the dimension that is cut in each input, and in the results."""

    inputs: tuple[int | None, ...]  # None where each rank needs the whole.
    results: int | None


class Definition(abc.ABC, Generic[Inputs, Outputs, Options]):
    """Inputs and Outputs are NamedTuples of tensors. An input annotated as `Update` is changed in place.

    Options holds numbers, strings and tuples of numbers. It and Outputs may nest. The methods run when a pass
    is recorded, so their tensors are mostly TensorSpecs, and their sizes symbols.
    """

    inputs_type: ClassVar[Any]
    outputs_type: ClassVar[Any]
    options_type: ClassVar[Any]
    form: ClassVar[str | None] = None  # For an op with matmuls, until a pass chooses another.
    public_outputs: ClassVar[int | None] = None  # So many of the first outputs reach the caller, if not all.
    # Whether the options set the number of tensors. Then no output is absent, nor a needed gradient.
    is_variadic: ClassVar[bool] = False
    # Whether a checkpoint may keep its outputs, since they cost much for each byte.
    is_costly: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            cls.inputs_type, cls.outputs_type, cls.options_type = get_args(base)

    def __init__(self, name: str, argument_names: Sequence[str] = ()) -> None:
        """`argument_names` are the public names of the inputs, if they are not the fields'."""
        self.name, self.argument_names = name, argument_names or self.inputs_type._fields
        self._results = self.public_outputs or len(leaves(self.outputs_type))
        roles = roles_in(self.inputs_type)
        fields = self.inputs_type._fields
        self.updated = [at for at, name in enumerate(fields) if roles.get(name) is Role.UPDATE]

    @abc.abstractmethod
    def check(self, inputs: Inputs, *settings: Any, **none: Any) -> Options:
        """Raise for bad arguments, or return the options."""

    def allocate(self, inputs: Inputs, options: Options) -> Outputs:
        """Empty outputs: the results, and then any that are only for the backward pass."""
        return self.outputs_type(empty_like(flatten(inputs)[0]))

    @abc.abstractmethod
    def forward(self, run: Pass, options: Options, inputs: Inputs, outputs: Outputs) -> None: ...

    def save(self, inputs: Inputs, outputs: Outputs, options: Options) -> Iterable[Tensor | None]:
        """The inputs and outputs that the backward pass needs."""
        return flatten(inputs)

    def allocate_gradients(self, ctx: Context[Inputs, Outputs]) -> Iterable[Tensor | None]:
        """Empty gradients of the first inputs. Those that nothing needs are never made."""
        return (None if each is None else empty_like(each) for each in flatten(ctx.inputs))

    def backward(self, run: Pass, options: Options, ctx: Context[Inputs, Outputs], grad: Inputs) -> None:
        """Fill each input's gradient that is present in `grad`."""
        raise NotImplementedError(f"{self.name} has no gradient")

    def accumulable(self, inputs: Inputs, options: Options) -> Iterable[Tensor]:
        """Those whose gradients `backward` adds to what is there, if its pass `accumulates`."""
        return ()

    def count_results(self, options: Options) -> int:
        return self._results

    def cuts(self, inputs: Inputs, options: Options) -> Sequence[Cut]:
        """The ways in which ranks can divide the work on DTensors, the best first."""
        return ()

    def tiling(self, inputs: Inputs) -> Tiling | None:
        """How it runs on tiles of tokens, if that can save memory."""
        return None

    # Autograd and custom ops take flat tuples. A variadic op overrides these four.

    def name_inputs(self, tensors: Tensors, choices: Any) -> Inputs:
        """`choices` are the settings, or the options."""
        return self.inputs_type(*tensors)

    def name_outputs(self, tensors: Tensors, options: Options) -> Outputs:
        """Any at the end may be left out."""
        return nest(self.outputs_type, iter(tensors))

    def names_of(self, options: Options) -> Sequence[str]:
        """The public name of each input."""
        return self.argument_names

    def outputs_for(self, tensors: Tensors, options: Options) -> Tensors:
        return flatten(self.allocate(self.name_inputs(tensors, options), options))

    # The rest is the same for every op.

    def saved_from(self, tensors: Tensors, outputs: Tensors, options: Options) -> Tensors:
        """The inputs and then the outputs, with None for those that are not saved."""
        named = self.name_inputs(tensors, options), self.name_outputs(outputs, options)
        saved = set(map(id, self.save(*named, options)))
        return tuple(each if id(each) in saved else None for each in tensors + outputs)

    def gradients_for(
        self, tensors: Tensors, options: Options, needs: Sequence[bool], overwrites: bool = False
    ) -> tuple[Context[Inputs, Outputs], Tensors]:
        """`tensors` holds what was saved, and then the results' gradients."""
        inputs, results = len(needs), len(tensors) - self.count_results(options)
        outputs = self.name_outputs(tensors[inputs:results], options)
        upstream = self.name_outputs(tensors[results:], options)
        ctx = Context(self.name_inputs(tensors[:inputs], options), outputs, upstream, needs, overwrites)
        gradients = *self.allocate_gradients(ctx), *[None] * inputs
        return ctx, tuple(each if need else None for need, each in zip(needs, gradients, strict=False))

    def record_forward(self, steps: Recording, request: Request, options: Options) -> Tensors:
        outputs = self.outputs_for(steps.tensors, options)
        named = self.name_inputs(steps.tensors, options), self.name_outputs(outputs, options)
        self.forward(Pass(self.name, "forward", request, self.form, steps), options, *named)
        for at in self.updated:  # Whatever saved it for a backward pass must notice.
            steps.add(torch.autograd.graph.increment_version, steps.tensors[at])
        return outputs

    def record_backward(
        self,
        steps: Recording,
        request: Request,
        options: Options,
        needs: Sequence[bool],
        overwrites: bool,
        added: Sequence[int] = (),
    ) -> Tensors:
        """The last tensors are the gradients so far of the inputs in `added`, which get no new ones."""
        count = len(steps.tensors) - len(added)
        totals = dict(zip(added, steps.tensors[count:], strict=True))
        ctx, gradients = self.gradients_for(steps.tensors[:count], options, needs, overwrites)
        run = Pass(self.name, "backward", request, self.form, steps, accumulates=bool(added))
        targets = tuple(totals.get(at, each) for at, each in enumerate(gradients))
        self.backward(run, options, ctx, self.name_inputs(targets, options))
        if totals:
            steps.add(torch.autograd.graph.increment_version, [*totals.values()])
        return tuple(None if at in totals else each for at, each in enumerate(gradients))
