"""Records that print as tables: in 80 columns, and in ASCII so that any output can take them."""

import io
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from rich.console import Group
    from rich.table import Table


class Tabular:
    """Shows as a table under `print`, at the prompt and in a rich console. Long texts go in its footnotes."""

    columns: ClassVar[tuple[str, ...]]
    nothing: ClassVar[str] = "no calls"  # In place of an empty table.

    def _rows(self, notes: "Footnotes") -> Iterable[tuple[str, ...]]:
        raise NotImplementedError

    def __rich__(self) -> "Group":
        from rich.console import Group
        from rich.text import Text

        notes = Footnotes()
        rows = list(self._rows(notes))
        return Group(table(self.columns, rows) if rows else Text(self.nothing), *notes.shown())

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


class Footnotes:
    """Says each text once, however many rows refer to it."""

    def __init__(self) -> None:
        self._marks: dict[str, str] = {}

    def mark(self, text: str) -> str:
        return self._marks.setdefault(text, f"[{len(self._marks) + 1}]")

    def add(self, text: str) -> None:
        """A note on the whole table."""
        self._marks[text] = "*"

    def shown(self) -> list["Table | str"]:
        return ["", table((), [(mark, text) for text, mark in self._marks.items()])] if self._marks else []


def table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> "Table":
    """Cells are text, never markup. One that is too wide is wrapped, and nothing is cut off."""
    from rich.box import Box
    from rich.table import Column, Table
    from rich.text import Text

    texts, titles = [list(map(Text, cells)) for cells in rows], list(titles)
    columns = (Column(Text(title), overflow="fold") for title in titles or [""] * len(texts[0]))
    ruled = Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
    result = Table(
        *columns, box=ruled, show_header=bool(titles), show_edge=False, padding=(0, 1, 0, 0), pad_edge=False
    )
    result.columns[0].no_wrap = all(len(cells[0]) <= 40 for cells in texts)  # Names read best whole.
    for cells in texts:
        result.add_row(*cells)
    return result
