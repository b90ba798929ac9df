"""`patch` and `unpatch`."""

import functools
from typing import Any

from torch.nn import Module

from cutekernels.core.checks import check_choice, check_flag, check_integer
from cutekernels.dispatch.choice import current
from cutekernels.dispatch.signal import FallbackError
from cutekernels.integrations import causal_lm, changes
from cutekernels.integrations.classes import (
    Change,
    UnsafeError,
    become,
    hub_kernel_of,
    patched_class,
    stock_class,
)
from cutekernels.integrations.head import DEFERS, head_problem
from cutekernels.integrations.report import Applied, PatchReport, Skipped


class PatchError(FallbackError):
    """Under `strict=True`, a requested part would have been skipped. The model is unchanged."""


def patch(
    model: Module,
    *,
    norm: bool = True,
    mlp: bool = True,
    rope: bool = True,
    loss: bool = True,
    logits: str = "lazy",
    chunk_size: int | None = None,
    skip_ignored: bool = False,
) -> PatchReport:
    """Make this one model run its norms, gated MLPs, rotary embeddings and loss on cutekernels.

    Its parameters and state dict stay as they are. A later call replaces the earlier one's choices.

    Args:
        logits: What a call with labels returns. "lazy": in training, a stand-in that is computed on first
            use. "always": the tensor, so the loss is not fused with the head. "never": none.
        chunk_size, skip_ignored: Those of `fused_linear_cross_entropy`.
    """
    _check_model(model)
    flags = {"norm": norm, "mlp": mlp, "rope": rope, "loss": loss}
    parts = {part for part, wanted in flags.items() if check_flag(part, wanted)}
    check_choice("logits", logits, ("lazy", "always", "never"))
    options = {
        "logits": logits,
        "chunk_size": None if chunk_size is None else check_integer("chunk_size", chunk_size, 1),
        "skip_ignored": check_flag("skip_ignored", skip_ignored),
    }
    swaps, report = _survey(model, parts, fuses=logits != "always")
    if report.skipped and current.request.strict:
        first = report.skipped[0]
        raise PatchError(f"cannot patch the {first}. Pass {first.part}=False, or use strict=False.")
    unpatch(model)
    for module, change in swaps:
        become(module, patched_class(stock_class(type(module)), change))
        if change is causal_lm.MODEL:
            causal_lm.install(module, options)
    return report


def unpatch(model: Module) -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    _check_model(model)
    for module in model.modules():
        causal_lm.uninstall(module)
        if (stock := stock_class(type(module))) is not type(module):
            become(module, stock)
            vars(module).pop(DEFERS, None)


def _check_model(model: Any) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def _survey(model: Module, parts: set[str], fuses: bool) -> tuple[list[tuple[Module, Change]], PatchReport]:
    """The changes to make. Makes none."""
    prove = functools.cache(lambda change, stock: change.prove(stock))
    swaps, applied, skipped = [], [], []
    for name, module in model.named_modules():
        stock = stock_class(type(module))
        change = changes.change_for(stock)
        part = change.part if change else changes.part_resembled(module)
        if part is None or part not in parts:
            continue
        entry = part, name, changes.name_of(module)
        try:
            if change is None:
                raise UnsafeError(changes.why_unknown(module))
            prove(change, stock)
            changes.check_instance(module, stock, change)
        except UnsafeError as error:
            skipped.append(Skipped(*entry, str(error)))
            continue
        swaps.append((module, change))
        if change.part == "mlp":
            swaps.append((changes.activation_of(module), changes.ACTIVATION))
        effect = change.effect
        if change is causal_lm.MODEL:
            problem = head_problem(module.lm_head) if fuses else None
            if problem:
                skipped.append(Skipped(*entry, f"the fused loss, because {problem}"))
            if problem or not fuses:
                effect = "cross_entropy on the full logits"
        applied.append(Applied(*entry, effect))
    return swaps, PatchReport(tuple(applied), tuple(skipped), _notes(model, swaps))


def _notes(model: Module, swaps: list[tuple[Module, Change]]) -> tuple[str, ...]:
    # transformers binds Hub kernels when the model is next put in training or evaluation mode on a GPU.
    awaited = any(vars(module).get("_use_kernels") for module in model.modules())
    displaced = (
        type(module).__name__
        for module, _ in swaps
        if hub_kernel_of(module) or (awaited and hasattr(module, "kernel_layer_name"))
    )
    if not (names := ", ".join(dict.fromkeys(displaced))):
        return ()
    return (f"Until unpatch, cutekernels runs in place of any Hub kernel for {names}.",)
