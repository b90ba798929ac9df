"""Checks that a stock function computes what its replacement does, on a small input on the CPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels.integrations.classes import UnsafeError
from cutekernels.integrations.families import NormStyle


def probe_norm(stock: Any, style: NormStyle) -> None:
    with _probing("its forward is not the family's RMSNorm"):
        module, x, weight, eps = object.__new__(stock), _numbers(3, 8), _numbers(8), 0.25
        Module.__init__(module)
        vars(module).update({"weight": weight, style.eps: eps})
        normed = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
        torch.testing.assert_close(stock.forward(module, x), normed * (style.offset + weight))


def probe_rotation(rotate: Any) -> None:
    with _probing("its apply_rotary_pos_emb is not the usual rotation"):
        (q, k), (cos, sin) = _numbers(2, 2, 3, 3, 4), _numbers(2, 2, 3, 4)
        for heads in (1, 2):
            for x, y in zip((q, k), rotate(q, k, cos, sin, unsqueeze_dim=heads), strict=True):
                turned = torch.cat([-x[..., 2:], x[..., :2]], -1)
                torch.testing.assert_close(y, x * cos.unsqueeze(heads) + turned * sin.unsqueeze(heads))


def probe_loss(loss: Any) -> None:
    with _probing("its loss_function is not the cross-entropy of the next token"):
        logits, labels = _numbers(1, 4, 5), torch.tensor([[0, 3, -100, 1]], device="cpu")
        total = -logits[0, [0, 2], [3, 1]].sum() + logits[0, [0, 2]].logsumexp(-1).sum()
        torch.testing.assert_close(loss(logits, labels, 5), total / 2)
        torch.testing.assert_close(loss(logits, labels, 5, num_items_in_batch=7), total / 7)


def _numbers(*shape: int) -> Tensor:
    """Irregular, yet not drawn from the user's random generator."""
    return (
        torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu").square().cos().view(shape)
    )


@contextlib.contextmanager
def _probing(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Code that we do not know can raise anything.
        raise UnsafeError(failure) from error
