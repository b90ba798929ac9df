"""The gated delta rule. A case's shape is its query's."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, float16, float32

import cutekernels as ck
from cutekernels.core.checks import check_integer
from cutekernels.dispatch.records import Reason
from cutekernels.testing import delta_oracles
from cutekernels.testing.cases import NATIVE, BadCall, Case, OpSpec, Options, Path, Shape
from cutekernels.testing.table import bad
from cutekernels.testing.table.common import gradient_cases

NOT_BF16 = Path(Reason.DTYPE, Reason.DTYPE)
ODD_SIZE = Path(Reason.SHAPE, Reason.SHAPE)
TOO_LARGE = Path(Reason.SHAPE, Reason.SHAPE, triton=Reason.SHAPE)
# Empty samples, a single token, and one under and over a chunk.
LENGTHS = 0, 1, 63, 0, 0, 65, 64, 131, 0
STATES = {"starts": True, "return_state": True}
_VIEWED = "query", "key", "value", "log_decay", "beta", "dy"

# Each changes one input in place.
_EDGES: dict[str, tuple[str, Callable[[Tensor], object]]] = {
    "no-decay": ("log_decay", Tensor.zero_),
    "steep-head": ("log_decay", lambda x: x[:, :, 0].fill_(-100)),
    "steep-tokens": ("log_decay", lambda x: x[:, 5::23].fill_(-100)),
    "resets": ("log_decay", lambda x: x[:, ::21].fill_(-math.inf)),
    "beta-0": ("beta", Tensor.zero_),
    "beta-1": ("beta", lambda x: x.fill_(1)),
    "beta-2": ("beta", lambda x: x.fill_(2)),
    "one-key": ("key", lambda x: x.copy_(x[:, :1].clone())),
    "like-keys": ("key", lambda x: x.add_(x[:, :1] * 2)),
    "zero-keys": ("key", lambda x: x[:, ::3].zero_()),
    "zero-queries": ("query", lambda x: x[:, ::5].zero_()),
    "loud-values": ("value", lambda x: x.mul_(256)),
}


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    lengths: Sequence[int] = (),
    heads: int = 0,
    value_size: int = 0,
    starts: bool = False,
    edges: Sequence[str] = (),
    **arguments: Any,
) -> Any:
    """The samples' lengths stand for their boundaries. The next four only make a case's tensors."""
    if lengths:
        arguments["cu_seqlens"] = query.new_tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return ck.gated_delta_rule(query, key, value, log_decay, beta, **arguments)


def _inputs(shape: Shape, options: Options) -> dict[str, Shape]:
    batch, tokens, key_heads, size = shape
    usual = {"heads": 2 * key_heads, "value_size": size}
    heads, value_size = (check_integer(name, options.get(name, n), 0) for name, n in usual.items())
    gates, samples = (batch, tokens, heads), len(options.get("lengths", ())) or batch
    shapes = {"query": shape, "key": shape, "value": (*gates, value_size), "log_decay": gates, "beta": gates}
    return shapes | ({"initial_state": (samples, heads, size, value_size)} if options.get("starts") else {})


def _prepare(case: Case, drawn: dict[str, Tensor], generator: torch.Generator) -> None:
    """Even heads remember for some chunks, and odd ones for some tokens."""
    drawn["log_decay"] = -F.softplus(drawn["log_decay"]) / 8
    drawn["log_decay"][..., ::2] /= 16
    drawn["beta"].sigmoid_()
    for name, change in map(_EDGES.__getitem__, case.options.get("edges", ())):
        change(drawn[name])
    if not case.options.get("normalize_qk", True):  # Much longer keys would make the recurrence diverge.
        drawn["key"] /= math.sqrt(case.shape[3])


def _bad_calls() -> Iterator[BadCall]:
    yield from (*bad.first("query"), *bad.changes("query", ValueError, lambda x: x[0], lambda x: x[..., :0]))
    for name in ("key", "value"):
        yield from bad.changes(name, TypeError, Tensor.tolist, Tensor.float)
        yield from bad.changes(name, ValueError, lambda x: x[:, 1:], lambda x: x[:, :, :0], bad.on_meta)
    yield from bad.changes("key", ValueError, lambda x: x[..., 1:])
    for name in ("log_decay", "beta"):
        yield from bad.changes(name, TypeError, Tensor.tolist, Tensor.int)
        yield from bad.changes(name, ValueError, lambda x: x[..., 1:], lambda x: x[..., None], bad.on_meta)
    yield from bad.changes("initial_state", TypeError, Tensor.tolist, Tensor.int, of="value")
    yield from bad.changes("initial_state", ValueError, Tensor.float, of="value")
    # The last is refused for its batch of several rows.
    shapes = (lambda x, shape=shape: x.new_zeros(shape, dtype=torch.int32) for shape in ((0,), (2, 2), (2,)))
    yield from bad.changes("cu_seqlens", ValueError, *shapes, of="query")
    yield from bad.changes("cu_seqlens", TypeError, lambda x: x[0, 0, 0], lambda x: [0, 1], of="query")
    yield from bad.values(TypeError, scale="1", normalize_qk="yes", return_state=None)
    yield from (*bad.values(ValueError, scale=0.0), *bad.values(ValueError, scale=1e300))


GATED_DELTA_RULE = OpSpec(
    gated_delta_rule,
    delta_oracles.by_tokens,
    _inputs,
    ("y",),
    tuple(_bad_calls()),
    extras=("final_state",),
    prepare=_prepare,
    shape=lambda batch, width: (batch, 70, 1, 32) if width >= 32 else (batch, width, 1, width),
    options={"normalize_qk": True},
    formulas=delta_oracles.BY_CHUNKS,
)


def packed(key_heads: int = 1, size: int = 32, path: Path = NATIVE, **changes: Any) -> Case:
    """With the log-decay and the state in fp32, as models have them."""
    options = {"lengths": LENGTHS, **changes.pop("options", {})}
    dtypes = dict.fromkeys(["log_decay", *["initial_state"] * ("starts" in options)], float32)
    shape = 1, sum(options["lengths"]), key_heads, size
    return Case(GATED_DELTA_RULE, shape, path, options=options, dtypes=dtypes, **changes)


def _chunk_cases() -> Iterator[Case]:
    case = partial(Case, GATED_DELTA_RULE, path=NATIVE)
    for batch, tokens in ((2, 1), (2, 63), (2, 64), (2, 65), (1, 400), (0, 70), (2, 0)):
        yield case((batch, tokens, 1, 32))
    for view in ("one-in", "padded", "half", "transposed", "token-major"):
        yield case((2, 70, 1, 32), views=dict.fromkeys(_VIEWED, view))
    yield case((2, 70, 1, 32), views={"dy": "expanded"}, options={"scale": 0.3})
    yield from gradient_cases(GATED_DELTA_RULE, (1, 70, 1, 32))
    yield from (packed(), packed(options={"lengths": (3, 0, 2, 7) * 3}), packed(options={"lengths": (0, 0)}))


def _state_cases() -> Iterator[Case]:
    case = partial(Case, GATED_DELTA_RULE, (2, 70, 1, 32), NATIVE, options=STATES)
    yield from (case(), case(unused=("final_state",)), case(frozen=_VIEWED[:5]))
    yield case(unused=("y",), frozen=("query",))
    yield case(views=dict.fromkeys(("initial_state", "dfinal_state"), "columns-first"))
    yield from (packed(options=STATES), packed(options=STATES | {"lengths": (0, 0)}))


def _range_cases() -> Iterator[Case]:
    lone = [(each,) for each in _EDGES if each not in ("beta-0", "loud-values")]
    for edges in (*lone, *(("no-decay", "one-key", beta) for beta in ("beta-1", "beta-2"))):
        yield packed(options={"lengths": (150,), "edges": edges})
    yield packed(options=STATES | {"lengths": (150,), "edges": ("beta-0",)})
    # An error times a zero key's norm is beyond fp16.
    options = {"lengths": (150,), "edges": ("zero-keys", "loud-values")}
    yield packed(path=NOT_BF16, dtype=float16, options=options, loss_scale=2**-6)


def cases() -> Iterator[Case]:
    yield from (*_chunk_cases(), *_state_cases(), *_range_cases())
    short = STATES | {"lengths": (70, 0, 30)}
    yield packed(options=short | {"normalize_qk": False})
    yield packed(2, 64, options=short | {"heads": 6, "value_size": 96})
    yield packed(2, 96, options=short | {"heads": 2, "value_size": 32})
    yield packed(2, 128, options={"lengths": (130, 70)})
    yield packed(1, 128, options=short | {"value_size": 256})

    for dtype in (float16, float32):
        yield packed(path=NOT_BF16, dtype=dtype, options=STATES)
        yield packed(1, 128, NOT_BF16, dtype=dtype, options=short | {"edges": ("like-keys", "resets")})
    yield packed(1, 256, NOT_BF16, dtype=float32, options=short | {"value_size": 20})
    yield packed(1, 256, ODD_SIZE, options=short | {"value_size": 64})
    yield packed(2, 72, ODD_SIZE, options=short | {"value_size": 40})
    yield packed(2, 7, ODD_SIZE, options=short | {"value_size": 3})
    yield packed(1, 264, TOO_LARGE, options=short | {"value_size": 32})
