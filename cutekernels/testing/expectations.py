"""Context managers that fail unless calls ran where they were meant to. Matrix products do not count."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from cutekernels.dispatch.choice import CHAIN, CUTEDSL, TRITON, check_backend
from cutekernels.dispatch.records import Call, Reason, Trace, trace


def expect_native(backend: str = CUTEDSL, *, phase: str | None = None) -> AbstractContextManager[Trace]:
    """Assert that calls are made, and that each runs on `backend` without a fallback.

    `phase`, "forward" or "backward", confines this to the calls of that phase.
    """
    backend = check_backend(backend, "backend", CHAIN)
    return _expect(lambda call: call.backend == backend and not call.fallbacks, f"native on {backend}", phase)


def expect_fallback(
    reason: str, *, to: str = TRITON, phase: str | None = None
) -> AbstractContextManager[Trace]:
    """Assert that calls are made, and that each falls back for `reason` and runs on `to`."""
    if reason not in tuple(Reason):
        raise ValueError(f"reason must be one of {', '.join(repr(str(r)) for r in Reason)}; got {reason!r}")
    to = check_backend(to, "to", CHAIN)
    wanted = f"a fallback to {to} ({reason})"
    return _expect(lambda call: call.backend == to and call.reason == reason, wanted, phase)


@contextmanager
def _expect(holds: Callable[[Call], bool], wanted: str, phase: str | None) -> Iterator[Trace]:
    if phase not in (None, "forward", "backward"):
        raise ValueError(f"phase must be 'forward', 'backward' or None; got {phase!r}")
    with trace() as calls:
        yield calls
    kind = f"{phase} call" if phase else "call"
    chosen = [call for call in calls if phase in (None, call.phase) and not call.is_product]
    if not chosen:
        raise AssertionError(f"expected every {kind} to be {wanted}, but no {kind} was made")
    if strays := [call for call in chosen if not holds(call)]:
        listed = "".join(f"\n  {line}" for line in dict.fromkeys(map(str, strays)))
        raise AssertionError(
            f"expected every {kind} to be {wanted}; {len(strays)} of {len(chosen)} were not:{listed}"
        )
