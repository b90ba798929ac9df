"""The Jensen-Shannon divergence, fused with the student's and the teacher's linear layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels.core.checks import check_device, check_flag, check_rows, check_scale
from cutekernels.core.definition import Context
from cutekernels.core.losses import add_up, check_labels, constant, count_live, per_row
from cutekernels.core.op import Op, Settings
from cutekernels.core.passes import Pass
from cutekernels.core.tensors import Tensors, flat, realised
from cutekernels.dispatch.records import LIBRARY, dtype_name
from cutekernels.ops.cross_entropy.criterion import check_logprob
from cutekernels.ops.cross_entropy.operands import Forward
from cutekernels.ops.divergence.jensen_shannon import check_jsd
from cutekernels.ops.divergence.operands import STATISTICS, JsdOptions, LogitsBackward, LogitsForward, Pair
from cutekernels.ops.linear.arguments import Adapters
from cutekernels.ops.linear_loss.adapters import low_rank
from cutekernels.ops.linear_loss.gradients import EarlyGradients, LateGradients, finish_early
from cutekernels.ops.linear_loss.head import ALL, Head, Layer, Room, Tasks, even_size, memory_for, spans
from cutekernels.ops.linear_loss.schedule import (
    ENTROPY_SLOPE,
    Early,
    Schedule,
    allocate_early,
    allocate_gradients,
    check_layer,
    context,
    matmul_dtype,
    plan_schedule,
    unit_for,
)

# Two sets of fp32 logits take four times the room of their gradient, so a larger chunk makes them in pieces.
_PIECE = 1024
_USUAL_CHUNK_SIZE = 4096
_ENTROPY = check_logprob(-1, 1.0, None, False, entropy=True)  # For a target of 0, or -1 where it is ignored.


def fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    *,
    chunk_size: int | None = None,
    logit_scale: float = 1.0,
    teacher_logit_scale: float | None = None,
    return_entropy: bool = False,
    adapter: Adapters = None,
) -> Any:
    """`jsd` of the two layers' softmaxes, from one chunk of fp32 logits at a time. The teacher is a constant.

    Args:
        temperature: Divides both sets of logits. No factor of its square is applied.
        chunk_size: The most tokens whose logits are held at once; 4,096 by default. Under 1,024 the weight's
            gradient needs no fp32 copy either, for two matmuls more.
        logit_scale: Multiplies both sets of logits, unless the teacher's have a `teacher_logit_scale`.
        return_entropy: Return `(loss, entropy)`, with the student's entropy for each token, detached.
        adapter: LoRA on the student's head, as `linear` takes it.
    """
    teacher = constant(teacher_input), constant(teacher_weight)
    inputs = _Inputs(student_input, student_weight, *teacher, shift_labels)
    scales = temperature, logit_scale, teacher_logit_scale
    settings = (jsd_beta, ignore_index, *scales, return_entropy, chunk_size, *context(student_input))
    if adapter is not None:
        inputs = _JSD.adapted(_Inputs(*map(realised, inputs)), settings, adapter)
    loss, entropy = _JSD(inputs, settings, True)
    return loss if entropy is None else (loss, entropy.detach())


class _Options(NamedTuple):
    rows: JsdOptions
    schedule: Schedule
    teacher_dtype_name: str  # Of its matmul.
    teacher_factor: float  # Its logit scale over the student's.
    has_entropy: bool


class _Inputs(NamedTuple):
    student_input: Tensor
    student_weight: Tensor
    teacher_input: Tensor
    teacher_weight: Tensor
    shift_labels: Tensor | None
    low: Any = None  # This and the next are the student's LowRank.
    b: Any = None

    @property
    def layer(self) -> Layer:
        return Layer(self.student_input, self.student_weight, low=self.low, b=self.b)


class _Outputs(NamedTuple):
    loss: Tensor
    entropy: Tensor | None
    statistics: Tensor
    early: Early


class _Heads:
    """The two layers, and what their row kernels need."""

    def __init__(self, run: Pass, options: _Options, inputs: _Inputs) -> None:
        self.run, self.wide, self.options = run, options.schedule.wide, options.rows._replace(scale=1.0)
        self.labels = self.ignored = self.count = None
        # With no labels the mean's factor joins the upstream gradient, since an option would hold the length.
        self.scale = 1 / max(math.prod(inputs.student_input.shape[:-1]), 1)
        if inputs.shift_labels is not None:
            self.labels, self.scale = inputs.shift_labels.long().flatten(), 1.0
            self.ignored = self.labels == options.rows.ignore_index
            self.count = inputs.student_input.new_empty((), dtype=self.wide)
            count_live(self.labels, options.rows.ignore_index, self.count)
        self.student = Head(inputs.layer, self.ignored, options.schedule.dtype)
        teacher = Layer(inputs.teacher_input, inputs.teacher_weight)
        dtype, self._teacher_factor = getattr(torch, options.teacher_dtype_name), options.teacher_factor
        self.teacher = Head(teacher, None, dtype, Tasks("teacher_logits"))

    def unit(self, upstream: Tensor) -> Tensor:
        bound = upstream.abs() * (self.scale * self.options.sharpness)
        if self.options.kind == "reverse":  # KL(Q‖P) alone has a gradient that can exceed 1.
            sharpness = self.options.sharpness * self._teacher_factor
            bound *= ENTROPY_SLOPE + self.teacher.logit_bound(self.ignored) * sharpness
        return unit_for(bound if self.count is None else bound / self.count)

    def averaged(self, upstream: Tensor | None) -> Tensor | None:
        if self.labels is not None:
            return upstream
        return (
            self.student.weight.new_full((), self.scale, dtype=self.wide)
            if upstream is None
            else upstream * self.scale
        )

    def rooms(self, tokens: int, classes: int) -> list[Room]:
        return [Room(memory_for(self.student.weight, tokens, classes, self.wide)) for _ in range(2)]

    def launch(
        self,
        kind: type[Pair[Tensor | None]],
        inputs: Sequence[Tensor],
        rooms: Sequence[Room],
        tokens: slice,
        classes: slice,
        entropy: Tensor | None = None,
        **tensors: Tensor | None,
    ) -> None:
        """Compute both sets of logits, and run a kernel on them. `entropy` is for these tokens."""
        student, teacher = (room.logits(len(inputs[0]), len(self.student.weight[classes])) for room in rooms)
        tensors |= {"labels": None if self.labels is None else self.labels[tokens], "live_rows": self.count}
        launch = self.run.task("loss").ready(kind(student=student, teacher=teacher, **tensors), self.options)
        measure = None if entropy is None else self._ready_entropy(student, tokens, entropy)
        self.student.project(self.run, inputs[0], student, tokens, classes)
        if measure:
            measure()
        self.teacher.project(self.run, inputs[1], teacher, tokens, classes)
        if self._teacher_factor != 1:  # A scaled input would be rounded again.
            teacher.mul_(self._teacher_factor)
        launch()

    def _ready_entropy(self, logits: Tensor, tokens: slice, entropy: Tensor) -> Callable[[], None]:
        """The kernel is `logprob`'s, whose other results are dropped."""
        target = logits.new_zeros(len(logits), dtype=torch.int64)
        if self.ignored is not None:
            target.masked_fill_(self.ignored[tokens], _ENTROPY.rows.ignore_index)
        results = _ENTROPY.allocate(logits, self.wide)._replace(entropy=entropy)
        kernel = Forward(x=logits, target=target, **results._asdict())
        return self.run.task("entropy").ready(kernel, _ENTROPY.scaled(self.options.sharpness).rows)


class _LinearJsd(Op[_Inputs, _Outputs, _Options]):
    form, public_outputs = LIBRARY, 2

    def adapted(self, inputs: _Inputs, settings: Settings, adapter: Adapters) -> _Inputs:
        (rows, schedule, *_), labels = self.check(inputs, *settings), inputs.shift_labels
        ignored = None if labels is None else labels.long() == rows.ignore_index
        low, b = low_rank(inputs.student_input, inputs.student_weight, adapter, schedule.dtype, ignored)
        return inputs._replace(low=low, b=b)

    def check(self, inputs: _Inputs, beta: float, ignore_index: int, *rest: Any) -> _Options:
        x, weight, teacher_x, teacher_weight, labels, _, _ = inputs
        temperature, logit_scale, teacher_scale, has_entropy, chunk_size, trains, autocast = rest
        check_layer("student_input", x, "student_weight", weight)
        check_rows("teacher_input", teacher_x)
        if teacher_x.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"teacher_input must have the student's leading shape, {tuple(x.shape[:-1])}; "
                f"got {tuple(teacher_x.shape[:-1])}"
            )
        check_device("teacher_input", teacher_x, x)
        check_layer("teacher_input", teacher_x, "teacher_weight", teacher_weight)
        if teacher_weight.shape[0] != weight.shape[0]:
            classes, got = weight.shape[0], teacher_weight.shape[0]
            raise ValueError(f"teacher_weight must have the student's {classes} classes; got {got}")
        if labels is not None:
            check_labels("shift_labels", labels, x)
        sharpness = check_scale("logit_scale", logit_scale) / check_scale("temperature", temperature)
        rows = check_jsd("jsd_beta", beta, ignore_index, check_scale("logit_scale / temperature", sharpness))
        factor = 1.0
        if teacher_scale is not None:
            factor = check_scale("teacher_logit_scale", teacher_scale) / logit_scale
            factor = check_scale("teacher_logit_scale / logit_scale", factor)
        layer, dtype = inputs.layer, matmul_dtype(inputs, autocast)
        schedule = plan_schedule(layer, layer.tokens, dtype, True, _USUAL_CHUNK_SIZE, chunk_size, trains)
        teachers = dtype_name(matmul_dtype((teacher_x, *inputs), autocast))
        return _Options(rows, schedule, teachers, factor, check_flag("return_entropy", has_entropy))

    def allocate(self, inputs: _Inputs, options: _Options) -> _Outputs:
        x, wide = inputs.student_input, options.schedule.wide
        early = allocate_early(inputs.layer, options.schedule)
        entropy = per_row(x, dtype=wide) if options.has_entropy else None
        return _Outputs(x.new_empty((), dtype=wide), entropy, per_row(x, STATISTICS, dtype=wide), early)

    def forward(self, run: Pass, options: _Options, inputs: _Inputs, outputs: _Outputs) -> None:
        run.each_call(_measure, options, inputs, outputs)

    def save(self, inputs: _Inputs, outputs: _Outputs, options: _Options) -> Tensors:
        return *inputs, outputs.statistics, *outputs.early

    def allocate_gradients(self, ctx: Context[_Inputs, _Outputs]) -> Tensors:
        x, weight, _, low, b = allocate_gradients(ctx.inputs.layer, ctx.outputs.early, ctx.overwrites)
        return x, weight, None, None, None, low, b

    def backward(self, run: Pass, options: _Options, ctx: Context[_Inputs, _Outputs], grad: _Inputs) -> None:
        run.each_call(_differentiate, options, ctx, grad.layer)


def _measure(run: Pass, options: _Options, inputs: _Inputs, outputs: _Outputs) -> None:
    heads, statistics, unit = _Heads(run, options, inputs), flat(outputs.statistics), outputs.early.unit
    losses = outputs.loss.new_empty(len(statistics))
    if unit is not None:
        unit.copy_(heads.unit(torch.ones_like(unit)))
    dloss = heads.averaged(unit)
    early = EarlyGradients.of(run, heads.student, outputs.early)
    for chunk, x, dlogits in heads.student.chunks(options.schedule.chunk_size):
        size = even_size(len(x), _PIECE)
        rooms = heads.rooms(size, heads.student.classes)
        for piece in spans(len(x), size):
            tokens = slice(chunk.start + piece.start, chunk.start + piece.stop)
            both = x[piece], heads.teacher.inputs(tokens)
            results = {"loss": losses[tokens], "statistics": statistics[tokens]}
            gradient = {"dloss": dloss, "dstudent": dlogits[piece] if early.wanted else None}
            entropy = None if outputs.entropy is None else outputs.entropy.view(-1)[tokens]
            heads.launch(LogitsForward, both, rooms, tokens, ALL, entropy, **results, **gradient)
        del rooms  # The matmuls need none of their memory.
        early.add(chunk, x, dlogits)
    add_up(losses, outputs.loss)
    if heads.labels is None:
        outputs.loss.mul_(heads.scale)


def _differentiate(run: Pass, options: _Options, ctx: Context[_Inputs, _Outputs], wanted: Layer) -> None:
    dloss, factor = ctx.upstream.loss, None
    if (late := finish_early(run, ctx.outputs.early, dloss, wanted)) is None:
        return
    heads = _Heads(run, options, ctx.inputs)
    if options.schedule.dtype == torch.float16:
        unit = heads.unit(dloss)
        dloss, factor = dloss * unit, 1 / unit
    width = heads.student.slice_width(options.schedule.chunk_size)
    gradients = LateGradients(run, heads.student, late, factor)
    rooms, both = heads.rooms(heads.student.tokens, width), (gradients.inputs, heads.teacher.inputs())
    for classes, dlogits in heads.student.slices(width):
        tensors = {
            "statistics": flat(ctx.outputs.statistics),
            "dloss": heads.averaged(dloss),
            "dstudent": dlogits,
        }
        heads.launch(LogitsBackward, both, rooms, ALL, classes, **tensors)
        gradients.add(classes, dlogits)
    gradients.finish()


_JSD = _LinearJsd("fused_linear_jsd")
