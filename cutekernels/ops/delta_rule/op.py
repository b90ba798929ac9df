"""The rule's checks, its tensors and its two passes."""

from typing import NamedTuple

from torch import Tensor

from cutekernels.core.checks import FLOATS, check_boundaries, check_flag, check_scale, check_sizes
from cutekernels.core.definition import Context, Cut
from cutekernels.core.op import Op
from cutekernels.core.passes import Pass
from cutekernels.core.tensors import Tensors, empty_like, working_dtype
from cutekernels.ops.delta_rule.operands import (
    CHUNK,
    Factor,
    Gradients,
    RuleOptions,
    Scan,
    ScanBack,
    Solve,
    count_samples,
    count_slots,
)


class _Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor
    initial_state: Tensor | None
    cu_seqlens: Tensor | None


class _JoinedInputs(NamedTuple):
    qkv: Tensor
    log_decay: Tensor
    beta: Tensor
    cu_seqlens: Tensor | None


class _Outputs(NamedTuple):
    y: Tensor
    final_state: Tensor | None
    factors: Tensor
    inverse: Tensor
    scores: Tensor
    errors: Tensor
    states: Tensor


class _Heads(NamedTuple):
    keys: int
    key_size: int
    values: int


class _Options(NamedTuple):
    scale: float
    normalizes: bool
    returns_state: bool
    heads: _Heads

    @property
    def of_kernels(self) -> RuleOptions:
        return RuleOptions(self.scale, self.normalizes)


class _Rule(Op[_Inputs, _Outputs, _Options]):
    public_outputs, is_costly = 2, True

    def check(self, inputs: _Inputs, scale: float | None, normalize_qk: bool, return_state: bool) -> _Options:
        query, key, value, log_decay, beta, initial_state, cu_seqlens = inputs
        check_sizes("query", query, query, FLOATS, batch=None, tokens=None, heads=None, head_size=None)
        batch, tokens, key_heads, key_size = query.shape
        if not key_heads or not key_size:
            raise ValueError(f"query must have a head, of size 1 or more; got shape {tuple(query.shape)}")
        leading, dtypes = {"batch": batch, "tokens": tokens}, (query.dtype,)
        check_sizes("key", key, query, dtypes, **leading, heads=key_heads, head_size=key_size)
        check_sizes("value", value, query, dtypes, **leading, heads=None, head_size=None)
        heads, value_size = value.shape[2:]
        if not heads or heads % key_heads or not value_size:
            raise ValueError(
                f"value must have a multiple of key's {key_heads} heads, of size 1 or more; "
                f"got shape {tuple(value.shape)}"
            )
        check_sizes("log_decay", log_decay, query, FLOATS, **leading, heads=heads)
        check_sizes("beta", beta, query, FLOATS, **leading, heads=heads)
        if cu_seqlens is not None:
            check_boundaries(cu_seqlens, query)
        if initial_state is not None:
            sizes = {"heads": heads, "key_size": key_size, "value_size": value_size}
            samples = count_samples(query, cu_seqlens)
            check_sizes("initial_state", initial_state, query, FLOATS, samples=samples, **sizes)
        return _Options(
            int(key_size) ** -0.5 if scale is None else check_scale("scale", scale),
            check_flag("normalize_qk", normalize_qk),
            check_flag("return_state", return_state),
            _Heads(int(key_heads), int(key_size), int(heads)),
        )

    def allocate(self, inputs: _Inputs, options: _Options) -> _Outputs:
        value, cu_seqlens = inputs.value, inputs.cu_seqlens
        batch, tokens, heads, value_size = value.shape
        slots = batch, count_slots(tokens, cu_seqlens), heads
        return _Outputs(
            y=empty_like(value),
            final_state=_empty_state(inputs.key, value, cu_seqlens) if options.returns_state else None,
            factors=value.new_empty((*slots, len(Factor), CHUNK), dtype=working_dtype(value)),
            inverse=value.new_empty((*slots, 2, CHUNK, CHUNK)),
            scores=value.new_empty((*slots, CHUNK, CHUNK)),
            errors=empty_like(value),
            states=value.new_empty((*slots, value_size, options.heads.key_size)),
        )

    def forward(self, run: Pass, options: _Options, inputs: _Inputs, outputs: _Outputs) -> None:
        tensors = inputs._asdict() | outputs._asdict()
        run.task("solve").launch(Solve.given(tensors), options.of_kernels)
        run.task("scan").launch(Scan.given(tensors))

    def save(self, inputs: _Inputs, outputs: _Outputs, options: _Options) -> Tensors:
        return inputs.query, inputs.key, inputs.log_decay, inputs.beta, inputs.cu_seqlens, *outputs[2:]

    def allocate_gradients(self, ctx: Context[_Inputs, _Outputs]) -> Tensors:
        """The errors have the values' shape."""
        inputs, errors = ctx.inputs, ctx.outputs.errors
        by_token = map(empty_like, (inputs.query, inputs.key, errors, inputs.log_decay, inputs.beta))
        return *by_token, _empty_state(inputs.key, errors, inputs.cu_seqlens)

    def backward(self, run: Pass, options: _Options, ctx: Context[_Inputs, _Outputs], grad: _Inputs) -> None:
        if (dy := ctx.upstream.y) is None:
            run.do(Tensor.zero_, dy := empty_like(ctx.outputs.errors))
        tensors = ctx.inputs._asdict() | ctx.outputs._asdict()
        # The kernels write all five, needed or not.
        for name, gradient, spare in zip(grad._fields[:5], grad, self.allocate_gradients(ctx), strict=False):
            tensors[f"d{name}"] = spare if gradient is None else gradient
        tensors |= {"dy": dy, "dstates": empty_like(ctx.outputs.states)}
        tensors |= {"dfinal_state": ctx.upstream.final_state, "dinitial_state": grad.initial_state}
        run.task("scan").launch(ScanBack.given(tensors))
        if any(each is not None for each in (grad.query, grad.key, grad.log_decay, grad.beta)):
            run.task("gradients").launch(Gradients.given(tensors), options.of_kernels)

    def cuts(self, inputs: _Inputs, options: _Options) -> list[Cut]:
        return [Cut((0, 0, 0, 0, 0, 0, None), 0)] if inputs.cu_seqlens is None else []


class _JoinedRule(Op[_JoinedInputs, _Outputs, _Options]):
    """Each method is that of the rule, on views."""

    public_outputs, is_costly = 1, True

    def check(self, inputs: _JoinedInputs, key_heads: int, key_size: int) -> _Options:
        heads = _Heads(key_heads, key_size, inputs.beta.shape[2])
        return RULE.check(_apart(inputs, heads), None, True, False)

    def allocate(self, inputs: _JoinedInputs, options: _Options) -> _Outputs:
        return RULE.allocate(_apart(inputs, options.heads), options)

    def forward(self, run: Pass, options: _Options, inputs: _JoinedInputs, outputs: _Outputs) -> None:
        RULE.forward(run._replace(op=RULE.name), options, _apart(inputs, options.heads), outputs)

    def save(self, inputs: _JoinedInputs, outputs: _Outputs, options: _Options) -> Tensors:
        return *inputs, *outputs[2:]

    def backward(
        self, run: Pass, options: _Options, ctx: Context[_JoinedInputs, _Outputs], grad: _JoinedInputs
    ) -> None:
        apart = Context(_apart(ctx.inputs, options.heads), *ctx[1:])
        RULE.backward(run._replace(op=RULE.name), options, apart, _apart(grad, options.heads))


def _apart(joined: _JoinedInputs, heads: _Heads) -> _Inputs:
    """A gradient's `qkv` may be absent."""
    views: Tensors = None, None, None
    if joined.qkv is not None:
        keys = heads.keys * heads.key_size
        query, key, value = joined.qkv.split([keys, keys, joined.qkv.shape[2] - 2 * keys], 2)
        query, key = (each.unflatten(2, (heads.keys, heads.key_size)) for each in (query, key))
        views = query, key, value.unflatten(2, (heads.values, value.shape[2] // heads.values))
    return _Inputs._make([*views, joined.log_decay, joined.beta, None, joined.cu_seqlens])


def _empty_state(key: Tensor, value: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    shape = count_samples(key, cu_seqlens), value.shape[2], key.shape[3], value.shape[3]
    return key.new_empty(shape, dtype=working_dtype(key))


RULE, JOINED_RULE = _Rule("gated_delta_rule"), _JoinedRule("joined_delta_rule")
