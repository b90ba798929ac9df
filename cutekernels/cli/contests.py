"""The race among one kernel's legal tiles, and how its winner is checked, stored and shown."""

import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from rich.table import Table

import cutekernels as ck
from cutekernels._compiling import compile_all
from cutekernels._terminal import in_one_line
from cutekernels.cli.reports import CommandError, device
from cutekernels.cli.trial import is_guarded
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.dispatch.tables import table
from cutekernels.engines.cute import tuning
from cutekernels.engines.cute.gemm.plan import GemmPlan
from cutekernels.engines.cute.gemm.tile import Tile
from cutekernels.engines.cute.kernel import KERNELS
from cutekernels.engines.cute.plan import Key
from cutekernels.testing import parity
from cutekernels.testing.builds import launches
from cutekernels.testing.cases import Case
from cutekernels.testing.timing import device_microseconds

LEAST_GAIN = 0.01  # Less than this is within the noise, and the built-in plan is kept.
_REPEATS, _FINALISTS, _FINAL_ROUNDS = 7, 3, 3
_VERIFIED_ELEMENTS = 2**24  # Enough rows for many turns of a persistent grid, and few enough for float64.
_VERIFIED_WIDTH, _STAND_IN_SIZE = 4096, 64
# These kernels take too little of their ops' time.
_TOO_SHORT = ("scaling.", "linear_loss.merge", "experts.count", "experts.place")


class Contest(NamedTuple):
    case: Case
    key: Key
    tiles: list[Any]  # The built-in one first.

    @property
    def is_gemm(self) -> bool:
        return isinstance(self.tiles[0], Tile)


class Decision(NamedTuple):
    key: Key
    winner: Any = None
    built_in: float | None = None  # Its microseconds, as are those of the best.
    best: float | None = None
    problem: str | None = None

    @property
    def facts(self) -> dict[str, Any]:
        plan = self.winner and str(self.winner)
        times = {"built_in": self.built_in, "best": self.best}
        return self.key._asdict() | times | {"plan": plan, "problem": self.problem}


def find(cases: list[Case], arch: Arch, most: int) -> list[Contest]:
    found = {}
    for case in cases:
        for plan, *_ in launches(case, str(arch)):
            if (key := plan.key) not in found and not key.kernel.startswith(_TOO_SHORT):
                timed = case if isinstance(plan, GemmPlan) else _lighter(case, key, arch)
                found[key] = Contest(timed, key, KERNELS[key.kernel].candidates(key, arch)[:most])
    return list(found.values())


def _lighter(case: Case, key: Key, arch: Arch) -> Case:
    """The real matmuls would drown a row kernel's time, so the size that it does not have is made small."""
    if not case.op.has_matmuls:
        return case
    # The remainder keeps the form.
    hidden, width = (_STAND_IN_SIZE + size % 8 for size in (case.hidden, case.shape[-1]))
    light = dataclasses.replace(case, hidden=hidden)
    return light if _runs(light, key, arch) else dataclasses.replace(case, shape=(*case.shape[:-1], width))


def decides_form(contest: Contest, arch: Arch) -> bool:
    """Some GEMMs only follow the form that another has chosen for their op."""
    with tuning.trying({contest.key: dataclasses.replace(contest.tiles[0], library=True)}):
        return not _runs(contest.case, contest.key, arch)


def _runs(case: Case, key: Key, arch: Arch) -> bool:
    return any(launch[0].key == key for launch in launches(case, str(arch)))


def compiled(contests: list[Contest], arch: Arch, workers: int) -> list[Contest]:
    """Without the rivals that the compiler refuses."""
    entrants = []
    for contest in contests:
        for tile in contest.tiles:
            with tuning.trying({contest.key: tile}):
                found = launches(contest.case, str(arch))
            entrants += [(contest.key, tile, launch) for launch in found if launch[0].key == contest.key]
    failures = compile_all([launch for _, _, launch in entrants], arch, workers)
    refused = {(key, tile): why for (key, tile, _), why in zip(entrants, failures, strict=True) if why}
    for _, key, (usual, *_) in contests:
        if why := refused.get((key, usual)):  # Then a rival's failure says nothing of that rival.
            raise CommandError(f"nothing more was tuned: the built-in plan for {key} did not compile: {why}")
    return [
        Contest(case, key, [usual, *(tile for tile in others if (key, tile) not in refused)])
        for case, key, (usual, *others) in contests
    ]


def decide(contest: Contest, arch: Arch) -> Decision:
    decision = Decision(contest.key)
    try:
        times = _race(contest)
        usual, winner = _incumbent(contest, arch), min(times, key=times.__getitem__)
        if times[winner] > (1 - LEAST_GAIN) * times[usual]:
            winner = usual
        decision = Decision(contest.key, winner, times[usual], times[winner])
        with tuning.trying({contest.key: winner}):
            _verify(contest, arch)
    except Exception as error:
        return decision._replace(problem=in_one_line(error))
    return decision


def keep(card: tuning.Card, decision: Decision, stamp: tuning.Stamp | None = None) -> dict[str, Any]:
    try:
        if not decision.problem:
            tuning.store(card, decision.key, decision.winner, stamp)
    except (OSError, tuning.TuningFileError) as error:
        decision = decision._replace(problem=str(error))
    return decision.facts


def problems_in(results: list[dict[str, Any]]) -> list[str]:
    return ["{op} ({kernel}): {problem}".format(**each) for each in results if each["problem"]]


def table_of(results: list[dict[str, Any]]) -> Table:
    def row(result: dict[str, Any]) -> tuple[str, ...]:
        times = (f"{result[name]:.1f} us" if result[name] else "-" for name in ("built_in", "best"))
        kernel = "{op}\n{kernel}\n{width} x {dtype}".format(**result)
        return kernel, *times, "not stored" if result["problem"] else result["plan"]

    return table(("kernel", "built-in", "tuned", "plan"), map(row, results))


def _incumbent(contest: Contest, arch: Arch) -> Any:
    """What runs if nothing is stored. Where the main loop is guarded, that is the library form."""
    is_off = contest.is_gemm and is_guarded(arch)
    return next(tile for tile in contest.tiles if not is_off or tile.library)


def _race(contest: Contest) -> dict[Any, float]:
    """The finalists' times for both passes. They take turns, because clocks drift."""
    both_passes, (usual, *others) = _both_passes(contest.case), contest.tiles

    def time(tile: object) -> float:
        with tuning.trying({contest.key: tile}), ck.use_backend(CUTEDSL):
            both_passes()
            return device_microseconds(both_passes, _REPEATS)

    finalists = [usual, *sorted(others, key=time)[:_FINALISTS]]
    rounds = [[time(tile) for tile in finalists] for _ in range(_FINAL_ROUNDS)]
    return dict(zip(finalists, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _both_passes(case: Case) -> Callable[[], object]:
    given = case.arguments(device())

    def forward() -> parity.Results:
        return parity.named_outputs(case, case.op.function(**given))

    upstream = case.upstream(parity.named_outputs(case, case.op.function(**case.arguments("meta"))), device())
    return lambda: parity.differentiate(forward(), given, upstream)


def _verify(contest: Contest, arch: Arch) -> None:
    """Against float64: on aligned rows and on realigned ones, which the same tile will serve."""

    def shrunk(case: Case, *shape: int) -> Case:
        smaller = dataclasses.replace(case, shape=shape)
        return smaller if _runs(smaller, contest.key, arch) else case

    case, (*rows, width) = contest.case, contest.case.shape
    if case.op.has_matmuls:  # A vocabulary's weights would take tens of GiB. The remainder keeps the form.
        case = shrunk(case, *rows, min(width, _VERIFIED_WIDTH + width % 8))
    batch, *rest = case.shape
    case = shrunk(case, min(max(_VERIFIED_ELEMENTS // math.prod(rest), 2), batch), *rest)
    for views in (case.views, dict.fromkeys(case.rows, "one-in")):
        parity.check_accuracy(dataclasses.replace(case, views=views), CUTEDSL, device())
