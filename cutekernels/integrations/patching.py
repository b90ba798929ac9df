"""`patch` and `unpatch`."""

import dataclasses
import functools
import warnings
from typing import TYPE_CHECKING, NamedTuple

from torch.nn import Module, ModuleList

from cutekernels.core.checks import check_choice, check_flag, check_integer
from cutekernels.core.precision import PRECISIONS
from cutekernels.dispatch.choice import current
from cutekernels.dispatch.signal import FallbackError
from cutekernels.engines.blas.scaled import must_dequantise
from cutekernels.integrations.hf import causal_lm, optimizers, trainers, trl, wrappers
from cutekernels.integrations.hf.bindings import apply_change, undo_change
from cutekernels.integrations.hf.trl_heads import DIVERGENCE
from cutekernels.integrations.lm_head.loss import LossOptions
from cutekernels.integrations.memory import policy
from cutekernels.integrations.report import Applied, PatchReport, Skipped
from cutekernels.integrations.rewrite.subclasses import set_name
from cutekernels.integrations.survey import Survey

if TYPE_CHECKING:
    from cutekernels.integrations.hf.trainers import Trainer


class PatchError(FallbackError):
    """Under `strict=True`, a part that was given True would have been skipped. The model is unchanged."""


class _Choices(NamedTuple):
    parts: set[str]  # With any precision among them.
    demanded: set[str]
    options: LossOptions
    memory: policy.Policy


def patch(
    model: "Module | Trainer",
    *,
    norm: bool | None = True,
    mlp: bool | None = True,
    rope: bool | None = True,
    loss: bool | None = True,
    logits: str = "lazy",
    chunk_size: int | None = None,
    skip_ignored: bool = False,
    projections: bool | None = None,
    lora: bool | None = None,
    experts: bool | None = None,
    precision: str | None = None,
    attention: bool | None = None,
    linear_attention: bool | None = None,
    unpad: bool | None = None,
    memory: str | float | bool | None = "auto",
    graphs: bool | None = None,
    optimizer: bool | None = None,
) -> PatchReport:
    """Make this one model run its attention, norms, MLPs, experts, RoPE, projections and loss on cutekernels.

    Its parameters and state dict stay as they are. A later call replaces the earlier one's choices.

    Args:
        model: A module; or a trainer of transformers or TRL, with its reference or teacher and their heads.
        norm, mlp, rope, loss, projections, lora, experts: None patches that part where it applies. With True,
            a skip is an error under `strict`. `projections` is for attention's q, k and v, and under
            `rope=False` its None is False.
        logits: What a call with labels returns. "lazy": in training, a stand-in that is computed on first
            use. "always": the tensor, so the loss is not fused with the head. "never": none.
        chunk_size, skip_ignored: Those of `fused_linear_cross_entropy`.
        precision: "fp8" or "mxfp8", for the projections of attention and of dense MLPs.
        attention, unpad: As the other parts. `attention` takes the place of `eager` and `sdpa` in a pass with
            no cache. With `unpad`, the decoder computes real tokens only, and a prefix that rows share once.
        linear_attention: As the other parts. Gated DeltaNet layers run on our ops in a pass with no cache,
            and so does the output gate of their model's full attention.
        memory: Under gradient checkpointing, "auto" recomputes only what does not fit on the card, and
            "stock" all. "least" also tiles and offloads. A number is a limit in GiB. The last two act with
            checkpointing off as well.
        graphs: As the other parts. A decoder whose passes wait for the host is replayed from CUDA graphs.
            Under `attention=False` its None is False.
        optimizer: As the other parts. A trainer's default AdamW and its clipping run on our kernels.
    """
    models = models_in(model)
    flags = {"norm": norm, "mlp": mlp, "rope": rope, "loss": loss, "lora": lora, "experts": experts}
    flags |= {
        "projections": projections,
        "attention": attention,
        "linear_attention": linear_attention,
        "unpad": unpad,
        "graphs": graphs,
        "optimizer": optimizer,
    }
    demanded = {part for part, wanted in flags.items() if wanted is not None and check_flag(part, wanted)}
    parts = demanded | {part for part, wanted in flags.items() if wanted is None}
    for part, needed in (("projections", "rope"), ("graphs", "attention")):
        if flags[part] is None and needed not in parts:
            parts.remove(part)
    check_choice("precision", precision, (None, *PRECISIONS))
    if precision:
        parts |= {"precision", precision}
        for device in {each.device for one in models.values() for each in one.parameters()}:
            must_dequantise(precision, current.request, device)  # It raises if the card lacks it.
    check_choice("logits", logits, ("lazy", "always", "never"))
    chosen, weights = policy.check_policy(memory), [*ModuleList(models.values()).parameters()]
    policy.check_limit(chosen, weights)
    parts |= {"memory"} if chosen != policy.STOCK else set()
    demanded |= {"memory"} if memory is True or policy.saves_memory(chosen) else set()
    chunk_size = policy.head_chunk_size(chosen, weights) if chunk_size is None else chunk_size
    options: LossOptions = {
        "logits": logits,
        "chunk_size": None if chunk_size is None else check_integer("chunk_size", chunk_size, 1),
        "skip_ignored": check_flag("skip_ignored", skip_ignored),
        "lora": "lora" in parts,
    }
    report = _patch_all(model, _Choices(parts, demanded, options, chosen))
    if trainers.LIGER in report.notes:
        warnings.warn(trainers.LIGER, stacklevel=2)
    kind = type(model).__name__
    if not report.applied:
        skipped = report.skipped
        why = f"it skipped the {skipped[0]}" if skipped else "it found none of the parts asked for"
        warnings.warn(f"cutekernels.patch changed nothing in this {kind}: {why}", stacklevel=2)
    elif precision and not any(each.part == "precision" for each in report.applied):
        warnings.warn(
            f"cutekernels.patch gave no projection of this {kind} precision={precision!r}: "
            "it found no plain torch.nn.Linear in attention or in an MLP",
            stacklevel=2,
        )
    return report


def unpatch(model: "Module | Trainer") -> None:
    """Undo `patch`. A model or trainer that is not patched stays as it is."""
    _unpatch(model)
    if trainers.is_trainer(model):
        optimizers.restore(model)


def _unpatch(model: "Module | Trainer") -> None:
    """A trainer keeps its optimiser, as one that is patched again should."""
    for each in models_in(model).values():
        for module in each.modules():
            causal_lm.uninstall(module)
            undo_change(module)
    if trainers.is_trainer(model):
        wrappers.remove_all(model)


def models_in(model: "Module | Trainer") -> dict[str, Module]:
    if isinstance(model, Module):
        return {"": model}
    if trainers.is_trainer(model):
        return trainers.models_of(model)
    raise TypeError(f"model must be a torch.nn.Module or a transformers.Trainer; got {type(model).__name__}")


def _patch_all(target: "Module | Trainer", choices: _Choices) -> PatchReport:
    """Nothing changes until every model has been surveyed. Then any earlier patch is undone."""
    is_trainer, fuses = trainers.is_trainer(target), choices.options["logits"] != "always"
    models = models_in(target)
    surveys = {
        name: Survey(
            model, choices.parts, choices.demanded, fuses, target if is_trainer else None, choices.memory
        )
        for name, model in models.items()
    }
    autocasts = is_trainer and trainers.autocasts(target)
    reports = (survey.report(name, autocasts) for name, survey in surveys.items())
    report = functools.reduce(PatchReport.joined, reports).joined(_optimizer_report(target, choices))
    for skip in report.skipped if current.request.strict else ():
        if skip.part in choices.demanded:
            raise PatchError(
                f"cannot patch the {skip}. Pass {skip.part}=False to leave that part alone, "
                f"{skip.part}=None to patch it where it applies, or use strict=False."
            )
    _unpatch(target)
    for survey in surveys.values():
        _apply(survey, choices.options)
    return _patch_trainer(target, list(surveys.values()), choices, report) if is_trainer else report


def _optimizer_report(target: "Module | Trainer", choices: _Choices) -> PatchReport:
    if "optimizer" not in (choices.demanded if isinstance(target, Module) else choices.parts):
        return PatchReport((), ())
    entry = "optimizer", "", type(target).__name__
    if isinstance(target, Module):
        return PatchReport((), (Skipped(*entry, "only a trainer has one. Use cutekernels.optim.AdamW"),))
    if problem := optimizers.problem_of(target):
        return PatchReport((), (Skipped(*entry, problem),))
    return PatchReport((Applied(*entry, "adamw, with its clipping"),), ())


def _apply(survey: Survey, options: LossOptions) -> None:
    for name, module in [each for each in survey.model.named_modules() if each[1] in survey.changes]:
        apply_change(module, survey.changes[module])
        set_name(module, name)
        if isinstance(survey.changes[module], causal_lm.LanguageModel):
            causal_lm.install(module, options)


def _patch_trainer(
    trainer: "Trainer", surveys: list[Survey], choices: _Choices, report: PatchReport
) -> PatchReport:
    optimizes = any(each.part == "optimizer" for each in report.applied)
    for_models = choices._replace(demanded=choices.demanded - {"optimizer"})
    patch_model = functools.partial(_patch_all, choices=for_models)
    trainers.install(trainer, patch_model, optimizes, casts=choices.memory == policy.AUTO)
    heads = {model: head for survey in surveys for model, head in survey.trl_heads.items()}
    policy_heads, is_demanded = surveys[0].trl_heads, "loss" in choices.demanded
    if surveys[0].head_kind is not DIVERGENCE:
        trains = any(map(causal_lm.trains_head, policy_heads))
        for model, head in heads.items():
            trl.install(model, vars(model)[causal_lm.OPTIONS], head, trains, is_demanded)
    elif policy_heads:
        trainers.install_divergence(trainer, next(iter(policy_heads.values())), is_demanded)
    has_our_loss = any(each.part == "loss" for each in report.applied)
    notes = trainers.notes_on(trainer, "loss" in choices.parts, has_our_loss, bool(heads))
    return dataclasses.replace(report, notes=(*report.notes, *notes))
