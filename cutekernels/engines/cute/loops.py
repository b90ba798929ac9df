"""Loops that run at run time: what they carry from one iteration to the next, and a search."""

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import cutlass
from cutlass import Boolean, Int32

from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import ptx
from cutekernels.engines.cute.ptx import Value


class _InRegisters(Protocol):
    def __init__(self, arch: Arch, values: list[Value]) -> None: ...

    @property
    def arch(self) -> Arch: ...

    @property
    def values(self) -> Sequence[Value]: ...


_Held = TypeVar("_Held", bound=_InRegisters)


class Carried(Generic[_Held]):
    """Fragments, or the like, that keep their values from one iteration to the next."""

    def __init__(self, initial: Sequence[_Held]) -> None:
        self._held = [(each, ptx.Variable(each.values)) for each in initial]

    def get(self) -> list[_Held]:
        return [type(like)(like.arch, variable.get()) for like, variable in self._held]

    def set(self, fragments: Sequence[_Held]) -> None:
        for (_, variable), fragment in zip(self._held, fragments, strict=True):
            variable.set(fragment.values)


def last_where(count: Int32, test: Callable[[Int32], Boolean]) -> Int32:
    """The last index below `count` that passes the test, or else 0, by bisection.

    Those that pass must come first. Whatever the test says, it is given no index outside the range.
    """
    found, bits = ptx.Variable([Int32(0)]), 32 - ptx.asm("clz.b32 $0, $1;", count - 1, outputs=[Int32])[0]
    for step in ptx.loop(0, bits):
        [low] = found.get()
        trial = cutlass.min(low + (Int32(1) << (bits - 1 - step)), count - 1)
        found.set([ptx.select(test(trial), trial, low)])
    return found.get()[0]
