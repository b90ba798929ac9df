"""Attention on FlashAttention-4."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from cutekernels import _compat
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import Reason
from cutekernels.dispatch.signature import Refusal, Signature
from cutekernels.engines.cute import flash
from cutekernels.ops.attention.library import MAX_HEAD_SIZE, Library
from cutekernels.ops.attention.operands import AttentionOptions

_LATENT_SIZES = 192, 128  # DeepSeek's. They have a kernel of their own, which on sm_90 has no grouped heads.
_NARROW = 128  # sm_12x has shared memory for no larger head, and sm_10x no other kernel but that of 256.


class _FlashAttention4(Library):
    name = flash.NAME

    def refusal(self, signature: Signature, arch: Arch) -> Refusal | None:
        if not 9 <= arch.major <= 12:
            return Refusal(Reason.ARCHITECTURE, f"{self.name} has no kernels for {arch}")
        if problem := flash.import_problem():
            return Refusal(Reason.NOT_INSTALLED, problem)
        if arch.major != 12:
            return None
        asked = {
            "softcap": signature.options.softcap,
            "sinks": signature.operands.sinks is not None,
            "deterministic mode": signature.options.deterministic,
        }
        if lacking := next((name for name, is_asked in asked.items() if is_asked), None):
            return Refusal(Reason.OPTION, f"{self.name} has no backward pass for {lacking} on {arch}")
        return self.beyond(signature, _NARROW)

    def kernel_sizes(self, size: int, value_size: int, is_grouped: bool, arch: Arch) -> tuple[int, int]:
        if (size, value_size) == _LATENT_SIZES and not is_grouped:
            return _LATENT_SIZES
        size = max(size, value_size)
        return (size, size) if arch.major == 9 or size <= _NARROW else (MAX_HEAD_SIZE, MAX_HEAD_SIZE)

    def step(self, signature: Signature) -> Callable[..., None]:
        return flash.launcher(function_for(signature.phase, signature.options), signature.device)


forward = backward = _FlashAttention4()


def function_for(phase: str, options: AttentionOptions) -> Callable[..., None]:
    """The pass, as a function of a step's operands."""
    settings = {
        "softmax_scale": options.scale,
        "causal": options.is_causal,
        "window_size_left": options.window - 1 if options.window else None,
        "max_seqlen_q": options.max_queries or None,
        "max_seqlen_k": options.max_keys or None,
    }
    if options.softcap:
        settings["score_mod"] = flash.softcap_functions(options.softcap)[0]
    if phase == "forward":
        return functools.partial(_forward, _compat.flash_forward, settings)
    settings["deterministic"] = options.deterministic
    if options.softcap:
        settings["score_mod_bwd"] = flash.softcap_functions(options.softcap)[1]
    return functools.partial(_backward, _compat.flash_backward, settings)


def _forward(
    kernel: Callable[..., Any],
    settings: dict[str, Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    y: Tensor,
    lse: Tensor,
    sinks: Tensor | None = None,
    cu_queries: Tensor | None = None,
    cu_keys: Tensor | None = None,
) -> None:
    kernel(query, key, value, None, cu_queries, cu_keys, learnable_sink=sinks, out=y, lse=lse, **settings)


def _backward(
    kernel: Callable[..., Any],
    settings: dict[str, Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    y: Tensor,
    lse: Tensor,
    dy: Tensor,
    dquery: Tensor,
    dkey: Tensor,
    dvalue: Tensor,
    sinks: Tensor | None = None,
    dsinks: Tensor | None = None,
    cu_queries: Tensor | None = None,
    cu_keys: Tensor | None = None,
) -> None:
    gradients = kernel(
        *(query, key, value, y, dy, lse),
        cu_seqlens_q=cu_queries,
        cu_seqlens_k=cu_keys,
        learnable_sink=sinks,
        dq=dquery,
        dk=dkey,
        dv=dvalue,
        **settings,
    )
    if dsinks is not None:
        dsinks.copy_(gradients[3])
