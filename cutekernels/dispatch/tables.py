"""Records that print as tables."""

import io
import shutil
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from rich.table import Table


class Tabular:
    """Shows as a table under `print`, at the prompt and in a rich console."""

    columns: ClassVar[tuple[str, ...]]
    nothing: ClassVar[str] = "no calls"  # In place of an empty table.

    def _cells(self) -> Iterable[tuple[str, ...]]:
        raise NotImplementedError

    def __rich__(self) -> "Table":
        from rich import box
        from rich.table import Column, Table
        from rich.text import Text

        *short, last = self.columns
        columns = [*(Column(name, no_wrap=True) for name in short), Column(last, overflow="fold")]
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for cells in self._cells():
            table.add_row(*map(Text, cells))
        return table

    def __repr__(self) -> str:
        from rich.console import Console

        table = self.__rich__()
        if not table.row_count:
            return self.nothing
        text = io.StringIO()
        width = max(shutil.get_terminal_size((200, 24)).columns, 100)
        Console(file=text, width=width, color_system=None, force_jupyter=False).print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
