"""What the table of ops is made of."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CHAIN, CUTEDSL, TORCH, TRITON
from cutekernels.dispatch.meta import autocast_dtype_on
from cutekernels.dispatch.records import EPILOGUE, LIBRARY, Reason, dtype_name
from cutekernels.testing.oracles import Output
from cutekernels.testing.views import laid_out

Shape = tuple[int, ...]
Options = Mapping[str, Any]  # An op's keywords, whose types go by their names.
Oracle = Callable[..., dict[str, Output]]
_HALVES = (torch.bfloat16, torch.float16)
FP32_ROUNDOFF = 2.0**-17  # 64 units in the last place, for approximate instructions and long sums.
FP8_ROUNDOFF = 2.0**-6  # Beyond the quantisation: for Hopper's narrow sums, and operands near a tie.


class Path(NamedTuple):
    """Why `nvidia-cutedsl` hands each pass to `nvidia-triton`; None where it runs the pass itself."""

    forward: Reason | None
    backward: Reason | None
    triton: Reason | None = None  # Why `nvidia-triton` hands both on to `torch`.
    sm_12x: Reason | None = None  # Why those cards hand on both, where the others do not.

    def from_backend(self, backend: str, phase: str, arch: Arch | None) -> tuple[str, Reason | None]:
        """Where a pass that starts at `backend` runs, and why it leaves."""
        reasons = {CUTEDSL: getattr(self, phase), TRITON: self.triton, TORCH: None}
        if arch and arch.major == 12:
            reasons[CUTEDSL] = reasons[CUTEDSL] or self.sm_12x
        return next(each for each in CHAIN[CHAIN.index(backend) :] if not reasons[each]), reasons[backend]


NATIVE = Path(None, None)
TOO_WIDE = Path(Reason.SHAPE, Reason.SHAPE)


class BadCall(NamedTuple):
    """A change to a good call's arguments that must raise `error`, naming `argument`."""

    argument: str
    error: type[Exception]
    value: Callable[[Mapping[str, Tensor]], object]  # From the good arguments.
    public_name: str = ""  # If the message has another name for the argument.


@dataclasses.dataclass(frozen=True, repr=False)
class OpSpec:
    function: Callable[..., Any]
    oracle: Oracle
    # The shape of each tensor argument, from the first one's and the options.
    inputs: Callable[[Shape, Options], dict[str, Shape]]
    outputs: tuple[str, ...]
    bad_calls: Sequence[BadCall]
    parameters: tuple[str, ...] = ()  # The inputs that all samples share.
    tables: tuple[str, ...] = ()  # The inputs with a part for each sample that take no gradient.
    constants: tuple[str, ...] = ()  # The inputs that all samples share and that take no gradient.
    labels: str | None = None  # A loss's table of classes.
    extras: tuple[str, ...] = ()  # Outputs that follow the others if an option asks for them.
    differentiable: bool = True
    # The options under which each sample has results of its own; None if there are no such options.
    unreduced: Options | None = dataclasses.field(default_factory=dict)
    # Turns normal draws into the op's kind of input, in place.
    prepare: Callable[["Case", dict[str, Tensor], torch.Generator], None] = lambda *given: None
    # The shape of the first input, or of a fused loss's logits, from a batch size and a rough width.
    shape: Callable[[int, int], Shape] = lambda batch, width: (batch, 2, width)
    options: Options = dataclasses.field(default_factory=dict)  # Required ones.

    limited_dim: int = -1  # Of the first input: the one whose size a kernel may limit.
    # Its results hold the logarithm of a sum near 1, whose rounding error does not shrink with them.
    is_logarithmic: bool = False
    # They set the bound in the oracle's place, where kernels round at points that the definition lacks.
    formulas: Sequence[Oracle] = ()

    def widest(self, size: int, path: "Path" = NATIVE) -> "Case":
        """A small case but for the limited dimension, which is kept in one group or expert."""
        shape = list(self.shape(2, 2))
        shape[self.limited_dim] = size
        counts = dict.fromkeys(self.options.keys() & {"num_groups", "experts"}, 1)
        return Case(self, tuple(shape), path, options=counts)

    def case(self, batch: int, width: int, **changes: Any) -> "Case":
        """A native case, for tests that take every op."""
        return Case(self, self.shape(batch, width), NATIVE, **changes)

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def indices(self) -> str | None:
        """The table that holds integers."""
        return "top_k_index" if "top_k_index" in self.tables else self.labels

    @property
    def is_fused_linear(self) -> bool:
        return self.name.startswith("fused_linear")

    @property
    def is_projection(self) -> bool:
        return self.name in ("linear", "linears", "gated_mlp", "moe_mlp")

    @property
    def is_attention(self) -> bool:
        """Its kernels are libraries', and take only 16-bit tensors on a GPU."""
        return self.name == "attention"

    @property
    def is_delta_rule(self) -> bool:
        """Its CuTe kernels take only bf16, and a few head sizes."""
        return self.name == "gated_delta_rule"

    @property
    def mixes_tokens(self) -> bool:
        """It multiplies tiles of a sample's tokens, where most ops take rows."""
        return self.is_attention or self.is_delta_rule

    @property
    def has_matmuls(self) -> bool:
        return self.is_fused_linear or self.is_projection

    @property
    def has_kernels(self) -> bool:
        return self.name not in ("linear", "linears")

    @property
    def masters(self) -> tuple[str, ...]:
        """The parameters that may differ in dtype from the activations, even without autocast."""
        tied = ("weight", "bias") if self.is_projection else ()
        return tuple(name for name in self.parameters if not name.endswith(tied))


@dataclasses.dataclass(frozen=True)
class Case:
    """One cell: a call, and the path that it must take."""

    op: OpSpec
    shape: Shape
    path: Path
    dtype: torch.dtype = torch.bfloat16
    options: Options = dataclasses.field(default_factory=dict)
    dtypes: Mapping[str, torch.dtype | None] = dataclasses.field(default_factory=dict)  # None leaves it out.
    views: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Of inputs, "out" and "d" + output.
    frozen: tuple[str, ...] = ()  # Inputs that need no gradient.
    unused: tuple[str, ...] = ()  # Outputs that get none.
    masked: bool = False  # Pass a row_mask, whose false rows hold NaN.
    shapes: Mapping[str, Shape] = dataclasses.field(default_factory=dict)  # In place of the op's own.
    blocked: float = 0.0  # The fraction of each row, at its start or its end, that holds -inf.
    mirrored: bool = False  # Each table repeats its first half, as Hugging Face's do.
    mean: float = 0.0  # Of the rows.
    spread: float = 1.0
    loss_scale: float = 1.0
    ignored: float = 0.0  # The fraction of rows that a loss's labels leave out. They hold NaN.
    confidence: float = 0.0  # Added to each target's logit.
    distance: float = 1.0  # The spread of a teacher's logits about its student's.
    hidden: int = 32  # The width of the input of an op with matmuls.

    def __str__(self) -> str:
        words = [self.op.name, "x".join(map(str, self.shape)), dtype_name(self.dtype)]
        for field in dataclasses.fields(self)[4:]:
            value = getattr(self, field.name)
            if isinstance(value, Mapping):
                words += [f"{name}={dtype_name(setting).replace(' ', '')}" for name, setting in value.items()]
            elif value != field.default:
                words.append(f"{field.name}={'+'.join(value) if isinstance(value, tuple) else value}")
        return "-".join(words)

    @property
    def rows(self) -> list[str]:
        """The names of the activations."""
        others = self.op.parameters + self.op.tables + self.op.constants
        return [name for name in self.op.inputs(self.shape, self.options) if name not in others]

    @property
    def roundoff(self) -> float:
        """The relative error of one step on the way to a result."""
        if self.options.get("precision"):
            return FP8_ROUNDOFF
        dtype = self.dtypes.get(self.rows[0]) or self.dtype
        multiplies = self.op.has_matmuls or self.op.mixes_tokens
        return torch.finfo(dtype).eps if multiplies and dtype in _HALVES else FP32_ROUNDOFF

    def form(self, phase: str, arch: str | None, is_on: bool = False) -> str | None:
        """That which docs/gemm.md promises on `nvidia-cutedsl`. `is_on` is of Blackwell's main loop."""
        if not self.op.has_matmuls:
            return None
        dtype, weight = (self.dtypes.get(name, self.dtype) for name in ("input", "weight"))
        dtype = autocast_dtype_on("cuda") or autocast_dtype_on("cpu") or dtype
        if self.op.name == "moe_mlp":  # It pads any size.
            return EPILOGUE if arch == "sm_90" and dtype in _HALVES else LIBRARY
        if self.options.get("precision"):
            return LIBRARY
        has_gemm = arch == "sm_90" or (is_on and arch in ("sm_100", "sm_103"))
        if not has_gemm or dtype not in _HALVES or not self.hidden or self.hidden % 8:
            return LIBRARY
        if self.op.name == "gated_mlp":
            given = (name for name in self.op.inputs(self.shape, self.options) if self.dtypes.get(name, True))
            goes_on = any(name not in self.frozen and not name.startswith("down_") for name in given)
            goes_on = goes_on and (
                arch == "sm_90" if self._meets_at_gate else not self.options.get("dropout")
            )
            folds = self.shape[-1] > 0 and not self.shape[-1] % 8 and (phase == "forward" or goes_on)
        else:
            has_range = torch.float16 not in (dtype, weight) or self.options.get("batch_invariant", False)
            is_narrow = self.options.get("softcap") or self.dtypes.get("bias", True)
            fits = has_range and self.shape[-1] <= (524_288 if is_narrow else 786_432)
            folds = self.op.labels == "target" and fits and not self.options.get("label_smoothing")
        return EPILOGUE if folds else LIBRARY

    @property
    def _meets_at_gate(self) -> bool:
        """Whether one thin kernel takes an MLP's three adapters in its backward pass."""
        shapes = self.op.inputs(self.shape, self.options) | dict(self.shapes)
        names = (
            name for name in ("gate_a", "up_a", "down_a") if name in shapes and self.dtypes.get(name, True)
        )
        ranks = [rank for name in names if (rank := shapes[name][0]) % 8 == 0]
        return len(ranks) == 3 and sum(ranks) <= 96 and "down_weight" in self.frozen

    def arguments(self, device: str, seed: int = 0) -> dict[str, Any]:
        """Fresh keyword arguments for the op: the same values for the same seed, whatever the views."""
        shapes = self.op.inputs(self.shape, {"hidden": self.hidden, **self.options}) | dict(self.shapes)
        tensors = {}
        if self.masked:
            tensors["row_mask"] = torch.empty(self.shape[:-1], dtype=torch.bool, device=device)
        if device == "meta":  # Arithmetic on meta tensors is slow, and gives no values.
            drawn = {name: torch.empty(shape, device=device) for name, shape in shapes.items()}
        else:
            drawn = self._draw(shapes, tensors.get("row_mask"), torch.Generator(device).manual_seed(seed))
        for name, values in drawn.items():
            if dtype := self.dtypes.get(name, torch.int64 if name == self.op.indices else self.dtype):
                tensors[name] = values.to(dtype)
        if "out" in self.views:
            tensors["out"] = torch.full(self.shape, torch.nan, dtype=self.dtype, device=device)
        trains = self.op.differentiable and "out" not in self.views
        fixed = self.frozen + self.op.tables + self.op.constants
        for name, values in tensors.items():
            tensors[name] = self._laid_out(name, values)
            tensors[name].requires_grad_(trains and values.is_floating_point() and name not in fixed)
        left_out = {name: None for name, dtype in self.dtypes.items() if dtype is None}
        return tensors | left_out | dict(self.op.options) | dict(self.options)

    def upstream(self, outputs: Mapping[str, Tensor | Output], device: str) -> dict[str, Tensor]:
        """Fresh gradients for the outputs that are used."""
        generator = torch.Generator(device).manual_seed(2**31)
        gradients = {}
        for name, output in outputs.items():
            shape = output.value.shape if isinstance(output, Output) else output.shape
            values = torch.randn(shape, generator=generator, device=device) * self.loss_scale
            gradients[name] = self._laid_out(f"d{name}", values.to(output.dtype))
        return {name: gradient for name, gradient in gradients.items() if name not in self.unused}

    def _draw(
        self, shapes: Mapping[str, Shape], mask: Tensor | None, generator: torch.Generator
    ) -> dict[str, Tensor]:
        """The inputs' values in fp32. Fills the mask."""
        drawn, rows, device = {}, self.rows, generator.device
        if mask is not None:
            mask.copy_(torch.rand(mask.shape, generator=generator, device=device) < 0.7)
        for name, shape in shapes.items():
            values = torch.randn(shape, generator=generator, device=device)
            if name in rows:
                values = values * self.spread + self.mean
                if run := int(self.blocked * shape[-1]):
                    values[0::2, ..., :run] = values[1::2, ..., -run:] = -torch.inf
                if mask is not None:
                    values = values.where(mask[..., None], torch.nan)
            elif self.mirrored and name in self.op.tables:
                values = torch.cat(2 * [values.chunk(2, -1)[0]], -1)
            drawn[name] = values
        self.op.prepare(self, drawn, generator)
        return drawn

    def _laid_out(self, name: str, values: Tensor) -> Tensor:
        return laid_out(values, self.views.get(name, "contiguous")).detach()
