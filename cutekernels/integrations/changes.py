"""What `patch` can do to a module, and which of that fits a given one."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels import nn
from cutekernels.integrations import causal_lm, fusions, probes
from cutekernels.integrations.classes import Change, UnsafeError, require_original, while_patched
from cutekernels.integrations.families import FAMILIES, GEMMA_NORM, LLAMA_NORM, NormStyle, place_of
from cutekernels.integrations.forwards import hides_forward
from cutekernels.integrations.rewriting import Rewrite, rewritten, rewritten_source

_GATED_MLP = [
    Rewrite("Y = DOWN(self.act_fn(A) * B)", "Y = DOWN(fusions.gate(self.act_fn, A, B))"),
    Rewrite("Y = B * self.activation_fn(A)", "Y = fusions.gate(self.activation_fn, A, B)"),
]
_RESIDUAL_NORM = [
    Rewrite(
        """
        hidden_states = residual + BRANCH
        residual = hidden_states
        hidden_states = NORM(hidden_states)
        """,
        "hidden_states, residual = fusions.add_norm(NORM, BRANCH, residual)",
    )
]
_ROTATION = [
    Rewrite(
        """
        Q = self.q_norm(Q_HEADS).transpose(1, 2)
        K = self.k_norm(K_HEADS).transpose(1, 2)
        value_states = self.v_proj(hidden_states).view(hidden_shape).transpose(1, 2)
        cos, sin = position_embeddings
        Q, K = apply_rotary_pos_emb(Q, K, cos, sin)
        """,
        """
        Q, K = Q_HEADS, K_HEADS
        value_states = self.v_proj(hidden_states).view(hidden_shape).transpose(1, 2)
        cos, sin = position_embeddings
        Q, K = fusions.norm_rotate(apply_rotary_pos_emb, self.q_norm, self.k_norm, Q, K, cos, sin, heads=2)
        Q, K = Q.transpose(1, 2), K.transpose(1, 2)
        """,
    ),
    Rewrite(
        """
        Q = self.q_norm(Q)
        K = self.k_norm(K)
        cos, sin = position_embeddings
        Q, K = apply_rotary_pos_emb(Q, K, cos, sin)
        """,
        """
        cos, sin = position_embeddings
        Q, K = fusions.norm_rotate(apply_rotary_pos_emb, self.q_norm, self.k_norm, Q, K, cos, sin, heads=1)
        """,
    ),
    Rewrite(
        "Q, K = apply_rotary_pos_emb(Q, K, cos, sin)",
        "Q, K = fusions.rotate(apply_rotary_pos_emb, Q, K, cos, sin)",
    ),
]


def _torch_norm(name: str, base: Any, forward: Any) -> Change:
    def prove(stock: Any) -> None:
        require_original(stock, "torch")
        if stock.forward is not base.forward:
            raise UnsafeError(f"it overrides the forward of torch.nn.{base.__name__}")

    return Change(name, "norm", name, lambda stock: {"forward": while_patched(stock, forward)}, prove)


def _family_norm(name: str, style: NormStyle) -> Change:
    def forward(self: Module, hidden_states: Tensor) -> Tensor:
        return fusions.norm(self, style, hidden_states)

    def prove(stock: Any) -> None:
        require_original(stock, "transformers")
        probes.probe_norm(stock, style)

    def attributes(stock: Any) -> dict[str, Any]:
        return {"forward": while_patched(stock, forward), fusions.STYLE: style}

    return Change(name, "norm", "rms_norm", attributes, prove)


def _rewriting(name: str, part: str, effect: str, rewrites: list[Rewrite]) -> Change:
    def prove(stock: Any) -> None:
        # The wrapper from `kernels` only picks a rotation from the hub, and is left out with the stock one.
        require_original(stock, "transformers", "kernels")
        rewritten_source(stock.forward, rewrites)
        if part == "rope":
            probes.probe_rotation(inspect.unwrap(stock.forward).__globals__["apply_rotary_pos_emb"])

    def attributes(stock: Any) -> dict[str, Any]:
        return {"forward": while_patched(stock, rewritten(stock.forward, rewrites))}

    return Change(name, part, effect, attributes, prove)


_TORCH_NORMS = {
    torch.nn.RMSNorm: _torch_norm("rms_norm", torch.nn.RMSNorm, nn.run_rms_norm),
    torch.nn.LayerNorm: _torch_norm("layer_norm", torch.nn.LayerNorm, nn.LayerNorm.forward),
    torch.nn.GroupNorm: _torch_norm("group_norm", torch.nn.GroupNorm, nn.GroupNorm.forward),
}
_FAMILY_NORMS = {
    LLAMA_NORM: _family_norm("llama_norm", LLAMA_NORM),
    GEMMA_NORM: _family_norm("gemma_norm", GEMMA_NORM),
}
_BY_ROLE = {
    "MLP": _rewriting("mlp", "mlp", "swiglu or geglu", _GATED_MLP),
    "Attention": _rewriting("attention", "rope", "rope, in one pass with any QK-norm", _ROTATION),
    "DecoderLayer": _rewriting("layer", "norm", "fused_add_rms_norm after attention", _RESIDUAL_NORM),
}
# An MLP's activation keeps its forward. Being patched only keeps a Hub kernel from being bound to it.
ACTIVATION = Change("activation", "mlp", "", lambda stock: {}, lambda stock: None)


def change_for(stock: type) -> Change | None:
    if issubclass(stock, (nn.RMSNorm, nn.LayerNorm, nn.GroupNorm)):
        return None
    for norm, change in _TORCH_NORMS.items():
        if issubclass(stock, norm):
            return change
    if (place := place_of(stock)) is None:
        return None
    family, role = place
    if role in family.language_models:
        return causal_lm.MODEL
    return _FAMILY_NORMS[family.norm] if role == "RMSNorm" else _BY_ROLE.get(role)


def name_of(module: Module) -> str:
    """That of its class; or for TorchScript, of the class that it was compiled from."""
    return module.original_name if isinstance(module, torch.jit.ScriptModule) else type(module).__name__


def why_unknown(module: Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled by TorchScript"
    return f"it is of no known family ({', '.join(FAMILIES)})"


def activation_of(mlp: Module) -> Any:
    return getattr(mlp, "act_fn", None) or getattr(mlp, "activation_fn", None)


def part_resembled(module: Module) -> str | None:
    """For a module with no change, the part that a user would expect to be patched."""
    kind, children = type(module), dict(module.named_children())
    if name_of(module).endswith(("RMSNorm", "LayerNorm", "GroupNorm")) and kind.__module__ != nn.__name__:
        return "norm"
    if "gate_proj" in children or "gate_up_proj" in children:
        return "mlp"
    code = getattr(inspect.unwrap(inspect.getattr_static(kind, "forward")), "__code__", None)
    if code is not None and "apply_rotary_pos_emb" in code.co_names:
        return "rope"
    return "loss" if "lm_head" in children and hasattr(kind, "loss_function") else None


def check_instance(module: Module, stock: type, change: Change) -> None:
    """What the proof for its class cannot see."""
    if change is causal_lm.MODEL:
        causal_lm.check_model(module, stock)
    elif hides_forward(module):
        raise UnsafeError("its forward was replaced on the instance")
    elif change.part == "mlp":
        activation = activation_of(module)
        if fusions.gate_for(activation) is None:
            raise UnsafeError(
                f"its activation, {type(activation).__name__}, is neither SiLU nor the tanh GELU"
            )
