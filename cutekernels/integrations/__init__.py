"""Puts the ops into existing models. Nothing here imports transformers, PEFT or TRL."""

from cutekernels.integrations import survey  # noqa: F401  `revive` finds each kind of change that this imports.
from cutekernels.integrations.classes import revive

__all__ = ["revive"]
