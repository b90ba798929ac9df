"""Draw a report's races as a chart: cutekernels and the best peer, each as a multiple of the floor."""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

from bench import report, stored
from bench.cases import HEADLINE

OURS, PEER = "#1a7f37", "#8c959f"
_STYLES = {"cutekernels": OURS, "best peer": PEER}


def draw(results: report.Report, path: Path) -> None:
    from matplotlib.figure import Figure

    races = [race for race in results["races"] if (race["op"], tuple(race["shape"])) in HEADLINE]
    races = [race for race in races if _STYLES.keys() <= report.ratios(race).keys()]
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    axes = figure.subplots()
    for offset, (name, colour) in zip((-0.2, 0.2), _STYLES.items(), strict=True):
        heights = [report.ratios(race)[name] for race in races]
        label = f"{name}: geometric mean {statistics.geometric_mean(heights):.2f}"
        axes.bar([place + offset for place in range(len(races))], heights, 0.4, color=colour, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(races)), map(report.title, races), rotation=45, ha="right", fontsize=7)
    axes.set(title=f"Forward plus backward on an {results['card']}; lower is faster", ylabel="time ÷ floor")
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", ncols=2)
    save(figure, path)


def save(figure: Any, path: Path) -> None:
    """As an SVG whose text stays text, and which has the same bytes each time."""
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cutekernels"}):
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})


def read_arguments(
    parser: argparse.ArgumentParser, argv: list[str] | None, section: str
) -> tuple[argparse.Namespace, list[report.Report]]:
    parser.add_argument("report", type=Path, nargs="+", help=f"JSON of {section}, from one kind of card")
    parser.add_argument("chart", type=Path, help="the SVG to write")
    args = parser.parse_args(argv)
    reports = [stored.open_or_exit(parser, path, section) for path in args.report]
    if len(cards := sorted({each["card"] for each in reports})) > 1:
        parser.error(f"the reports are of different cards: {', '.join(cards)}")
    return args, reports


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    args, reports = read_arguments(parser, argv, "races")
    results = reports[0] | {
        "races": [race for each in reports for race in report.with_best_floors(each["races"])]
    }
    try:
        draw(results, args.chart)
    except statistics.StatisticsError:
        parser.error("no race was finished by both cutekernels and a peer")
    except (ImportError, OSError) as error:
        parser.error(f"cannot draw {args.chart}: {error}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
