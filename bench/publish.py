"""Write the tables of docs/speed.md, and draw its charts, from the reports in bench/results/."""

import argparse
import contextlib
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.table import Table

from bench import chart, convergence, delta_rule, heads, lora, report
from bench.jobs.results import gpu_table, our_table, peak_table
from bench.step import __main__ as steps
from bench.step import chart as step_chart
from bench.stored import RESULTS, RaceResult, Report
from cutekernels._json import read_json

DOCS = Path(__file__).parent.parent / "docs"

_CHARTS = (
    (chart.main, ("h100-rows.json", "h100-fused.json"), "h100-ops.svg"),
    (step_chart.main, ("h100-step.json", "h100-fp8.json"), "h100-step.svg"),
)
_TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)


def _tables(results: Path) -> Iterator[Table]:
    """In the page's order. A case that two reports have is shown once, from the first that is read here."""
    shown: set[str] = set()

    def read(name: str) -> Report:
        return read_json(results / f"h100-{name}.json")

    def races(group: str, *names: str) -> list[RaceResult]:
        every = (race for name in names for race in report.with_best_floors(read(name)["races"]))
        new = [race for race in every if race["op"] in report.GROUPS[group]]
        new = [race for race in new if report.title(race) not in shown]
        shown.update(map(report.title, new))
        return new

    yield our_table(read("jobs")["jobs"])
    yield peak_table(read("least")["jobs"])
    yield lora.pass_table(read("lora")["passes"])
    yield gpu_table(read("qlora")["jobs"])
    yield delta_rule.rule_table(read("delta-rule")["rules"])
    bf16 = read("step")["steps"]
    yield steps.step_table(bf16)
    contenders = {step["contender"] for step in bf16}
    yield steps.step_table([step for step in read("fp8")["steps"] if step["contender"] not in contenders])
    yield convergence.loss_table(read("convergence")["curves"])
    yield report.time_table(races("Layer ops", "rows"))
    yield report.time_table(races("Losses", "rows"))
    yield report.host_table(read("rows")["host"])
    for names in (["fused"], ["products", "fresh"]):
        losses = races("Fused linear losses", *names)
        yield report.time_table(losses)
        yield report.memory_table(losses)
    yield heads.head_table(read("heads")["races"])
    yield report.time_table(races("Gated MLPs", "products", "fresh"))
    yield report.time_table(races("Experts", "experts", "fresh"))


def with_tables(page: str, results: Path) -> str:
    """Its tables up to the method are those of the reports in `results`."""
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        report.terminal().print(*_tables(results))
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
        page.write_text(with_tables(page.read_text("utf-8"), RESULTS), "utf-8")
    except (OSError, ValueError) as error:
        parser.error(f"cannot renew {page}: {error}")
    for draw, names, picture in _CHARTS:
        draw([*(str(RESULTS / name) for name in names), str(DOCS / picture)])
    return 0


if __name__ == "__main__":
    sys.exit(main())
