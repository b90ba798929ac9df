"""How a call of an op runs.

The eager path goes through an `autograd.Function`, because a custom op would take several times the host
time. Whatever traces calls, such as `torch.compile`, takes the custom-op path.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutekernels._compat import bare_apply, is_graph_kept
from cutekernels.core import remade, reuse, tiles
from cutekernels.core.accumulation import totals_of
from cutekernels.core.checks import check_flag
from cutekernels.core.custom_op import CustomOps, autograd_function
from cutekernels.core.definition import Definition, Inputs, Options, Outputs
from cutekernels.core.sharded import is_sharded, on_shards
from cutekernels.core.tensors import Tensors, is_differentiated, realised, unaliased
from cutekernels.dispatch.caller import call_as, caller
from cutekernels.dispatch.choice import Request, current
from cutekernels.replay.programs import describe, replay
from cutekernels.replay.recording import Recording

Settings = tuple[Any, ...]  # A call's other arguments, as the caller gave them. `check` takes them.


class Op(Definition[Inputs, Outputs, Options]):
    """A subclass fills in the Definition. Its backends do the arithmetic."""

    def __init__(self, name: str, argument_names: Sequence[str] = ()) -> None:
        super().__init__(name, argument_names)
        forward = self._reusing_forward if self.is_costly else self._eager_forward
        self._apply = bare_apply(autograd_function(name, forward, self._eager_backward))
        self._has_tiles = type(self).tiling is not Definition.tiling
        self._custom = CustomOps(self, self.differentiate)

    def __call__(self, inputs: Tensors, settings: Settings, in_place: bool = False) -> Tensors:
        """The results. With `in_place`, the backward pass may overwrite what it is given."""
        request = current.request
        if (call := describe(inputs, self, request, settings, in_place)) is None:
            inputs = tuple(map(realised, inputs))
            options = self._check_all(inputs, settings, in_place)
            if is_sharded(*inputs):
                return self.call_sharded(inputs, settings, options)
            return self._custom.forward(request, options, inputs)[: self.count_results(options)]
        if self.updated and (apart := unaliased(inputs, self.updated)) is not inputs:
            return self(apart, settings, in_place)
        choices = request, settings, in_place
        if self._has_tiles and tiles.are_wanted() and (tiling := self._tiling_for(inputs, settings)):
            return (tiles.in_tiles(functools.partial(self._run_tile, choices), tiling, inputs),)
        if is_differentiated(inputs):
            given: list[Any] = [call, choices]
            results = self._apply(given, *inputs)
            if ending := given[-1]:
                with torch.set_grad_enabled(False):  # Half the time of `no_grad`.
                    ending()
            return results
        (results, *_), ending = replay(call, inputs, self._record, choices)
        if ending:
            ending()
        return results

    def check_ahead(self, inputs: Tensors, settings: Settings) -> None:
        """Raise as the call would, for a caller that has to change something first. This is replayed too."""
        if call := describe(inputs, self, settings):
            replay(call, inputs, self._record_checks, (settings,))
        else:
            self._check_all(inputs, settings)

    def call_sharded(self, inputs: Tensors, settings: Settings, options: Options) -> Tensors:
        return on_shards(self, inputs, options, lambda shards, _: self(shards, settings))

    def differentiate(self, ctx: Any, needs: Sequence[bool], upstream: Tensors) -> Tensors:
        """The backward pass of either path. `ctx.state` holds the forward pass's choices."""
        if upstream[0] is None and all(each is None for each in upstream):
            return (None,) * len(needs)
        request, options, in_place = ctx.state
        tensors, overwrites = ctx.saved_tensors + upstream, in_place and not is_graph_kept()
        if recipes := getattr(ctx, "recipes", None):
            tensors = remade.put_back(recipes, tensors)
        # Under create_graph=True, the custom-op path leaves a node that refuses a second derivative.
        if not torch.is_grad_enabled():
            edges = [(at, edge) for at, edge in getattr(ctx, "accumulable", ()) if needs[at]]
            totals = totals_of(ctx, [edge for _, edge in edges])
            choices = request, options, needs, overwrites, tuple(at for at, _ in edges) if totals else ()
            if call := describe(tensors + totals, self, *choices):
                return replay(call, tensors + totals, self.record_backward, choices)[0]
        return self._custom.backward(request, options, needs, tensors)

    def _tiling_for(self, inputs: Tensors, settings: Settings) -> tiles.Tiling | None:
        self.check_ahead(inputs, settings)
        tiling = self.tiling(self.name_inputs(inputs, settings))
        return tiling if tiling and inputs[0].shape[:-1].numel() > tiling.tokens else None

    def _run_tile(self, choices: tuple[Any, ...], inputs: Tensors, needs_result: bool) -> Tensor:
        given: list[Any] = [describe(inputs, self, *choices), choices]
        [result] = self._apply(given, *inputs)
        if needs_result and (ending := given[-1]):
            ending()
        return result

    def _check_all(self, inputs: Tensors, settings: Settings, in_place: bool = False) -> Options:
        options = self.check(self.name_inputs(inputs, settings), *settings)
        check_flag("in_place", in_place)
        return options

    def _record_checks(self, steps: Recording, settings: Settings) -> None:
        self._check_all(steps.tensors, settings)

    def _record(self, steps: Recording, request: Request, settings: Settings, in_place: bool) -> object:
        options = self._check_all(steps.tensors, settings, in_place)
        outputs = self.record_forward(steps, request, options)
        saved = self.saved_from(steps.tensors, outputs, options)
        return (
            outputs[: self.count_results(options)],
            saved,
            (request, options, in_place),
            self._accumulable(steps.tensors, options),
        )

    def _accumulable(self, tensors: Tensors, options: Options) -> tuple[tuple[int, int], ...]:
        """Each such input's place among all, and among the tensors, which have the edges of the op's node."""
        chosen = set(self.accumulable(self.name_inputs(tensors, options), options))
        places = (at for at, each in enumerate(tensors) if each is not None)
        return tuple((at, edge) for edge, at in enumerate(places) if tensors[at] in chosen)

    def _eager_forward(self, ctx: Any, given: list[Any], *inputs: Any) -> Tensors:
        """It leaves the pass's ending as the last of `given`. The setters of `ctx` would cost host time."""
        (results, saved, ctx.state, ctx.accumulable), given[-1] = replay(
            given[0], inputs, self._record, given[1]
        )
        ctx.to_save = remade.leave_out(ctx, saved)
        ctx.module, ctx.materialize_grads = caller.get(), False
        return results

    def _reusing_forward(self, ctx: Any, given: list[Any], *inputs: Any) -> Tensors:
        if (memo := reuse.memo.get()) is None:
            return self._eager_forward(ctx, given, *inputs)
        if (recalled := memo.recall(given[0])) is None:
            results = self._eager_forward(ctx, given, *inputs)
            outputs = results + ctx.to_save[len(inputs) + len(results) :]
            saves = [each is not None for each in ctx.to_save]
            memo.note(given[0], outputs, (ctx.state, ctx.accumulable, saves))
            return results
        outputs, (ctx.state, ctx.accumulable, saves) = recalled
        tensors = zip(inputs + outputs, saves, strict=True)
        ctx.to_save = tuple([each if is_saved else None for each, is_saved in tensors])
        ctx.module, ctx.materialize_grads, given[-1] = caller.get(), False, None
        return outputs[: self.count_results(ctx.state[1])]

    def _eager_backward(self, ctx: Any, *upstream: Any) -> Tensors:
        if ctx.module is None:
            return None, *self.differentiate(ctx, ctx.needs_input_grad[1:], upstream)
        return None, *call_as(ctx.module, self.differentiate, ctx, ctx.needs_input_grad[1:], upstream)
