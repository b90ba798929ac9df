"""The gated norm, and the gates that only patched models call."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor, bfloat16, float16, float32

from cutekernels.ops.delta_gates import delta_gates
from cutekernels.ops.gated_norm import gated_rms_norm
from cutekernels.ops.glu import sigmoid_gate
from cutekernels.testing import gated_oracles
from cutekernels.testing.cases import NATIVE, TOO_WIDE, BadCall, Case, OpSpec
from cutekernels.testing.table import bad
from cutekernels.testing.table.common import DTYPES, gradient_cases, row_cases
from cutekernels.testing.views import VIEWS


def _beside(name: str) -> list[BadCall]:
    """For a tensor of the first one's shape."""
    return [
        *bad.values(TypeError, **{name: None}),
        *bad.changes(name, TypeError, Tensor.long),
        *bad.changes(name, ValueError, lambda x: x[:1], bad.on_meta),
    ]


GATED_RMS_NORM = OpSpec(
    gated_rms_norm,
    gated_oracles.gated_rms_norm,
    inputs=lambda shape, options: {"input": shape, "gate": shape, "weight": shape[-1:]},
    parameters=("weight",),
    outputs=("y",),
    bad_calls=(
        *bad.first("input"),
        *_beside("gate"),
        *bad.parameter("weight"),
        *bad.values(TypeError, weight=None),
        *bad.eps(),
        *bad.values(ValueError, activation="gelu"),
    ),
)

SIGMOID_GATE = OpSpec(
    sigmoid_gate,
    gated_oracles.sigmoid_gate,
    inputs=lambda shape, options: {"gate": shape, "x": shape},
    outputs=("y",),
    bad_calls=(*bad.first("gate"), *_beside("x"), *bad.changes("x", TypeError, Tensor.float)),
)

DELTA_GATES = OpSpec(
    delta_gates,
    gated_oracles.delta_gates,
    inputs=lambda shape, options: {"a": shape, "b": shape, "a_log": shape[-1:], "dt_bias": shape[-1:]},
    parameters=("a_log", "dt_bias"),
    outputs=("log_decay", "beta"),
    bad_calls=(*bad.first("a"), *_beside("b"), *bad.parameter("a_log"), *bad.parameter("dt_bias")),
)


def _gated_rms_norm_cases() -> Iterator[Case]:
    case, heads = partial(Case, GATED_RMS_NORM, path=NATIVE), (2, 9, 4, 128)
    yield from row_cases(GATED_RMS_NORM, loud=1000.0, loss_scale=64.0)
    for view in ("half", "sliced", "one-in"):  # The second is as one part of a joined projection lies.
        yield case(heads, views={"gate": view})
    yield case(heads, views={"gate": "sliced", "dy": "token-major"}, dtypes={"weight": float32})
    yield case(heads, frozen=("weight",))
    yield case(heads, dtypes={"gate": float32}, options={"eps": 0.25})
    yield case(heads, dtype=float32, dtypes={"gate": bfloat16}, options={"eps": 0.0})
    for shape in (heads, (3, 11, 1001), (3, 20000)):
        yield case(shape, options={"activation": "sigmoid"})
    yield case(heads, dtype=float32, spread=20.0, options={"activation": "sigmoid"})
    yield Case(GATED_RMS_NORM, (3, 300_001), TOO_WIDE)


def _sigmoid_gate_cases() -> Iterator[Case]:
    case, heads = partial(Case, SIGMOID_GATE, path=NATIVE), (2, 9, 4, 256)
    for dtype in DTYPES:
        yield case(heads, dtype=dtype, views={"gate": "half"})
    yield case(heads, views={"gate": "half", "x": "token-major"})
    yield case((3, 7, 4099), dtype=float32, spread=20.0)
    yield from gradient_cases(SIGMOID_GATE, heads)


def _delta_gates_cases() -> Iterator[Case]:
    case, masters = partial(Case, DELTA_GATES, path=NATIVE), dict.fromkeys(DELTA_GATES.parameters, float32)
    for heads in (1, 2, 6, 16, 24, 33, 48, 64):
        yield case((2, 37, heads))
    for dtype in (float16, float32):
        yield case((2, 37, 32), dtype=dtype, dtypes={"a_log": float32, "dt_bias": bfloat16})
    for view in VIEWS:
        yield case((2, 37, 16), views=dict.fromkeys(["a", "b", "dlog_decay"], view))
    for mean in (-60.0, 60.0):
        yield case((2, 37, 16), dtype=float32, mean=mean, spread=5.0)
    yield case((2, 37, 16), spread=1e4)
    yield case((2, 0, 16))
    yield case((3, 20_000, 16), dtypes=masters)  # Many turns of a persistent grid.
    yield from gradient_cases(DELTA_GATES, (2, 37, 16))


def cases() -> list[Case]:
    return [*_gated_rms_norm_cases(), *_sigmoid_gate_cases(), *_delta_gates_cases()]
