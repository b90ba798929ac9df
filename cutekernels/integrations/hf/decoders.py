"""The changes to a decoder. To unpad it, its masks are described, and its loop becomes a function."""

import ast
import dataclasses
import functools
import inspect
from typing import Any, Self

import torch
from torch.nn import Module, ModuleList

from cutekernels._compat import CONVERSION, is_dynamo_watching, is_transforming
from cutekernels.core import tiles
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.decoder.loops import extract_loop
from cutekernels.integrations.decoder.readers import Readers
from cutekernels.integrations.hf import bindings, checkpointing, masks
from cutekernels.integrations.hf.attention import can_reroute
from cutekernels.integrations.hf.delta_nets import may_be_delta_net
from cutekernels.integrations.hf.replaying import Replayer
from cutekernels.integrations.hf.stacks import Stack
from cutekernels.integrations.hf.unpadding import DecoderPass, Parts, running, through_layers
from cutekernels.integrations.memory import budget
from cutekernels.integrations.memory.policy import NAMES, STOCK, Policy, saves_memory
from cutekernels.integrations.rewrite import Function, changed_since
from cutekernels.integrations.rewrite.drafts import Draft
from cutekernels.integrations.rewrite.guards import Guards
from cutekernels.integrations.rewrite.source import remembered
from cutekernels.integrations.rewrite.subclasses import Change, NewForward, Promise, change_of, stock_class

_POLICY = "+memory="  # It ends the change's name.


@dataclasses.dataclass(frozen=True, eq=False)
class StockDecoder(NewForward):
    """It keeps its forward, and has a policy for its memory."""

    names = ("stock_decoder",)

    policy: Policy = dataclasses.field(default=STOCK, kw_only=True)

    @classmethod
    def revived(cls, module: Module, stock: type[Module], name: str) -> Change:
        return cls(cls.names[0]).with_policy(_policy_in(name))

    def with_policy(self, policy: Policy) -> Self:
        if policy == STOCK:
            return self
        promises = *self.promises, Promise("memory", "memory", False)
        return dataclasses.replace(
            self, name=f"{self.name}{_POLICY}{policy}", promises=promises, policy=policy
        )

    def run(
        self, module: Module, stock: type[Module], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        if _is_traced():
            return stock.forward(module, *args, **kwargs)
        if kwargs.get("use_cache") or any(map(masks.is_cache, (*args, *kwargs.values()))):
            if torch.is_grad_enabled():
                self._lose("the pass is given a cache, or use_cache=True")
            budget.clear_the_way()
            with tiles.wanted(saves_memory(self.policy)):
                return stock.forward(module, *args, **kwargs)
        forward = functools.partial(self._forward, module, stock, args)
        if self.policy == STOCK:
            return budget.with_second_try(functools.partial(forward, **kwargs))
        return checkpointing.run_decoder(self, self.policy, module, forward, args, kwargs)

    def _forward(
        self, module: Module, stock: type[Module], args: tuple[Any, ...], /, **kwargs: Any
    ) -> object:
        return stock.forward(module, *args, **kwargs)

    def _lose(self, reason: str) -> None:
        if saves_memory(self.policy):
            lose_fusion("memory", reason)


@dataclasses.dataclass(frozen=True, eq=False)
class Decoder(StockDecoder):
    names = ("decoder",)

    _: dataclasses.KW_ONLY
    parts: Parts
    forward: Function
    guards: Guards
    stack: Stack
    readers: Readers = dataclasses.field(default_factory=Readers)
    replayer: Replayer = dataclasses.field(default_factory=Replayer)

    @classmethod
    def revived(cls, module: Module, stock: type[Module], name: str) -> Change:
        parts = Parts(*(each in name.split("+") for each in Parts._fields))
        return prove_decoder(module, parts).with_policy(_policy_in(name))

    @classmethod
    def attributes(cls, stock: type[Module]) -> dict[str, object]:
        def convert(module: Module, *args: object, **kwargs: object) -> object:
            """A model that leaves its card must leave no graphs there."""
            if isinstance(change := change_of(module), Decoder):
                change.replayer.forget()
            return getattr(stock, CONVERSION)(module, *args, **kwargs)

        return super().attributes(stock) | {CONVERSION: convert}

    def afresh(self) -> "Decoder":
        """For a twin, whose proofs and passes must not count for the model."""
        stack = Stack(self.stack.children)
        return dataclasses.replace(self, stack=stack, readers=Readers(), replayer=Replayer())

    def with_parts(self, **changes: bool) -> "Decoder":
        parts = self.parts._replace(**changes)
        promises = tuple(each for each in self.promises if getattr(parts, each.part))
        return dataclasses.replace(self, name=_name_for(parts), promises=promises, parts=parts)

    def _forward(
        self, module: Module, stock: type[Module], args: tuple[Any, ...], /, **kwargs: Any
    ) -> object:
        if self.guards.changed():
            lose_fusion("attention", changed_since("its class's forward"))
            return stock.forward(module, *args, **kwargs)
        ids = args[0] if args else kwargs.get("input_ids")
        this = DecoderPass(module, self.parts, self.stack, self.readers, self.replayer, ids, kwargs)
        return this.finish(running(this, functools.partial(self.forward, module, *args, **kwargs)))

    def _lose(self, reason: str) -> None:
        super()._lose(reason)
        lose_fusion("attention", reason, warns=False)


def _policy_in(name: str) -> Policy:
    policy = name.partition(_POLICY)[2] or STOCK
    return policy if policy in NAMES else float(policy)


def _is_traced() -> bool:
    if torch.compiler.is_compiling():
        return True
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_captured or is_dynamo_watching() or is_transforming() or torch.jit.is_tracing()


def may_be_decoder(module: Module) -> bool:
    """Whether it has a list of layers, and makes causal masks for them or they have causal attention."""
    stacks = _stacks_of(module)
    if not (stacks and hasattr(getattr(module, "config", None), "_attn_implementation")):
        return False
    inner = (each for name in stacks for each in module.get_submodule(name).modules())
    causal = (each for each in inner if vars(each).get("is_causal") is True)
    return _makes_masks(module) or any(map(can_reroute, causal))


def _makes_masks(module: Module) -> bool:
    forward = inspect.unwrap(inspect.getattr_static(stock_class(module), "forward"))
    if not inspect.isfunction(forward):
        return False
    codes = forward.__code__, *filter(inspect.iscode, forward.__code__.co_consts)
    return any(masks.is_creator(forward.__globals__.get(name)) for code in codes for name in code.co_names)


def prove_decoder(module: Module, parts: Parts, obstacle: str | None = None) -> Decoder:
    """`obstacle` is what keeps its layers from taking one row of tokens for now."""
    forward, guards, children = rewritten(module)
    promises = tuple(
        Promise(each, each, False, obstacle) for each in ("unpad", "graphs") if getattr(parts, each)
    )
    return Decoder(
        _name_for(parts), promises, parts=parts, forward=forward, guards=guards, stack=Stack(children)
    )


def rewritten(module: Module) -> tuple[Function, Guards, frozenset[str]]:
    """With the children that its loop may call."""
    stock, children = stock_class(module), frozenset(dict(module.named_children()))
    has_nets = any(map(may_be_delta_net, module.modules()))
    forward, guards, attributes = _rewrite(stock, stock.forward, _stacks_of(module), has_nets)
    calls_methods = any(inspect.isfunction(getattr(stock, name, None)) for name in attributes)
    return forward, guards, children if calls_methods else children & attributes


def _name_for(parts: Parts) -> str:
    return "+".join(["decoder", *(name for name, is_on in parts._asdict().items() if is_on)])


def _stacks_of(module: Module) -> frozenset[str]:
    return frozenset(name for name, child in module.named_children() if isinstance(child, ModuleList))


@remembered
def _rewrite(
    stock: type[Module], forward: Function, stacks: frozenset[str], has_nets: bool
) -> tuple[Function, Guards, set[str]]:
    """Other recurrent layers than Gated DeltaNet's take no described mask."""
    draft, guards = Draft(forward), Guards()
    guards.read_attribute(stock, "forward")
    nodes = [node for each in draft.blocks()[0].statements for node in ast.walk(each)]
    for node in (each for each in nodes if isinstance(each, ast.Name)):
        function = draft.global_value(node)
        if masks.is_creator(function) or (has_nets and masks.is_recurrent_creator(function)):
            draft.swap(node, f"fusions.describing({node.id})")
    attributes = extract_loop(draft, stacks, through_layers)
    return draft.compiled(masks, guards, bindings.is_needless_wrapper), guards, attributes
