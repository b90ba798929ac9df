"""Everyone in the race. Each op takes the same tensors, in the order that cutekernels takes them."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cutekernels as ck

EPS = 1e-6
OURS = "cutekernels"

Ops = dict[str, Callable[..., Any]]


class Contender(NamedTuple):
    module: str  # It races only where this is installed.
    load: Callable[[], Ops]
    backend: str | None = None  # Of cutekernels; None for a peer.


def _cutekernels() -> Ops:
    return {"rms_norm": ck.rms_norm, "fused_add_rms_norm": ck.fused_add_rms_norm}


def _eager() -> Ops:
    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x, weight.shape, weight, EPS)

    def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        s = x + residual
        return rms_norm(s, weight), s

    return {"rms_norm": rms_norm, "fused_add_rms_norm": fused_add_rms_norm}


def _compiled() -> Ops:
    torch._dynamo.config.recompile_limit = 1000  # One graph for each shape.
    return {name: torch.compile(op, fullgraph=True, dynamic=False) for name, op in _eager().items()}


def _liger(impl: str) -> Ops:
    from liger_kernel import functional

    return {name: functools.partial(getattr(functional, name), impl=impl) for name in _cutekernels()}


def _quack() -> Ops:
    from quack.rmsnorm import rmsnorm

    return {
        "rms_norm": rmsnorm,
        "fused_add_rms_norm": lambda x, residual, weight: rmsnorm(x, weight, residual=residual, prenorm=True),
    }


CONTENDERS = {
    OURS: Contender("cutekernels", _cutekernels, "nvidia-cutedsl"),
    "cutekernels-triton": Contender("triton", _cutekernels, "nvidia-triton"),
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
