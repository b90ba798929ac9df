"""Runs a case on a backend, asserting its path, and compares the results with Triton and with float64."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels._compat import tree_leaves
from cutekernels.dispatch.arch import arch_of
from cutekernels.dispatch.choice import CUTEDSL, TRITON, use_backend
from cutekernels.dispatch.records import Call, Trace
from cutekernels.dispatch.signal import FallbackWarning
from cutekernels.dispatch.task import planning
from cutekernels.engines.cute.gemm.plan import GemmPlan
from cutekernels.engines.cute.gemm.switch import trial
from cutekernels.testing.accuracy import assert_same_bits, assert_same_names, assert_within, tolerance
from cutekernels.testing.cases import FP32_ROUNDOFF, Case, Options, Oracle
from cutekernels.testing.envelope import MEASURES, Envelope
from cutekernels.testing.expectations import expect_fallback, expect_path
from cutekernels.testing.oracles import Output
from cutekernels.testing.views import storage_of

Results = dict[str, Tensor]  # The outputs by name, and each input's gradient as "d" + its name.


class Bound(NamedTuple):
    """A result must be within both."""

    tolerance: Tensor
    envelope: Envelope | None  # None for an exact or empty result.


class Expected(NamedTuple):
    truth: Tensor
    dtype: torch.dtype
    bound: Bound


def check_parity(case: Case, device: str = "cuda") -> None:
    """Both GPU backends take the declared paths, agree with float64, and agree with each other."""
    expected = expect(case, device)
    cute = run(case, CUTEDSL, device)
    compare(CUTEDSL, cute, expected)
    compare_with_triton(cute, run(case, TRITON, device), expected)


def check_accuracy(case: Case, backend: str, device: str) -> None:
    """One backend takes the declared path and agrees with float64."""
    compare(backend, run(case, backend, device), expect(case, device))


def run(case: Case, backend: str, device: str) -> Results:
    """Run both passes. Asserts their paths, and that they write only where they may."""
    arguments = case.arguments(device)
    out = arguments.get("out")
    # With `in_place`, a loss may overwrite its logits, and any other op its first output's gradient.
    overwritable = case.rows[0] if case.op.labels else f"d{case.op.outputs[0]}"
    spent = overwritable if case.options.get("in_place") else None
    kept = {name: t for name, t in tensors_in(arguments).items() if t is not out and name != spent}
    before = {name: storage_of(tensor).clone() for name, tensor in kept.items()}
    with use_backend(backend), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        with declared_path(case, backend, "forward") as forward:
            outputs = named_outputs(case, case.op.function(**arguments))
        gradients = {}
        if trainable(arguments):
            upstream = case.upstream(outputs, device)
            for name, gradient in upstream.items():
                if f"d{name}" != spent:
                    kept[f"d{name}"], before[f"d{name}"] = gradient, storage_of(gradient).clone()
            with declared_path(case, backend, "backward", forward if case.op.is_fused_linear else ()):
                gradients = differentiate(outputs, arguments, upstream)
    for name, tensor in kept.items():
        assert_same_bits(f"{name} after the call on {backend}", storage_of(tensor), before[name])
    if out is not None:
        _require(outputs[case.op.outputs[0]] is out, f"{backend} did not return out")
        _require(int((~storage_of(out).isnan()).sum()) <= out.numel(), f"{backend} wrote outside out")
    return {name: value.detach() for name, value in (outputs | gradients).items() if value is not None}


def both_passes(case: Case, arguments: Options, function: Callable[..., object] | None = None) -> Results:
    """Of the op, or of a function that stands for it. Unlike `run`, it asserts nothing."""
    outputs = named_outputs(case, (function or case.op.function)(**arguments))
    return outputs | differentiate(outputs, arguments, case.upstream(outputs, _device_of(case, arguments)))


def named_outputs(case: Case, returned: object) -> Results:
    if dataclasses.is_dataclass(returned):
        return {name: output for name, output in vars(returned).items() if output is not None}
    outputs = tree_leaves(returned)
    names = case.op.outputs + (case.op.extras if len(outputs) > len(case.op.outputs) else ())
    return dict(zip(names, outputs, strict=True))


def differentiate(outputs: Results, arguments: Options, upstream: Results, **options: Any) -> Results:
    """The gradient of each argument that requires one; None where autograd finds none."""
    if not (inputs := trainable(arguments)):
        return {}
    upstream = {name: gradient for name, gradient in upstream.items() if outputs[name].requires_grad}
    used = [outputs[name] for name in upstream]
    wanted, given = list(inputs.values()), list(upstream.values())
    found = torch.autograd.grad(used, wanted, given, allow_unused=True, **options)
    return {f"d{name}": gradient for name, gradient in zip(inputs, found, strict=True)}


def expect(case: Case, device: str) -> dict[str, Expected]:
    """What the op's oracle gives in float64, and how far from that a result may be."""
    arguments = case.arguments(device)
    truths = {name: _overflowed(t) for name, t in consult_oracle(case, arguments, torch.float64).items()}
    formulas = case.op.formulas or [case.op.oracle]
    runs = [consult_oracle(case, arguments, torch.float32, formula=each) for each in formulas]
    envelopes, expected = _envelopes(case, arguments, truths, runs[0], formulas[0]), {}
    for name, truth in truths.items():
        widest = functools.reduce(torch.maximum, (_tolerance(truth, each[name]) for each in runs))
        expected[name] = Expected(truth.value, truth.dtype, Bound(widest, envelopes.get(name)))
    return expected


def _overflowed(truth: Output) -> Output:
    """Infinite where it is beyond its dtype's range."""
    stored = truth.value.to(truth.dtype)
    return truth._replace(value=truth.value.where(stored.isfinite(), stored))


def _tolerance(truth: Output, formula: Output) -> Tensor:
    if truth.exact:
        return truth.value.new_zeros(())
    if truth.per_row is None or formula.per_row is None:
        return tolerance(truth.value, formula.value, truth.dtype)
    bounds = tolerance(truth.per_row.detach()[..., None], formula.per_row.detach()[..., None], truth.dtype)
    return bounds[..., 0] if truth.value.ndim else bounds.sum()


def _envelopes(
    case: Case, arguments: Options, truths: dict[str, Output], in_fp32: dict[str, Output], formula: Oracle
) -> dict[str, Envelope]:
    judged = {name: truth for name, truth in truths.items() if truth.value.numel() and not truth.exact}
    envelopes = {name: _envelope(case, truth, in_fp32[name]) for name, truth in judged.items()}
    if case.roundoff == FP32_ROUNDOFF:  # Smaller nudges, magnified, so that fp32's cancellations are too.
        precision, count, gain = torch.float32, 4, 4
    else:  # The fp32 formula would round the nudges away.
        precision, count, gain = torch.float64, 8, 1
    generator = torch.Generator(_device_of(case, arguments)).manual_seed(2**30)
    nudged = functools.partial(_nudged, case.roundoff / 2 / gain, generator)
    for _ in range(count):
        rerun = consult_oracle(case, arguments, precision, nudged, formula)
        for name, envelope in envelopes.items():
            envelope.widen(gain * (rerun.pop(name).value - truths[name].value), weight=1 / count)
    return envelopes


def _envelope(case: Case, truth: Output, formula: Output) -> Envelope:
    measures, centre = list(MEASURES), truth.value
    if case.options.get("precision"):  # The quantisation is meant, and would drown every other error.
        centre = formula.value
        measures.remove("value")  # An operand near a tie may jump by an eighth.
    if getattr(case.options.get("activation"), "limit", None) and case.roundoff > FP32_ROUNDOFF:
        measures = ["band"]  # One rounding across a clamp switches a whole term of a gradient on or off.
    envelope = Envelope(centre, truth.dtype, case.roundoff, _octaves(case, truth), measures)
    envelope.widen(formula.value - centre)
    return envelope


def _octaves(case: Case, truth: Output) -> int:
    """How far below its largest value a result is judged."""
    if case.op.is_logarithmic or case.op.mixes_tokens or truth.per_row is not None:
        return 12
    if case.op.name == "softmax":  # Its gradient takes the mean of `dy` as two larger terms.
        return 30
    # Further down, fp16 operands underflow; and further still, float64 has noise of its own.
    return 24 if case.roundoff == torch.finfo(torch.float16).eps else 40


def _nudged(spread: float, generator: torch.Generator, tensor: Tensor) -> Tensor:
    if not tensor.ndim:  # It would move all results alike, and so excuse a wrong scale.
        return tensor
    return tensor * torch.normal(1.0, spread, tensor.shape, generator=generator, device=tensor.device)


def compare(backend: str, results: Results, expected: dict[str, Expected]) -> None:
    for name, (truth, dtype, bound) in expected.items():
        label = f"{name} on {backend}"
        _require(name in results, f"{label} is missing")
        result = results[name]
        _require(result.dtype == dtype, f"{label} is {result.dtype}, not {dtype}")
        # A truth of zero can come out of float64 as its own rounding noise.
        is_zero = not (truth.to(dtype).double().abs() > bound.tolerance * 2**-20).any()
        _require(bool(result.any()) or is_zero, f"{label} is all zeros")
        assert_within(f"{label} against float64", result, truth, bound.tolerance)
        if bound.envelope:
            bound.envelope.check(label, result)
    assert_same_names(results, expected)


def compare_with_triton(cute: Results, triton: Results, expected: dict[str, Expected]) -> None:
    compare(TRITON, triton, expected)
    for name, (_, _, bound) in expected.items():
        assert_within(f"{name} on {CUTEDSL} against {TRITON}", cute[name], triton[name], bound.tolerance)


def consult_oracle(
    case: Case,
    arguments: Options,
    precision: torch.dtype,
    nudged: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    formula: Oracle | None = None,
) -> dict[str, Output]:
    """Both passes in `precision`. Each input and upstream gradient goes through `nudged` first."""
    device = _device_of(case, arguments)
    arguments = {name: value for name, value in arguments.items() if name != "out"}
    dtypes = {name: t.dtype for name, t in tensors_in(arguments).items() if t.is_floating_point()}
    for name in dtypes:
        tensor = arguments[name]
        arguments[name] = nudged(tensor.detach().to(precision)).requires_grad_(tensor.requires_grad)
    oracle = formula or case.op.oracle
    outputs = oracle(dtypes, **arguments, **({"nudged": nudged} if case.op.is_attention else {}))
    if trainable(arguments):
        upstream = {name: nudged(g.to(precision)) for name, g in case.upstream(outputs, device).items()}
        values = {name: output.value for name, output in outputs.items()}
        gradients = differentiate(values, arguments, upstream)
        outputs |= {name: Output(g, dtypes[name[1:]]) for name, g in gradients.items() if g is not None}
    return {name: output._replace(value=output.value.detach()) for name, output in outputs.items()}


def declared_path(
    case: Case, backend: str, phase: str | None = None, earlier: Sequence[Call] = ()
) -> AbstractContextManager[Trace]:
    """Asserts the backend and the form. With no `phase`, both passes must take the forward pass's.

    `earlier` has the calls of a pass whose form this one keeps.
    """
    arch = planning.arch or (arch_of(torch.device("cuda")) if torch.cuda.is_available() else None)
    to, reason = case.path.from_backend(backend, phase or "forward", arch)
    if reason:
        return expect_fallback(reason, to=to, phase=phase)

    def form_of(calls: list[Call]) -> str | None:
        """Tuning may have chosen the library form, or turned Blackwell's main loop on."""
        tuned = [call for call in (*earlier, *calls) if call.tuned]
        is_on = bool(trial.columns) or any(isinstance(call.plan, GemmPlan) for call in tuned)
        has_gemm = backend == CUTEDSL and not any(call.is_product for call in tuned)
        return case.form(phase or "forward", str(planning.arch or calls[0].arch) if has_gemm else None, is_on)

    return expect_path(backend, phase, form_of if case.op.has_matmuls else None, case.op.name)


def tensors_in(arguments: Options) -> dict[str, Tensor]:
    return {name: value for name, value in arguments.items() if isinstance(value, Tensor)}


def trainable(arguments: Options) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors_in(arguments).items() if tensor.requires_grad}


def _device_of(case: Case, arguments: Options) -> str:
    return str(arguments[case.rows[0]].device)


def _require(condition: bool, message: str) -> None:
    if not condition:  # Not `assert`, which `python -O` would remove.
        raise AssertionError(message)
