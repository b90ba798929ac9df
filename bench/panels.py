"""A chart of workloads, with a panel for each figure and a bar for each contender."""

import argparse
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from bench import chart
from bench.stored import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Workloads = dict[str, dict[str, dict[str, float]]]  # By workload, bar and figure.

_FILLED = 0.81  # Of a workload's band.
_INCHES_FOR_A_BAR, _LEGEND_COLUMNS = 0.55 / 3, 3


class Panel(NamedTuple):
    figure: str
    label: str
    format: str


PEAK = Panel("gibibytes", "peak GiB", "{:.1f}")


class Layout(NamedTuple):
    title: str  # It has a field for the card.
    panels: tuple[Panel, ...]
    colours: Mapping[str, str]  # By bar.


def draw_reports(
    parser: argparse.ArgumentParser,
    argv: list[str] | None,
    section: str,
    workloads: Callable[[Report], Workloads],
    layout: Layout,
) -> int:
    found, card, path = chart.read_arguments(parser, argv, section, workloads)
    if not found:
        parser.error(f"no {section.removesuffix('s')} was finished")
    try:
        chart.save(_figure(found, card, layout), path)
    except (ImportError, OSError) as error:
        parser.error(f"cannot draw {path}: {error}")
    return 0


def _figure(found: Workloads, card: str, layout: Layout) -> "Figure":
    from matplotlib.figure import Figure

    colours = {
        bar: each for bar, each in layout.colours.items() if any(bar in bars for bars in found.values())
    }
    figure = Figure(figsize=(10, 1 + _INCHES_FOR_A_BAR * len(colours) * len(found)), layout="constrained")
    height = _FILLED / len(colours)
    for axes, panel in zip(figure.subplots(1, len(layout.panels), sharey=True), layout.panels, strict=True):
        for place, (bar, colour) in enumerate(colours.items()):
            offset = (place - (len(colours) - 1) / 2) * height
            sizes = {
                at + offset: bars[bar][panel.figure] for at, bars in enumerate(found.values()) if bar in bars
            }
            drawn = axes.barh(list(sizes), list(sizes.values()), height, color=colour, label=bar)
            axes.bar_label(drawn, fmt=panel.format, fontsize=8, padding=2)
        axes.set(xlabel=panel.label, ylim=(len(found) - 0.5, -0.5))
        axes.set_yticks(range(len(found)), found, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(layout.title.format(card=card), parse_math=False)
    entries = axes.get_legend_handles_labels()
    figure.legend(*entries, frameon=False, loc="outside lower center", ncols=_LEGEND_COLUMNS)
    return figure
