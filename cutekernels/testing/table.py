"""The table of ops and cases. An op that is listed here inherits every suite."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import bfloat16, float16, float32

import cutekernels as ck
from cutekernels.testing import oracles
from cutekernels.testing.cases import NATIVE, TOO_WIDE, BadCall, Case, OpSpec, Shape
from cutekernels.testing.views import VIEWS

DTYPES = (bfloat16, float16, float32)

_BAD_NORM_CALLS = (
    BadCall("x", TypeError, lambda good: good["x"].tolist()),
    BadCall("x", TypeError, lambda good: good["x"].long()),
    BadCall("x", TypeError, lambda good: good["x"].detach().to_sparse()),
    BadCall("x", ValueError, lambda good: good["x"].sum()),
    BadCall("weight", TypeError, lambda good: (good["x"].shape[-1],)),
    BadCall("weight", TypeError, lambda good: good["weight"].int()),
    BadCall("weight", ValueError, lambda good: good["weight"][1:]),
    BadCall("weight", ValueError, lambda good: good["weight"][None]),
    BadCall("weight", ValueError, lambda good: good["weight"].to("meta")),
    BadCall("eps", TypeError, lambda good: None),
    BadCall("eps", ValueError, lambda good: -1e-6),
    BadCall("eps", ValueError, lambda good: math.nan),
    BadCall("offset", TypeError, lambda good: "1"),
    BadCall("offset", ValueError, lambda good: math.inf),
    BadCall("casting_mode", ValueError, lambda good: "none"),
    BadCall("in_place", TypeError, lambda good: "no"),
)

RMS_NORM = OpSpec(
    ck.rms_norm,
    oracles.rms_norm,
    inputs=lambda shape: {"x": shape, "weight": shape[-1:]},
    parameters=("weight",),
    outputs=("y",),
    bad_calls=(
        *_BAD_NORM_CALLS,
        BadCall("row_mask", TypeError, lambda good: torch.ones_like(good["x"][..., 0])),
        BadCall("row_mask", ValueError, lambda good: good["x"] > 0),
        BadCall("out", TypeError, lambda good: good["x"].detach().double()),
        BadCall("out", ValueError, lambda good: torch.empty_like(good["x"][1:])),
        BadCall("out", ValueError, lambda good: torch.empty_like(good["x"])),  # The inputs require gradients.
    ),
)

FUSED_ADD_RMS_NORM = OpSpec(
    ck.fused_add_rms_norm,
    oracles.fused_add_rms_norm,
    inputs=lambda shape: {"x": shape, "residual": shape, "weight": shape[-1:]},
    parameters=("weight",),
    outputs=("y", "s"),
    bad_calls=(
        *_BAD_NORM_CALLS,
        BadCall("residual", TypeError, lambda good: None),
        BadCall("residual", ValueError, lambda good: good["residual"][:1]),
        BadCall("residual", ValueError, lambda good: good["residual"].to("meta")),
    ),
)


def _row_cases(op: OpSpec) -> Iterator[Case]:
    """The cells that every op over rows gets."""
    case = partial(Case, op, path=NATIVE)
    inputs = list(op.inputs((1, 1)))
    shape: Shape
    for dtype in DTYPES:
        for shape in ((67, 1024), (3, 11, 768), (16, 16384), (9, 4099), (300, 1), (300, 3)):
            yield case(shape, dtype=dtype)
    for width in (2, 8, 24, 100, 128, 257, 1000, 2048, 4096, 5120, 8192, 8200, 12289, 50257, 65535, 65536):
        yield case((37, width))
    yield case((5, 65535), dtype=float32)
    for shape in ((512,), (1, 512), (2, 1, 3, 2, 64), (0, 512), (2, 0, 512), (4, 0)):
        yield case(shape)

    # Many turns of a persistent grid, and more rows than a grid's second dimension could count.
    for shape in ((100_000, 64), (3001, 1027), (1500, 8192), (200, 32768), (131, 40001)):
        yield case(shape)
    yield case((100_000, 64), dtype=float32)

    for view in VIEWS:
        yield case((3, 7, 520), views={inputs[0]: view})
        yield case((3, 7, 520), views={f"d{name}": view for name in op.outputs})
    yield case((3, 7, 520), views={f"d{name}": "expanded" for name in op.outputs})
    yield case((40, 520), views={inputs[0]: "transposed"})
    yield case((2, 3, 5, 64), views={inputs[0]: "transposed", f"d{op.outputs[0]}": "sliced"})
    yield case((5, 16384), views=dict.fromkeys(inputs, "one-in"))
    yield case((5, 4099), dtype=float32, views=dict.fromkeys(inputs, "one-in"))

    yield case((33, 1000), mean=1000.0, spread=0.1, dtype=float32)
    yield case((33, 1000), spread=4000.0, dtype=float16)
    yield case((33, 1000), spread=1e-4)
    # Gradients of 1/8 under a loss scale of 65,536: their products and sums are beyond fp16.
    masters = dict.fromkeys(op.parameters, float32)
    yield case((33, 1000), dtype=float16, dtypes=masters, spread=16.0, loss_scale=65536 / 8)
    if len(inputs) > 1:
        for name in inputs:
            yield case((33, 1000), frozen=(name,))
            yield case((33, 1000), frozen=tuple(other for other in inputs if other != name))
    if len(op.outputs) > 1:
        for name in op.outputs:
            yield case((33, 1000), unused=(name,))
            yield case((3, 11, 1000), unused=(name,), dtype=float32)


def _rms_cases(op: OpSpec) -> Iterator[Case]:
    case = partial(Case, op, path=NATIVE)
    yield from _row_cases(op)
    for shape in ((33, 1024), (3, 11, 1001), (3, 20000)):
        for in_place in (False, True):
            yield case(shape, options={"in_place": in_place})
        yield case(shape, options={"casting_mode": "llama"})
        yield case(shape, options={"casting_mode": "gemma", "offset": 1.0, "eps": 0.25})
        yield case(shape, dtypes={"weight": None})
        yield case(shape, dtypes={"weight": float32})
    yield case((33, 1001), dtype=float32, dtypes={"weight": bfloat16})
    yield case((33, 1024), dtype=float16, dtypes={"weight": float32}, options={"casting_mode": "llama"})
    yield case((33, 1024), options={"eps": 0.0})
    yield case((200, 20001), options={"in_place": True})
    yield case((33, 1024), views={"weight": "every-other"})
    for view in ("expanded", "one-in", "padded"):
        yield case((33, 1024), options={"in_place": True}, views={"dy": view})
    yield Case(op, (3, 600_000), TOO_WIDE)
    yield Case(op, (2, 2, 300_001), TOO_WIDE, float32, options={"in_place": True})


def _rms_norm_cases() -> Iterator[Case]:
    case = partial(Case, RMS_NORM, path=NATIVE)
    yield from _rms_cases(RMS_NORM)
    for view in VIEWS:
        yield case((3, 7, 520), views={"out": view})
    yield case((3, 7, 4099), views={"x": "one-in", "out": "odd-stride"})
    yield case((40, 520), views={"x": "half", "out": "transposed"})
    for shape in ((5, 70, 128), (700, 4096), (33, 1001), (3, 20000), (90, 20000), (64,)):
        yield case(shape, masked=True)
    yield case((33, 1024), masked=True, options={"eps": 0.0})
    yield case((33, 1024), masked=True, frozen=("weight",), views={"row_mask": "every-other"})
    yield case((3, 7, 520), masked=True, views={"x": "sliced", "out": "padded"})
    yield Case(RMS_NORM, (6, 300_000), TOO_WIDE, masked=True)


def _fused_add_rms_norm_cases() -> Iterator[Case]:
    case = partial(Case, FUSED_ADD_RMS_NORM, path=NATIVE)
    yield from _rms_cases(FUSED_ADD_RMS_NORM)
    for shape in ((33, 1024), (3, 11, 1001), (5, 65535)):
        yield case(shape, dtypes={"residual": float32, "weight": float32})
        yield case(shape, dtype=float32, dtypes={"residual": bfloat16})
    yield case((33, 1024), dtypes={"residual": float16})
    yield case((33, 1024), dtypes={"residual": float32}, options={"casting_mode": "llama", "in_place": True})
    yield case((33, 1024), dtypes={"residual": float32}, unused=("y",))
    yield case((33, 1024), dtypes={"residual": float32}, frozen=("x",))
    yield case((3, 7, 520), views={"x": "sliced", "residual": "one-in", "ds": "transposed"})


OPS = (RMS_NORM, FUSED_ADD_RMS_NORM)
CASES = tuple({str(case): case for case in (*_rms_norm_cases(), *_fused_add_rms_norm_cases())}.values())


def cases_of(*ops: OpSpec) -> list[Case]:
    return [case for case in CASES if case.op in ops]
