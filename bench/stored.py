"""What the benchmarks' reports hold, and how an earlier run's is opened."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict, TypeVar, cast

from cutekernels._json import read_json
from cutekernels.cli.jobs.results import JobResult

FORMAT = 1
RESULTS = Path(__file__).parent / "results"

T = TypeVar("T")


class Timed(TypedDict, total=False):
    """One case of an op. Times are in microseconds, and memory is in MiB."""

    op: str
    shape: Sequence[int]
    floor: float


class RaceResult(Timed, total=False):
    passes: int
    use: str
    times: dict[str, float | str | None]  # An error's text, or None for a contender that takes no part.
    memory: dict[str, float]


class SweepResult(Timed, total=False):
    dtype: str
    time: float
    ten_times: float
    cutekernels: float
    eager: float
    error: str


class Step(TypedDict, total=False):
    model: str
    contender: str
    milliseconds: float
    gibibytes: float
    first_step_seconds: float
    first_loss: float
    last_loss: float
    error: str


class LoraPass(TypedDict):
    setting: dict[str, Any]
    layers: int
    milliseconds: list[float]  # This and the next are with no adapters, and then with them.
    kernels: list[int]


class Curve(TypedDict):
    precision: str
    dequantised: bool
    losses: dict[int, float]  # By step, which JSON turns into text.


class ModelType(TypedDict, total=False):
    type: str
    outcome: str
    causal: bool
    parts: dict[str, str]
    ops: list[str]
    skipped: list[str]
    problem: str


class Report(TypedDict, total=False):
    format: int
    card: str
    versions: dict[str, str]
    source: str
    repeats: int
    seed: int
    start: int
    races: list[RaceResult]
    host: dict[str, dict[str, float]]
    sweep: list[SweepResult]
    small: list[SweepResult]
    steps: list[Step]
    jobs: list[JobResult]
    passes: list[LoraPass]
    rules: dict[str, dict[str, dict[str, float]]]  # Microseconds by case, contender and pass.
    curves: list[Curve]
    census: list[ModelType]


def use_or_exit(parser: argparse.ArgumentParser, path: Path, section: str, use: Callable[[Report], T]) -> T:
    """Calls `use` on a report that has this section. Damage shows as an error in that call."""
    try:
        report = read_json(path)
    except (OSError, ValueError) as error:
        parser.error(f"cannot show {path}: {error}")
    if not isinstance(report, dict) or report.get("format") != FORMAT or section not in report:
        parser.error(f"cannot show {path}: it is not a report of {section} in format {FORMAT}")
    try:
        return use(cast(Report, report))
    except KeyError as error:
        parser.error(f"cannot show {path}: {error.args[0]} is missing")
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        parser.error(f"cannot show {path}: it has a wrong value ({error})")
