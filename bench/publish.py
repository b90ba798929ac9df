"""Write the tables of docs/speed.md, and draw the charts, from the reports beside them."""

import argparse
import contextlib
import io
import re
import sys
from pathlib import Path

from bench import __main__ as races
from bench import chart, convergence, heads
from bench.step import __main__ as steps
from bench.step import chart as step_chart

DOCS = Path(__file__).parent.parent / "docs"

# In the order of their tables, each with the command that shows it.
_REPORTS = {
    "h100-rows.json": races.main,
    "h100-fused.json": races.main,
    "h100-heads.json": heads.main,
    "h100-products.json": races.main,
    "h100-experts.json": races.main,
    "h100-fresh.json": races.main,
    "h100-step.json": steps.main,
    "h100-fp8.json": steps.main,
    "h100-convergence.json": convergence.main,
}
_CHARTS = {
    ("h100-rows.json", "h100-fused.json", "h100-ops.svg"): chart.main,
    ("h100-step.json", "h100-fp8.json", "h100-step.svg"): step_chart.main,
}
_TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)


def with_tables(page: str, docs: Path) -> str:
    """Its tables up to the method are those of the reports in `docs`."""
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        for name, show in _REPORTS.items():
            show(["--show", str(docs / name)])
    tables = [_compact(table) for table in _TABLE.findall(shown.getvalue())]
    figures, *method = page.partition("## Method")
    if (count := len(_TABLE.findall(figures))) != len(tables):
        raise ValueError(f"the page has {count} tables of figures, and the reports make {len(tables)}")
    return "".join([_TABLE.sub(lambda _: tables.pop(0), figures), *method])


def _compact(table: str) -> str:
    return re.sub(r"-{3,}", "---", re.sub(r" +", " ", table))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__)
    parser.parse_args(argv)
    page = DOCS / "speed.md"
    try:
        page.write_text(with_tables(page.read_text("utf-8"), DOCS), "utf-8")
    except (OSError, ValueError) as error:
        parser.error(f"cannot renew {page}: {error}")
    for names, draw in _CHARTS.items():
        draw([str(DOCS / name) for name in names])
    return 0


if __name__ == "__main__":
    sys.exit(main())
