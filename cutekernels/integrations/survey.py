"""Finds the change that fits each module of a model, and makes none."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch.nn import Module

from cutekernels.integrations.fusions import linear_attention, rules
from cutekernels.integrations.fusions.children import Omission
from cutekernels.integrations.hf import (
    adapters,
    bindings,
    causal_lm,
    checkpointing,
    decoders,
    delta_nets,
    expert_adapters,
    experts,
    trainers,
    trl,
    trl_losses,
)
from cutekernels.integrations.hf.labels import LabelReader
from cutekernels.integrations.hf.rehearsal import rehearse
from cutekernels.integrations.hf.trl_distillation import find_divergence
from cutekernels.integrations.hf.trl_heads import DIVERGENCE, LOGPROB, TrlHead, find_head
from cutekernels.integrations.memory.policy import AUTO, LEAST, STOCK, Policy, saves_memory
from cutekernels.integrations.probes import norms
from cutekernels.integrations.probes.activations import find_activation
from cutekernels.integrations.report import Applied, PatchReport, Skipped
from cutekernels.integrations.rewrite import UnsafeError, source
from cutekernels.integrations.rewrite.subclasses import (
    Change,
    Promise,
    has_torchs_forward,
    stock_class,
    takes_subclasses,
)

if TYPE_CHECKING:
    from cutekernels.integrations.hf.trainers import Trainer

_EFFECTS = {
    "qk_norm": "rope, in one pass with qk_norm",
    "cross_entropy": "cross_entropy on the full logits",
    **{kind.op: f"{kind.op} for TRL" for kind in (LOGPROB, DIVERGENCE)},
    "unpad": "real tokens only",
    "graphs": "replayed while the host is the limit",
}
_DECODER_PARTS = frozenset({"attention", "unpad"})
_KEPT = rules.Kept("activation")
_STOCK_LAYER, _STOCK_DECODER = checkpointing.StockLayer("stock_layer"), decoders.StockDecoder("stock_decoder")
_MEMORY_EFFECTS: dict[Policy, str] = {
    AUTO: "recomputes what does not fit",
    LEAST: "recomputes, tiles and offloads",
}
_MEMORY_FOR_TIME = (
    "Gradient checkpointing now trades memory for time: layers keep their activations while the card has "
    'room. Pass memory="stock" to recompute them all.'
)
_WIDER_ADAPTERS = (
    "The adapters are fp32 and the model is not. The fast way is autocast, as in Trainer(bf16=True), or bf16 "
    "adapters. Otherwise their projections are called as modules, and PEFT computes them in fp32."
)
_MODEL_ALONE = (
    "A TRL trainer holds this model, and keeps its own head until you call cutekernels.patch(trainer)."
)


class Survey:
    def __init__(
        self,
        model: Module,
        parts: Collection[str],
        demanded: Collection[str],
        fuses: bool,
        trainer: "Trainer | None",
        memory: Policy,
    ) -> None:
        """`fuses` says whether the loss is to be fused with the head."""
        source.forget()
        self.model, self._parts, self._fuses, self._trainer = model, parts, fuses, trainer
        self._memory = memory
        self.changes: dict[Module, Change] = {}
        self.head_kind = trl_losses.head_kind(trainer) if trainer else LOGPROB
        if trainer and self.head_kind is DIVERGENCE and model is not trainer.model:
            self.head_kind = None  # A teacher's head is part of the student's loss.
        self.trl_heads: dict[Module, TrlHead | str] = {}  # Each that a trainer added, or why it is skipped.
        self._reasons: dict[Module, dict[str, str]] = {module: {} for module in model.modules()}
        self._decoder_parts: dict[Module, frozenset[str]] = {}  # For each module within a decoder.
        self._decoders: dict[Module, decoders.Decoder] = {}
        self._nets: dict[Module, delta_nets.DeltaNet] = {}
        for module in filter(delta_nets.may_be_delta_net, self._reasons) if delta_nets.PART in parts else ():
            self._examine_net(module)
        candidates = [*filter(decoders.may_be_decoder, self._reasons)]
        if not _DECODER_PARTS.isdisjoint(parts):
            for module in candidates:
                self._examine_decoder(module, "attention" in demanded)
        for module in reversed(self._reasons):  # A rewrite needs to know which children are patched.
            self._examine(module, stock_class(module))
            self._account_for_adapters(module)
        self._trust_decoders()
        for module in candidates:
            if memory != STOCK:
                self._examine_checkpoints(module)
            self._account_for_graphs(module)

    def report(self, prefix: str, autocasts: bool) -> PatchReport:
        modules = list(self.model.named_modules(prefix=prefix))
        applied = (
            Applied(part, name, _kind_of(module), effect)
            for name, module in modules
            for part, effect in _effects(self._promises_of(module), self._memory)
        )
        skipped = (
            Skipped(part, name, _kind_of(module), reason)
            for name, module in modules
            for part, reason in self._reasons[module].items()
        )
        return PatchReport(tuple(applied), tuple(skipped), tuple(dict.fromkeys(self._notes(autocasts))))

    def _promises_of(self, module: Module) -> Collection[Promise]:
        """Those that will be kept as the model now stands."""
        if self.head_kind is None and isinstance(self.changes.get(module), causal_lm.LanguageModel):
            return []
        if head := self.trl_heads.get(module):
            return [Promise("loss", head.kind.op)] if isinstance(head, TrlHead) else []
        return [each for each in getattr(self.changes.get(module), "promises", ()) if not each.obstacle]

    def _examine(self, module: Module, stock: type[Module]) -> None:
        expected = _expected_part(module)
        if isinstance(module, torch.jit.ScriptModule):
            self._skip(expected, module, "it is compiled by TorchScript")
        elif not takes_subclasses(stock):
            self._skip(expected, module, "its class takes no subclass without keywords")
        elif module in self._decoders:
            self.changes[module] = self._decoders[module]
        elif module in self._nets:
            self._net(module, self._nets[module])
        elif experts.holds_experts(module, stock):
            self._try("experts", module, self._experts)
        elif expert_adapters.is_wrapper(module):
            self._try("lora", module, self._wrapper)
        elif causal_lm.may_be_language_model(module, stock):
            self._try("loss", module, self._language_model)
            self._account_for_decoders(module)
        elif norms.may_be_norm(module, stock):
            self._try("norm", module, norms.prove_norm)
        elif not has_torchs_forward(stock) and next(module.children(), None) is not None:
            self._rewrite(module, stock)
        change, forward = self.changes.get(module), bindings.hiding_forward(module)
        promised = {each.part for each in change.promises} if change else set()
        if change and forward is not None and change.is_hidden_by(forward):
            self._reasons[module] |= dict.fromkeys(promised, "its forward was replaced on the instance")
            del self.changes[module]
        elif promised & {"mlp", "experts"}:
            self.changes |= dict.fromkeys(filter(find_activation, module.children()), _KEPT)
        elif change is None and bindings.takes_hub_kernels(module) and self._has_patched_experts(module):
            self.changes[module] = _KEPT
        if expected not in promised and not isinstance(change, norms.Norm):
            self._skip(expected, module, "its forward is not written in a way that this release knows")

    def _examine_net(self, module: Module) -> None:
        try:
            if bindings.hiding_forward(module) or not takes_subclasses(stock_class(module)):
                raise UnsafeError("its forward was replaced on the instance, or its class takes no subclass")
            self._nets[module] = delta_nets.prove_delta_net(module)
        except UnsafeError as error:
            self._skip(delta_nets.PART, module, str(error))

    def _examine_decoder(self, module: Module, insists: bool) -> None:
        """A hook may go away, so a decoder that cannot be unpadded now is asked again on each pass."""
        reasons = rehearse(module, self._nets)
        for part, reason in reasons.items():
            self._skip(part, module, reason)
        if acting := (_DECODER_PARTS & {*self._parts}) - reasons.keys():
            replays = "graphs" in self._parts and "attention" in acting and not saves_memory(self._memory)
            parts = decoders.Parts("attention" in acting, "unpad" in self._parts, insists, graphs=replays)
            self._decoders[module] = decoders.prove_decoder(module, parts, reasons.get("unpad"))
            self._decoder_parts |= dict.fromkeys(module.modules(), acting)

    def _examine_checkpoints(self, module: Module) -> None:
        change, layers = self.changes.get(module, _STOCK_DECODER), checkpointing.layers_of(module)
        if not layers or not all(takes_subclasses(stock_class(each)) for each in (module, *layers)):
            self._skip("memory", module, "its layers do not use transformers' common checkpointing")
        elif any(map(bindings.hiding_forward, (module, *layers))):
            # A subclass would lose that one's checkpoint.
            self._skip("memory", module, "its forward, or a layer's, was replaced on the instance")
        elif not isinstance(change, decoders.StockDecoder):
            self._skip("memory", module, "its forward does more than run its layers")
        else:
            self.changes = dict.fromkeys(layers, _STOCK_LAYER) | self.changes
            self.changes[module] = change.with_policy(self._memory)

    def _account_for_graphs(self, module: Module) -> None:
        promises = getattr(self.changes.get(module), "promises", ())
        if saves_memory(self._memory):
            self._skip("graphs", module, "its memory is limited, and a graph keeps all activations")
        elif (promise := next((each for each in promises if each.part == "graphs"), None)) is None:
            self._skip("graphs", module, "a graph needs the part attention")
        elif promise.obstacle:
            self._skip("graphs", module, promise.obstacle)

    def _account_for_decoders(self, model: Module) -> None:
        """For a language model."""
        if any(each in self._decoders for each in model.modules()):
            self.changes.setdefault(model, LabelReader("labels"))
        elif not any(map(decoders.may_be_decoder, model.modules())):
            for part in sorted({*_DECODER_PARTS, "graphs", "memory"}):
                self._skip(part, model, "it has no decoder that makes its masks with transformers' functions")

    def _trust_decoders(self) -> None:
        """Say in which calls each may leave zeros at the padding."""
        kinds = causal_lm.LanguageModel, LabelReader
        models = [module for module, change in self.changes.items() if isinstance(change, kinds)]
        owners = {self.model: self.model} | {inner: each for each in models for inner in each.modules()}
        is_trls = self._trainer is not None and trainers.is_trls(self._trainer)
        for module, change in self._decoders.items():
            if module not in owners:
                reason = "its head is not a language model's, and may read the padding"
            elif is_trls and not trl.has_head(owners[module]):
                reason = "this trainer has a head of its own, and its metrics may read the padding"
            else:
                self.changes[module] = change.with_parts(labelled=not is_trls, unlabelled=not self._trainer)
                continue
            self._skip("unpad", module, reason)
            self.changes[module] = change.with_parts(unpad=False)

    def _has_patched_experts(self, module: Module) -> bool:
        return any(isinstance(self.changes.get(child), experts.Experts) for child in module.children())

    def _skip(self, part: str | None, module: Module, reason: str) -> None:
        """The first reason stands."""
        if part is not None and part in self._parts:
            self._reasons[module].setdefault(part, reason)

    def _try(self, part: str, module: Module, prove: Callable[[Module, type[Module]], Change]) -> None:
        try:
            if part in self._parts:
                self.changes[module] = prove(module, stock_class(module))
        except UnsafeError as error:
            self._skip(part, module, str(error))

    def _experts(self, module: Module, stock: type[Module]) -> Change:
        change = experts.prove_experts(module, stock)
        if obstacle := change.promises[0].obstacle:
            self._skip("experts", module, obstacle)
        return change

    def _net(self, module: Module, proof: delta_nets.DeltaNet) -> None:
        """Its norm is one of the ops."""
        self.changes[module], omissions = linear_attention.find_change(module, proof, self._parts)
        self._omit(module, omissions)
        self.changes[norm := module.get_submodule(proof.style.parts.norm)] = _KEPT
        self._reasons[norm].pop("norm", None)

    def _wrapper(self, wrapper: Module, stock: type[Module]) -> Change:
        base = expert_adapters.base_of(wrapper)
        if not isinstance(self.changes.get(base), experts.Experts):
            holds_experts = experts.holds_experts(base, stock_class(base))
            raise UnsafeError(expert_adapters.UNPATCHED if holds_experts else adapters.VARIANT)
        return expert_adapters.prove_wrapper(wrapper, stock)

    def _language_model(self, model: Module, stock: type[Module]) -> Change:
        lora = "lora" in self._parts
        change = causal_lm.prove_language_model(model, stock, self._fuses, lora)
        if self._trainer and self.head_kind is DIVERGENCE:
            models = trainers.models_of(self._trainer).values()
            self._examine_trls_head(model, functools.partial(find_divergence, self._trainer, models))
        elif self._trainer and (forward := trl.forward_of(model)):
            self._examine_trls_head(model, functools.partial(find_head, LOGPROB, forward))
        elif (
            self._fuses
            and self.head_kind
            and (problem := causal_lm.head_problem(causal_lm.head_of(model, change), lora))
        ):
            self._skip("loss", model, f"the fused loss, because {problem}")
        return change

    def _examine_trls_head(self, model: Module, find: Callable[[torch.device], TrlHead]) -> None:
        try:
            self.trl_heads[model] = find(next(model.parameters()).device)
        except UnsafeError as error:
            self.trl_heads[model] = str(error)
            self._skip("loss", model, f"TRL's head, because {error}")

    def _rewrite(self, module: Module, stock: type[Module]) -> None:
        def is_patched_norm(child: Module) -> bool:
            return isinstance(self.changes.get(child), norms.Norm)

        parts = ({*self._parts} - _DECODER_PARTS) | self._decoder_parts.get(module, frozenset())
        parts -= set() if self._nets else {delta_nets.PART}
        try:
            change, omissions = rules.find_rewrite(module, stock, parts, is_patched_norm)
        except UnsafeError as error:
            self._skip(_expected_part(module), module, str(error))
            return
        if change is not None:
            self.changes[module] = change
        self._omit(module, omissions)

    def _omit(self, module: Module, omissions: Iterable[Omission]) -> None:
        for part, child, reason in omissions:
            if reason != adapters.UNASKED or part == "precision":
                self._skip(part, module.get_submodule(child), reason)

    def _account_for_adapters(self, module: Module) -> None:
        if "loss" in self._reasons[module]:  # That names an adapter on the head.
            return
        fused = getattr(self.changes.get(module), "fused", ())
        for name, child in module.named_children():
            if (
                adapters.is_lora(child)
                and not expert_adapters.is_wrapper(child)
                and ((reason := adapters.problem_of(child, True)) or name not in fused)
            ):
                self._skip("lora", child, reason or "its caller's forward is not one that can be rewritten")

    def _notes(self, autocasts: bool) -> Iterator[str]:
        promises = [each for change in self.changes.values() for each in change.promises]
        has_lora = any(each.part == "lora" and each.op != expert_adapters.OP for each in promises)
        if has_lora and not autocasts and adapters.has_wider_adapters(self.model):
            yield _WIDER_ADAPTERS
        for each in (each for each in promises if each.obstacle and each.part in ("norm", "rope")):
            yield f"{each.op} does not run where {each.obstacle}."
        models = (m for m, change in self.changes.items() if isinstance(change, causal_lm.LanguageModel))
        if not self._trainer and any(map(trl.forward_of, models)):
            yield _MODEL_ALONE
        if self._memory == AUTO and any(map(self._keeps_activations, self.changes)):
            yield _MEMORY_FOR_TIME
        awaited = bindings.awaits_hub_kernels(self.model)
        displaced = (
            type(module).__name__
            for module in self.model.modules()
            if module in self.changes
            and (bindings.hub_kernel_of(module) or (awaited and bindings.takes_hub_kernels(module)))
        )
        if names := ", ".join(dict.fromkeys(displaced)):
            yield f"Until unpatch, cutekernels runs in place of any Hub kernel for {names}."

    def _keeps_activations(self, module: Module) -> bool:
        if getattr(self.changes[module], "policy", STOCK) == STOCK:
            return False
        return checkpointing.is_checkpointed(module) or trainers.checkpoints(self._trainer)


def _effects(promises: Collection[Promise], memory: Policy) -> Iterator[tuple[str, str]]:
    effects = _EFFECTS | {"memory": _MEMORY_EFFECTS.get(memory, f"stays within {memory} GiB")}
    for part in dict.fromkeys(each.part for each in promises):
        ops = dict.fromkeys(each.op for each in promises if each.part == part)
        yield part, " and ".join(effects.get(op, op) for op in ops)


def _kind_of(module: Module) -> str:
    """The name of its class; or for TorchScript, of the class that it was compiled from."""
    return module.original_name if isinstance(module, torch.jit.ScriptModule) else type(module).__name__


def _expected_part(module: Module) -> str | None:
    """The part that a user would look for this module under in the report, even if no rule fits it."""
    children = dict(module.named_children())
    if _kind_of(module).endswith(("RMSNorm", "LayerNorm", "GroupNorm")):
        return "norm"
    if "gate_proj" in children or "gate_up_proj" in children:
        return "mlp" if "down_proj" in children else None
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    if hasattr(forward, "__code__") and "apply_rotary_pos_emb" in forward.__code__.co_names:
        return "rope"
    return "loss" if "lm_head" in children and hasattr(type(module), "loss_function") else None
