"""Proves that a decoder's loop over its layers treats tokens apart, but for attention and linear attention.

The proof runs the loop on a twin of the layers. It holds for as long as they look the same.
"""

import copy
import functools
import inspect
from collections import UserDict
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from cutekernels._compat import is_fsdp1, tree_leaves, tree_map
from cutekernels.dispatch.meta import autocast_for_meta
from cutekernels.integrations.hf import attention, delta_nets, experts
from cutekernels.integrations.hf.adapters import weight_like
from cutekernels.integrations.hf.attention import AttentionCall
from cutekernels.integrations.hf.delta_nets import DeltaNet
from cutekernels.integrations.hf.dequantising import is_quantised
from cutekernels.integrations.hf.looks import LIBRARIES, SCALARS, SETTLED, Look
from cutekernels.integrations.hf.masks import DENSE, LazyMask, Mask, is_cache, read_choice
from cutekernels.integrations.probes.purity import package_of
from cutekernels.integrations.probes.tokenwise import FEW_TOKENS, prove_rowwise, prove_tokenwise
from cutekernels.integrations.probes.trials import isolated
from cutekernels.integrations.probes.twins import twin_of, without_values
from cutekernels.integrations.rewrite import Function, UnsafeError
from cutekernels.integrations.rewrite.guards import Guards, home_of
from cutekernels.integrations.rewrite.subclasses import change_of, stock_forward

_QUANTISERS = ("bitsandbytes.", "torchao.", "transformers.integrations.")
_MOST_PROOFS = 32


def has_tokens(value: object, shape: torch.Size) -> bool:
    """Whether it has a part for each of `[batch, length]`."""
    return type(value) is Tensor and value.shape[:2] in (shape, (1, shape[1]))


class Proof(NamedTuple):
    is_random: bool  # Whether the layers draw numbers for the tokens, as dropout does.
    guards: Guards  # Once they fail, there is another proof.


class Stack:
    """The proofs for one decoder."""

    def __init__(
        self,
        children: Collection[str],
        is_rerouted: Callable[[Module], bool] | None = None,
        net_of: Callable[[Module], DeltaNet | None] = delta_nets.patched_net,
    ) -> None:
        """`children` are those of the decoder that its loop reads. The rest say how modules are patched."""
        self.children, self._is_rerouted, self._net_of = children, is_rerouted or _is_rerouted, net_of
        self._outcomes: dict[Hashable, tuple[Guards, Proof | str]] = {}
        self._count = 0

    def prove(
        self, decoder: Module, look: Look, loop: Function, variables: dict[str, Any], shape: torch.Size
    ) -> Proof:
        """For a batch of this shape. Raises UnsafeError if the loop may not treat its tokens apart."""
        if look.obstacle:
            raise UnsafeError(look.obstacle)
        key = (
            look.settings,
            *((name, *(_form_of(each, shape) for each in tree_leaves(v))) for name, v in variables.items()),
        )
        guards, outcome = self._outcomes.get(key, (None, ""))
        if guards is None or guards.changed():
            if self._count == _MOST_PROOFS:
                raise UnsafeError("its layers keep changing")
            self._count, guards = self._count + 1, Guards()
            outcome = isolated(self._try)(decoder, guards, loop, variables, shape)
            self._outcomes[key] = guards, outcome
        if isinstance(outcome, str):
            raise UnsafeError(outcome)
        return outcome

    def twin_of(self, decoder: Module, children: Collection[str] | None = None) -> Module:
        try:
            twin = twin_of(decoder, self._forward_for, children)
        except (RuntimeError, AttributeError) as error:
            raise UnsafeError("it holds TorchScript, or a tensor that has no plain shape") from error
        layer: Any
        for layer in filter(is_quantised, twin.modules()):  # DoRA reads the weight, and needs it unpacked.
            layer.weight = Parameter(without_values(layer.weight, weight_like(layer).shape), False)
        return twin

    def _try(
        self, decoder: Module, guards: Guards, loop: Function, variables: dict[str, Any], shape: torch.Size
    ) -> Proof | str:
        route = _Rehearsal(guards)

        def trial(tokens: int, rows: int = 1) -> tuple[object, object]:
            given = tree_map(functools.partial(_stand_in, route, shape, (rows, tokens)), variables)
            results = loop(twins.pop(), **given)
            # In these, layers hand each other keys and values.
            return results, [each for each in given.values() if not isinstance(each, UserDict)]

        try:
            # A trial may change its twin, as PEFT's cache of DoRA's norms does.
            twin, _ = twins = [self.twin_of(decoder, self.children) for _ in range(2)]
            for kind in (kinds := {type(each) for each in twin.modules() if each is not twin}):
                if is_fsdp1(kind):
                    return "its layers are wrapped by FSDP1"
                guards.read_methods(kind)
            with autocast_for_meta("cpu"):
                is_random = prove_tokenwise(trial).is_random
                if not {*map(package_of, kinds)} <= {*LIBRARIES, "torch"}:
                    twins += [self.twin_of(decoder, self.children) for _ in range(2)]
                    prove_rowwise(functools.partial(trial, FEW_TOKENS))
            return Proof(is_random or route.has_dropout, guards)
        except UnsafeError as error:
            return str(error)
        except Exception as error:  # Code that we do not know can raise anything.
            return f"its layers cannot be followed on one row of tokens ({type(error).__name__})"

    def _forward_for(self, module: Module) -> Function | None:
        if type(module) in SETTLED:
            return None
        if self._is_rerouted(module):
            return attention.rerouted(stock_forward(module))
        if delta_nets.may_be_delta_net(module):
            return net.stand_in if (net := self._net_of(module)) else _stock_net
        if isinstance(module, Linear) and home_of(stock_forward(module)).startswith(_QUANTISERS):
            return lambda twin, x: x @ x.new_empty(twin.in_features, twin.out_features)
        return _routed if experts.prove_tokenwise(module) else None


def _is_rerouted(module: Module) -> bool:
    change: Any = change_of(module)
    promised = {each.part for each in change.promises} if change else set()
    return bool(promised & {"attention", "unpad"}) and not change.guards.changed()


def _stock_net(twin: Module, /, *args: object, **kwargs: object) -> NoReturn:
    raise UnsafeError("its linear attention runs as stock, and takes no boundaries")


def _routed(twin: Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return hidden_states * (top_k_index * top_k_weights).sum(-1, keepdim=True)


def _form_of(value: object, shape: torch.Size) -> Hashable:
    """All that a proof depends on. Sizes and counts change with each batch."""
    if isinstance(value, LazyMask):
        return value.mask.implementation
    if isinstance(value, Tensor):
        return (
            value.shape[2:] if has_tokens(value, shape) else (value.dtype, *(min(n, 2) for n in value.shape))
        )
    if isinstance(value, UserDict):
        return UserDict, len(value)
    return min(value, 2) if type(value) is int else value if type(value) in SCALARS else type(value)


def _stand_in(route: "_Rehearsal", shape: torch.Size, trial: tuple[int, int], value: Any) -> object:
    if isinstance(value, LazyMask):
        mask = copy.copy(value.mask)
        mask.route = route
        return mask
    if isinstance(value, Tensor):
        return without_values(value, (*trial, *value.shape[2:]) if has_tokens(value, shape) else None)
    if is_cache(value):
        return _NoCache()
    if isinstance(value, UserDict) and not value:
        return type(value)()
    if type(value) not in SCALARS:
        raise UnsafeError(f"its layers are given a {type(value).__name__}")
    return value


class _NoCache:
    def update(self, key: Tensor, value: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        _token_by_token(key, key, value)
        return key, value


class _Rehearsal:
    """In place of a Route."""

    def __init__(self, guards: Guards) -> None:
        self._guards, self.has_dropout = guards, False

    def run(self, call: AttentionCall, mask: Mask) -> tuple[Tensor, None]:
        table = inspect.unwrap(type(call.module).forward).__globals__[attention.TABLE]
        read_choice(self._guards, table, mask.implementation)
        if mask.implementation in DENSE:
            call.keywords(mask.implementation == "eager")
        self.has_dropout |= bool(call.kwargs.get("dropout"))
        return _token_by_token(call.query, call.key, call.value).transpose(1, 2).contiguous(), None


def _token_by_token(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """With the shape of attention's result. It is admitted only if each has its tokens in dimension 2."""
    return query.sum(3, keepdim=True) * key.sum((1, 3), keepdim=True) * value.sum(1, keepdim=True)
