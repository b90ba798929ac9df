"""Each op's definition in plain PyTorch, differentiated by autograd. Nothing here comes from `ops/`.

An oracle is given its tensors in the working precision, and their true dtypes by name. In float64 it is
the truth; in float32 it is the formula whose error sets the tolerance.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Dtypes = Mapping[str, torch.dtype]


class Output(NamedTuple):
    value: Tensor
    dtype: torch.dtype
    exact: bool = False  # Whether the op must give these very bits.


def _rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds the values, and lets the gradient through as it is."""
    return tensor.detach().to(dtype).to(tensor.dtype) + (tensor - tensor.detach())


def rms_norm(
    dtypes: Dtypes,
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: str = "fp32",
    in_place: bool = False,
    row_mask: Tensor | None = None,
) -> dict[str, Output]:
    if row_mask is not None:
        x = x.masked_fill(~row_mask[..., None], 1.0)
    y = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    # This rounding counts as the formula's error: a value near a tie may go either way.
    if casting_mode == "llama" and x.dtype != torch.float64:
        y = _rounded(y, dtypes["x"])
    if weight is not None:
        y = y * (offset + weight)
    if row_mask is not None:
        y = y.masked_fill(~row_mask[..., None], 0.0)
    return {"y": Output(y, dtypes["x"])}


def fused_add_rms_norm(dtypes: Dtypes, x: Tensor, residual: Tensor, **others: Any) -> dict[str, Output]:
    dtype = torch.promote_types(dtypes["x"], dtypes["residual"])
    s = _rounded(x + residual, dtype)
    y = rms_norm({"x": dtype}, s, **others)["y"].value
    return {"y": Output(y, dtypes["x"]), "s": Output(s, dtype, exact=True)}
