"""Finds the change that fits each module of a model, and makes none."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.nn import Module

from cutekernels.integrations import adapters, causal_lm, experts, norms, rewrites
from cutekernels.integrations.classes import (
    Change,
    Promise,
    UnsafeError,
    has_torchs_forward,
    hub_kernel_of,
    stock_class,
)
from cutekernels.integrations.fusions import gate_op
from cutekernels.integrations.head import head_problem
from cutekernels.integrations.probes import forget_proofs
from cutekernels.integrations.report import Applied, PatchReport, Skipped

_EFFECTS = {"qk_norm": "rope, in one pass with qk_norm", "cross_entropy": "cross_entropy on the full logits"}
_KEPT = rewrites.Kept("activation")
_WIDER_ADAPTERS = (
    "The adapters are fp32 and the model is not. The fast way is autocast, as in Trainer(bf16=True), or bf16 "
    "adapters. Otherwise their projections are called as modules, and PEFT computes them in fp32."
)


class Survey:
    def __init__(self, model: Module, parts: Collection[str], fuses: bool) -> None:
        """`fuses` says whether the loss is to be fused with the head."""
        forget_proofs()
        self.model, self._parts, self._fuses = model, parts, fuses
        self.changes: dict[Module, Change] = {}
        self._reasons: dict[Module, dict[str, str]] = {module: {} for module in model.modules()}
        for module in reversed(self._reasons):  # A rewrite needs to know which children are patched.
            self._examine(module, stock_class(type(module)))
            self._account_for_adapters(module)

    def report(self, prefix: str = "") -> PatchReport:
        applied = [
            Applied(part, name, _kind_of(module), effect)
            for name, module in self.model.named_modules(prefix=prefix)
            for part, effect in _effects(self.changes[module].promises if module in self.changes else ())
        ]
        return PatchReport(tuple(applied), tuple(entry for entry, _ in self.skips(prefix)), self._notes())

    def skips(self, prefix: str = "") -> Iterator[tuple[Skipped, bool]]:
        """Each part that was left alone, and whether its module plainly is that part."""
        for name, module in self.model.named_modules(prefix=prefix):
            for part, reason in self._reasons[module].items():
                yield Skipped(part, name, _kind_of(module), reason), part == _plain_part(module)

    def _examine(self, module: Module, stock: Any) -> None:
        reasons, plain = self._reasons[module], _plain_part(module)
        if isinstance(module, torch.jit.ScriptModule):
            self._skip(plain, module, "it is compiled by TorchScript")
        elif experts.holds_experts(module, stock):
            self._try("experts", module, lambda: experts.prove_experts(module, stock))
        elif causal_lm.may_be_language_model(module, stock):
            self._try("loss", module, lambda: self._language_model(module, stock))
        elif norms.may_be_norm(module, stock):
            self._try("norm", module, lambda: norms.prove_norm(module, stock))
        elif not has_torchs_forward(stock) and next(module.children(), None) is not None:
            self._rewrite(module, stock)
        change = self.changes.get(module)
        promised = {each.part for each in change.promises} if change else set()
        if change and change.is_hidden(module):
            reasons |= dict.fromkeys(promised, "its forward was replaced on the instance")
            del self.changes[module]
        elif promised & {"mlp", "experts"}:
            self.changes |= dict.fromkeys(filter(gate_op, module.children()), _KEPT)
        elif change is None and hasattr(stock, "kernel_layer_name") and self._has_patched_experts(module):
            self.changes[module] = _KEPT
        if plain not in promised and not isinstance(change, norms.Norm):
            self._skip(plain, module, "its forward is not written in a way that this release knows")

    def _has_patched_experts(self, module: Module) -> bool:
        return any(isinstance(self.changes.get(child), experts.Experts) for child in module.children())

    def _skip(self, part: str | None, module: Module, reason: str) -> None:
        """The first reason stands."""
        if part is not None and part in self._parts:
            self._reasons[module].setdefault(part, reason)

    def _try(self, part: str, module: Module, prove: Any) -> None:
        try:
            if part in self._parts:
                self.changes[module] = prove()
        except UnsafeError as error:
            self._skip(part, module, str(error))

    def _language_model(self, model: Module, stock: Any) -> Change:
        change = causal_lm.prove_language_model(model, stock, self._fuses)
        if self._fuses and (problem := head_problem(model.get_submodule(change.head))):
            self._skip("loss", model, f"the fused loss, because {problem}")
        return change

    def _rewrite(self, module: Module, stock: Any) -> None:
        def style(child: Module) -> Any:
            return found.style if isinstance(found := self.changes.get(child), norms.Norm) else None

        try:
            change, omissions = rewrites.find_rewrite(module, stock, self._parts, style)
        except UnsafeError as error:
            self._skip(_plain_part(module), module, str(error))
            return
        if change is not None:
            self.changes[module] = change
        for part, child, reason in omissions:
            if reason != adapters.UNASKED or part == "precision":
                self._skip(part, module.get_submodule(child), reason)

    def _account_for_adapters(self, module: Module) -> None:
        if "loss" in self._reasons[module]:  # That names an adapter on the head.
            return
        fused = getattr(self.changes.get(module), "fused", ())
        for name, child in module.named_children():
            if adapters.is_lora(child) and (
                (reason := adapters.problem_of(child, True)) or name not in fused
            ):
                self._skip("lora", child, reason or "its caller's forward is not one that can be rewritten")

    def _notes(self) -> tuple[str, ...]:
        fuses = any(each.part == "lora" for change in self.changes.values() for each in change.promises)
        return (_WIDER_ADAPTERS,) * (fuses and adapters.has_wider_adapters(self.model)) + self._hub_notes()

    def _hub_notes(self) -> tuple[str, ...]:
        # transformers binds Hub kernels when the model is next put in training or evaluation mode on a GPU.
        awaited = any(vars(module).get("_use_kernels") for module in self.model.modules())
        displaced = (
            type(module).__name__
            for module in self.model.modules()
            if module in self.changes
            and (hub_kernel_of(module) or (awaited and hasattr(module, "kernel_layer_name")))
        )
        names = ", ".join(dict.fromkeys(displaced))
        return (f"Until unpatch, cutekernels runs in place of any Hub kernel for {names}.",) if names else ()


def _effects(promises: Collection[Promise]) -> Iterator[tuple[str, str]]:
    for part in dict.fromkeys(each.part for each in promises):
        ops = dict.fromkeys(each.op for each in promises if each.part == part)
        yield part, " and ".join(_EFFECTS.get(op, op) for op in ops)


def _kind_of(module: Module) -> str:
    """The name of its class; or for TorchScript, of the class that it was compiled from."""
    return module.original_name if isinstance(module, torch.jit.ScriptModule) else type(module).__name__


def _plain_part(module: Module) -> str | None:
    """The part that a user would expect to be patched. Under `strict`, only skipping that is an error.

    This must not grow: a strict program that passes has to pass in every later release.
    """
    kind, children = type(module), dict(module.named_children())
    is_torch_norm = issubclass(kind, (torch.nn.RMSNorm, torch.nn.LayerNorm, torch.nn.GroupNorm))
    if is_torch_norm or _kind_of(module).endswith(("RMSNorm", "LayerNorm", "GroupNorm")):
        return "norm"
    if "gate_proj" in children or "gate_up_proj" in children:
        return "mlp" if "down_proj" in children else None
    if "apply_rotary_pos_emb" in _names_in(module):
        return "rope"
    return "loss" if "lm_head" in children and hasattr(kind, "loss_function") else None


def _names_in(module: Module) -> tuple[str, ...]:
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    return forward.__code__.co_names if hasattr(forward, "__code__") else ()
