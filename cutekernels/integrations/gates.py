"""Finds the Gate that a model's experts apply between their two products, by a probe."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels.integrations.classes import UnsafeError
from cutekernels.integrations.probes import are_close, numbers, run_plainly
from cutekernels.ops.glu.gate import KINDS, Gate, check_activation, split_halves
from cutekernels.ops.glu.reference import Gated

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "geglu": functools.partial(F.gelu, approximate="tanh"),
}
_FUNCTIONS = frozenset(("clamp", "sigmoid", "silu", "gelu"))
_SCALES = [10.0**power for power in range(-1, 9)]  # Any limit lies below the largest.


class GateStyle(NamedTuple):
    gate: Gate
    interleaved: bool

    def formula(self, both: Tensor) -> Tensor:
        gated = Gated(check_activation(self.gate), *split_halves(both, self.interleaved))
        return gated.opened * gated.up


def find_gate(module: Any) -> GateStyle:
    """`module` is a stand-in on the CPU."""
    inputs = [scale * numbers(4, 32) for scale in _SCALES]
    results = [run_plainly(module._apply_gate, both, allowed=_FUNCTIONS) for both in inputs]
    for style in _candidates(module):
        if all(are_close(found, style.formula(both)) for found, both in zip(results, inputs, strict=True)):
            return style
    raise UnsafeError("their gate is not one that a cutekernels.Gate can describe")


def settings_of_gate(module: Any) -> dict[str, Any]:
    """The numbers, flags and Nones among the attributes that its gate names."""
    names = inspect.unwrap(type(module)._apply_gate).__code__.co_names
    named = ((name, getattr(module, name, ())) for name in names)
    return {name: value for name, value in named if isinstance(value, (int, float, type(None)))}


def _candidates(module: Any) -> Iterator[GateStyle]:
    """Each constant is absent, or else is one of its settings or is written in its code."""
    written = inspect.unwrap(type(module)._apply_gate).__code__.co_consts
    values = (*settings_of_gate(module).values(), *written)
    found = dict.fromkeys(float(v) for v in values if isinstance(v, (int, float)) and 0 < v < torch.inf)
    choices = itertools.product((False, True), KINDS, (1.0, *found), (None, *found), (0.0, *found))
    for interleaved, kind, alpha, limit, up_offset in choices:
        yield GateStyle(Gate(kind, alpha, limit, up_offset), interleaved)
