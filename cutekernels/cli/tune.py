"""Time the legal plans on this card, verify each winner, and keep it for later processes."""

import argparse
import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import cutekernels as ck
from cutekernels.cli import arguments
from cutekernels.cli.reports import (
    CommandError,
    Outcome,
    current_card,
    device,
    first_line,
    progress,
    require_cutedsl,
)
from cutekernels.cli.workers import compile_all
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.dispatch.tables import table
from cutekernels.engines.cute import cache, tuning
from cutekernels.engines.cute.gemm.plan import GemmPlan
from cutekernels.engines.cute.kernel import KERNELS
from cutekernels.engines.cute.occupancy import on_card
from cutekernels.engines.cute.plan import Key
from cutekernels.testing import parity
from cutekernels.testing.builds import launches
from cutekernels.testing.cases import Case
from cutekernels.testing.timing import device_microseconds

LEAST_GAIN = 0.01  # Less than this is within the noise, and the built-in plan is kept.
_REPEATS, _FINALISTS, _FINAL_ROUNDS = 7, 3, 3
_VERIFIED_ELEMENTS = 2**24  # Enough rows for many turns of a persistent grid, and few enough for float64.
_STAND_IN_SIZE = 64
# These kernels take too little of their ops' time.
_TOO_SHORT = ("scaling.", "linear_loss.merge", "experts.count", "experts.place")


class _Contest(NamedTuple):
    case: Case
    key: Key
    tiles: list[Any]  # The built-in one first.


def declare(parser: argparse.ArgumentParser) -> None:
    arguments.add_call(parser)
    parser.add_argument(
        "--candidates",
        type=arguments.count,
        default=24,
        help="the most for each kernel; default: %(default)s",
    )
    arguments.add_workers(parser)


def run(args: argparse.Namespace) -> Outcome:
    recipes, card = arguments.recipes(args), current_card()
    if card is None:
        raise CommandError("nothing was tuned: PyTorch sees no NVIDIA GPU")
    require_cutedsl(card.arch)
    if problem := tuning.write_problem() or cache.write_problem():
        raise CommandError(f"nothing was tuned: {problem}")

    arch = on_card(card.arch, torch.device(device()))
    contests = _contests([recipe.case for recipe in recipes], arch, args.candidates)
    if not contests:
        raise CommandError(f"nothing was tuned: {CUTEDSL} has no kernel for any of these calls")
    contests = _compiled(contests, card.arch, args.workers)
    results = [_decide(contest, card) for contest in progress(contests, "timing", len(contests))]

    rows = table(("kernel", "built-in", "tuned", "plan"), map(_row, results))
    problems = ["FAILED {op} ({kernel}): {problem}".format(**each) for each in results if each["problem"]]
    kept = len(results) - len(problems)
    verdict = f"{kept} of {len(results)} plans for {card.name} were verified and stored in {tuning.path()}"
    return Outcome(not problems, verdict, {"file": str(tuning.path()), "plans": results}, [rows, *problems])


def _row(result: dict[str, Any]) -> tuple[str, ...]:
    times = (f"{result[name]:.1f} us" if result[name] else "-" for name in ("built_in", "best"))
    return (
        "{op}\n{kernel}\n{width} x {dtype}".format(**result),
        *times,
        "not stored" if result["problem"] else result["plan"],
    )


def _contests(cases: list[Case], arch: Arch, most: int) -> list[_Contest]:
    found = {}
    for case in cases:
        for plan, *_ in launches(case, str(arch)):
            if (key := plan.key) not in found and not key.kernel.startswith(_TOO_SHORT):
                timed = case if isinstance(plan, GemmPlan) else _lighter(case, key, arch)
                found[key] = _Contest(timed, key, KERNELS[key.kernel].candidates(key, arch)[:most])
    return list(found.values())


def _lighter(case: Case, key: Key, arch: Arch) -> Case:
    """The real products would drown a row kernel's time, so the size that it does not have is made small."""
    if not case.op.has_products:
        return case
    # The remainder keeps the form.
    hidden, width = (_STAND_IN_SIZE + size % 8 for size in (case.hidden, case.shape[-1]))
    light = dataclasses.replace(case, hidden=hidden)
    return light if _runs(light, key, arch) else dataclasses.replace(case, shape=(*case.shape[:-1], width))


def _runs(case: Case, key: Key, arch: Arch) -> bool:
    return any(launch[0].key == key for launch in launches(case, str(arch)))


def _compiled(contests: list[_Contest], arch: Arch, workers: int) -> list[_Contest]:
    """Without the rivals that the compiler refuses."""
    entrants = []
    for contest in contests:
        for tile in contest.tiles:
            with tuning.trying({contest.key: tile}):
                found = launches(contest.case, str(arch))
            entrants += [(contest.key, tile, launch) for launch in found if launch[0].key == contest.key]
    failures = compile_all([launch for _, _, launch in entrants], arch, workers)
    refused = {(key, tile) for (key, tile, _), failure in zip(entrants, failures, strict=True) if failure}
    return [
        _Contest(case, key, [usual, *(tile for tile in others if (key, tile) not in refused)])
        for case, key, (usual, *others) in contests
    ]


def _decide(contest: _Contest, card: tuning.Card) -> dict[str, Any]:
    result: dict[str, Any] = contest.key._asdict() | dict.fromkeys(["built_in", "best", "plan", "problem"])
    try:
        times = _race(contest)
        usual, winner = contest.tiles[0], min(times, key=times.__getitem__)
        if times[winner] > (1 - LEAST_GAIN) * times[usual]:
            winner = usual
        result |= {"built_in": times[usual], "best": times[winner], "plan": str(winner)}
        with tuning.trying({contest.key: winner}):
            _verify(contest, card.arch)
        tuning.store(card, contest.key, winner)
    except Exception as error:
        result["problem"] = first_line(error)
    return result


def _race(contest: _Contest) -> dict[Any, float]:
    """The finalists' times for both passes. They take turns, because clocks drift."""
    both_passes, (usual, *others) = _both_passes(contest.case), contest.tiles

    def time(tile: Any) -> float:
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


def _verify(contest: _Contest, arch: Arch) -> None:
    """Against float64: on aligned rows and on realigned ones, which the same tile will serve."""
    case, batch = contest.case, contest.case.shape[0]
    fewer = min(max(_VERIFIED_ELEMENTS // math.prod(case.shape[1:]), 2), batch)
    smaller = dataclasses.replace(case, shape=(fewer, *case.shape[1:]))
    if _runs(smaller, contest.key, arch):
        case = smaller
    for views in (case.views, dict.fromkeys(case.rows, "one-in")):
        parity.check_accuracy(dataclasses.replace(case, views=views), CUTEDSL, device())
