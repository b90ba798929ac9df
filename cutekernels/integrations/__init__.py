"""Puts the ops into existing models. Nothing here imports transformers."""

from typing import Any

import torch

from cutekernels.integrations.changes import CHANGES
from cutekernels.integrations.classes import UnsafeError, patched_class


def revive(stock: Any, change: str) -> torch.nn.Module:
    """An empty patched module, or a stock one if the installed code no longer admits the change.

    Pickles of patched models name this function and the keys of CHANGES, so none of them may move.
    """
    try:
        CHANGES[change].prove(stock)
    except UnsafeError:
        return object.__new__(stock)
    patched = patched_class(stock, CHANGES[change])
    return object.__new__(patched)
