"""A case's oracle runs ten times for its bound, so tests that follow each other share the result."""

from cutekernels.testing import parity

_last = {}


def expected(case, device="cpu"):
    if (key := (id(case), device)) not in _last:
        _last.clear()
        _last[key] = case, parity.expect(case, device)  # While the case is held, its id is its own.
    return _last[key][1]
