"""What the ops made of projections have in common: their arguments, and what they save."""

import abc
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels.core.checks import AUTOCAST_FLOATS, check_choice, check_number, check_rows, check_tensor
from cutekernels.core.definition import Context, Cut
from cutekernels.core.dropout import SEEDS
from cutekernels.core.op import Op
from cutekernels.core.operands import ABSENT
from cutekernels.core.precision import PRECISIONS, fits
from cutekernels.core.sharded import is_sharded, refuse_sharded
from cutekernels.core.tensors import Tensors, as_autocast, empty_like, realised
from cutekernels.dispatch.records import LIBRARY
from cutekernels.ops.glu.gate import Gate, check_activation
from cutekernels.ops.linear.arguments import (
    Inputs,
    Outputs,
    Projection,
    Structure,
    active_in,
    check_each,
    projections_in,
    with_number_for_scale,
)
from cutekernels.ops.linear.dora import has_dora


class Settings(NamedTuple):
    counts: tuple[int, ...]
    scales: tuple[Any, ...]
    dropouts: tuple[float, ...]
    autocasts: bool
    activation: str | Gate
    has_weights: bool
    precision: str | None
    trains: bool  # With a precision, whether gradients are enabled.


class Projecting(Op[Inputs, Outputs, Structure]):
    form, is_variadic = LIBRARY, True

    @abc.abstractmethod
    def argument(self, kind: str, index: int, count: int) -> str:
        """The name of the "weight", "bias", "adapter" or "magnitude" of one among `count` projections."""

    @abc.abstractmethod
    def check_projections(
        self, names: list[Projection[str]], inputs: Inputs, dtypes: Collection[torch.dtype]
    ) -> None: ...

    @abc.abstractmethod
    def first(self, inputs: Inputs) -> list[Projection[Tensor]]:
        """The projections of the op's own input."""

    def run(
        self,
        input: Tensor,
        projections: Sequence[Sequence[Any]],
        activation: str | Gate = "silu",
        has_weights: bool = True,
        precision: str | None = None,
        magnitudes: Sequence[Tensor | None] = (),
    ) -> Tensors:
        """Each projection is a weight, a bias and adapters, as the caller gave them.

        Without weights it gives the adapters' terms alone, for layers that make their own main matmul.
        If there are `magnitudes`, each projection has one, which makes its adapter DoRA, or None.
        """
        input, autocasts = as_autocast(realised(input))
        inputs: list[Any] = [input, None]
        counts, scales, dropouts = [], [], []
        for index, (weight, bias, given) in enumerate(projections):
            active = active_in(given, self.argument, "adapter", index, len(projections))
            inputs += weight, bias
            for each in active:
                if isinstance(each.scale, Tensor):
                    each = with_number_for_scale(self.argument("adapter", index, len(projections)), each)
                inputs += each.a, each.b
                scales.append(each.scale)
                dropouts.append(each.dropout)
            counts.append(len(active))
        if magnitudes:
            refuse_sharded("DoRA", *inputs, *magnitudes)
            inputs += check_each("magnitudes", magnitudes, len(projections), "projections")
        trains = precision is not None and torch.is_grad_enabled()
        choices = autocasts, activation, has_weights, precision, trains
        settings = Settings(tuple(counts), tuple(scales), tuple(dropouts), *choices)
        if dropouts and any(dropout != 0 for dropout in dropouts):
            self.check_ahead(tuple(inputs), settings)  # A refused call draws nothing.
            inputs[1] = draw_seeds(input)
        return self(tuple(inputs), settings)

    def check(self, inputs: Inputs, *given: Any) -> Structure:
        check_rows("input", inputs.input)
        settings = Settings(*given)
        structure = Structure(*settings[:3], check_activation(settings.activation))
        names = projections_in(self.names_of(structure), structure)
        if not settings.has_weights:
            names = [each._replace(weight=ABSENT) for each in names]
        dtypes = AUTOCAST_FLOATS if settings.autocasts else (inputs.input.dtype,)
        self.check_projections(names, inputs, dtypes)
        scales, dropouts = [], []
        for branch in (branch for each in names for branch in each.branches):
            name = branch.a.removesuffix(".a")
            scale = check_number(f"{name}.scale", branch.scale)
            dropouts.append(check_number(f"{name}.dropout", branch.dropout, 0, 1))
            kept = 1 - dropouts[-1]
            scales.append(check_number(f"{name}.scale / (1 - dropout)", scale / kept) if kept else 0.0)
        structure = Structure(settings.counts, tuple(scales), tuple(dropouts), structure.activation)
        return structure if settings.precision is None else self._scaled(structure, inputs, settings)

    def _scaled(self, structure: Structure, inputs: Inputs, settings: Settings) -> Structure:
        check_choice("precision", settings.precision, (None, *PRECISIONS))
        check_tensor("input", inputs.input, AUTOCAST_FLOATS)
        if has_dora(inputs.projections):
            raise ValueError(f"precision must be None with DoRA; got {settings.precision!r}")
        first = self.first(inputs)
        trained = [t is each.weight and fits(t) for each in first for t in each.readers if t.requires_grad]
        keeps_input = settings.trains and bool(trained) and all(trained)
        return Structure(*structure[:4], str(settings.precision), keeps_input)

    def names_of(self, options: Structure) -> list[str]:
        names = ["input", "dropout"]
        for index, count in enumerate(options.counts):
            kinds = "weight", "bias", "adapter"
            weight, bias, adapter = (self.argument(kind, index, len(options.counts)) for kind in kinds)
            adapters = [adapter] if count == 1 else [f"{adapter}[{each}]" for each in range(count)]
            names += weight, bias, *(f"{each}.{part}" for each in adapters for part in "ab")
        return names + [
            self.argument("magnitude", at, len(options.counts)) for at in range(len(options.counts))
        ]

    def name_inputs(self, tensors: Tensors, choices: Settings | Structure) -> Inputs:
        return Inputs(tensors[0], tensors[1], projections_in(tensors, choices))

    def name_outputs(self, tensors: Tensors, options: Structure) -> Outputs:
        return Outputs(tensors[: self.count_results(options)], tensors[self.count_results(options) :])

    def outputs_for(self, tensors: Tensors, options: Structure) -> Tensors:
        results, kept = super().outputs_for(tensors, options)
        return *results, *kept

    def save(self, inputs: Inputs, outputs: Outputs, options: Structure) -> Tensors:
        readers = (t for each in self.first(inputs) for t in each.readers)
        needs_input = not options.keeps_input and any(t.requires_grad for t in readers)
        parameters = (t for each in inputs.projections for t in each.parameters)
        return inputs.input if needs_input else None, inputs.seeds, *parameters, *outputs.kept

    def differentiate(self, ctx: Any, needs: Sequence[bool], upstream: Tensors) -> Tensors:
        """As in PyTorch, the tensors behind an unused result get no gradient."""
        if unused := [index for index, grad in enumerate(upstream) if grad is None]:
            places = projections_in(range(len(needs)), ctx.state[1])
            idle = {at for index in unused for at in places[index].parameters}
            needs = tuple(need and at not in idle for at, need in enumerate(needs))
        return super().differentiate(ctx, needs, upstream) if any(needs) else (None,) * len(needs)

    def accumulable(self, inputs: Inputs, options: Structure) -> list[Tensor]:
        """A scaled matmul cannot accumulate."""
        weights = (
            each.weight for each in inputs.projections if not (options.precision and fits(each.weight))
        )
        adapters = (t for each in inputs.projections for branch in each.branches for t in branch[:2])
        return [t for t in (*weights, *adapters) if t is not None and t.requires_grad]

    def allocate_gradients(self, ctx: Context[Inputs, Outputs]) -> Tensors:
        dy, projections = any_upstream(ctx), ctx.inputs.projections
        dx = dy.new_empty((*dy.shape[:-1], projections[0].readers[0].shape[1]))
        given = *(t for each in projections for t in each.places), *(each.magnitude for each in projections)
        return dx, None, *(None if t is None else empty_like(t) for t in given)

    def cuts(self, inputs: Inputs, options: Structure) -> list[Cut]:
        return [cut(options, dim, rows=dim) for dim in range(inputs.input.ndim - 1)]


def draw_seeds(x: Tensor) -> Tensor:
    """For dropout. Outside the op, checkpoints, compilers and CUDA graphs know how to repeat a draw."""
    if is_sharded(x):
        return torch.randint_like(x.new_empty(x.shape[:-1], dtype=torch.int64), SEEDS)
    return torch.randint(SEEDS, x.shape[:-1], device=x.device)  # AOTAutograd merges equal `randint_like`s.


def any_upstream(ctx: Context[Inputs, Outputs]) -> Tensor:
    """It has the leading shape and the dtype of the input, which may not have been saved."""
    return next(each for each in ctx.upstream.results if each is not None)


def cut(structure: Structure, results: int, rows: int | None = None, columns: int | None = None) -> Cut:
    """`rows` is the dimension that is cut in the input, and `columns` the one in the weights."""
    dims = [dim for count in structure.counts for dim in (columns, columns, *(None, columns) * count)]
    return Cut((rows, rows, *dims), results)
