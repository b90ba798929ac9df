"""Time shapes beyond the raced ones: seeded widths in each dtype, ten times the rows, and small batches."""

import argparse
import itertools
import random
import sys
from collections.abc import Iterator

import torch

from bench import entries, report, stored
from bench.cases import RACES, Race
from bench.contenders import OURS
from bench.schedule import attempt
from cutekernels._compiling import compile_all, launches_in
from cutekernels._terminal import progress
from cutekernels.cli.arguments import add_workers
from cutekernels.cli.reports import current_card
from cutekernels.core.sizes import ceil_div
from cutekernels.dispatch.records import dtype_name
from cutekernels.testing.builds import explained
from cutekernels.testing.table.common import DTYPES
from cutekernels.testing.timing import device_microseconds

INPUT_BYTES = 128 * 2**20
NEAR_THE_FLOOR = 1.25
REPEATS = 21

_HIDDEN = (
    64,
    128,
    576,
    768,
    896,
    1024,
    1536,
    2048,
    2304,
    2560,
    3072,
    3584,
    4096,
    5120,
    5376,
    7168,
    8192,
    16384,
)
_MLP = (1536, 3072, 4864, 8960, 11008, 14336, 18944, 21504, 28672)
_VOCABULARY = (32000, 32064, 49152, 50257, 100352, 128256, 151936, 200064, 256000, 262144)
# Real models' widths, and the widest that is drawn at random. Beyond it the norms are Triton's.
_WIDTHS = {
    **dict.fromkeys(["rms_norm", "fused_add_rms_norm", "layer_norm"], (_HIDDEN, 2**17)),
    **dict.fromkeys(["swiglu", "geglu"], (_MLP, 2**18)),
    "softmax": (_HIDDEN + _VOCABULARY, 2**18),
    **dict.fromkeys(["cross_entropy", "logprob", "kl_div", "jsd"], (_VOCABULARY, 2**18)),
}
_SMALL = {"rms_norm": 4096, "layer_norm": 4096, "softmax": 4096, "swiglu": 14336, "cross_entropy": 128256}
_PASSES = {race.op: race.passes for race in RACES}
_GRAPH_STEPS = 20


def drawn_races(seed: int) -> Iterator[Race]:
    """For each op and dtype: two widths of real models, an odd one, and any other."""
    draw = random.Random(seed)
    for (op, (real, widest)), dtype in itertools.product(_WIDTHS.items(), DTYPES):
        odd, other = (int(64 * (widest / 64) ** draw.random()) for _ in range(2))
        for width in (*draw.sample(real, 2), odd | 1, other):
            yield Race(op, (ceil_div(INPUT_BYTES, width * dtype.itemsize), width), _PASSES[op], dtype=dtype)


def small_races() -> list[Race]:
    return [
        Race(op, (rows, width), _PASSES[op]) for op, width in _SMALL.items() for rows in (1, 4, 16, 64, 256)
    ]


def _time_drawn(race: Race, grows: bool) -> stored.SweepResult:
    entries.check_entry(OURS, race)
    found = stored.SweepResult(
        floor=entries.time_floor(race, REPEATS), time=entries.time_entry(OURS, race, REPEATS)
    )
    if grows:  # Too large for the check in float64, which the smaller case has had.
        entry = entries.Entry(OURS, race._replace(shape=(10 * race.shape[0], race.shape[1])))
        with entry.selected():
            entry.step()
            found["ten_times"] = device_microseconds(entry.step, REPEATS)
    return found


def _time_replay(name: str, race: Race) -> float:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        entry = entries.Entry(name, race)
        with entry.selected():
            entry.check()
            with torch.cuda.graph(graph, stream=stream):
                for _ in range(_GRAPH_STEPS):
                    entry.step()
        microseconds = device_microseconds(graph.replay, REPEATS)
    graph.reset()  # Left to the garbage collector, this could happen during a later capture, and spoil it.
    return microseconds / _GRAPH_STEPS


def _time_small(race: Race) -> stored.SweepResult:
    return {"cutekernels": _time_replay(OURS, race), "eager": _time_replay("eager", race)}


def _entry(race: Race, found: stored.SweepResult | str) -> stored.SweepResult:
    facts = stored.SweepResult(op=race.op, shape=race.shape, dtype=dtype_name(race.dtype))
    torch.cuda.empty_cache()
    return facts | (stored.SweepResult(error=found) if isinstance(found, str) else found)


def show(results: stored.Report) -> None:
    console = report.terminal()
    console.print(report.heading(results))
    drawn = report.table("case", "dtype", "floor µs", "time ÷ floor", "ten times the rows ÷ time")
    timed = [each for each in results["sweep"] if "error" not in each]
    for each in timed:
        growth = f"{each['ten_times'] / each['time']:.2f}" if "ten_times" in each else "-"
        ratio = f"{each['time'] / each['floor']:.2f}"
        drawn.add_row(report.title(each), each["dtype"], f"{each['floor']:.0f}", ratio, growth)
    near = sum(each["time"] <= NEAR_THE_FLOOR * each["floor"] for each in timed)
    console.print(
        drawn, f"{near} of {len(results['sweep'])} cases are within {NEAR_THE_FLOOR} times the floor"
    )
    small = report.table("in a CUDA graph", "cutekernels µs", "eager µs")
    for each in results["small"]:
        if "error" not in each:
            small.add_row(report.title(each), f"{each['cutekernels']:.1f}", f"{each['eager']:.1f}")
    console.print(small)
    for each in (*results["sweep"], *results["small"]):
        if "error" in each:
            console.print(f"{report.title(each)} in {each['dtype']} failed: {each['error']}")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    report.declare_files(parser, "sweep.json")
    add_workers(parser)
    args = parser.parse_args(argv)
    if args.show:
        stored.use_or_exit(parser, args.show, "sweep", show)
        return 0
    report.check_destination(parser, args.json)
    if (card := current_card()) is None:
        parser.error("the benchmark needs an NVIDIA GPU, and PyTorch sees none")

    drawn, small = list(drawn_races(args.seed)), small_races()
    calls = (call for race in drawn + small for call in explained(race.case, str(card.arch)))
    compile_all(launches_in(calls), card.arch, args.workers)
    results = report.describe_run(REPEATS) | {"seed": args.seed, "sweep": [], "small": []}
    for index, race in enumerate(progress(drawn, "widths", len(drawn))):
        results["sweep"].append(_entry(race, attempt(_time_drawn, race, index % 5 == 0)))
    for race in progress(small, "small batches", len(small)):
        results["small"].append(_entry(race, attempt(_time_small, race)))
    report.save(results, args.json)
    show(results)
    return int(any("error" in each for each in (*results["sweep"], *results["small"])))


if __name__ == "__main__":
    sys.exit(main())
