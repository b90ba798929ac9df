"""Sizes that a recorded pass leaves open.

A Size acts as the integer that it had in the recorded call, and notes what the pass learns of it. Arithmetic
gives another Size. A comparison leaves a guard, which each replay checks. Any other use, such as `int` or
`hash`, pins it to that one value. So a replay is right for every call that it accepts.
"""

import collections
import math
import operator
from typing import TYPE_CHECKING, NamedTuple

Polynomial = dict[tuple[str, ...], int]  # From each term's symbols, in order, to its coefficient.


class _Symbol(NamedTuple):
    value: int  # In the recorded call.
    least: float  # In any call.
    sources: frozenset[str]  # The symbols for the call's own sizes and strides that it is made of.


class Symbols:
    """Those of one recording."""

    def __init__(self) -> None:
        self._symbols: dict[str, _Symbol] = {}
        self._pinned: set[str] = set()
        self._places: dict[str, str] = {}  # Where a replay reads each of the call's own.
        self._derived: dict[str, str] = {}  # The name of each formula.
        self._facts: list[tuple[str | None, str, int, int]] = []  # Formulas, and guards, which have no name.

    def given(self, value: int, place: str) -> int:
        """For a size or a stride. Equal ones share a symbol. 0 and 1 get none, since they change layouts."""
        if value < 2:
            return value
        if (name := f"n{value}") not in self._symbols:
            self._symbols[name], self._places[name] = _Symbol(value, 2, frozenset([name])), place
        return self.size({(name,): 1})

    def size(self, terms: Polynomial) -> int:
        terms = {names: coefficient for names, coefficient in terms.items() if coefficient}
        return Size(self, terms) if any(terms) else terms.get((), 0)

    def terms(self, size: int) -> Polynomial:
        """With pinned symbols as their values. The caller must not change them."""
        if not isinstance(size, Size) or size.symbols is not self:
            return {(): operator.index(size)}
        if size.pins != len(self._pinned):  # Their number only grows.
            terms: Polynomial = collections.defaultdict(int)
            for names, coefficient in size.terms.items():
                fixed = [self._symbols[name].value for name in names if not self._is_open(name)]
                terms[tuple(filter(self._is_open, names))] += coefficient * math.prod(fixed)
            size.terms, size.pins = terms, len(self._pinned)
        return size.terms

    def value(self, size: int) -> int:
        """In the recorded call. It leaves no guard, so nothing that is replayed may depend on it."""
        terms = self.terms(size).items()
        return sum(times * math.prod(self._symbols[name].value for name in names) for names, times in terms)

    def pin(self, size: int) -> int:
        self._pinned |= self._sources(size)
        return self.value(size)

    def is_at_least_zero(self, size: int) -> bool:
        holds = self.value(size) >= 0
        if self._least(known := size if holds else -1 - size) < 0:
            self._facts.append((None, "{} >= {}", known, 0))
        return holds

    def is_zero(self, size: int) -> bool:
        if self.value(size):
            if self._least(size) <= 0 and self._least(-size) <= 0:
                self._facts.append((None, "{} != {}", size, 0))
            return False
        if len(open_ := {name for names in self.terms(size) for name in names}) == 1 and open_ <= {
            *self._places
        }:
            self.pin(size)
        else:
            self._facts.append((None, "{} == {}", size, 0))
        return True

    def divide(self, size: int, divisor: int) -> tuple[int, int]:
        """The quotient and the remainder. Terms that a constant divides need no formula."""
        whole, rest, divisor = 0, self.size(self.terms(size)), self.size(self.terms(divisor))
        if isinstance(divisor, int):
            terms = self.terms(size).items()
            whole = self.size({names: times // divisor for names, times in terms if not times % divisor})
            rest = size - whole * divisor
        elif self.source(size) == self.source(divisor) and divisor:
            return 1, 0
        values = divmod(self.value(rest), self.value(divisor))
        if divisor <= 0:
            raise ValueError(f"a size can be divided only by a positive number; got {divisor}")
        least = 0 if self._least(rest) >= 0 else -math.inf
        if least == 0 and isinstance(divisor, int):
            least = self._least(rest) // divisor
        quotient = self._derive("{} // {}", rest, divisor, values[0], least)
        return whole + quotient, self._derive("{} % {}", rest, divisor, values[1], 0)

    def minimum(self, one: int, other: int) -> int:
        value, least = min(self.value(one), self.value(other)), min(self._least(one), self._least(other))
        return self._derive("min({}, {})", one, other, value, least)

    def source(self, size: int) -> str:
        """As a replay computes it."""
        terms = [(names, times) for names, times in sorted(self.terms(size).items()) if times]
        parts = ["*".join(names if times == 1 and names else (str(times), *names)) for names, times in terms]
        return f"({' + '.join(parts)})" if len(parts) > 1 or "*" in "".join(parts) else "".join(parts) or "0"

    def prologue(self, guards: list[str], body: str) -> list[str]:
        """The lines that return unless all guards hold, and that define the symbols which `body` uses."""
        lines: list[str] = []
        for name, formula, one, other in reversed(self._facts):
            text = formula.format(self.source(one), self.source(other))
            if name is None and self._sources(one):
                lines.append(f"if not {text}: return")
            elif name is not None and name in body:
                lines.append(f"{name} = {text}")
            else:
                continue
            body += text
        given = {name: place for name, place in self._places.items() if self._is_open(name)}
        guards = [*guards, *(f"{name} > 1" for name in given)]
        reads = [f"{name} = {place}" for name, place in given.items()]
        return [*reads, f"if not ({' and '.join(guards)}): return", *dict.fromkeys(reversed(lines))]

    def _derive(self, formula: str, one: int, other: int, value: int, least: float) -> int:
        if not (sources := self._sources(one) | self._sources(other)):
            return value
        text = formula.format(self.source(one), self.source(other))
        if (name := self._derived.setdefault(text, f"m{len(self._derived)}_")) not in self._symbols:
            self._symbols[name] = _Symbol(value, least, sources)
            self._facts.append((name, formula, one, other))
        return self.size({(name,): 1})

    def _is_open(self, name: str) -> bool:
        return not self._symbols[name].sources <= self._pinned

    def _sources(self, size: int) -> frozenset[str]:
        names = (name for names, times in self.terms(size).items() if times for name in names)
        return frozenset().union(*(self._symbols[name].sources for name in names))

    def _least(self, size: int) -> float:
        """A lower bound, which is known if every term grows with its symbols."""
        total: float = 0
        for names, times in self.terms(size).items():
            bounds = [self._symbols[name].least for name in names]
            if times and names and min(times, *bounds) < 0:
                return -math.inf
            total += times and times * math.prod(bounds)
        return total


# Code that is recorded is written, and checked, for integers.
class Size(int if TYPE_CHECKING else object):  # type: ignore[misc]
    __slots__ = "pins", "symbols", "terms"

    def __init__(self, symbols: Symbols, terms: Polynomial) -> None:
        self.symbols, self.terms = symbols, terms
        self.pins = 0  # How many symbols were pinned when their values last went into its terms.

    def __add__(self, other: int) -> int:
        terms = collections.defaultdict(int, self.symbols.terms(self))
        for names, times in self.symbols.terms(other).items():
            terms[names] += times
        return self.symbols.size(terms)

    def __mul__(self, other: int) -> int:
        terms: Polynomial = collections.defaultdict(int)
        for names, times in self.symbols.terms(self).items():
            for other_names, other_times in self.symbols.terms(other).items():
                terms[tuple(sorted(names + other_names))] += times * other_times
        return self.symbols.size(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return self.symbols.divide(self, other)[0]

    def __rfloordiv__(self, other: int) -> int:
        return self.symbols.divide(other, self)[0]

    def __mod__(self, other: int) -> int:
        return self.symbols.divide(self, other)[1]

    def __rmod__(self, other: int) -> int:
        return self.symbols.divide(other, self)[1]

    def __rtruediv__(self, other: float) -> "Quotient":
        return Quotient(other, self)

    def __ge__(self, other: int) -> bool:
        return self.symbols.is_at_least_zero(self - other)

    def __le__(self, other: int) -> bool:
        return self.symbols.is_at_least_zero(other - self)

    def __gt__(self, other: int) -> bool:
        return not self <= other

    def __lt__(self, other: int) -> bool:
        return not self >= other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (int, Size)) and self.symbols.is_zero(self - other)

    def __bool__(self) -> bool:
        return not self.symbols.is_zero(self)

    def __index__(self) -> int:
        return self.symbols.pin(self)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)


class Quotient:
    """A float that a replay computes, such as a mean's 1 / rows. It can only be passed to a step."""

    def __init__(self, dividend: float, divisor: Size) -> None:
        self.dividend, self.divisor = dividend, divisor


def minimum(one: int, other: int) -> int:
    """`min`, with no guard: one replay serves whichever is the smaller."""
    for size in (one, other):
        if isinstance(size, Size):
            return size.symbols.minimum(one, other)
    return min(one, other)
