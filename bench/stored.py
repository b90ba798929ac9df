"""Opens the report of an earlier run, or says where it is damaged."""

import argparse
import math
from pathlib import Path
from types import NoneType
from typing import Any

from cutekernels._json import read_json

FORMAT = 1

# A dict is an object with those keys, where "*" stands for all keys and "?" marks an optional one. A list is
# one of such items, a tuple is a choice, and "time" is a positive number.
_CASE = {"op": str, "shape": [int]}
_STEP = {"model": str, "contender": str}
_FAILED = _CASE | {"dtype": str, "error": str}
_FIGURES = ("milliseconds", "gibibytes", "first_step_seconds", "first_loss", "last_loss")
_NUMBER = (int, float)
_SECTIONS: dict[str, dict[str, Any]] = {
    "races": {
        "races": [
            _CASE
            | {
                "floor": "time",
                "times": {"*": (str, NoneType, "time")},
                "memory?": {"*": _NUMBER},
                "use?": str,
            }
        ],
        "host?": {"*": {"*": _NUMBER}},
    },
    "steps": {"steps": [_STEP | {f"{name}?": _NUMBER for name in _FIGURES}]},
    "curves": {"curves": [{"precision": str, "dequantised": bool, "losses": {"*": "time"}}]},
    "census": {
        "census": [{"type": str, "outcome": str, "parts?": {"*": str}, "skipped?": [str], "problem?": str}]
    },
    "sweep": {
        "sweep": [(_FAILED, _CASE | {"dtype": str, "floor": "time", "time": "time", "ten_times?": "time"})],
        "small": [(_FAILED, _CASE | {"cutekernels": "time", "eager": "time"})],
    },
}


def open_or_exit(parser: argparse.ArgumentParser, path: Path, section: str) -> dict[str, Any]:
    """A report that has the section "races", "steps", "curves", "census" or "sweep"."""
    try:
        report = read_json(path)
    except (OSError, ValueError) as error:
        parser.error(f"cannot show {path}: {error}")
    if not isinstance(report, dict) or report.get("format") != FORMAT or section not in report:
        parser.error(f"cannot show {path}: it is not a report of {section} in format {FORMAT}")
    if damage := _damage(report, {"card": str, "versions": {"*": str}} | _SECTIONS[section], ""):
        parser.error(f"cannot show {path}: {damage.removeprefix('.')}")
    return report


def _damage(value: Any, form: Any, place: str) -> str | None:
    if isinstance(form, tuple):
        found = [_damage(value, choice, place) for choice in form]
        return found[-1] if all(found) else None
    if form == "time":
        is_time = type(value) in (int, float) and 0 < value < math.inf
        return None if is_time else f"{place} must be a positive number; got {value!r}"
    kind = form if isinstance(form, type) else type(form)
    is_of_kind = type(value) is kind
    if not is_of_kind:
        return f"{place} must be of type {kind.__name__}; got {value!r:.40}"
    if isinstance(form, list):
        parts = [(item, form[0], f"{place}[{index}]") for index, item in enumerate(value)]
    elif isinstance(form, dict):
        if missing := [key for key in form if key not in value and key[-1] not in "*?"]:
            return f"{place}.{missing[0]} is missing"
        forms = {key: form.get(key, form.get(f"{key}?", form.get("*"))) for key in value}
        parts = [(value[key], each, f"{place}.{key}") for key, each in forms.items() if each]
    else:
        return None
    return next(filter(None, (_damage(*part) for part in parts)), None)
