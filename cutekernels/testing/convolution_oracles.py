"""The oracle of the causal convolution: each sample by itself, behind zeros."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels.testing.oracles import Dtypes, Output


def causal_conv1d(
    dtypes: Dtypes,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    lengths: Sequence[int] = (),
    **shaping: Any,
) -> dict[str, Output]:
    samples = input.split(list(lengths), 1) if lengths else [input]
    y = torch.cat([_convolved(sample, weight) for sample in samples], 1)
    if bias is not None:
        y = y + bias
    return {"y": Output(F.silu(y) if activation else y, dtypes["input"])}


def _convolved(sample: Tensor, weight: Tensor) -> Tensor:
    """Not by `F.conv1d`, which refuses an empty sample, and may round fp32 to TF32."""
    tokens, width = sample.shape[1], weight.shape[1]
    padded = F.pad(sample, (0, 0, width - 1, 0))
    return torch.stack([padded[:, tap : tap + tokens] * weight[:, tap] for tap in range(width)]).sum(0)
