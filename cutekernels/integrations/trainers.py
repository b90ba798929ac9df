"""transformers' `Trainer`, and so TRL's trainers: the models that one holds, and its ways of calling them."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module

from cutekernels.integrations import trl
from cutekernels.integrations.causal_lm import OPTIONS, head_of, lazy_in_any_mode
from cutekernels.integrations.classes import UnsafeError
from cutekernels.integrations.report import PatchReport, Skipped

_OTHER_MODELS = ("ref_model", "teacher_model", "teacher_models")


def is_trainer(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def models_of(trainer: Any) -> dict[str, Module]:
    """The policy, and any reference or teacher, by the prefix that its modules have in a report."""
    found = {"": trainer.model}
    for name in _OTHER_MODELS:
        held = getattr(trainer, name, None)
        keyed = (
            enumerate(held)
            if isinstance(held, (list, tuple))
            else held.items()
            if isinstance(held, dict)
            else ()
        )
        found |= {name: held} | {f"{name}.{key}": model for key, model in keyed}
    distinct = {model: prefix for prefix, model in reversed(found.items()) if isinstance(model, Module)}
    return {prefix: model for model, prefix in reversed(distinct.items())}


def install(trainer: Any, report: PatchReport, patch: Callable[[Module], Any]) -> PatchReport:
    """For a trainer whose models are patched. `patch` serves any model that it makes later."""
    _wrap(trainer, "prediction_step", _predict)
    _wrap(trainer, "call_model_init", _make_model, patch)
    heads = dict(_language_models(trainer))
    trains = any(
        head_of(model).weight.requires_grad for model in list(heads.values())[:1] if trl.forward_of(model)
    )
    rerouted, skipped = set(), []
    for name, model in heads.items():
        if (forward := trl.forward_of(model)) is None:
            continue
        try:
            trl.check_head(forward)
        except UnsafeError as error:
            skipped.append(Skipped("loss", name, type(model).__name__, f"TRL's head, because {error}"))
            continue
        trl.reroute_head(forward)
        vars(model)[OPTIONS][trl.POLICY_TRAINS] = trains
        rerouted.add(("loss", name))
    declined = {entry[:2] for entry in skipped}
    applied = (
        entry._replace(effect=f"{trl.OP} for TRL") if entry[:2] in rerouted else entry
        for entry in report.applied
        if entry[:2] not in declined
    )
    notes = (*report.notes, *(_notes(trainer, has_head=bool(rerouted or declined)) if heads else ()))
    return dataclasses.replace(
        report, applied=tuple(applied), skipped=(*report.skipped, *skipped), notes=notes
    )


def uninstall(trainer: Any) -> None:
    for name, wrapper in list(vars(trainer).items()):
        if getattr(wrapper, "func", None) in (_predict, _make_model):
            inner = wrapper.args[0]
            if getattr(inner, "__func__", None) is getattr(type(trainer), name):
                del vars(trainer)[name]
            else:
                vars(trainer)[name] = inner


def _wrap(trainer: Any, method: str, wrapper: Callable[..., Any], *args: Any) -> None:
    inner = getattr(trainer, method)
    vars(trainer)[method] = functools.update_wrapper(functools.partial(wrapper, inner, *args), inner)


def _language_models(trainer: Any) -> Iterator[tuple[str, Module]]:
    for prefix, model in models_of(trainer).items():
        yield from (
            (name, each) for name, each in model.named_modules(prefix=prefix) if OPTIONS in vars(each)
        )


def _notes(trainer: Any, has_head: bool) -> Iterator[str]:
    kind = type(trainer).__name__
    if not has_head and any(base.__module__.startswith("trl.") for base in type(trainer).__mro__):
        yield f"{kind} keeps its own head. The loss is fused only where it gives the model its labels."
    if trainer.label_smoother is not None or trainer.compute_loss_func is not None:
        yield f"With label smoothing or a compute_loss_func, {kind} builds the full logits for its loss."


def _predict(
    step: Any, model: Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
) -> Any:
    """An evaluation that wants only the loss builds no logits."""
    if not prediction_loss_only:
        return step(model, inputs, prediction_loss_only, *args, **kwargs)
    with lazy_in_any_mode(model):
        return step(model, inputs, prediction_loss_only, *args, **kwargs)


def _make_model(make: Any, patch: Callable[[Module], Any], *args: Any, **kwargs: Any) -> Module:
    """A trainer with a `model_init` starts each run with a new model."""
    patch(model := make(*args, **kwargs))
    return model
