"""Tries a decoder on a padded batch with no values, so that `patch` can report what will act."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels.dispatch.meta import WithoutValues, autocast_for_meta
from cutekernels.integrations.decoder.readers import Reading
from cutekernels.integrations.hf import bindings, masks
from cutekernels.integrations.hf.attention import can_reroute
from cutekernels.integrations.hf.built_masks import with_masks_recognised
from cutekernels.integrations.hf.decoders import rewritten
from cutekernels.integrations.hf.delta_nets import DeltaNet
from cutekernels.integrations.hf.looks import look_at
from cutekernels.integrations.hf.stacks import Stack
from cutekernels.integrations.hf.unpadding import NO_MASK, running
from cutekernels.integrations.probes.trials import isolated
from cutekernels.integrations.rewrite import Function, UnsafeError
from cutekernels.integrations.rewrite.subclasses import stock_class, takes_subclasses


class _Rehearsed(Exception):
    """Ends a rehearsal at the loop."""


class _Rehearsal:
    """In place of a DecoderPass."""

    def run(self, loop: Function, variables: dict[str, Any]) -> object:
        raise _Rehearsed(loop, variables)


def rehearse(module: Any, nets: Mapping[Module, DeltaNet]) -> dict[str, str]:
    """Why each part would not act on a padded batch of token ids, once the `nets` are patched."""
    chosen = module.config._attn_implementation
    reasons = {} if chosen in masks.DENSE else {"attention": f"the model's attn_implementation is {chosen!r}"}
    try:
        if reasons and "flash" not in str(chosen):
            raise UnsafeError(reasons["attention"])
        if bindings.hiding_forward(module) or not takes_subclasses(stock_class(module)):
            raise UnsafeError("its forward was replaced on the instance, or its class takes no subclass")
        if not any(map(can_reroute, module.modules())):
            raise UnsafeError("its attention does not use transformers' common interface")
        problem = _why_not_unpadded(module, nets)
    except UnsafeError as error:
        return dict.fromkeys(("attention", "unpad"), str(error))
    return reasons | ({"unpad": problem} if problem else {})


def _why_not_unpadded(module: Any, nets: Mapping[Module, DeltaNet]) -> str | None:
    """Raises UnsafeError for a cause that stops attention too."""
    forward, _, children = rewritten(module)
    stack, ids = Stack(children, can_reroute, nets.get), torch.zeros(2, 5, dtype=torch.int64, device="meta")
    given = {"input_ids": ids, "attention_mask": ids}
    if "input_ids" not in inspect.signature(stock_class(module).forward).parameters:
        hidden = ids.new_empty((2, 5, getattr(module.config, "hidden_size", 1)), dtype=torch.float32)
        given = {"hidden_states": hidden, "attention_mask": hidden.new_empty(2, 1, 5, 5)}
    try:
        twin = stack.twin_of(module)
    except UnsafeError as error:
        return str(error)
    if (reached := _reach_loop(twin, forward, given)) is None:
        return "its forward cannot be followed as far as its layers"
    loop, variables = reached[0], with_masks_recognised(module.config, reached[1], Reading(real=ids))
    if not masks.has_causal_masks(variables):
        raise UnsafeError(NO_MASK)
    try:
        stack.prove(module, look_at(module, children), loop, variables, ids.shape)
    except UnsafeError as error:
        if str(error).startswith("its attention"):
            raise
        return str(error)
    return None


@isolated
def _reach_loop(twin: Module, forward: Function, given: dict[str, Tensor]) -> Any:
    """The loop and its variables, or None."""
    call = functools.partial(forward, twin, **given, use_cache=False)
    try:
        with torch.random.fork_rng([]), WithoutValues("cpu"), autocast_for_meta("cpu"):
            running(_Rehearsal(), call)
    except Exception as error:  # Code that we do not know can raise anything.
        return error.args if isinstance(error, _Rehearsed) else None
    return None
