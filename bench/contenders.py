"""Everyone in the race. Each op takes the keyword arguments that cutekernels takes."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import cutekernels as ck
from cutekernels.testing.table import OPS

EPS = 1e-6
OURS = "cutekernels"

Ops = dict[str, Callable[..., Any]]


class Contender(NamedTuple):
    module: str  # It races only where this is installed.
    load: Callable[[], Ops]
    backend: str | None = None  # Of cutekernels; None for a peer.


def _cutekernels() -> Ops:
    return {op.name: op.function for op in OPS}


def _unfused() -> Ops:
    def qk_norm(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, **weights: Any) -> tuple[Tensor, Tensor]:
        return ck.rope(*ck.qk_norm(q, k, **weights), cos, sin)

    return {"qk_norm": qk_norm}


def _eager() -> Ops:
    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, EPS)

    def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        s = x + residual
        return rms_norm(s, weight), s

    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        half = q.shape[-1] // 2
        return tuple(x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k))

    return {
        "rms_norm": rms_norm,
        "fused_add_rms_norm": fused_add_rms_norm,
        "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        "group_norm": lambda x, weight, bias, num_groups: F.group_norm(x, num_groups, weight, bias),
        "softmax": lambda x: x.softmax(-1),
        "swiglu": lambda a, b: F.silu(a) * b,
        "geglu": lambda a, b: F.gelu(a, approximate="tanh") * b,
        "rope": rope,
        "qk_norm": lambda q, k, cos, sin, q_weight, k_weight: rope(
            rms_norm(q, q_weight), rms_norm(k, k_weight), cos, sin
        ),
    }


def _compiled() -> Ops:
    torch._dynamo.config.recompile_limit = 1000  # One graph for each shape.
    return {name: torch.compile(op, fullgraph=True, dynamic=False) for name, op in _eager().items()}


def _liger(impl: str) -> Ops:
    from liger_kernel import functional
    from liger_kernel.ops.group_norm import LigerGroupNormFunction

    def group_norm(x: Tensor, weight: Tensor, bias: Tensor, num_groups: int) -> Tensor:
        return LigerGroupNormFunction.apply(x, weight, bias, len(weight), num_groups, 1e-5)

    def in_order(name: str) -> Callable[..., Any]:
        return lambda **tensors: getattr(functional, name)(*tensors.values(), impl=impl)

    names = ("rms_norm", "fused_add_rms_norm", "layer_norm", "softmax", "swiglu", "geglu", "rope")
    return {name: in_order(name) for name in names} | (
        {"group_norm": group_norm} if impl == "nvidia-triton" else {}
    )


def _quack() -> Ops:
    from quack.rmsnorm import rmsnorm
    from quack.softmax import softmax

    return {
        "rms_norm": rmsnorm,
        "fused_add_rms_norm": functools.partial(rmsnorm, prenorm=True),
        "softmax": softmax,
    }


CONTENDERS = {
    OURS: Contender("cutekernels", _cutekernels, "nvidia-cutedsl"),
    "cutekernels-triton": Contender("triton", _cutekernels, "nvidia-triton"),
    "cutekernels-unfused": Contender("cutekernels", _unfused, "nvidia-cutedsl"),
    "eager": Contender("torch", _eager),
    "torch.compile": Contender("triton", _compiled),
    "liger-triton": Contender("liger_kernel", functools.partial(_liger, "nvidia-triton")),
    "liger-cutedsl": Contender("liger_kernel", functools.partial(_liger, "nvidia-cutedsl")),
    "quack": Contender("quack", _quack),
}


def installed() -> list[str]:
    return [name for name, contender in CONTENDERS.items() if importlib.util.find_spec(contender.module)]


@functools.cache
def ops_of(name: str) -> Ops:
    return CONTENDERS[name].load()
