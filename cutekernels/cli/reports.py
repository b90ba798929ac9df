"""What a command hands back, and how it is shown."""

import io
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from rich.console import Console

import cutekernels
from cutekernels._source import SOURCE_HASH
from cutekernels._versions import versions_beneath
from cutekernels.dispatch import backends
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.engines.cute import tuning

FORMAT = 1


class Outcome(NamedTuple):
    passed: bool
    verdict: str  # The last line.
    facts: dict[str, object]  # For the JSON report.
    parts: Sequence[object] = ()  # For the terminal.


class CommandError(Exception):
    """The command cannot do its job on this machine."""


def current_card() -> tuning.Card | None:
    return tuning.card_of(torch.device("cuda")) if torch.cuda.is_available() else None


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def require_cutedsl(arch: Arch) -> None:
    if refusal := backends.arch_refusal(CUTEDSL, arch):
        raise CommandError(f"{CUTEDSL} is not usable: {refusal.detail}")


def heading(command: str) -> dict[str, object]:
    """What every JSON report starts with."""
    card = current_card()
    where = {"card": card and card.name, "arch": card and str(card.arch)}
    return {"format": FORMAT, "command": command, **where, "versions": versions(), "source": SOURCE_HASH}


def versions() -> dict[str, str | None]:
    return {"cutekernels": cutekernels.__version__} | versions_beneath()


def terminal(width: int | None = None) -> Console:
    """A character that the output's encoding lacks is printed as its escape."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(highlight=False, markup=False, emoji=False, width=width)


def show(outcome: Outcome) -> None:
    console = terminal()
    for part in outcome.parts:
        console.print(part, soft_wrap=isinstance(part, str))
    console.print(outcome.verdict, style="green" if outcome.passed else "red", soft_wrap=True)
