"""Puts the ops into existing models. Nothing here imports transformers."""

from cutekernels.integrations import changes  # noqa: F401  `revive` finds each change that this defines.
from cutekernels.integrations.classes import revive

__all__ = ["revive"]
