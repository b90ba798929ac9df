"""`patch` and `unpatch`."""

import functools
import warnings
from typing import Any

from torch.nn import Module

from cutekernels.core.checks import check_choice, check_flag, check_integer
from cutekernels.core.precision import PRECISIONS
from cutekernels.dispatch.choice import current
from cutekernels.dispatch.signal import FallbackError
from cutekernels.engines.blas.scaled import must_dequantise
from cutekernels.integrations import causal_lm, trainers
from cutekernels.integrations.classes import apply_change, set_name, undo_change
from cutekernels.integrations.report import PatchReport
from cutekernels.integrations.survey import Survey


class PatchError(FallbackError):
    """Under `strict=True`, a requested part would have been skipped. The model is unchanged."""


def patch(
    model: Any,
    *,
    norm: bool = True,
    mlp: bool = True,
    rope: bool = True,
    loss: bool = True,
    logits: str = "lazy",
    chunk_size: int | None = None,
    skip_ignored: bool = False,
    projections: bool | None = None,
    lora: bool | None = None,
    experts: bool | None = None,
    precision: str | None = None,
) -> PatchReport:
    """Make this one model run its norms, MLPs, experts, RoPE, projections and loss on cutekernels.

    Its parameters and state dict stay as they are. A later call replaces the earlier one's choices.

    Args:
        model: A module; or a trainer of transformers or TRL, with its reference or teacher and their heads.
        logits: What a call with labels returns. "lazy": in training, a stand-in that is computed on first
            use. "always": the tensor, so the loss is not fused with the head. "never": none.
        chunk_size, skip_ignored: Those of `fused_linear_cross_entropy`.
        projections, lora, experts: None patches them where that applies. With True, a skip is an error under
            `strict`. `projections` is for attention's q, k and v. Under `rope=False`, its None is False.
        precision: "fp8" or "mxfp8", for the projections of attention and of dense MLPs.
    """
    models = _models_in(model)
    flags = {"norm": norm, "mlp": mlp, "rope": rope, "loss": loss}
    parts = {part for part, wanted in flags.items() if check_flag(part, wanted)}
    optional = {
        "projections": False if projections is None and not rope else projections,
        "lora": lora,
        "experts": experts,
    }
    demanded = {part for part, wanted in optional.items() if wanted is not None and check_flag(part, wanted)}
    parts |= demanded | {part for part, wanted in optional.items() if wanted is None}
    check_choice("precision", precision, (None, *PRECISIONS))
    if precision:
        parts |= {"precision", precision}
        for device in {each.device for one in models.values() for each in one.parameters()}:
            must_dequantise(precision, current.request, device)  # It raises if the card lacks it.
    check_choice("logits", logits, ("lazy", "always", "never"))
    options = {
        "logits": logits,
        "chunk_size": None if chunk_size is None else check_integer("chunk_size", chunk_size, 1),
        "skip_ignored": check_flag("skip_ignored", skip_ignored),
    }
    report = _patch_all(models, parts, demanded, options, undone=model)
    if trainers.is_trainer(model):
        report = trainers.install(
            model, report, lambda new: _patch_all({"": new}, parts, demanded, options, new)
        )
    if not report.applied:
        why = (
            f"it skipped the {report.skipped[0]}"
            if report.skipped
            else "it found none of the parts asked for"
        )
        warnings.warn(
            f"cutekernels.patch changed nothing in this {type(model).__name__}: {why}", stacklevel=2
        )
    elif precision and not any(each.part == "precision" for each in report.applied):
        warnings.warn(
            f"cutekernels.patch gave no projection of this {type(model).__name__} precision={precision!r}: "
            "it found no plain torch.nn.Linear in attention or in an MLP",
            stacklevel=2,
        )
    return report


def unpatch(model: Any) -> None:
    """Undo `patch`. A model or trainer that is not patched stays as it is."""
    for each in _models_in(model).values():
        for module in each.modules():
            causal_lm.uninstall(module)
            undo_change(module)
    if trainers.is_trainer(model):
        trainers.uninstall(model)


def _models_in(model: Any) -> dict[str, Module]:
    if isinstance(model, Module):
        return {"": model}
    if trainers.is_trainer(model):
        return trainers.models_of(model)
    raise TypeError(f"model must be a torch.nn.Module or a transformers.Trainer; got {type(model).__name__}")


def _patch_all(
    models: dict[str, Module], parts: set[str], demanded: set[str], options: dict[str, Any], undone: Any
) -> PatchReport:
    """Nothing changes until every model has been surveyed. Then `undone` loses any earlier patch."""
    surveys = {name: Survey(model, parts, options["logits"] != "always") for name, model in models.items()}
    for name, survey in surveys.items() if current.request.strict else ():
        for skip, is_plain in survey.skips(name):
            if is_plain or skip.part in demanded:
                raise PatchError(f"cannot patch the {skip}. Pass {skip.part}=False, or use strict=False.")
    report = functools.reduce(PatchReport.joined, (survey.report(name) for name, survey in surveys.items()))
    unpatch(undone)
    for survey in surveys.values():
        changed = [
            (name, module) for name, module in survey.model.named_modules() if module in survey.changes
        ]
        for name, module in changed:
            apply_change(module, survey.changes[module])
            set_name(module, name)
            if isinstance(survey.changes[module], causal_lm.LanguageModel):
                causal_lm.install(module, options)
    return report
