"""The causal convolution."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, float16, float32

import cutekernels as ck
from cutekernels.core.sizes import round_up
from cutekernels.testing import convolution_oracles
from cutekernels.testing.cases import NATIVE, TOO_WIDE, BadCall, Case, OpSpec, Options, Path, Shape
from cutekernels.testing.table import bad
from cutekernels.testing.table.common import DTYPES, gradient_cases
from cutekernels.testing.views import VIEWS

_WIDTH = 4
# Empty samples, some that are shorter than the width, and ends on either side of a run's.
LENGTHS = 0, 1, 2, 3, 0, 0, 9, 1, 1, 12, 3, 33, 130, 4, 0
_SHAPE = 3, 21, 120


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    lengths: Sequence[int] = (),
    index_dtype: torch.dtype = torch.int32,
    width: int = _WIDTH,
    **arguments: Any,
) -> Tensor:
    """The samples' lengths stand for their boundaries. `width` only shapes a case's weight."""
    if lengths:
        arguments["cu_seqlens"] = input.new_tensor([0, *itertools.accumulate(lengths)], dtype=index_dtype)
    return ck.causal_conv1d(input, weight, **arguments)


def _inputs(shape: Shape, options: Options) -> dict[str, Shape]:
    return {"input": shape, "weight": (shape[-1], options.get("width", _WIDTH)), "bias": shape[-1:]}


def _bad_calls() -> Iterator[BadCall]:
    yield from (*bad.first("input"), *bad.changes("input", ValueError, lambda x: x[0], lambda x: x[None]))
    yield from (*bad.parameter("weight"), *bad.parameter("bias"), *bad.values(TypeError, weight=None))
    yield from bad.changes("weight", ValueError, lambda x: x[:, :0], lambda x: x[:, 0], lambda x: x[:, None])
    yield from bad.values(ValueError, activation="relu")
    # The last is refused for its batch of several rows.
    shapes = (lambda x, shape=shape: x.new_zeros(shape, dtype=torch.int32) for shape in ((0,), (2, 2), (2,)))
    yield from bad.changes("cu_seqlens", ValueError, *shapes, of="input")
    yield from bad.changes("cu_seqlens", TypeError, lambda x: x[0, 0], lambda x: [0, 1, 2], of="input")


CAUSAL_CONV1D = OpSpec(
    causal_conv1d,
    convolution_oracles.causal_conv1d,
    _inputs,
    ("y",),
    tuple(_bad_calls()),
    parameters=("weight", "bias"),
    shape=lambda batch, width: (batch, 5, round_up(width, 8)),
    options={"activation": "silu"},
)


def packed(channels: int = 120, path: Path = NATIVE, **changes: Any) -> Case:
    options = {"lengths": LENGTHS, **changes.pop("options", {})}
    return Case(CAUSAL_CONV1D, (1, sum(options["lengths"]), channels), path, options=options, **changes)


def cases() -> Iterator[Case]:
    case, parameters = partial(Case, CAUSAL_CONV1D, path=NATIVE), CAUSAL_CONV1D.parameters
    for dtype in DTYPES:
        yield from (case(_SHAPE, dtype=dtype), packed(dtype=dtype, frozen=parameters))
    for shape in ((1, 1, 8), (70, 1, 8), (33, 2, 24), (0, 5, 64), (2, 0, 64), (2, 5, 0), (1, 5000, 8)):
        yield case(shape)
    for view in VIEWS:
        yield case(_SHAPE, views=dict.fromkeys(("input", "dy"), view))
    for view in ("one-in", "every-other", "transposed"):
        yield case(_SHAPE, views=dict.fromkeys(parameters, view))
    yield case(_SHAPE, views={"dy": "expanded"})
    yield from gradient_cases(CAUSAL_CONV1D, _SHAPE)

    yield from (packed(), packed(options={"lengths": (3, 0, 2, 7) * 70, "index_dtype": torch.int64}))
    for width in (1, 2, 3):
        yield packed(options={"width": width})
    for frozen in ((), ("weight",), parameters):
        yield packed(options={"activation": None}, frozen=frozen)
    masters = dict.fromkeys(parameters, float32)
    yield packed(dtype=float16, dtypes=masters, spread=16.0, loss_scale=1024.0)
    yield from (packed(spread=1e-4, dtypes={"bias": None}), packed(spread=100.0))

    # As Qwen3.5 calls it, with LoRA and without.
    for frozen in ((), ("weight",)):
        yield packed(6144, options={"lengths": (201, 130)}, dtypes={"bias": None}, frozen=frozen)

    yield from (packed(path=TOO_WIDE, options={"width": 7}), packed(131, TOO_WIDE))
