"""The losses' cells. A fused loss's shape is that of its logits."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import bfloat16, float16, float32, int32

from cutekernels.testing.cases import NATIVE, Case, OpSpec, Shape
from cutekernels.testing.table.common import DTYPES, gradient_cases
from cutekernels.testing.table.loss_ops import (
    CROSS_ENTROPY,
    FUSED_LINEAR,
    FUSED_LINEAR_CROSS_ENTROPY,
    FUSED_LINEAR_JSD,
    FUSED_LINEAR_LOGPROB,
    JSD,
    JSD_LOSS_AND_GRAD,
    KL_DIV,
    LOGPROB,
    LOSSES,
    adapted,
)

BETAS = (0.0, 0.1, 0.5, 1.0)
LOSS_SCALE = 65536.0
_SMOOTHED = {"label_smoothing": 0.1, "lse_square_scale": 0.01}
_EVERYTHING = _SMOOTHED | {"softcap": 3.0, "return_metrics": True}
_fused_loss = partial(Case, FUSED_LINEAR_CROSS_ENTROPY, path=NATIVE)
_fused_logprob = partial(Case, FUSED_LINEAR_LOGPROB, path=NATIVE)
_fused_jsd = partial(Case, FUSED_LINEAR_JSD, path=NATIVE)


def _every_loss(op: OpSpec) -> Iterator[Case]:
    case = partial(Case, op, path=NATIVE)
    shape: Shape
    for dtype in DTYPES:
        yield case((3, 11, 1271), dtype=dtype)
    for shape in ((300, 1), (300, 3), (37, 1024), (9, 50257), (5, 262144), (1024,), (0, 1024), (2, 0, 1024)):
        yield case(shape)
    for width in (93, 135):  # Short realigned rows have the fewest lanes.
        yield case((67, width))
    yield case((5, 32000), dtype=float32)
    yield case((100_000, 64))
    yield case((300, 1271), dtype=float32, spread=30.0)  # Probabilities underflow.
    yield case((3, 7, 1024), views=dict.fromkeys([*op.case(1, 1).rows, *op.tables], "sliced"))
    if op.labels:
        yield case((3, 11, 1271), ignored=0.4, views={op.labels: "every-other"})
        yield case((9, 50257), ignored=0.4, dtypes={op.labels: int32})
        yield case((3, 11, 1271), ignored=1.0)
    if not op.is_fused_linear:
        yield case((5, 32000), views=dict.fromkeys([*op.case(1, 1).rows, *op.tables], "one-in"))
        yield case((3, 11, 1271), blocked=0.9, dtype=float32)
        yield case((5, 262144), blocked=0.9)
    if op.differentiable:
        yield case((64, 11, 1271), dtype=float16, loss_scale=LOSS_SCALE / (1 if op.unreduced != {} else 256))


def _cross_entropy(op: OpSpec, weight: str) -> Iterator[Case]:
    def case(shape: Shape, weighted: bool = False, **changes: Any) -> Case:
        return Case(op, shape, NATIVE, shapes={weight: shape[-1:]} if weighted else {}, **changes)

    for reduction in ("mean", "sum", "none"):
        options = {"reduction": reduction}
        yield case((3, 11, 1271), weighted=True, ignored=0.3, options=options)
        yield case((3, 11, 1271), weighted=True, ignored=0.3, dtype=float32, options=options | _EVERYTHING)
    yield case((5, 131072), weighted=True, dtype=float32, options=_EVERYTHING)
    yield case((3, 11, 1271), options={"label_smoothing": 0.2, "ignore_index": 5}, ignored=0.3)
    yield case((9, 50257), options={"softcap": 30.0, "lse_square_scale": 1e-4}, spread=10.0)
    yield case((3, 11, 1271), options={"reduction": "none"}, views={"dloss": "expanded"})


def _logits() -> Iterator[Case]:
    case = partial(Case, CROSS_ENTROPY, path=NATIVE)
    yield from _cross_entropy(CROSS_ENTROPY, "weight")
    for shape in ((3, 11, 1271), (9, 50257), (37, 1024)):
        yield case(shape, options={"in_place": True})
        yield case(shape, options={"return_metrics": True}, ignored=0.2)  # bf16 has ties for the largest.
    yield case((3, 11, 1271), dtype=float32, mean=1000.0, spread=0.1, options={"label_smoothing": 0.1})
    yield case((3, 11, 1271), blocked=0.5, options={"softcap": 5.0})
    for op, dtype in itertools.product((CROSS_ENTROPY, LOGPROB), DTYPES):
        yield Case(op, (3, 11, 1271), NATIVE, dtype, confidence=20.0)
    yield Case(LOGPROB, (3, 11, 1271), NATIVE, float32, mean=1000.0, spread=0.1)
    yield Case(LOGPROB, (5, 151936), NATIVE, options={"temperature": 0.7})


def _logprob(op: OpSpec) -> Iterator[Case]:
    case = partial(Case, op, (3, 11, 1271), NATIVE)
    yield case(float32, options={"temperature": 0.6, "softcap": 4.0}, ignored=0.3)
    yield case(views={"dlogprob": "transposed", "dentropy": "expanded"})


def kl_grid(shape: Shape) -> Iterator[Case]:
    reductions = "batchmean", "mean", "sum", "none"
    for dtype, reduction, log_target in itertools.product(DTYPES, reductions, (False, True)):
        yield Case(KL_DIV, shape, NATIVE, dtype, {"reduction": reduction, "log_target": log_target})


def _kl_div() -> Iterator[Case]:
    yield from kl_grid((41, 401, 1271))
    for reduction, log_target in itertools.product(("batchmean", "none"), (False, True)):
        options = {"reduction": reduction, "log_target": log_target}
        case = partial(Case, KL_DIV, (3, 11, 1271), NATIVE, options=options)
        yield case(float32, blocked=0.5)
        yield case(float32, distance=0.01)
        yield case(views={"input": "transposed", "target": "every-other", "dloss": "sliced"})
    yield Case(KL_DIV, (3, 11, 1271), NATIVE, dtypes={"target": float32})
    yield Case(KL_DIV, (4, 0), NATIVE)


def _jsd() -> Iterator[Case]:
    for op, beta in itertools.product((JSD, JSD_LOSS_AND_GRAD), BETAS):
        case = partial(Case, op, (3, 11, 1271), NATIVE, options={"beta": beta})
        yield case(ignored=0.3)
        yield case(float32, distance=0.01)
        yield case(float32, spread=60.0, dtypes={"shift_labels": None})
    yield Case(JSD, (33, 32000), NATIVE, float32, distance=0.01)
    yield Case(JSD, (3, 11, 1271), NATIVE, dtypes={"target": float32})
    yield Case(JSD_LOSS_AND_GRAD, (3, 11, 1271), NATIVE, ignored=0.3, options={"n_non_ignore": 100})


def _fused(op: OpSpec) -> Iterator[Case]:
    case, masters = partial(Case, op, path=NATIVE), dict.fromkeys(op.parameters, float32)
    for dtype, chunk in itertools.product(DTYPES, (1024, 100)):  # Summed in fp32, and by slices.
        scale = LOSS_SCALE / (256 if op is FUSED_LINEAR_LOGPROB else 1) if dtype == float16 else 1.0
        yield case((2500, 1271), dtype=dtype, options={"chunk_size": chunk}, ignored=0.2, loss_scale=scale)
    yield case((2500, 1271), dtypes=masters, options={"chunk_size": 1024})
    yield case((20, 300), options={"chunk_size": 1})
    yield case((20, 300), hidden=37, views=dict.fromkeys(op.parameters, "one-in"))
    yield case((20, 300), views={op.parameters[0]: "transposed"})
    yield case((600, 32000), hidden=256, options={"chunk_size": 128})
    yield from gradient_cases(op, (3, 11, 1271))


def _fused_options() -> Iterator[Case]:
    yield from _cross_entropy(FUSED_LINEAR_CROSS_ENTROPY, "ce_weight")
    yield from _logprob(FUSED_LINEAR_LOGPROB)
    sliced, weighted = {"chunk_size": 16, **_SMOOTHED, "softcap": 3.0}, {"ce_weight": (1271,)}
    for dtype in (float16, float32):
        yield _fused_loss((99, 1271), dtype=dtype, options=sliced, shapes=weighted, loss_scale=1024.0)
    for case, ignored in itertools.product((_fused_loss, _fused_logprob), (0.5, 1.0)):
        yield case((3, 11, 1271), options={"skip_ignored": True}, ignored=ignored, dtypes={"bias": None})
    metrics = {"skip_ignored": True, "return_metrics": True, "reduction": "none"}
    yield _fused_loss((3, 11, 1271), dtype=float32, options=metrics, ignored=0.5)
    for beta in BETAS:
        case = partial(_fused_jsd, (99, 1271))
        yield case(options={"jsd_beta": beta, "temperature": 2.0}, ignored=0.3)
        yield case(options={"jsd_beta": beta, "chunk_size": 16}, distance=0.01, dtypes={"shift_labels": None})
    yield _fused_jsd((99, 32000), distance=0.01)
    yield _fused_jsd((2, 2, 1), options={"chunk_size": 3})  # Its gradients are exactly 0.
    yield _fused_jsd((99, 1271), shapes={"teacher_input": (99, 48), "teacher_weight": (1271, 48)})


def _for_trainers() -> Iterator[Case]:
    """Scaled logits, a log-probability's other outputs, and a frozen head."""
    loss, logprob = (partial(each, shape=(99, 1271), ignored=0.3) for each in (_fused_loss, _fused_logprob))
    scaled, head = {"logit_scale": 0.3, "softcap": 2.0}, ("weight", "bias")
    metrics = _SMOOTHED | {"return_metrics": True}  # In fp32, since rounded logits tie for the largest.
    outputs = {"return_entropy": False, "outputs": ("entropy", "is_top1", "mean_logits", "log_sum_sq_probs")}
    for chunk in ({}, {"chunk_size": 16}):
        yield loss(dtype=float32, options=scaled | metrics | chunk)
        yield loss(frozen=head, options={"reduction": "none"} | _SMOOTHED | chunk)
        yield loss(frozen=head, dtype=float32, options={"reduction": "none"} | metrics | chunk)
        yield logprob(dtype=float32, options=scaled | outputs | chunk)
    yield _fused_jsd((99, 1271), options={"logit_scale": 0.3}, ignored=0.3)
    yield logprob(shape=(300, 3), dtype=float32, options=outputs)  # Many are the top one.
    yield logprob(shape=(9, 151936), dtype=float32, options=outputs | {"skip_ignored": True})
    for dtype, unused in itertools.product(DTYPES, ((), ("entropy",))):
        views = {"dlogprob": "every-other"}
        yield logprob(dtype=dtype, options={"chunk_size": 40}, frozen=head, unused=unused, views=views)


def _for_distillation() -> Iterator[Case]:
    """The student's entropy, and a teacher with a scale or a dtype of its own."""
    case, unlabelled = partial(_fused_jsd, shape=(3, 11, 1271)), {"shift_labels": None}
    options = {"return_entropy": True, "temperature": 0.7, "logit_scale": 0.5, "teacher_logit_scale": 1.5}
    for dtype, chunk in itertools.product(DTYPES, ({}, {"chunk_size": 16, "jsd_beta": 1.0})):
        yield case(dtype=dtype, options=options | chunk, ignored=0.3, loss_scale=64.0)
    for shape in ((1100, 40), (9, 151936), (0, 1024)):  # The first makes its logits in two pieces.
        yield case(shape=shape, options=options, dtypes=unlabelled, frozen=("student_weight",))
    for student, teacher in itertools.permutations((bfloat16, float32)):
        yield case(dtype=student, dtypes=dict.fromkeys(("teacher_input", "teacher_weight"), teacher))


def _recomputed() -> Iterator[Case]:
    """Logits of ±60, which the backward pass forms again."""
    unreduced, no_bias = {"reduction": "none"}, {"bias": None}
    for dtype, chunk_size in (*itertools.product(DTYPES, [971]), (DTYPES[0], 100)):
        case = partial(Case, shape=(1942, 833), path=NATIVE, dtype=dtype, spread=16.0, hidden=16)
        chunk = {"chunk_size": chunk_size}
        yield case(FUSED_LINEAR_CROSS_ENTROPY, options=unreduced | chunk, dtypes=no_bias)
        for op in FUSED_LINEAR:
            yield case(op, options=chunk, dtypes=no_bias if op.labels == "target" else {})
    shape, chunk = (300, 4500), {"chunk_size": 8}  # More slices than are merged at once.
    options = chunk | unreduced | _EVERYTHING
    yield _fused_loss(shape, dtype=float32, shapes={"ce_weight": (4500,)}, options=options, ignored=0.3)
    yield _fused_logprob(shape, dtype=float32, options=chunk | {"temperature": 0.7}, ignored=0.3)


def _adapters(op: OpSpec) -> Iterator[Case]:
    """Each schedule, with LoRA on the head."""
    case, chunked = partial(adapted, op, ignored=0.3), {"chunk_size": 16}
    bare = {"bias": None} if op.labels == "target" else {"shift_labels": None}
    for dtype in DTYPES:
        yield case((3, 11, 1271), (5, 72), dtype=dtype, loss_scale=64.0)
        yield case((160, 300), dtype=dtype, options=chunked, lora=True, loss_scale=64.0)
    yield case((99, 300), options=chunked)
    yield case((160, 300), lora=True, dtypes=bare, ignored=0.0)
    yield case((160, 300), dtypes={"a": float16, "b": float16}, views={"a": "one-in", "b": "transposed"})
    yield case((160, 300), lora=True, frozen=("input", "student_input", "a"))
    yield case((160, 300), lora=True, frozen=("b",))
    yield case((0, 300))


def _adapters_with_options() -> Iterator[Case]:
    loss, logprob = (partial(adapted, op, (160, 300), lora=True, ignored=0.3) for op in FUSED_LINEAR[:2])
    shaped = {"softcap": 3.0, "logit_scale": 0.7, "lse_square_scale": 0.01}
    yield loss(options=shaped)
    yield loss(options=shaped | {"reduction": "none", "skip_ignored": True})
    yield loss(dtype=float32, options=_EVERYTHING)
    yield loss(dtype=float16, options={"lse_square_scale": 1.0}, spread=4.0)
    yield logprob(options={"temperature": 0.7}, unused=("entropy",))
    yield adapted(FUSED_LINEAR_CROSS_ENTROPY, (2500, 1271), options={"chunk_size": 1024}, ignored=0.2)


def cases() -> list[Case]:
    return [
        *(case for op in LOSSES for case in _every_loss(op)),
        *(case for op in (LOGPROB, KL_DIV) for case in gradient_cases(op, (3, 11, 1271))),
        *_logits(),
        *_logprob(LOGPROB),
        *_kl_div(),
        *_jsd(),
        *(case for op in FUSED_LINEAR for case in _fused(op)),
        *_fused_options(),
        *_for_trainers(),
        *_for_distillation(),
        *_recomputed(),
        *(case for op in FUSED_LINEAR for case in _adapters(op)),
        *_adapters_with_options(),
    ]
