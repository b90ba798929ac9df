"""What takes the place of transformers' attention function, where its mask is only described."""

import ast
import contextlib
import dataclasses
import inspect
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels.core.tensors import autocast_dtype
from cutekernels.dispatch.choice import TORCH, current
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.dispatch.signal import FallbackError
from cutekernels.integrations.decoder.packing import Packing
from cutekernels.integrations.hf import bindings
from cutekernels.integrations.hf.masks import DENSE, LazyMask, Mask
from cutekernels.integrations.probes.trials import are_close, numbers, proved
from cutekernels.integrations.rewrite import Function, UnsafeError, rejection
from cutekernels.integrations.rewrite.drafts import Draft
from cutekernels.integrations.rewrite.guards import ABSENT, Guards, home_of
from cutekernels.integrations.rewrite.source import remembered
from cutekernels.integrations.rewrite.subclasses import stock_forward
from cutekernels.ops.attention import attention

TABLE = "ALL_ATTENTION_FUNCTIONS"
_SERVED = {"scaling", "dropout", "softcap", "s_aux", "is_causal"}
_SINKS = "sinks", "s_aux"  # The module's attribute, and the keyword.
# Any other integer that the function reads could be a length, beyond which it does something else.
_COUNTS = ("num_key_value_groups", "num_heads", "num_attention_heads", "num_key_value_heads", "head_dim")
_UNKNOWN = "its attention function is not one that this release knows"


def reroute(draft: Draft) -> bool:
    """Send each call of the function that transformers has chosen through `attend`."""
    statements = (each for block in draft.blocks() for each in block.statements)
    chosen = {
        ast.unparse(each.target if isinstance(each, ast.AnnAssign) else each.targets[0])
        for each in statements
        if isinstance(each, (ast.Assign, ast.AnnAssign)) and each.value and TABLE in ast.unparse(each.value)
    }
    found = False
    for match in draft.find("CALL"):
        call = match["CALL"]
        if isinstance(call, ast.Call) and ast.unparse(call.func) in chosen and _passes_mask(call):
            match.replace(ast.Call(draft.constant(attend), [call.func, *call.args], call.keywords))
            found = True
    return found


def can_reroute(module: Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    forward = stock_forward(module)
    names = getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_names", ())
    return TABLE in names and rerouted(forward) is not None


@remembered
def rerouted(forward: Function) -> Function | None:
    """With no other change."""
    with contextlib.suppress(UnsafeError):
        if reroute(draft := Draft(forward)):
            return draft.compiled(bindings, Guards(), bindings.is_needless_wrapper)
    return None


def _passes_mask(call: ast.Call) -> bool:
    return len(call.args) > 4 or any(each.arg == "attention_mask" for each in call.keywords)


def attend(
    function: Function,
    /,
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: object,
    **kwargs: object,
) -> object:
    mask = attention_mask.given_to(module) if isinstance(attention_mask, LazyMask) else attention_mask
    if not isinstance(mask, Mask):
        return function(module, query, key, value, mask, *args, **kwargs)
    call = AttentionCall(function, module, query, key, value, args, kwargs)
    return call.as_stock(mask.stock) if mask.route is None else mask.route.run(call, mask)


class AttentionCall(NamedTuple):
    function: Function
    module: Module
    query: Tensor
    key: Tensor
    value: Tensor
    args: tuple[object, ...]
    kwargs: dict[str, Any]

    def as_stock(self, mask: Tensor | None, **more: object) -> Any:
        return self.function(
            self.module, self.query, self.key, self.value, mask, *self.args, **self.kwargs | more
        )

    def keywords(self, is_eager: bool) -> dict[str, Any]:
        """Those with which `attention` equals the function without dropout. Or it raises UnsafeError."""
        scale, softcap, sinks = map(self.kwargs.get, ("scaling", "softcap", "s_aux"))
        is_causal = self.kwargs.get("is_causal") is not False and getattr(self.module, "is_causal", True)
        is_self = self.query.ndim == self.key.ndim == 4 and self.query.shape[2] == self.key.shape[2]
        if self.args or not (is_causal and is_self) or isinstance(scale, Tensor):
            raise UnsafeError("its attention is not causal self-attention with a plain scale")
        sizes = self.query.shape[1], self.key.shape[1], self.query.shape[3], self.value.shape[3]
        style = proved(self.module, _prove, self.function, is_eager, sizes, scale, softcap, sinks is not None)
        for name in style.unserved:
            if (given := self.kwargs.get(name)) is not None and given is not False:
                raise UnsafeError(f"its attention is given {name}")
        sinks = self.module.sinks if style.sinks == "sinks" else sinks if style.sinks else None
        return {"scale": scale, "softcap": style.softcap, "sinks": sinks}


@dataclasses.dataclass(frozen=True)
class Route:
    """How one pass's attention runs."""

    packing: Packing | None  # None where each row is one sample, with no padding.
    is_packed: bool  # Whether the layers hold the packed row, and not the batch.
    attends: bool  # Whether the part `attention` is on.
    insists: bool  # Whether it was given True.

    def run(self, call: AttentionCall, mask: Mask) -> tuple[Tensor, Tensor | None]:
        if mask.implementation not in DENSE:
            return self._on_flash(call)
        if self.attends:
            try:
                return self._on_ours(call, mask), None
            except FallbackError as error:
                if self.insists:
                    raise
                lose_fusion("attention", str(error).partition(": ")[2].rpartition(". With")[0], warns=False)
            except UnsafeError as error:
                lose_fusion("attention", str(error), warns=False)
            except (TypeError, ValueError) as error:
                lose_fusion("attention", rejection(error), warns=False)
        if self.packing is None or not self.is_packed:
            return call.as_stock(mask.stock)
        query, key, value = (self.packing.unpack(each, 2) for each in (call.query, call.key, call.value))
        output, _ = call._replace(query=query, key=key, value=value).as_stock(mask.stock)
        return self.packing.pack(output), None

    def _on_ours(self, call: AttentionCall, mask: Mask) -> Tensor:
        keywords: dict[str, Any] = call.keywords(mask.implementation == "eager") | {"is_causal": True}
        heads, packing = (call.query, call.key, call.value), self.packing
        if call.kwargs.get("dropout"):
            raise UnsafeError("its attention has dropout")
        is_wide = call.query.is_cuda and (autocast_dtype(call.query) or call.query.dtype).itemsize > 2
        if is_wide and current.request.backend != TORCH:
            raise UnsafeError("the fused kernels take 16 bits, and the model computes in fp32")
        if mask.window and mask.window < (packing.max_seqlen[1] if packing else call.key.shape[2]):
            keywords["window"] = mask.window
        if packing is None:
            return attention(*heads, **keywords).transpose(1, 2).contiguous()
        query, key, value = heads if self.is_packed else (packing.pack(each, 2) for each in heads)
        key, value = packing.with_prefixes(key), packing.with_prefixes(value)
        keywords |= {"cu_seqlens": packing.cu_seqlens_on(query.device), "max_seqlen": packing.max_seqlen}
        output = attention(query, key, value, **keywords).transpose(1, 2).contiguous()
        return output if self.is_packed else packing.unpack(output)

    def _on_flash(self, call: AttentionCall) -> tuple[Tensor, Tensor | None]:
        """The implementation that the user chose gets the boundaries of the packed row."""
        assert self.packing is not None
        names = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
        boundaries = dict(
            zip(
                names, (*self.packing.cu_seqlens_on(call.query.device), *self.packing.max_seqlen), strict=True
            )
        )
        key, value = map(self.packing.with_prefixes, (call.key, call.value))
        return call._replace(key=key, value=value).as_stock(None, **boundaries)


class _Style(NamedTuple):
    softcap: float | None
    sinks: str | None  # The keyword or the attribute that holds them.
    unserved: frozenset[str]  # The other keywords that the function may look at.


class _Settings:
    """Stands for the module in a probe, and notes what is read of it."""

    def __init__(self, holder: object, guards: Guards, heads: int, path: tuple[str, ...] = ()) -> None:
        self._given = holder, guards, heads, path

    def __getattr__(self, name: str) -> object:
        holder, guards, heads, path = self._given
        value = getattr(holder, name, ABSENT)
        if name == "sinks" and isinstance(value, Tensor):
            return _sinks(name, heads)
        if name == "config":
            return _Settings(value, guards, heads, (*path, name))
        if not (value is None or value is ABSENT or type(value) in (bool, float, str) or name in _COUNTS):
            raise UnsafeError(f"its attention function reads {name}")
        guards.note_setting((*path, name), value)
        if value is ABSENT:
            raise AttributeError(name)
        return value


def _sinks(name: str, heads: int) -> Tensor:
    return numbers(heads, seed=_SINKS.index(name)) + 1


def _prove(
    module: Module,
    guards: Guards,
    function: Any,
    is_eager: bool,
    sizes: tuple[int, int, int, int],
    scale: float | None,
    softcap: float | None,
    has_sinks: bool,
) -> _Style:
    """Another's function may do more than it returns, such as keep the weights."""
    library = home_of(function).partition(".")[0]
    if not library.startswith("transformers") or (reached := guards.read_library(function, library)) is None:
        raise UnsafeError(_UNKNOWN)
    heads, key_heads, size, value_size = sizes
    # Each query's scores are ten times the last one's, so that some reach any cap.
    query = numbers(1, heads, 4, size) * (10.0 ** torch.arange(-1, 3))[:, None]
    key, value = numbers(1, key_heads, 4, size, seed=1), numbers(1, key_heads, 4, value_size, seed=2)
    seen = torch.tensor([[1, 0, 1, 1], [0, 1, 1, 0], [1, 1, 1, 0], [1, 0, 1, 1]], dtype=torch.bool)
    hidden = torch.where(seen, 0.0, torch.finfo(torch.float32).min)
    given = {"scaling": scale, "softcap": softcap, "s_aux": _sinks("s_aux", heads) if has_sinks else None}
    given = {name: each for name, each in given.items() if each is not None or name == "scaling"}
    try:
        mask = (hidden if is_eager else seen)[None, None]
        found, _ = function(_Settings(module, guards, heads), query, key, value, mask, dropout=0.0, **given)
        key, value = (each.repeat_interleave(heads // key_heads, 1) for each in (key, value))
        scores = query @ key.mT * (size**-0.5 if scale is None else scale)
    except UnsafeError:
        raise
    except Exception:  # Code that we do not know can raise anything.
        raise UnsafeError(_UNKNOWN) from None
    strings = {each for one in reached for each in one.__code__.co_consts if type(each) is str}
    unserved = (
        frozenset(filter(str.isidentifier, strings | {*inspect.signature(function).parameters})) - _SERVED
    )
    for cap, sinks in itertools.product((softcap, None), (None, *_SINKS)):
        logits = (cap * (scores / cap).tanh() if cap else scores) + hidden
        total = logits.logsumexp(-1, keepdim=True)
        total = total.logaddexp(_sinks(sinks, heads)[:, None, None]) if sinks else total
        if are_close(found, ((logits - total).exp() @ value).transpose(1, 2), 1e-3):
            return _Style(cap, sinks, unserved)
    raise UnsafeError(_UNKNOWN)
