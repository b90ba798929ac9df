"""Cross-entropy and `logprob`, fused with the linear layer before them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels.core.checks import check_constant, check_flag, check_parameters
from cutekernels.core.definition import Context, Cut
from cutekernels.core.losses import add_up, check_labels, check_range
from cutekernels.core.op import Op, Settings
from cutekernels.core.operands import ABSENT
from cutekernels.core.passes import Pass
from cutekernels.core.sharded import Sharding, is_sharded, on_shards
from cutekernels.core.tensors import Tensors, empty_like, flat, realised
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.dispatch.context import is_capturing
from cutekernels.dispatch.records import EPILOGUE, LIBRARY
from cutekernels.ops.cross_entropy.criterion import (
    PUBLIC_RESULTS,
    Criterion,
    LogprobOutputs,
    Results,
    as_outputs,
    check_cross_entropy,
    check_logprob,
    upstream_of,
    with_entropy,
    with_metrics,
)
from cutekernels.ops.cross_entropy.operands import NO_PREDICTION, Backward, Both, Forward
from cutekernels.ops.cross_entropy.ranks import ALONE, Ranks, ranks_of
from cutekernels.ops.cross_entropy.slices import SlicedRows, measure_shard
from cutekernels.ops.linear.arguments import Adapters
from cutekernels.ops.linear_loss import epilogue_form
from cutekernels.ops.linear_loss.adapters import LowRank, low_rank
from cutekernels.ops.linear_loss.epilogue_form import Rows, Slices
from cutekernels.ops.linear_loss.gradients import EarlyGradients, LateGradients, finish_early
from cutekernels.ops.linear_loss.head import ALL, Head, Layer, largest_finite, memory_for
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
from cutekernels.ops.scaling import scale

USUAL_CHUNK_SIZE = 3072


def fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    validate: bool = False,
    return_metrics: bool = False,
    skip_ignored: bool = False,
    chunk_size: int | None = None,
    logit_scale: float = 1.0,
    adapter: Adapters = None,
) -> Any:
    """`cross_entropy(linear(input, weight, bias), target, ce_weight)`, with one chunk of logits at a time.

    Args:
        skip_ignored: Leave ignored tokens out of the matmuls, for one host sync.
        chunk_size: The most tokens whose logits are held at once: by default 3,072, or all of them if that
            takes less memory. Under 1,024 the weight's gradient needs no fp32 copy, for one matmul more.
        logit_scale: Multiplies the logits, before `softcap`.
        adapter: LoRA on the head, as `linear` takes it: an `Adapter`, or a list of the active ones.
    """
    settings = (ignore_index, reduction, label_smoothing, lse_square_scale, softcap, validate, return_metrics)
    inputs = _Inputs(input, weight, bias, target, ce_weight)
    choices = _Choices(settings, logit_scale, chunk_size, *context(input))
    return with_metrics(_CROSS_ENTROPY.run(inputs, choices, skip_ignored, adapter))


def fused_linear_logprob(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    validate: bool = False,
    return_entropy: bool = False,
    skip_ignored: bool = False,
    chunk_size: int | None = None,
    logit_scale: float = 1.0,
    outputs: Sequence[str] | None = None,
    batch_invariant: bool = False,
    adapter: Adapters = None,
) -> Any:
    """`logprob(linear(input, weight, bias), target)`, with one chunk of logits at a time.

    `skip_ignored`, `chunk_size`, `logit_scale` and `adapter` are those of `fused_linear_cross_entropy`.

    Args:
        outputs: Return a `LogprobOutputs` that has these attributes too: any of "entropy", "is_top1",
            "mean_logits" and "log_sum_sq_probs".
        batch_invariant: Use the epilogue form, in which a token's results have the same bits in any batch; or
            raise a ValueError that says why it cannot run.
    """
    names = tuple(outputs) if isinstance(outputs, list) else outputs
    settings = (ignore_index, temperature, softcap, validate, return_entropy, names)
    inputs = _Inputs(input, weight, bias, target, None)
    choices = _Choices(settings, logit_scale, chunk_size, *context(input), invariant=batch_invariant)
    results = _LOGPROB.run(inputs, choices, skip_ignored, adapter)
    return with_entropy(results) if outputs is None else as_outputs(results, target)


def logprob_for_a_sum(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    *,
    temperature: float,
    softcap: float | None,
    chunk_size: int | None,
    logit_scale: float,
    outputs: tuple[str, ...],
) -> LogprobOutputs:
    """`fused_linear_logprob` for a caller that is expected to give all tokens the same upstream gradient.

    A trained head then takes three matmuls over any number of chunks. The backward pass makes sure, for one
    host sync, and serves any other gradient with two matmuls more.
    """
    settings = (-100, temperature, softcap, False, False, outputs)
    choices = _Choices(settings, logit_scale, chunk_size, *context(input), expects_sum=True)
    return as_outputs(_LOGPROB.run(_Inputs(input, weight, bias, target, None), choices, False), target)


class _Choices(NamedTuple):
    """A call's settings."""

    keywords: Settings  # Those of the loss without its linear layer.
    logit_scale: float
    chunk_size: int | None
    trains: bool
    autocast: torch.dtype | None
    invariant: bool = False
    expects_sum: bool = False
    ranks: Ranks = ALONE
    most_tokens: int | None = None  # For a graph, which cannot compare a count that depends on the data.


class _Options(NamedTuple):
    criterion: Criterion
    schedule: Schedule


class _Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Any
    target: Tensor
    ce_weight: Any
    low: Any = None  # This and the next are a LowRank.
    b: Any = None

    @property
    def layer(self) -> Layer:
        return Layer(self.x, self.weight, self.bias, self.low, self.b)


class _Outputs(NamedTuple):
    results: Results
    early: Early
    logits: Tensor | None


class _LinearCrossEntropy(Op[_Inputs, _Outputs, _Options]):
    form, public_outputs = LIBRARY, len(PUBLIC_RESULTS)

    def run(
        self, inputs: _Inputs, settings: _Choices, skip_ignored: bool, adapter: Adapters | LowRank = None
    ) -> Tensors:
        if adapter is not None:
            term = adapter if isinstance(adapter, LowRank) else self._low_rank(inputs, settings, adapter)
            inputs = inputs._replace(low=term.low, b=term.b)
        if is_sharded(*inputs):
            options = self.check(inputs, *settings)

            def call(shards: Tensors, sharding: Sharding) -> Tensors:
                ranks = ranks_of(sharding, "weight", len(inputs.weight))
                return self.run(_Inputs(*shards), settings._replace(ranks=ranks), skip_ignored)

            return on_shards(self, inputs, options, call)
        if not check_flag("skip_ignored", skip_ignored):
            return self(inputs, settings, True)
        criterion, x, target = self.check(inputs, *settings).criterion, inputs.x, inputs.target
        if x.is_meta:
            return self(inputs, settings, True)
        live = (target.long() != criterion.rows.ignore_index).flatten().nonzero()[:, 0]
        low = None if inputs.low is None else flat(inputs.low).index_select(0, live)
        kept = inputs._replace(x=flat(x).index_select(0, live), target=target.flatten()[live], low=low)
        if torch.compiler.is_compiling():
            settings = settings._replace(most_tokens=target.numel())
        results = self(kept, settings, True)
        blanks = (NO_PREDICTION if name == "prediction" else 0 for name in PUBLIC_RESULTS)
        return tuple(
            result.new_full((target.numel(),), blank).index_copy(0, live, result).view(target.shape)
            if result is not None and result.ndim
            else result
            for result, blank in zip(results, blanks, strict=True)
        )

    def _low_rank(self, inputs: _Inputs, settings: _Choices, adapter: Adapters) -> LowRank:
        inputs = _Inputs(*map(realised, inputs))
        criterion, schedule = self.check(inputs, *settings)
        ignored = inputs.target.long() == criterion.rows.ignore_index
        return low_rank(inputs.x, inputs.weight, adapter, schedule.dtype, ignored, schedule.invariant)

    def check(self, inputs: _Inputs, *settings: Any) -> _Options:
        (x, weight, bias, target, ce_weight, _, _), choices = inputs, _Choices(*settings)
        check_layer("input", x, "weight", weight)
        check_labels("target", target, x)
        check_parameters(x, weight.shape[0], bias=bias)
        check_parameters(x, choices.ranks.classes(weight.shape[0]), ce_weight=ce_weight)
        check_constant("ce_weight", ce_weight)
        check = check_logprob if self.name.endswith("logprob") else check_cross_entropy
        criterion = check(*choices.keywords).scaled(choices.logit_scale)._replace(ranks=choices.ranks)
        return _Options(criterion, _schedule(inputs, choices, scalar=criterion.reduction != "none"))

    def cuts(self, inputs: _Inputs, options: _Options) -> list[Cut]:
        by_tokens = (Cut((dim, None, None, dim, None, dim, None), dim) for dim in range(inputs.x.ndim - 1))
        return [Cut((None, 0, 0, None, None, None, 0), None), *by_tokens]

    def allocate(self, inputs: _Inputs, options: _Options) -> _Outputs:
        (criterion, schedule), x, weight = options, inputs.x, inputs.weight
        early = allocate_early(inputs.layer, schedule, scalar=criterion.reduction != "none")
        tokens = inputs.layer.tokens
        logits = memory_for(x, tokens, weight.shape[0], schedule.dtype) if schedule.keeps_logits else None
        return _Outputs(criterion.allocate(x, schedule.wide), early, logits)

    def forward(self, run: Pass, options: _Options, inputs: _Inputs, outputs: _Outputs) -> None:
        _in_form(run, options, inputs).each_call(_measure, options, inputs, outputs)

    def save(self, inputs: _Inputs, outputs: _Outputs, options: _Options) -> Tensors:
        return *inputs, outputs.results.statistics, outputs.results.spread, *outputs.early, outputs.logits

    def allocate_gradients(self, ctx: Context[_Inputs, _Outputs]) -> Tensors:
        x, weight, bias, low, b = allocate_gradients(ctx.inputs.layer, ctx.outputs.early, ctx.overwrites)
        return x, weight, bias, None, None, low, b

    def backward(self, run: Pass, options: _Options, ctx: Context[_Inputs, _Outputs], grad: _Inputs) -> None:
        _in_form(run, options, ctx.inputs).each_call(_differentiate, options, ctx, grad.layer)


def _schedule(inputs: _Inputs, choices: _Choices, scalar: bool) -> Schedule:
    layer, dtype, trains = inputs.layer, matmul_dtype(inputs, choices.autocast), choices.trains
    tokens = layer.tokens if choices.most_tokens is None else choices.most_tokens
    schedule = plan_schedule(layer, tokens, dtype, scalar, USUAL_CHUNK_SIZE, choices.chunk_size, trains)
    if choices.expects_sum and schedule.sliced and tokens > schedule.chunk_size:
        schedule = plan_schedule(layer, tokens, dtype, True, USUAL_CHUNK_SIZE, schedule.chunk_size, trains)
    schedule = schedule._replace(invariant=check_flag("batch_invariant", choices.invariant))
    repeats = schedule.invariant and not epilogue_form.can_store(schedule.dtype, layer.weight)
    if schedule.sliced or repeats:  # The backward pass then forms all the gradients.
        schedule = schedule._replace(
            sliced=True, forms_x=False, forms_bias=False, forms_low=False, forms_b=False
        )
        if trains and not repeats and tokens <= schedule.chunk_size:
            schedule = schedule._replace(keeps_logits=True)
    return schedule


def _in_form(run: Pass, options: _Options, inputs: _Inputs) -> Pass:
    """Both passes must ask alike, since the forms keep different `logits`."""
    offer = epilogue_form.offer(run._replace(phase="forward"), *options, inputs.layer)
    run = run.in_form(offer, insists=options.schedule.invariant)
    if options.schedule.invariant and run.form != EPILOGUE:
        why = run.why or f"that needs {CUTEDSL}, and tensors on a GPU that it supports"
        raise ValueError(f"batch_invariant=True takes the epilogue form, but {why}")
    return run


def _measure(run: Pass, options: _Options, inputs: _Inputs, outputs: _Outputs) -> None:
    (criterion, schedule), target, (given, early, kept) = options, inputs.target.long().flatten(), outputs
    classes = criterion.ranks.classes(len(inputs.weight))
    check_range("target", target, classes, criterion.rows.ignore_index, criterion.validate)
    ignored = target == criterion.rows.ignore_index
    head = Head(inputs.layer, ignored, schedule.dtype)
    common = _common(criterion, target, inputs.ce_weight, schedule.wide)
    if early.unit is not None:
        early.unit.copy_(unit_for(_largest_gradient(criterion, head, ignored, common)))
    results = {name: each for name, each in given._asdict().items() if each is not None}
    if criterion.reduction != "none":
        results["loss"] = given.loss.new_empty(inputs.target.shape)
    rows = {name: r.view(len(target), *r.shape[inputs.target.ndim :]) for name, r in results.items()}
    rows |= {"target": target}
    if run.form == EPILOGUE:
        epilogue_form.measure(run, criterion, schedule.chunk_size, head, early, rows, common, kept)
    elif schedule.sliced and head.tokens > schedule.chunk_size:
        _measure_slices(run, options, head, Forward(x=None, **rows, **common))
    else:
        _measure_chunks(run, options, head, outputs, rows, common)
    if criterion.reduction != "none":
        criterion.ranks.add_over_tokens(add_up(results["loss"], given.loss))


def _common(criterion: Criterion, target: Tensor, weight: Tensor, dtype: torch.dtype) -> Rows:
    """The operands that all tokens share."""
    return criterion.divisors(target, weight, dtype) | {"weight": weight}


def _measure_chunks(
    run: Pass, options: _Options, head: Head, outputs: _Outputs, rows: Rows, common: Rows
) -> None:
    """`rows` holds the kernel's operands that have a part for each token, and `common` the others."""
    criterion, loss, early = options.criterion, run.task("loss"), EarlyGradients.of(run, head, outputs.early)
    # Whether the loss is differentiated plays no part in this choice, so it has the same bits either way.
    kind = Both if criterion.reduction != "none" and criterion.is_plain else Forward
    for tokens, x, logits in head.chunks(options.schedule.chunk_size, outputs.logits):
        gradient = {"dloss": outputs.early.unit, "dx": logits} if early.wanted else {}
        kernel = kind(x=logits, **{name: each[tokens] for name, each in rows.items()}, **common, **gradient)
        if criterion.ranks.class_groups:
            launch: Callable[[], None] = functools.partial(measure_shard, loss, criterion, kernel)
        else:
            launch = loss.ready(kernel, criterion.rows)
        head.project(run, x, logits, tokens, ALL)
        launch()
        early.add(tokens, x, logits)


def _measure_slices(run: Pass, options: _Options, head: Head, whole: Forward[Tensor | None]) -> None:
    """With the very matmuls that the backward pass will repeat.

    A matmul of another shape may round a logit the other way. At a logit of 50, that moves a probability by
    28% against the row's saved sum.
    """
    x, width = head.inputs(), head.slice_width(options.schedule.chunk_size)
    rows = SlicedRows(run.task("loss"), options.criterion, head.classes, width, whole)
    for classes, logits in head.slices(width):
        launch = rows.ready(classes, logits)
        head.project(run, x, logits, ALL, classes)
        launch()
    rows.finish()


def _differentiate(run: Pass, options: _Options, ctx: Context[_Inputs, _Outputs], wanted: Layer) -> None:
    """Logits are formed again only by matmuls of the shapes that first formed them."""
    (criterion, schedule), inputs, (saved, early, kept) = options, ctx.inputs, ctx.outputs
    dloss, dentropy = upstream_of(saved, ctx.upstream.results)
    if dentropy is not None:  # The gradient that was formed early leaves out the entropy's.
        early = early._replace(x=None)
    if criterion.reduction == "none" and (schedule.forms_weight or schedule.forms_bias):
        if dentropy is None and _is_uniform(dloss):
            dloss = dloss.flatten()[:1].reshape(())
        else:  # These are sums over the tokens.
            early = early._replace(weight=None, rest=None, bias=None)
    if (late := finish_early(run, early, dloss, wanted)) is None:
        return
    target = inputs.target.long().flatten()
    ignored = target == criterion.rows.ignore_index
    head = Head(inputs.layer, ignored, schedule.dtype)
    rows, factor = _upstream(options, head, inputs, ignored, dloss=dloss, dentropy=dentropy)
    rows |= {"target": target, "statistics": flat(saved.statistics)}
    if saved.spread is not None:
        rows["spread"] = flat(saved.spread)
    if run.form == EPILOGUE and kept is not None and dentropy is None:
        return epilogue_form.differentiate_kept(run, criterion, head, kept, rows, late)
    if run.form != EPILOGUE and not schedule.sliced:
        return _differentiate_chunks(run, options, head, rows, factor, late)
    gradients = LateGradients(run, head, late, factor)
    slices = _slices(options, head, kept if kept is None or ctx.overwrites else empty_like(kept))
    if run.form == EPILOGUE:
        return epilogue_form.differentiate_slices(run, criterion, head, slices, rows, gradients)
    ce_weight = criterion.ranks.held(inputs.ce_weight, head.classes)
    for first, classes, dlogits in slices:  # Logits that were kept are one slice.
        if kept is None:
            head.project(run, gradients.inputs, dlogits, ALL, classes)
        own = {"first": first, "weight": None if ce_weight is None else ce_weight[classes]}
        kernel = Backward(x=dlogits if kept is None else kept[:, classes], **rows, **own, dx=dlogits)
        run.task("loss").launch(kernel, criterion.rows)
        gradients.add(classes, dlogits)
    gradients.finish()


def _is_uniform(upstream: Tensor) -> bool:
    """It takes a host sync, so a CUDA graph cannot tell."""
    if is_capturing(upstream.device):
        return False
    return bool(upstream.min() == upstream.max())


def _slices(options: _Options, head: Head, memory: Tensor | None) -> Slices:
    first, width = options.criterion.ranks.first_class, head.slice_width(options.schedule.chunk_size)
    firsts = torch.arange(first, first + head.classes, width, device=head.weight.device)
    return ((each, *rest) for each, rest in zip(firsts, head.slices(width, memory), strict=True))


def _differentiate_chunks(
    run: Pass, options: _Options, head: Head, rows: Rows, factor: Tensor | None, late: Layer
) -> None:
    """The gradients that the forward pass formed for another upstream gradient than the one that came."""
    criterion, first = options.criterion, options.criterion.ranks.first(head.weight)
    sums = Layer(*(ABSENT if g is None else empty_like(g, options.schedule.wide) for g in late))
    gradients = EarlyGradients(run, head, sums)
    for tokens, x, logits in head.chunks(options.schedule.chunk_size):
        head.project(run, x, logits, tokens, ALL)
        own = {name: each[tokens] for name, each in rows.items()}
        run.task("loss").launch(Backward(x=logits, first=first, **own, dx=logits), criterion.rows)
        gradients.add(tokens, x, logits)
    for total, result in zip(sums, late, strict=True):
        if total is not None:
            scale(run.task("scale"), total, factor, result)


def _upstream(
    options: _Options, head: Head, inputs: _Inputs, ignored: Tensor, **given: Tensor | None
) -> tuple[Rows, Tensor | None]:
    """Each token's upstream gradients. For fp16 they are scaled, and the factor undoes that."""
    criterion, shape = options.criterion, inputs.target.shape
    upstream = {name: g.expand(shape).flatten().contiguous() for name, g in given.items() if g is not None}
    if options.schedule.dtype != torch.float16:
        return upstream, None
    common = _common(criterion, inputs.target.long(), inputs.ce_weight, torch.float32)
    bounds = upstream["dloss"].abs() * _largest_gradient(criterion, head, ignored, common)
    if "dentropy" in upstream:
        bounds += upstream["dentropy"].abs() * (ENTROPY_SLOPE * criterion.rows.sharpness)
    unit = unit_for(largest_finite(bounds.masked_fill_(ignored, 0.0)))
    return {name: gradient * unit for name, gradient in upstream.items()}, 1 / unit


def _largest_gradient(criterion: Criterion, head: Head, ignored: Tensor, common: Rows) -> Tensor:
    """A bound on the gradient of a logit, for an upstream gradient of 1."""
    rows, one = criterion.rows, ignored.new_ones((), dtype=torch.float32)
    heaviest = one if common["weight"] is None else common["weight"].abs().max().float()
    slope = heaviest / common.get("mass", one).abs()
    if rows.regularised:  # A probability times the logsumexp is within 1 of the bound, on any rank's classes.
        logit = rows.softcap if rows.capped else head.logit_bound(ignored)
        slope += 2 * rows.z_scale * (logit * rows.sharpness + 1) / common.get("live_rows", one)
    return slope * rows.sharpness


_ARGUMENTS = ("input", "weight", "bias", "target", "ce_weight", "adapter.a", "adapter.b")
_CROSS_ENTROPY = _LinearCrossEntropy("fused_linear_cross_entropy", _ARGUMENTS)
_LOGPROB = _LinearCrossEntropy("fused_linear_logprob", _ARGUMENTS)
