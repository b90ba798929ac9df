"""The losses' entries in the table, and the inputs that they are given."""

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

import cutekernels as ck
from cutekernels.testing import loss_oracles
from cutekernels.testing.cases import NATIVE, BadCall, Case, OpSpec, Options, Shape
from cutekernels.testing.loss_oracles import SCALES
from cutekernels.testing.table import bad

Drawn = dict[str, Tensor]
_ADAPTERS = tuple(matrix + ending for ending in SCALES for matrix in "ab")


def _label(case: Case, tensors: Drawn, generator: torch.Generator, possible: Tensor | None = None) -> None:
    """Draw the labels, and put NaN in the rows that they leave out."""
    name, device = str(case.op.labels), tensors[case.rows[0]].device
    labels = torch.randint(max(case.shape[-1], 1), case.shape[:-1], generator=generator, device=device)
    if possible is not None:
        labels = (torch.rand(case.shape, generator=generator, device=device) * possible).argmax(-1)
    if case.ignored:
        ignored = torch.rand(labels.shape, generator=generator, device=device) < case.ignored
        labels = labels.masked_fill(ignored, case.options.get("ignore_index", -100))
        for row in (*case.rows, *case.op.tables):
            if row != name:
                tensors[row] = tensors[row].masked_fill(ignored[..., None], math.nan)
    tensors[name] = labels


def _prepare_logits(case: Case, tensors: Drawn, generator: torch.Generator) -> None:
    name = case.rows[0]
    _label(case, tensors, generator, tensors[name].isfinite() if case.blocked else None)
    if case.confidence:
        columns = tensors["target"].clamp(min=0)[..., None]
        tensors[name].scatter_(-1, columns, case.confidence, reduce="add")
    if "weight" in tensors:
        tensors["weight"] = tensors["weight"].abs() + 0.25


def _prepare_pair(case: Case, tensors: Drawn, generator: torch.Generator) -> None:
    """A student and a teacher. Where the student is blocked the teacher is too, and in some more places."""
    noise = torch.randn(case.shape, generator=generator, device=tensors["input"].device)
    teacher = tensors["input"] + case.distance * noise
    if case.blocked:
        teacher[..., ::7] = -math.inf
    tensors["input"], tensors["target"] = tensors["input"].log_softmax(-1), teacher.log_softmax(-1)
    if case.op.labels:
        _label(case, tensors, generator)
    elif not case.options.get("log_target"):
        tensors["target"] = tensors["target"].exp()


def _prepare_layers(case: Case, tensors: Drawn, generator: torch.Generator) -> None:
    """Weights that give logits of the inputs' spread, and a teacher at a distance from its student."""
    for name in ("weight", "student_weight", "teacher_weight", *_ADAPTERS):
        if name in tensors:
            tensors[name] = tensors[name] / math.sqrt(tensors[name].shape[-1])
    if case.distance != 1:
        tensors["teacher_input"] = tensors["student_input"] + case.distance * tensors["teacher_input"]
        tensors["teacher_weight"] = tensors["student_weight"].clone()
    if "ce_weight" in tensors:
        tensors["ce_weight"] = tensors["ce_weight"].abs() + 0.25
    _label(case, tensors, generator)


def _bad_labels(name: str) -> list[BadCall]:
    others = bad.changes(name, TypeError, Tensor.float) + bad.values(TypeError, ignore_index=None)
    return others + bad.changes(name, ValueError, lambda labels: labels[1:], bad.on_meta)


def _bad_class_weights(name: str, source: str) -> list[BadCall]:
    def ones(x: Tensor) -> Tensor:
        return x.new_ones(x.shape[-1])

    return bad.changes(name, ValueError, lambda x: ones(x)[1:], lambda x: ones(x).requires_grad_(), of=source)


def _bad_weight(name: str) -> list[BadCall]:
    others = bad.values(TypeError, **{name: None})
    return others + bad.changes(name, ValueError, lambda w: w[:, 1:], lambda w: w[:0], bad.on_meta)


_BAD_TARGETS = (
    *_bad_labels("target"),
    *bad.values(ValueError, softcap=0.0),
    *bad.values(TypeError, validate="yes"),
)
_BAD_LOSS_OPTIONS = (
    *bad.values(ValueError, reduction="batchmean", label_smoothing=1.5, lse_square_scale=-1.0),
    *bad.values(TypeError, return_metrics=None),
)
_BAD_LOGPROB_OPTIONS = (*bad.values(ValueError, temperature=0.0), *bad.values(TypeError, return_entropy=None))
_BAD_PAIR = (
    *bad.first("input"),
    *bad.changes("target", TypeError, Tensor.long),
    *bad.changes("target", ValueError, lambda target: target[:1], bad.on_meta),
)
_BAD_JSD = (
    *_BAD_PAIR,
    *_bad_labels("shift_labels"),
    *bad.values(ValueError, beta=1.01),
    *bad.values(ValueError, beta=-0.1),
)
_BAD_LAYER = (
    *bad.first("input"),
    *_bad_weight("weight"),
    *bad.parameter("bias"),
    *_BAD_TARGETS,
    *bad.values(ValueError, chunk_size=0, logit_scale=0.0),
    *bad.values(TypeError, skip_ignored=None),
)
_METRICS = ("lse", "entropy", "prediction")

CROSS_ENTROPY = OpSpec(
    ck.cross_entropy,
    loss_oracles.cross_entropy,
    inputs=lambda shape, options: {"input": shape, "target": shape[:-1]},
    outputs=("loss",),
    extras=_METRICS,
    tables=("target",),
    constants=("weight",),
    labels="target",
    unreduced={"reduction": "none"},
    prepare=_prepare_logits,
    bad_calls=(
        *bad.first("input"),
        *bad.changes("input", ValueError, lambda x: x[..., :0]),
        *_BAD_TARGETS,
        *_BAD_LOSS_OPTIONS,
        *_bad_class_weights("weight", "input"),
        *bad.values(TypeError, in_place=None),
    ),
)

LOGPROB = OpSpec(
    ck.logprob,
    loss_oracles.logprob,
    inputs=lambda shape, options: {"logits": shape, "target": shape[:-1]},
    outputs=("logprob", "entropy"),
    options={"return_entropy": True},
    tables=("target",),
    labels="target",
    prepare=_prepare_logits,
    bad_calls=(
        *bad.first("logits"),
        *_BAD_TARGETS,
        *_BAD_LOGPROB_OPTIONS,
        *bad.values(TypeError, row_indices=[0]),
        BadCall("row_indices", ValueError, lambda good: good["target"]),
        *bad.changes("out", TypeError, Tensor.bfloat16, of="target"),
        *bad.changes(
            "out", ValueError, lambda t: t[1:].float(), lambda t: t.float().requires_grad_(), of="target"
        ),
    ),
)

KL_DIV = OpSpec(
    ck.kl_div,
    loss_oracles.kl_div,
    inputs=lambda shape, options: {"input": shape, "target": shape},
    outputs=("loss",),
    unreduced={"reduction": "none"},
    prepare=_prepare_pair,
    bad_calls=(
        *_BAD_PAIR,
        *bad.values(ValueError, reduction="average"),
        *bad.values(TypeError, log_target=None),
    ),
)

JSD = OpSpec(
    ck.jsd,
    loss_oracles.jsd,
    inputs=lambda shape, options: {"input": shape, "target": shape, "shift_labels": shape[:-1]},
    outputs=("loss",),
    tables=("target", "shift_labels"),
    labels="shift_labels",
    unreduced=None,
    prepare=_prepare_pair,
    bad_calls=_BAD_JSD,
)

JSD_LOSS_AND_GRAD = OpSpec(
    ck.jsd_loss_and_grad,
    loss_oracles.jsd_loss_and_grad,
    JSD.inputs,
    outputs=("loss", "grad"),
    tables=JSD.tables,
    labels=JSD.labels,
    differentiable=False,
    unreduced={"n_non_ignore": 7},
    prepare=_prepare_pair,
    bad_calls=(
        *_BAD_JSD,
        *bad.values(ValueError, n_non_ignore=-1),
        BadCall("n_non_ignore", ValueError, lambda good: good["shift_labels"]),
    ),
)


def _layer(shape: Shape, options: Options, x: str, weight: str) -> dict[str, Shape]:
    hidden = options.get("hidden", 1)
    return {x: (*shape[:-1], hidden), weight: (shape[-1], hidden)}


FUSED_LINEAR_CROSS_ENTROPY = OpSpec(
    ck.fused_linear_cross_entropy,
    loss_oracles.fused_linear_cross_entropy,
    inputs=lambda shape, options: (
        _layer(shape, options, "input", "weight") | {"target": shape[:-1], "bias": shape[-1:]}
    ),
    outputs=("loss",),
    extras=_METRICS,
    parameters=("weight", "bias"),
    tables=("target",),
    constants=("ce_weight",),
    labels="target",
    unreduced={"reduction": "none"},
    prepare=_prepare_layers,
    bad_calls=(*_BAD_LAYER, *_BAD_LOSS_OPTIONS, *_bad_class_weights("ce_weight", "bias")),
)

FUSED_LINEAR_LOGPROB = OpSpec(
    ck.fused_linear_logprob,
    loss_oracles.fused_linear_logprob,
    FUSED_LINEAR_CROSS_ENTROPY.inputs,
    LOGPROB.outputs,
    options=LOGPROB.options,
    parameters=("weight", "bias"),
    tables=("target",),
    labels="target",
    prepare=_prepare_layers,
    bad_calls=(
        *_BAD_LAYER,
        *_BAD_LOGPROB_OPTIONS,
        *bad.values(TypeError, outputs="entropy", batch_invariant=None),
        *bad.values(ValueError, outputs=("entropy",)),
    ),
)

FUSED_LINEAR_JSD = OpSpec(
    ck.fused_linear_jsd,
    loss_oracles.fused_linear_jsd,
    inputs=lambda shape, options: {
        **_layer(shape, options, "student_input", "student_weight"),
        **_layer(shape, options, "teacher_input", "teacher_weight"),
        "shift_labels": shape[:-1],
    },
    outputs=("loss",),
    extras=("entropy",),
    parameters=("student_weight",),
    tables=("teacher_input", "shift_labels"),
    constants=("teacher_weight",),
    labels="shift_labels",
    unreduced=None,
    prepare=_prepare_layers,
    is_logarithmic=True,
    bad_calls=(
        *bad.first("student_input"),
        *bad.first("teacher_input"),
        *_bad_weight("student_weight"),
        *_bad_weight("teacher_weight"),
        *bad.changes("teacher_input", ValueError, lambda x: x[1:]),
        *bad.changes("teacher_weight", ValueError, lambda w: w[1:]),
        *_bad_labels("shift_labels"),
        *bad.values(ValueError, jsd_beta=2.0, temperature=-1.0, chunk_size=0, logit_scale=-1.0),
        *bad.values(ValueError, teacher_logit_scale=0.0),
        *bad.values(TypeError, return_entropy=None),
    ),
)

FUSED_LINEAR = (FUSED_LINEAR_CROSS_ENTROPY, FUSED_LINEAR_LOGPROB, FUSED_LINEAR_JSD)
LOSSES = (CROSS_ENTROPY, LOGPROB, KL_DIV, JSD, JSD_LOSS_AND_GRAD, *FUSED_LINEAR)


def adapted(
    op: OpSpec,
    shape: Shape,
    ranks: tuple[int, ...] = (16,),
    hidden: int = 32,
    lora: bool = False,
    **changes: Any,
) -> Case:
    """A fused loss with an adapter of each rank. With `lora` they are fp32, and the head is frozen."""

    @functools.wraps(op.function)
    def function(**given: Any) -> object:
        endings = [ending for ending in SCALES if f"a{ending}" in given]
        adapters = [ck.Adapter(given.pop(f"a{e}"), given.pop(f"b{e}"), SCALES[e]) for e in endings]
        return op.function(**given, adapter=adapters)

    shapes: dict[str, Shape] = {}
    for ending, rank in zip(SCALES, ranks, strict=False):
        shapes |= {f"a{ending}": (rank, hidden), f"b{ending}": (shape[-1], rank)}
    if lora:
        changes["frozen"] = op.parameters + changes.get("frozen", ())
        changes["dtypes"] = dict.fromkeys(shapes, torch.float32) | changes.get("dtypes", {})
    spec = dataclasses.replace(op, function=function, parameters=(*op.parameters, *shapes))
    return Case(spec, shape, NATIVE, shapes=shapes, hidden=hidden, **changes)
