"""`verify`."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from cutekernels._compat import tree_map_only
from cutekernels.core.precision import UNFIT
from cutekernels.dispatch.counts import summary
from cutekernels.dispatch.records import Fallback, Trace, trace
from cutekernels.integrations.fusions.linear_attention import LinearAttention
from cutekernels.integrations.fusions.rules import Rewrite
from cutekernels.integrations.hf import adapters, trainers, trl
from cutekernels.integrations.hf.causal_lm import LanguageModel, lazy_in_any_mode
from cutekernels.integrations.hf.trainers import Objective
from cutekernels.integrations.hf.trl_heads import LOGPROB, HeadKind
from cutekernels.integrations.patching import models_in, unpatch
from cutekernels.integrations.probes.norms import Norm
from cutekernels.integrations.rewrite.subclasses import Change, change_of, set_name
from cutekernels.integrations.verify.decays import wide_decays
from cutekernels.integrations.verify.differences import differences_of, errors, why_inconclusive
from cutekernels.integrations.verify.passes import Dither, Results, Runner, state_kept
from cutekernels.integrations.verify.verification import Missing, Verification

if TYPE_CHECKING:
    from cutekernels.integrations.hf.trainers import Trainer

_DITHERED_PASSES = 3
# Whether these act depends on the batch, so none is ever missing.
_BY_BATCH = "attention", "linear_attention", "unpad", "memory", "graphs"
_Place = tuple[str, str | None]  # An op, and the module that calls it.


def verify(
    model: "Module | Trainer",
    batch: Mapping[str, object] | None = None,
    *,
    loss: Callable[[Any], Tensor] | None = None,
) -> Verification:
    """Run a forward and a backward pass as patched and as stock, and compare them. All is left as it was.

    Args:
        model: A module, which is called as `model(**batch)`. Or a trainer, whose own loss is computed.
        batch: For a trainer it is one of its data loader's, and by default the first.
        loss: Maps a module's outputs to a scalar, and by default takes their `.loss`.
    """
    models, is_trainer = models_in(model), trainers.is_trainer(model)
    if not (isinstance(batch, Mapping) or is_trainer):
        raise TypeError(f"batch must map the model's keywords to their values; got {type(batch).__name__}")
    if loss is not None and (is_trainer or not callable(loss)):
        wanted = (
            "None for a trainer, which has its own" if is_trainer else "a function of the model's outputs"
        )
        raise TypeError(f"loss must be {wanted}; got {loss!r}")
    whole = ModuleList(models.values())
    if any(each.is_inference() for each in whole.parameters()):
        raise ValueError("model must not be made under torch.inference_mode, where it can have no gradients")
    # Compiled graphs name no module.
    with torch.inference_mode(False), state_kept(whole), torch.compiler.set_stance("force_eager"):
        batch = tree_map_only(Tensor, _ordinary, dict(batch) if isinstance(batch, Mapping) else batch)
        with trainers.rehearsal(model, batch) if is_trainer else _call(model, batch, loss) as objective:
            return _compare(models, objective)


def _ordinary(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def _call(
    model: Module, batch: Any, loss: Callable[[Any], object] | None
) -> contextlib.nullcontext[Objective]:
    """A model that a TRL trainer holds is called as that trainer calls it."""
    has_labels = batch.get("labels") is not None
    if has_labels and loss is None and any(map(trl.has_head, model.modules())):
        batch = {trl.KEYWORD: True} | batch
    loss = loss or (lambda outputs: getattr(outputs, "loss", None))
    objective = Objective(
        lambda: loss(model(**batch)), has_labels, LOGPROB if batch.get(trl.KEYWORD) else None
    )
    return contextlib.nullcontext(objective)


def _compare(models: Mapping[str, Module], objective: Objective) -> Verification:
    named = (each for prefix, model in models.items() for each in model.named_modules(prefix=prefix))
    modules = {name: module for name, module in named if change_of(module)}
    changes = {name: change for name, module in modules.items() if (change := change_of(module))}
    held = {name or "model": modules[name] for name in changes if _may_hold(name, changes)}
    runner = Runner(models, objective.loss, held)
    for name, module in modules.items():
        set_name(module, name)
    lost_before = summary().lost
    with lazy_in_any_mode(), trace() as calls:
        found = runner.run()
    lost = {each[:2]: each.reason for each, count in summary().lost.items() if count != lost_before.get(each)}
    precision = next((call.precision for call in calls if call.precision), None)
    dithers = [Dither(seed, is_scaled=bool(precision)) for seed in range(_DITHERED_PASSES)]
    ruled = {call.module for call in calls if call.op.startswith("gated_delta_rule")}
    nets = [modules[name] for name in changes if name in ruled and isinstance(changes[name], LinearAttention)]
    # The heads are no attributes, which the caller puts back.
    with trl.heads_kept(modules.values()), wide_decays(nets):
        for model in models.values():
            unpatch(model)
        wanted = runner.run()
        noise = [errors(_dithered(runner, each, modules.values()), wanted) for each in dithers]
    differences = differences_of(found, wanted, noise, dithers[0].eps, bool(precision))
    worst_first = sorted(differences.values(), key=lambda each: -each.error / each.bound)
    events = _Events(calls, lost)
    missing: list[Missing] = []
    first = next((name for name, change in changes.items() if isinstance(change, LanguageModel)), None)
    for name, change in changes.items():
        if isinstance(change, LanguageModel):
            lacks_head = objective.trls_head is LOGPROB and not trl.has_head(modules[name])
            trls = None if lacks_head else objective.trls_head
            # A reference may not be called, and a model inside another may not be given the labels.
            always = name == first and (trls is not None or objective.has_labels)
            missing += events.missing_loss(name, change, trls, always)
        elif modules[name] in dithers[0].called:
            missing += events.missing_ops(name, change)
    gradients, activations = found.gradients | wanted.gradients, found.activations | wanted.activations
    return Verification(
        loss=differences["loss"],
        gradients=tuple(each for each in worst_first if each.name in gradients),
        activations=tuple(each for each in worst_first if each.name in activations),
        missing=tuple(each for each in dict.fromkeys(missing) if each.op not in _BY_BATCH),
        as_stock=tuple(Missing(name or "", op, why) for (op, name), why in lost.items() if op in _BY_BATCH),
        fallbacks=_fallbacks(calls),
        calls=calls,
        is_patched=any(change.promises for change in changes.values()),
        precision=precision,
        problem=why_inconclusive(wanted),
    )


def _may_hold(name: str, changes: Mapping[str, Change]) -> bool:
    """A hook on a module that its parent fuses would make that fusion step aside."""
    fusing = Rewrite, LinearAttention
    is_fused = bool(name) and isinstance(changes.get(name.rpartition(".")[0]), fusing)
    return isinstance(changes[name], fusing) or (isinstance(changes[name], Norm) and not is_fused)


def _fallbacks(calls: Trace) -> dict[str, tuple[Fallback, ...]]:
    found: dict[str, dict[Fallback, None]] = {}
    for call in (call for call in calls if call.fallbacks):
        found.setdefault(call.module or "", {}).update(dict.fromkeys(call.fallbacks))
    return {module: tuple(distinct) for module, distinct in found.items()}


def _dithered(runner: Runner, dither: Dither, modules: Iterable[Module]) -> Results:
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(dither.hook))
        return runner.run(dither)


class _Events:
    """What ran in the patched pass and what stepped aside, by op and module."""

    def __init__(self, calls: Trace, lost: Mapping[_Place, str]) -> None:
        self._ran, self._lost = {(call.op.partition(".")[0], call.module) for call in calls}, lost

    def missing_ops(self, name: str, change: Change) -> list[Missing]:
        """For a module that the stock pass called."""
        parent, missing = name.rpartition(".")[0], []
        for _, op, always, obstacle in change.promises:
            absorbed = [("fused_add_rms_norm", parent), ("qk_norm", parent)] if op == "rms_norm" else []
            missing += [] if obstacle else self._missing(name, op, always, [(op, name), *absorbed])
        return missing

    def missing_loss(
        self, name: str, change: LanguageModel, trls: HeadKind | None, always: bool
    ) -> list[Missing]:
        """A subclass of TRL's trainer may give the model plain labels, and so take the model's own loss."""
        own, head = change.promises[0].op, ".".join((name, *change.head)).lstrip(".")
        heads = {module for _, module in self._ran | self._lost.keys() if f"{module}.".startswith(f"{head}.")}
        op = trls.op if trls else own
        ops = {op, own} if trls is LOGPROB else {op}
        return self._missing(name, op, always, [*itertools.product(ops, (name, *heads))])

    def _missing(self, name: str, op: str, always: bool, places: list[_Place]) -> list[Missing]:
        reason = next((self._lost[place] for place in places if place in self._lost and place[0] == op), None)
        is_missing = reason or (always and self._ran.isdisjoint(places))
        if not is_missing or reason in (*adapters.BY_CHOICE, UNFIT):
            return []
        return [Missing(name, op, reason or "the module's patched forward was not reached, or went round it")]
