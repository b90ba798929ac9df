"""Everyone in the race. Each op takes the keyword arguments that cutekernels takes."""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import cutekernels as ck
from bench import experts
from cutekernels._compat import tree_leaves
from cutekernels.testing.table import OPS

EPS = 1e-6
OURS = "cutekernels"

Outputs = Tensor | tuple[Tensor, ...]
Ops = dict[str, Callable[..., Outputs]]


class Contender(NamedTuple):
    module: str  # It races only where this is installed.
    load: Callable[[], Ops]
    backend: str | None = None  # Of cutekernels; None for a peer.
    effort: int = 0  # Its claim on the workers beyond one each, by how long it takes to compile.
    interleaved: str = ""  # An argument whose two halves it takes in alternate rows.
    library_form: bool = False  # Whether our GEMM is kept out, as it is on other cards.


def _cutekernels() -> Ops:
    return {op.name: op.function for op in OPS}


def _unfused() -> Ops:
    def qk_norm(
        q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor, k_weight: Tensor
    ) -> Outputs:
        return ck.rope(*ck.qk_norm(q, k, q_weight, k_weight), cos, sin)

    return {"qk_norm": qk_norm}


def _fused_losses_with_gemms() -> Ops:
    return {op.__name__: op for op in (ck.fused_linear_cross_entropy, ck.fused_linear_logprob)}


def _chunked(chunk_size: int) -> Ops:
    return {
        op.name: functools.partial(op.function, chunk_size=chunk_size) for op in OPS if op.is_fused_linear
    }


def _eager_losses() -> Ops:
    def cross_entropy(input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(input.float(), target)

    def logprob(logits: Tensor, target: Tensor) -> Tensor:
        return -F.cross_entropy(logits.float(), target, reduction="none")

    def jsd(input: Tensor, target: Tensor) -> Tensor:
        q, p = input.float(), target.float()
        mixture = (0.5 * (p.exp() + q.exp())).log()
        return 0.5 * (p.exp() * (p - mixture) + q.exp() * (q - mixture)).sum() / len(q)

    def fused_linear_jsd(
        student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor
    ) -> Tensor:
        layers = (student_input, student_weight), (teacher_input, teacher_weight)
        return jsd(*(F.linear(*layer).float().log_softmax(-1) for layer in layers))

    return {
        "cross_entropy": cross_entropy,
        "logprob": logprob,
        "kl_div": lambda input, target: F.kl_div(input.float(), target.float(), reduction="batchmean"),
        "jsd": jsd,
        "fused_linear_cross_entropy": lambda input, weight, target: cross_entropy(
            F.linear(input, weight), target
        ),
        "fused_linear_logprob": lambda input, weight, target: logprob(F.linear(input, weight), target),
        "fused_linear_jsd": fused_linear_jsd,
    }


def _eager() -> Ops:
    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, EPS)

    def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        s = x + residual
        return rms_norm(s, weight), s

    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        half = q.shape[-1] // 2
        return tuple(x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k))

    def causal_conv1d(input: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
        (channels, width), tokens = weight.shape, input.shape[1]
        padded = F.conv1d(input.mT, weight[:, None], bias, padding=width - 1, groups=channels)
        return getattr(F, activation)(padded[..., :tokens]).mT

    def gated_mlp(input: Tensor, gate_up_weight: Tensor, down_weight: Tensor, joined: bool) -> Tensor:
        gate, up = F.linear(input, gate_up_weight).chunk(2, -1)
        return F.linear(F.silu(gate) * up, down_weight)

    return _eager_losses() | {
        "gated_mlp": gated_mlp,
        "moe_mlp": experts.of_transformers,
        "rms_norm": rms_norm,
        "fused_add_rms_norm": fused_add_rms_norm,
        "gated_rms_norm": lambda input, gate, weight: rms_norm(input, weight) * F.silu(gate),
        "causal_conv1d": causal_conv1d,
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

    def in_order(name: str) -> Callable[..., Outputs]:
        return lambda **tensors: getattr(functional, name)(*tensors.values(), impl=impl)

    names = ("rms_norm", "fused_add_rms_norm", "layer_norm", "softmax", "swiglu", "geglu", "rope")
    ops = {name: in_order(name) for name in names}

    def loss(name: str) -> Callable[..., Tensor]:
        """Some return a tuple, and some the input's dtype."""
        return lambda **tensors: tree_leaves(in_order(name)(**tensors))[0].float()

    def logprob(logits: Tensor, target: Tensor) -> Tensor:
        return -tree_leaves(functional.cross_entropy(logits, target, reduction="none", impl=impl))[0].float()

    losses = ("cross_entropy", "kl_div", "jsd", "fused_linear_cross_entropy", "fused_linear_jsd")
    ops |= {name: loss(name) for name in losses} | {"logprob": logprob}
    return ops | ({"group_norm": group_norm, "moe_mlp": experts.of_liger} if impl == "nvidia-triton" else {})


def _quack() -> Ops:
    from quack.cross_entropy import cross_entropy
    from quack.linear_cross_entropy import chunked_linear_cross_entropy
    from quack.rmsnorm import rmsnorm
    from quack.softmax import softmax

    from bench.quack_experts import moe_mlp
    from bench.quack_mlp import gated_mlp

    return {
        "gated_mlp": gated_mlp,
        "moe_mlp": moe_mlp,
        "rms_norm": rmsnorm,
        "fused_add_rms_norm": functools.partial(rmsnorm, prenorm=True),
        "softmax": softmax,
        "cross_entropy": lambda input, target: cross_entropy(input, target),
        "logprob": lambda logits, target: -cross_entropy(logits, target, reduction="none"),
        "fused_linear_cross_entropy": lambda input, weight, target: chunked_linear_cross_entropy(
            input, weight, target
        ),
    }


def _liger_hopper() -> Ops:
    """Its kernels with their own GEMMs, which its dispatcher never chooses."""
    from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90 import (
        LigerFusedLinearCrossEntropySM90Function as Loss,
    )
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import (
        LigerFusedLinearScaledCrossEntropyFunction as Losses,
    )

    return {
        "fused_linear_cross_entropy": lambda input, weight, target: Loss.apply(input, weight, target).float(),
        "fused_linear_logprob": lambda input, weight, target: -Losses.apply(input, weight, target).float(),
    }


def _cut_cross_entropy() -> Ops:
    from cut_cross_entropy import linear_cross_entropy

    def unfiltered(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return linear_cross_entropy(input, weight, target, filter_eps=None)

    return {"fused_linear_cross_entropy": unfiltered}


CONTENDERS = {
    OURS: Contender("cutekernels", _cutekernels, "nvidia-cutedsl", effort=1),
    "cutekernels-triton": Contender("triton", _cutekernels, "nvidia-triton"),
    "cutekernels-unfused": Contender("cutekernels", _unfused, "nvidia-cutedsl"),
    "cutekernels-library": Contender(
        "cutekernels", _fused_losses_with_gemms, "nvidia-cutedsl", library_form=True
    ),
    "chunk-256": Contender("cutekernels", functools.partial(_chunked, 256), "nvidia-cutedsl"),
    "chunk-128": Contender("cutekernels", functools.partial(_chunked, 128), "nvidia-cutedsl"),
    "eager": Contender("torch", _eager),
    "torch.compile": Contender("triton", _compiled, effort=6),
    "liger-triton": Contender("liger_kernel", functools.partial(_liger, "nvidia-triton"), effort=1),
    "liger-cutedsl": Contender("liger_kernel", functools.partial(_liger, "nvidia-cutedsl"), effort=2),
    "liger-sm90": Contender("liger_kernel", _liger_hopper, effort=1),
    "quack": Contender("quack", _quack, effort=2, interleaved="gate_up_weight"),
    "cut-cross-entropy": Contender("cut_cross_entropy", _cut_cross_entropy),
}


def is_ours(name: str) -> bool:
    return name in CONTENDERS and CONTENDERS[name].backend is not None


def installed() -> list[str]:
    return [name for name, contender in CONTENDERS.items() if importlib.util.find_spec(contender.module)]


@functools.cache
def ops_of(name: str) -> Ops:
    return CONTENDERS[name].load()
