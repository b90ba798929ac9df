"""One pass of a decoder: whether it is unpadded and replayed, and how its attention runs."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels._compat import submodules, tree_leaves, tree_map_only
from cutekernels.dispatch.counts import count_tokens, lose_fusion
from cutekernels.integrations.decoder import capture, readers
from cutekernels.integrations.decoder.batches import Batch, read_batch
from cutekernels.integrations.decoder.loops import given_to, replaced
from cutekernels.integrations.decoder.packing import Packing, packings
from cutekernels.integrations.decoder.readers import Readers
from cutekernels.integrations.hf.attention import Route
from cutekernels.integrations.hf.built_masks import with_masks_recognised
from cutekernels.integrations.hf.delta_nets import check_padding
from cutekernels.integrations.hf.looks import COMPILED, has_only, look_at
from cutekernels.integrations.hf.masks import DENSE, Mask, as_stock, masks_in, recurrent_as_stock
from cutekernels.integrations.hf.outputs import HIDDEN, ROUTER, Outputs
from cutekernels.integrations.hf.packed_loops import PackedLoop, packed
from cutekernels.integrations.hf.replaying import Replayer, Stance, step_aside
from cutekernels.integrations.hf.stacks import Proof, Stack, has_tokens
from cutekernels.integrations.rewrite import Function, UnsafeError
from cutekernels.integrations.rewrite.subclasses import Result

NO_MASK = "its mask cannot be put as boundaries, or is for another implementation of attention"
_EMBEDDING_HOOKS = "transformers.", "torch.distributed.fsdp", "cutekernels."


class Parts(NamedTuple):
    """Pickles hold these names."""

    attention: bool
    unpad: bool
    insists: bool  # Whether `attention` was given True.
    # The calls whose outputs may have zeros at the padding, beside those through TRL's head.
    labelled: bool = False
    unlabelled: bool = False
    graphs: bool = False


class _Thread(threading.local):
    current: Any = None


_this_thread = _Thread()


def running(current: object, forward: Callable[[], Result]) -> Result:
    outer, _this_thread.current = _this_thread.current, current
    try:
        return forward()
    finally:
        _this_thread.current = outer


def through_layers(decoder: Module, loop: Function, variables: dict[str, object]) -> object:
    """What the rewritten forward pass calls."""
    return _this_thread.current.run(loop, given_to(loop, variables))


class DecoderPass:
    def __init__(
        self,
        decoder: Module,
        parts: Parts,
        stack: Stack,
        known: Readers,
        replayer: Replayer,
        ids: object,
        kwargs: dict[str, Any],
    ) -> None:
        self._decoder, self._parts, self._stack, self._replayer = decoder, parts, stack, replayer
        self._ids, self._reading = ids, (reading := readers.current_reading())
        may_zero = (
            parts.labelled if reading.labels is not None else parts.unlabelled and not _is_frozen(decoder)
        )
        trusted = (
            {HIDDEN, ROUTER} if reading.is_trls else {HIDDEN} if may_zero and reading.is_known else set()
        )
        self._outputs = Outputs(decoder.config, kwargs, known, trusted)
        self._packing: Packing | None = None  # Set where the layers held the packed row.
        self._replayable: tuple[Stance, Proof, Packing] | None = None

    def run(self, loop: Function, variables: dict[str, Any]) -> object:
        variables = with_masks_recognised(self._decoder.config, variables, self._reading)
        masks = masks_in(variables)
        try:
            route = None if self._reading.generates else self._choose(loop, variables, masks)
        except UnsafeError as error:
            for part in (part for part in ("attention", "unpad") if getattr(self._parts, part)):
                lose_fusion(part, str(error), warns=False)
            if self._parts.graphs and capture.can_capture(next(self._decoder.parameters()).device):
                step_aside(str(error))
            route = None
        if route is None:
            return loop(self._decoder, **replaced(variables, as_stock))
        for mask in masks:
            mask.route = route
        if route.packing and (noted := packings.get()) is not None:
            noted.append(route.packing)
        if route.packing and route.is_packed:
            self._packing, variables = route.packing, packed(variables, route.packing)
            count_tokens(route.packing.tokens, route.packing.padding, route.packing.shared)
        given = variables if route.is_packed else replaced(variables, recurrent_as_stock)
        layers = functools.partial(loop, self._decoder, **given)
        results = self._replay(loop, variables, route, layers) if self._replayable else layers()
        return tree_map_only(Tensor, self._packing.unpack, results) if self._packing else results

    def finish(self, outputs: object) -> object:
        return self._outputs.finish(outputs, self._packing)

    def _choose(self, loop: Function, variables: dict[str, Any], masks: list[Mask]) -> Route | None:
        """Where the pass is to run as stock, it raises UnsafeError; or gives None, if nothing is lost."""
        are_alike = len({(id(each.real), id(each.restarts)) for each in masks}) == 1
        if not are_alike or all(each.is_recurrent for each in masks):
            raise UnsafeError(NO_MASK)
        mask, parts = masks[0], self._parts
        attends = parts.attention and mask.implementation in DENSE
        if not (attends or (parts.unpad and mask.real is not None)):
            return None
        if self._outputs.has_attentions:
            raise UnsafeError("the attention weights are asked for")
        shape, device, children = mask.embeddings.shape[:2], mask.embeddings.device, self._stack.children
        stance = (
            self._replayer.stance_of(self._decoder, children, device) if parts.graphs and attends else None
        )
        if (look := stance.look if stance else look_at(self._decoder, children)).obstacle == COMPILED:
            raise UnsafeError(COMPILED)
        has_state = any(
            each.is_recurrent for each in masks
        )  # No row could take it over from a shared prefix.
        scored, marked = self._reading.scored(shape), [] if has_state else self._marked(variables, shape)
        batch, proof = read_batch(mask.embeddings, mask.real, mask.restarts, scored, marked, has_state), None
        try:
            if batch.is_reduced or stance:
                _check_windows(batch, masks)
                proof = self._stack.prove(self._decoder, look, loop, variables, shape)
                check_padding(self._decoder, batch)
                self._outputs.admit(batch, mask.real)
                batch = batch.unshared() if proof.is_random else batch
        except UnsafeError as error:
            if batch.has_padding:
                raise
            if stance:
                step_aside(str(error))
            batch, proof = batch.unshared(), None
        route = Route(batch.packing(device), parts.unpad and batch.is_reduced, attends, parts.insists)
        if stance and proof and batch.is_reduced and not parts.unpad:
            step_aside("the batch has padding, and unpad is off")
        elif stance and proof:
            self._replayable = stance, proof, route.packing or batch.as_one_row(device)
        return route if attends or route.is_packed else None

    def _marked(self, variables: dict[str, Any], shape: torch.Size) -> list[Tensor]:
        """The tensors in which rows must agree to share a prefix, or none if they may not share one.

        One row gets the whole gradient of a shared token, which is right only for a table of embeddings.
        """
        if not (self._parts.unpad and shape[0] > 1 and getattr(self._ids, "shape", None) == shape):
            return []
        for name, child in submodules(self._decoder).items():
            if not (name in self._stack.children or child is None or has_only(_EMBEDDING_HOOKS, child)):
                return []
        tensors: dict[int, Any] = {id(each): each for each in (self._ids, *tree_leaves(variables))}
        return [each for each in tensors.values() if has_tokens(each, shape)]

    def _replay(
        self, loop: Function, variables: dict[str, Any], route: Route, eager: Callable[[], object]
    ) -> object:
        """A batch with no padding is made one row only for a graph."""
        assert self._replayable
        stance, proof, packing = self._replayable
        given = variables if route.is_packed else packed(variables, packing)
        results, was_replayed = stance.run(
            proof, PackedLoop(self._decoder, loop, given, packing, route), eager
        )
        self._packing = packing if was_replayed else self._packing
        return results


def _is_frozen(decoder: Module) -> bool:
    """Whether something is trained, and no gradient would show which of the decoder's outputs it reads."""
    return torch.is_grad_enabled() and not any(each.requires_grad for each in decoder.parameters())


def _check_windows(batch: Batch, masks: list[Mask]) -> None:
    if not batch.real.any():
        raise UnsafeError("the batch is all padding")
    if batch.has_holes and any(each.window and each.window < batch.real.shape[1] for each in masks):
        raise UnsafeError("its sliding window counts the padding within a sample")
