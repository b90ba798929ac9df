"""The oracles of the gated norm and of the gates, as `oracles.py` describes them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels.testing.oracles import Dtypes, Output, rms_norm


def _sigmoid(x: Tensor) -> Tensor:
    """`torch.sigmoid` finds its slope from `1 - y`, which cancels for a large argument, even in float64."""
    return F.logsigmoid(x).exp()


def gated_rms_norm(
    dtypes: Dtypes, input: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, activation: str = "silu"
) -> dict[str, Output]:
    normed = rms_norm({"x": dtypes["input"]}, input, weight, eps)["y"].value
    return {"y": Output(normed * (F.silu if activation == "silu" else _sigmoid)(gate), dtypes["input"])}


def sigmoid_gate(dtypes: Dtypes, gate: Tensor, x: Tensor) -> dict[str, Output]:
    return {"y": Output(x * _sigmoid(gate), dtypes["x"])}


def delta_gates(dtypes: Dtypes, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> dict[str, Output]:
    log_decay = a_log.exp() * F.logsigmoid(-(a + dt_bias))
    return {"log_decay": Output(log_decay, torch.float32), "beta": Output(_sigmoid(b), dtypes["b"])}
