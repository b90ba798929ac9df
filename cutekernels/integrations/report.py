"""What `patch` changed, and what it left alone."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from cutekernels.dispatch.tables import Footnotes, Tabular


class Applied(NamedTuple):
    part: str  # The keyword of `patch` that asks for it.
    module: str  # As in `named_modules`.
    kind: str  # The name of its class.
    effect: str


class Skipped(NamedTuple):
    part: str
    module: str
    kind: str
    reason: str

    def __str__(self) -> str:
        return f"{self.part} of {self.module or 'the model'} ({self.kind}): {self.reason}"


@dataclasses.dataclass(frozen=True, repr=False)
class PatchReport(Tabular):
    """One entry for each module. It prints one line for each class."""

    applied: tuple[Applied, ...]
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...] = ()  # On the model as a whole.

    columns = ("part", "class", "modules", "outcome")
    nothing = "nothing to patch"

    def joined(self, other: "PatchReport") -> "PatchReport":
        notes = tuple(dict.fromkeys(self.notes + other.notes))
        return PatchReport(self.applied + other.applied, self.skipped + other.skipped, notes)

    def _rows(self, notes: Footnotes) -> Iterator[tuple[str, ...]]:
        lines = [(each.part, each.kind, f"patched: {each.effect}") for each in self.applied]
        lines += [(each.part, each.kind, f"skipped {notes.mark(each.reason)}") for each in self.skipped]
        for (part, kind, outcome), count in collections.Counter(lines).items():
            yield part, kind, str(count), outcome
        for note in self.notes:
            notes.add(note)
