"""`verify`: a patched model against itself unpatched, on the user's own batch."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels.core.precision import UNFIT
from cutekernels.dispatch.counts import summary
from cutekernels.dispatch.records import Fallback, Trace, trace
from cutekernels.dispatch.tables import Footnotes, Tabular
from cutekernels.integrations import adapters, trl
from cutekernels.integrations.causal_lm import LanguageModel, lazy_in_any_mode
from cutekernels.integrations.classes import Change, change_of, set_name
from cutekernels.integrations.norms import Norm
from cutekernels.integrations.passes import Dither, Results, Runner, state_kept
from cutekernels.integrations.patching import unpatch
from cutekernels.integrations.rewrites import Rewrite

_DITHERED_PASSES = 3
_SMALLEST_BOUND = 1e-4  # The kernels' fp32 functions are accurate to a few units in the last place.
_SMALLEST_SCALED_BOUND = 2**-4  # An 8-bit weight's error is the same for all tokens, and dither's is not.
_FEW = 32
_SHOWN = 5


class Difference(NamedTuple):
    """Between the patched and the stock model, relative to the stock value's norm."""

    name: str  # "loss", a parameter's, or a module's with "input" or "output".
    error: float
    bound: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.bound


class Missing(NamedTuple):
    """An op that the patch promised, and that did not run."""

    module: str
    op: str
    reason: str


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Verification(Tabular):
    loss: Difference
    gradients: tuple[Difference, ...]  # The nearest to its bound, or the furthest past it, comes first.
    activations: tuple[Difference, ...]  # What enters and leaves patched modules, and its gradients.
    missing: tuple[Missing, ...]
    fallbacks: Mapping[str, tuple[Fallback, ...]]  # By module.
    calls: Trace  # Of the patched pass.
    is_patched: bool
    precision: str | None = None  # Of any 8-bit products, for which the bounds were widened.

    columns = ("", "difference", "bound", "outcome")

    @property
    def passed(self) -> bool:
        agree = all(each.agrees for each in (self.loss, *self.gradients, *self.activations))
        return self.is_patched and agree and not self.missing

    def __bool__(self) -> bool:
        return self.passed

    @property
    def verdict(self) -> str:
        if not self.is_patched:
            return "FAILED: the model has no patch. Call cutekernels.patch(model) first."

        def tally(differences: Sequence[Difference]) -> str:
            return f"{sum(each.agrees for each in differences)} of {len(differences)}"

        loss = "agrees" if self.loss.agrees else "differs"
        return (
            f"{'Passed' if self.passed else 'FAILED'}: the loss {loss}. "
            f"{tally(self.gradients)} gradients and {tally(self.activations)} activations agree, "
            f"and {len(self.missing) or 'none'} of the promised ops failed to run."
        ) + (f" The bounds are the wider ones for {self.precision}." if self.precision else "")

    def _rows(self, notes: Footnotes) -> Iterator[tuple[str, ...]]:
        wrong = [each for each in self.activations if not each.agrees]
        for each in (self.loss, *self.gradients[:_SHOWN], *wrong[:_SHOWN]):
            yield each.name, f"{each.error:.1e}", f"{each.bound:.1e}", "agrees" if each.agrees else "DIFFERS"
        events = [(each.module, "NOT RUN", f"{each.op}: {each.reason}") for each in self.missing]
        events += [
            (module, "fallback", "; ".join(map(str, found))) for module, found in self.fallbacks.items()
        ]
        for outcome, note in dict.fromkeys(event[1:] for event in events):
            first, *others = (event[0] or "the model" for event in events if event[1:] == (outcome, note))
            yield (
                first + (f" and {len(others)} more" if others else ""),
                "",
                "",
                f"{outcome} {notes.mark(note)}",
            )
        notes.add(self.verdict)


def verify(
    model: Module, batch: Mapping[str, Any], *, loss: Callable[[Any], Any] | None = None
) -> Verification:
    """Run `model(**batch)` and its backward pass as patched and as stock, and compare them.

    The model is left as it was. `loss` maps the outputs to a scalar, and by default takes their `.loss`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, such as trainer.model; got {type(model).__name__}")
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must map the model's keywords to their values; got {type(batch).__name__}")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the model's outputs; got {loss!r}")
    modules = {name: module for name, module in model.named_modules() if change_of(module)}
    changes = {name: change_of(module) for name, module in modules.items()}
    held = {name or "model": modules[name] for name in changes if _may_hold(name, changes)}
    runner = Runner(model, batch, loss or (lambda outputs: getattr(outputs, "loss", None)), held)
    with state_kept(model), torch.compiler.set_stance("force_eager"):  # Compiled graphs name no module.
        for name, module in modules.items():
            set_name(module, name)
        lost_before = summary().lost
        with lazy_in_any_mode(model), trace() as calls:
            found = runner.run()
        precision = next((call.precision for call in calls if call.precision), None)
        dithers = [Dither(seed, is_scaled=bool(precision)) for seed in range(_DITHERED_PASSES)]
        lost = {
            each[:2]: each.reason for each, count in summary().lost.items() if count != lost_before.get(each)
        }
        with _unpatched(model):
            wanted = runner.run()
            noise = [_errors(_dithered(runner, each, modules.values()), wanted) for each in dithers]
    differences = _differences(found, wanted, noise, max(dithers[0].eps, _SMALLEST_BOUND), bool(precision))
    worst_first = sorted(differences.values(), key=lambda each: -each.error / each.bound)
    called = {name: change for name, change in changes.items() if modules[name] in dithers[0].called}
    return Verification(
        loss=differences["loss"],
        gradients=tuple(each for each in worst_first if each.name in found.gradients | wanted.gradients),
        activations=tuple(
            each for each in worst_first if each.name in found.activations | wanted.activations
        ),
        missing=tuple(dict.fromkeys(_missing(called, batch, calls, lost))),
        fallbacks=_fallbacks(calls),
        calls=calls,
        is_patched=any(change and change.promises for change in changes.values()),
        precision=precision,
    )


def _may_hold(name: str, changes: Mapping[str, Change | None]) -> bool:
    """A hook on a module that its parent fuses would make that fusion step aside."""
    is_fused = bool(name) and isinstance(changes.get(name.rpartition(".")[0]), Rewrite)
    return isinstance(changes[name], Rewrite) or (isinstance(changes[name], Norm) and not is_fused)


def _fallbacks(calls: Trace) -> dict[str, tuple[Fallback, ...]]:
    found: dict[str, dict[Fallback, None]] = {}
    for call in (call for call in calls if call.fallbacks):
        found.setdefault(call.module or "", {}).update(dict.fromkeys(call.fallbacks))
    return {module: tuple(distinct) for module, distinct in found.items()}


@contextlib.contextmanager
def _unpatched(model: Module) -> Iterator[None]:
    """`state_kept` puts the patch back, but for TRL's forward, which is no attribute."""
    rerouted = [forward for each in model.modules() if trl.is_rerouted(forward := trl.forward_of(each))]
    unpatch(model)
    try:
        yield
    finally:
        for forward in rerouted:
            trl.reroute_head(forward)


def _dithered(runner: Runner, dither: Dither, modules: Iterable[Module]) -> Results:
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(dither.hook))
        return runner.run(dither)


class _Error(NamedTuple):
    """Both are relative to the stock value's norm."""

    whole: float
    scale: float  # The part that lies along the stock value. Noise has little there.


def _errors(found: Results, wanted: Results) -> dict[str, _Error]:
    ours, theirs = _by_name(found), _by_name(wanted)
    return {name: _error(ours.get(name), theirs.get(name)) for name in theirs | ours}


def _by_name(results: Results) -> dict[str, Tensor]:
    return {"loss": results.loss} | results.gradients | results.activations


def _error(found: Tensor | None, wanted: Tensor | None) -> _Error:
    """An absent gradient counts as zero."""
    truth = torch.zeros(()) if wanted is None else wanted.float()
    difference = (0 if found is None else found.float()) - truth
    size, error = (float(torch.linalg.vector_norm(each, dtype=torch.float64)) for each in (truth, difference))
    if not (size > 0 and math.isfinite(error)):
        return _Error(0.0, 0.0) if error == 0 else _Error(math.inf, math.inf)
    return _Error(error / size, abs(float((difference / size * (truth / size)).sum())))


def _differences(
    found: Results, wanted: Results, noise: Sequence[Mapping[str, _Error]], eps: float, is_scaled: bool
) -> dict[str, Difference]:
    """The bounds come from how far a rounding moves each of the stock model's own results."""
    tensors, differences = _by_name(wanted), {}
    levels = {name: max(each[name].whole for each in noise if name in each) for name in noise[0]}
    alike: dict[str, float] = {}  # The most for a name in any layer. Few numbers show their own noise badly.
    for name, level in levels.items():
        alike[_any_layer(name)] = max(level, alike.get(_any_layer(name), 0.0))
    for name, error in _errors(found, wanted).items():
        count = tensors[name].numel() if name in tensors else 1
        level = alike.get(_any_layer(name), 0.0) if count <= _FEW else levels.get(name, 0.0)
        bound = (eps / 8 if name == "loss" else eps) + (2 + 8 / math.sqrt(count or 1)) * level
        if is_scaled and name != "loss":
            bound = max(bound, _SMALLEST_SCALED_BOUND)
        whole, scale = Difference(name, error.whole, bound), Difference(name, error.scale, eps + bound / 2)
        differences[name] = scale if whole.agrees and not scale.agrees and count > _FEW else whole
    return differences


def _any_layer(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _missing(
    changes: Mapping[str, Any], batch: Mapping[str, Any], calls: Trace, lost: Mapping[Any, str]
) -> Iterator[Missing]:
    """For the patched modules that the stock pass called."""
    ran = {(call.op.partition(".")[0], call.module) for call in calls}
    for name, change in changes.items():
        for _, op, always in change.promises:
            if isinstance(change, LanguageModel):
                op = trl.OP if batch.get("fused_lm_head") else op
                places = [(op, name), *((op, module) for module in _heads(name, change, ran | lost.keys()))]
                always = batch.get("labels") is not None and not _is_inner(name, changes)
            else:
                parent = name.rpartition(".")[0]
                absorbed = [("fused_add_rms_norm", parent), ("qk_norm", parent)] if op == "rms_norm" else []
                places = [(op, name), *absorbed]
            reason = next((lost[place] for place in places if place in lost and place[0] == op), None)
            if reason not in (*adapters.BY_CHOICE, UNFIT) and (reason or (always and ran.isdisjoint(places))):
                yield Missing(
                    name, op, reason or "the module's patched forward was not reached, or went round it"
                )


def _heads(name: str, change: LanguageModel, events: Any) -> set[str]:
    """The head's name, or those of PEFT's copies of it."""
    head = ".".join(filter(None, (name, change.head)))
    return {module for _, module in events if f"{module}.".startswith(f"{head}.")}


def _is_inner(name: str, changes: Mapping[str, Any]) -> bool:
    """Whether another language model holds this one, and so may keep the labels from it."""
    outer = (
        other for other, change in changes.items() if isinstance(change, LanguageModel) and other != name
    )
    return any(not other or name.startswith(f"{other}.") for other in outer)
