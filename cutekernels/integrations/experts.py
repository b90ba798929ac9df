"""The experts of transformers' mixtures.

Their forward pass only looks up an implementation, under the name that their `config` gives. A patched
module's `config` names ours. That also reaches expert parallelism, which keeps hold of the stock forward.
"""

import dataclasses
import inspect
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels.core.checks import AUTOCAST_FLOATS, FLOATS
from cutekernels.core.tensors import autocast_dtype
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.adapters import PLAIN, STORED
from cutekernels.integrations.classes import Change, Promise, UnsafeError, as_caller, change_of
from cutekernels.integrations.forwards import innermost_slot
from cutekernels.integrations.fusions import activation_problem, gate_op
from cutekernels.integrations.gates import ACTIVATIONS, GateStyle, find_gate, settings_of_gate
from cutekernels.integrations.probes import are_close, numbers, probing, remembered, settings_of, stand_in
from cutekernels.ops.experts import moe_mlp

_INTERFACE = "transformers.integrations.moe"
_OURS = "cutekernels.patch"
_REPLACED = (None, "eager", "grouped_mm", "auto")  # transformers' own. Any other is the user's choice.
_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")
_QUANTISED = "their weights are quantised, or are another kind than a plain tensor"


class ExpertsStyle(NamedTuple):
    gating: GateStyle
    transposed: bool
    biased: bool
    eager: Any  # The class's own implementation.
    # What the proof rests on: the op of their `act_fn` if they have one, and the settings of their gate.
    activation: str | None
    settings: tuple[tuple[str, Any], ...]

    def parameters_of(self, module: Any) -> tuple[Any, ...]:
        """Both weights, and then any biases. PEFT computes an adapted one each time that it is read."""
        biases = (module.gate_up_proj_bias, module.down_proj_bias) if self.biased else ()
        return module.gate_up_proj, module.down_proj, *biases

    def run(self, x: Tensor, index: Tensor, weights: Tensor, *parameters: Tensor) -> Tensor:
        gate_up, down = (each.mT if self.transposed else each for each in parameters[:2])
        biases: dict[str, Any] = dict(zip(("gate_up_bias", "down_bias"), parameters[2:], strict=False))
        gate, interleaved = self.gating
        y = moe_mlp(x, gate_up, down, index, weights, **biases, activation=gate, interleaved=interleaved)
        return y.to(x.dtype)


@dataclasses.dataclass(frozen=True)
class Experts(Change):
    names = ("experts",)

    style: Any = None

    @classmethod
    def revived(cls, module: Module, stock: Any, name: str) -> Change:
        return prove_experts(module, stock)

    def is_hidden(self, module: Module) -> bool:
        """The wrappers of transformers' parallelism call the stock forward, and that finds ours."""
        home = getattr(vars(module).get(innermost_slot(module)), "__module__", None) or ""
        return super().is_hidden(module) and not home.startswith("transformers.")

    def attributes(self, stock: Any) -> dict[str, Any]:
        sys.modules[_INTERFACE].ALL_EXPERTS_FUNCTIONS.register(_OURS, _forward)
        return {"config": property(lambda module: _Config(module._cutekernels_config), _set_config)}

    def adopt(self, module: Module) -> None:
        _set_config(module, vars(module)["config"])


def _set_config(module: Module, config: Any) -> None:
    """Under a second name too, since Dynamo in PyTorch 2.11 cannot read past a property of the same name."""
    stock = config.stock if isinstance(config, _Config) else config
    vars(module).update(config=stock, _cutekernels_config=stock)


class _Config:
    """The model's own, but for the implementation that it names."""

    _experts_implementation = _OURS

    def __init__(self, stock: Any) -> None:
        object.__setattr__(self, "stock", stock)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stock, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.stock.__reduce_ex__(protocol)


def _forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(change := change_of(module), Experts):
        raise ValueError(f"experts_implementation cannot be {_OURS!r}: call cutekernels.patch on the model")
    return as_caller(module, _run, module, change.style, args, kwargs)


def _run(module: Any, style: ExpertsStyle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    interface, chosen = sys.modules[_INTERFACE], module._cutekernels_config._experts_implementation
    named: list[Any] = [kwargs.get(name) for name in _ARGUMENTS[len(args) :]]
    tensors = *args, *named, *style.parameters_of(module)
    if len(args) + len(kwargs) != len(_ARGUMENTS):
        problem: str | None = "they are given more than the tokens and their routing"
    else:
        problem = _module_problem(module, style) or _tensors_problem(*tensors)
    if problem is None and chosen == "auto":
        chosen = interface.get_best_experts_implementation(module, *tensors[:2])
    if problem is None and chosen in _REPLACED:
        return style.run(*tensors)
    if problem is None and chosen == "batched_mm" and not torch.is_grad_enabled():
        lose_fusion("moe_mlp", "transformers chose batched_mm, as it does to decode", warns=False)
    else:
        lose_fusion("moe_mlp", problem or _other_choice(chosen))
    return interface.ALL_EXPERTS_FUNCTIONS.get_interface(chosen, style.eager)(module, *args, **kwargs)


def _other_choice(name: str) -> str:
    return f"the model's experts_implementation is {name!r}"


def _module_problem(module: Any, style: ExpertsStyle) -> str | None:
    if "_apply_gate" in module.__dict__ or any(getattr(module, n) != value for n, value in style.settings):
        return "their gate was changed after cutekernels.patch"
    return style.activation and activation_problem(style.activation, module.act_fn)


def _tensors_problem(x: Any, index: Any, weights: Any, *parameters: Any) -> str | None:
    if any(type(each).__name__ not in PLAIN for each in (x, index, weights)) or index.shape != weights.shape:
        return "their input or routing is a DTensor, or is not what transformers' interface describes"
    if any(type(each).__name__ not in PLAIN or each.dtype not in FLOATS for each in parameters):
        return _QUANTISED
    dtypes = AUTOCAST_FLOATS if x.dtype in AUTOCAST_FLOATS and autocast_dtype(x) else (x.dtype,)
    is_mixed = any(each.dtype not in dtypes for each in parameters)
    return "their input and weights differ in dtype" if is_mixed else None


def holds_experts(module: Module, stock: Any) -> bool:
    """Whether to try the proof."""
    is_stacked = any(each.ndim >= 3 for each in module.parameters(recurse=False))
    return _has_common_forward(stock) or (is_stacked and "expert" in stock.__name__.lower())


def _has_common_forward(stock: Any) -> bool:
    """Quantised experts may have the same code, around a table of implementations of their own."""
    if getattr(stock.forward, "__globals__", {}).get("__name__") != _INTERFACE:
        return False
    table = inspect.getclosurevars(stock.forward).nonlocals.get("experts_interface")
    return table is sys.modules[_INTERFACE].ALL_EXPERTS_FUNCTIONS


def prove_experts(module: Any, stock: Any) -> Experts:
    parameters = module.parameters(recurse=False)
    if any(type(each).__name__ not in STORED or each.dtype not in FLOATS for each in parameters):
        raise UnsafeError(_QUANTISED)
    if not _has_common_forward(stock):
        raise UnsafeError("they do not use transformers' common interface for experts")
    if (chosen := vars(module)["config"]._experts_implementation) not in _REPLACED:
        raise UnsafeError(_other_choice(chosen))
    if not getattr(module, "has_gate", True):
        raise UnsafeError("they have no gate")
    if getattr(module, "has_post_expert_norm", False):
        raise UnsafeError("each has a norm of its own")
    if "_apply_gate" in vars(module):
        raise UnsafeError("their gate was replaced on the instance")
    activation = gate_op(getattr(module, "act_fn", None))
    if activation is None and hasattr(module, "act_fn"):
        kind = getattr(module.act_fn, "__name__", type(module.act_fn).__name__)
        raise UnsafeError(f"their activation, {kind}, is neither SiLU nor the tanh GELU")
    style = _find_style(stock, tuple(settings_of(module).items()), activation, chosen or "eager")
    return Experts("experts", (Promise("experts", "moe_mlp"),), style)


@remembered
def _find_style(
    stock: Any, settings: tuple[tuple[str, Any], ...], activation: str | None, chosen: str
) -> ExpertsStyle:
    """From a stand-in with three small experts. Its whole forward pass must then give what ours would."""
    given = {"config": SimpleNamespace(_experts_implementation=chosen), "num_experts": 3}
    module = stand_in(stock, dict(settings) | given | {"act_fn": ACTIVATIONS.get(activation or "")})
    with probing():
        gating, named = find_gate(module), tuple(settings_of_gate(module).items())
        layout = module.is_transposed, module.has_bias
        style = ExpertsStyle(gating, *layout, stock.forward.__wrapped__, activation, named)
        gate_up, down, x = numbers(3, 16, 24, seed=1), numbers(3, 24, 8, seed=2), numbers(5, 24)
        biases = numbers(3, 16, seed=3) * style.biased, numbers(3, 24, seed=4) * style.biased
        for name, weight, bias in zip(("gate_up_proj", "down_proj"), (gate_up, down), biases, strict=True):
            vars(module)[name] = weight.mT.contiguous() if style.transposed else weight
            vars(module)[f"{name}_bias"] = bias
        weights, index = numbers(5, 3, seed=5).topk(2)
        hidden = gating.formula(torch.einsum("tkoi,ti->tko", gate_up[index], x) + biases[0][index])
        results = torch.einsum("tkoi,tki->tko", down[index], hidden) + biases[1][index]
        try:
            found = stock.forward(module, x, index, weights)
        except Exception:  # Code that we do not know can raise anything.
            found = None
    if not are_close(found, (results * weights[..., None]).sum(1)):
        raise UnsafeError("their forward is not a weighted sum of gated MLPs")
    return style
