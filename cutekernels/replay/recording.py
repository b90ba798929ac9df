"""The steps of a pass, and the straight-line Python function that replays them.

A replay makes only the views and temporaries that its steps need. It allocates each temporary for its first
step, and frees it after its last.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from cutekernels import _compat
from cutekernels.replay.specs import TensorSpec
from cutekernels.replay.symbols import Quotient, Size, Symbols

Ending = Callable[[], None]
Program = Callable[[list[tuple[int, ...]], Sequence[torch.Tensor | None]], tuple[Any, Ending | None] | None]
"""Takes a list of each tensor's shape and strides, and the tensors. It returns None, having done
nothing, if it was not recorded for such sizes; and otherwise the pass's outcome, and any steps that are left.
"""


class Address(NamedTuple):
    """A step's argument that becomes a tensor's `data_ptr()`, for which no view has to be made."""

    tensor: TensorSpec


class _Step(NamedTuple):
    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    result: TensorSpec | None = None


class Recording:
    def __init__(self, tensors: Sequence[torch.Tensor | None]) -> None:
        self._symbols, places = Symbols(), (f"sizes[{at}]" for at in range(2 * len(tensors)))
        self.tensors = tuple(
            None if each is None else TensorSpec.of(each, self._symbols, next(places), next(places))
            for each in tensors
        )
        self._parts: list[list[_Step]] = [[]]

    def add(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> None:
        """A replay calls it with real tensors and sizes, also inside tuples, lists, dicts and dataclasses."""
        self._parts[-1].append(_Step(function, args, kwargs))

    def make(self, result: TensorSpec, function: Callable[..., torch.Tensor], /, *args: object) -> None:
        """A step that returns a new tensor, which is then not allocated."""
        self._parts[-1].append(_Step(function, args, {}, result))

    def begin_ending(self) -> None:
        """A replay leaves the steps that follow to its caller."""
        self._parts.append([])

    def program(self, outcome: object) -> Program:
        writer = _Writer(self.tensors, self._symbols)
        first, *endings = self._parts
        writer.write(first)
        returned = writer.outcome(outcome)
        body = writer.take_lines()
        for steps in endings:
            writer.write(steps)
        ending = writer.take_lines()
        body = _with_frees(body, kept=" ".join([returned, *ending]))
        body += ["def ending():", *_indented(_with_frees(ending, kept="") or ["pass"])] if endings else []
        body.append(f"return {returned}, {'ending' if endings else None}")

        sizes = [each for spec in self.tensors if spec for each in (spec.shape, spec.strides)]
        prologue = self._symbols.prologue([f"sizes == {writer.source(sizes)}", *writer.guards], "".join(body))
        inputs = [f"t{at} = tensors[{at}]" for at, spec in enumerate(self.tensors) if spec]
        source = "\n".join(["def program(sizes, tensors):", *_indented(prologue + inputs + body)])
        exec(compile(source, "<cutekernels program>", "exec"), writer.constants)
        program = writer.constants.pop("program")
        program.source = source
        return program


class _Writer:
    """In its source, an input is `t0`, a constant `c0`, and a tensor that is made `v0`."""

    def __init__(self, inputs: Sequence[TensorSpec | None], symbols: Symbols) -> None:
        self.constants: dict[str, Any] = {}
        self.guards: list[str] = []
        self._symbols, self._lines = symbols, list[str]()
        self._inputs = {spec: f"t{index}" for index, spec in enumerate(inputs) if spec}
        self._bases, self._views = dict(self._inputs), dict[str, str]()
        self._names = map("v{}".format, itertools.count())

    def write(self, steps: Sequence[_Step]) -> None:
        for function, args, kwargs, result in steps:
            arguments = [*map(self.source, args), *(f"{name}={self.source(v)}" for name, v in kwargs.items())]
            call = f"{self._constant(function)}({', '.join(arguments)})"
            if result is None:
                self._lines.append(call)
            else:
                self._bases[result] = self._assign(call)

    def outcome(self, value: object) -> str:
        """A view is detached, so that autograd can keep it as a gradient."""
        if type(value) is tuple:
            return f"({''.join(f'{self.outcome(each)}, ' for each in value)})"
        return self.source(value) + ".detach()" * (isinstance(value, TensorSpec) and value.base is not None)

    def take_lines(self) -> list[str]:
        lines, self._lines = self._lines, []
        return lines

    def source(self, value: object) -> str:
        if isinstance(value, TensorSpec):
            return self._view(value)
        if isinstance(value, Address):
            base = value.tensor.untyped_storage()
            skip = self.source(value.tensor.offset - base.offset)
            return f"{self._base(base)}.data_ptr() + {skip}".removesuffix(" + 0")
        if isinstance(value, Size):
            return self._symbols.source(value)
        if isinstance(value, Quotient):
            return f"{value.dividend} / {self.source(value.divisor)}"
        if value is None or type(value) in (int, bool):
            return repr(value)
        if isinstance(value, (tuple, list)) and type(value) in (tuple, list):
            items = "".join(f"{self.source(each)}, " for each in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if not _varies(value):
            return self._constant(value)
        fields = ", ".join(f"{name}={self.source(each)}" for name, each in _fields(value).items())
        return f"{self._constant(type(value))}({fields})"

    def _constant(self, value: object) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def _layout(self, spec: TensorSpec) -> str:
        return f"{self.source(spec.shape)}, {self.source(spec.strides)}"

    def _base(self, spec: TensorSpec) -> str:
        if spec not in self._bases:
            self._bases[spec] = self._assign(self._allocation(spec))
        return self._bases[spec]

    def _allocation(self, spec: TensorSpec) -> str:
        """The quickest way uses the current GPU, and does not fill memory as deterministic mode should."""
        fills = torch.are_deterministic_algorithms_enabled
        if spec.device.type == "cuda" and _compat.current_device() == spec.device.index and not fills():
            gpu = _compat.current_device
            self.constants |= {"empty": _compat.empty_strided_cuda, "gpu": gpu, "fills": fills}
            self.guards = [f"gpu() == {spec.device.index}", "not fills()"]
            return f"empty({self._layout(spec)}, {self._constant(spec.dtype)})"
        like, name = next(iter(self._inputs.items()))
        if (like.dtype, self._layout(like)) == (spec.dtype, self._layout(spec)):
            return f"{self._constant(torch.empty_like)}({name})"
        return f"{name}.new_empty_strided({self._layout(spec)}, dtype={self._constant(spec.dtype)})"

    def _view(self, spec: TensorSpec) -> str:
        base = spec.untyped_storage()
        name, skip = self._base(base), self.source((spec.offset - base.offset) // spec.itemsize)
        if (self._layout(spec), skip, spec.dtype) == (self._layout(base), "0", base.dtype):
            return name
        if spec.dtype != base.dtype:
            name = self._assign(f"{name}.view({self._constant(spec.dtype)})")
        start = "" if skip == "0" else f", {name}.storage_offset() + {skip}"
        if (view := f"{name}.as_strided({self._layout(spec)}{start})") not in self._views:
            self._views[view] = self._assign(view)
        return self._views[view]

    def _assign(self, source: str) -> str:
        self._lines.append(f"{(name := next(self._names))} = {source}")
        return name


def _fields(value: object) -> dict[str, object]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return vars(value)
    return value if isinstance(value, dict) else value._asdict() if hasattr(value, "_asdict") else {}


def _varies(value: object) -> bool:
    parts = value if isinstance(value, (tuple, list)) else _fields(value).values()
    return isinstance(value, (TensorSpec, Size, Quotient)) or any(map(_varies, parts))


def _with_frees(lines: list[str], kept: str) -> list[str]:
    """Each tensor that these lines make is dropped after its last use, unless `kept` names it."""
    pending = {line.partition(" = ")[0] for line in lines} - set(re.findall(r"\bv\d+\b", kept))
    result: list[str] = []
    for line in reversed(lines):
        if (last := pending.intersection(re.findall(r"\bv\d+\b", line))) and result:
            result.append(f"del {', '.join(sorted(last))}")
        pending -= last
        result.append(line)
    return result[::-1]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
