"""Keeps Blackwell's main loop off until it has passed on this card, as its code and its compiler now are."""

import contextlib
import functools
from collections.abc import Iterator

from cutekernels import _source
from cutekernels._versions import versions_beneath
from cutekernels.engines.cute import cache, tuning
from cutekernels.engines.cute.gemm.plan import GemmPlan
from cutekernels.engines.cute.gemm.tile import TWO_CTA_COLUMNS
from cutekernels.engines.cute.kernel import Kernel
from cutekernels.engines.cute.plan import Key
from cutekernels.replay.programs import forget_programs

WAY_OFF = "`cutekernels tune --main-loop-off` turns Blackwell's main loop off"
OFF = "Blackwell's main loop is off"
_USUAL_TOKENS = 8192
_COMPILER, _JIT = "nvidia-cutlass-dsl", "cutekernels.engines.cute.jit"
# These plan, trace and launch a GEMM. The others that it imports only record, store and report.
_SHAPERS = "engines.cute", "ops", "core", "dispatch.arch"
_BYSTANDERS = __name__, cache.__name__, tuning.__name__, *_source.modules_in("cutekernels.engines.cute.row")


class _Trial:
    columns: int | None = None  # Of the tiles, while the loop is on trial.


trial = _Trial()


@contextlib.contextmanager
def on_trial(columns: int = TWO_CTA_COLUMNS[0]) -> Iterator[None]:
    """Every call takes the loop, whatever is stored. Run them only in a process that may be killed."""
    previous, trial.columns = trial.columns, columns
    forget_programs()
    try:
        yield
    finally:
        trial.columns = previous
        forget_programs()


@functools.cache
def stamp_of(kernel: Kernel) -> tuning.Stamp:
    """A pass on a card holds for as long as this is the same."""
    used = _source.modules_used_by(_JIT, GemmPlan.program, kernel.body.__module__, without=_BYSTANDERS)
    shapers = used.intersection(_source.modules_in(*(f"cutekernels.{each}" for each in _SHAPERS)))
    return {"source": _source.fingerprint_of_code(shapers), _COMPILER: versions_beneath()[_COMPILER]}


def why_off(key: Key, columns: int) -> str:
    """For a matmul whose result has this many columns."""
    call = f"--op {key.op.partition('.')[0]} --shape {_USUAL_TOKENS}x{key.width}x{columns}"
    dtype = "" if key.dtype == "bfloat16" else f" --dtype {key.dtype}"
    return f"{OFF} until `cutekernels tune {call}{dtype}` has passed it on this card"
