"""The warning and the error that announce a fallback."""

import sys
import traceback
import warnings
from collections.abc import Hashable
from types import FrameType

from cutekernels._compat import run_backward
from cutekernels.dispatch.choice import AUTO
from cutekernels.dispatch.records import Call, as_made

_LIBRARIES = ("cutekernels", "torch", "contextlib")

warned: set[Hashable] = set()


class FallbackWarning(UserWarning):
    """A call left the backend that was named for it."""


class FallbackError(RuntimeError):
    """A call would have left its backend under `strict=True`. Nothing was computed."""


def announce(call: Call, strict: bool) -> None:
    """Raise or warn, as the request demands, for a call that is about to fall back."""
    if strict:
        refusal = f"{as_made(call).title}: {call.fallbacks[0]}"
        raise FallbackError(f"{refusal}. With strict=False it would run on {call.backend}.")
    if call.requested == AUTO:
        return
    for fallback in call.fallbacks:
        if (key := (call.op, call.phase, fallback.reason)) not in warned:
            warn(key, f"{as_made(call).title} runs on {call.backend}: {fallback}", FallbackWarning)


def warn(key: Hashable, message: str, category: type[Warning]) -> None:
    """Warn at the user's line, and note `key` in `warned` unless the warning is raised as an error."""
    frame = _calling_frame()
    module = frame.f_globals.get("__name__", "<unknown>")
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, module=module)
    warned.add(key)


def _calling_frame() -> FrameType:
    """The user's line: on this thread, or on the one that waits for autograd's thread."""
    here = sys._getframe()
    waiting = [top for top in sys._current_frames().values() if top.f_code is run_backward.__code__]
    frames = (frame for top in (here, *waiting) for frame, _ in traceback.walk_stack(top))
    return next(filter(_is_users, frames), here)


def _is_users(frame: FrameType) -> bool:
    # Graphs that torch.compile generates have no module name.
    module = frame.f_globals.get("__name__")
    return module is not None and module.partition(".")[0] not in _LIBRARIES
