"""A pass that is worked out once for a signature, on meta tensors, and then replayed on real ones.

A replay only makes the views and temporaries that each step needs, and runs it, which spares the host the
pass's own Python. Each temporary is allocated for its first step and freed after its last.
"""

import functools
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels.core.tensors import Tensors, maker
from cutekernels.dispatch.signature import TensorSpec


class Step(NamedTuple):
    """Its numbers are slots in a replay's list: the pass's tensors, None, and then those that it makes."""

    made: list[tuple[int, Callable[[Tensor], Any], int]]  # Each slot, as a function of another.
    run: Callable[[Sequence[Any]], object]
    operands: list[int]
    freed: list[int]


def replay(steps: Sequence[Step], slots: list[Any]) -> None:
    for made, run, operands, freed in steps:
        for slot, make, source in made:
            slots[slot] = make(slots[source])
        run([slots[slot] for slot in operands])
        for slot in freed:
            slots[slot] = None


class Script:
    """Collects the steps of a pass that is given `tensors`, which are meta ones like the real ones."""

    def __init__(self, real: Tensors) -> None:
        self.device = real[0].device
        self.tensors: Tensors = tuple(None if each is None else _like(each) for each in real)
        self.steps: list[Step] = []
        self._slots: list[Any] = [*self.tensors, None]
        self._family = {t.untyped_storage(): [slot] for slot, t in enumerate(self.tensors) if t is not None}
        self._last_steps: dict[int, Step] = {}  # Of each temporary, by its slot.

    def add(self, run: Callable[[Sequence[Any]], object], tensors: Tensors, by_address: bool = False) -> None:
        """`tensors` are views of the pass's own, or of temporaries. A step `by_address` needs none made."""
        self.steps.append(step := Step([], run, [], []))
        step.operands.extend(
            len(self.tensors) if t is None else self._slot_of(t, step, by_address) for t in tensors
        )

    def finish(self) -> tuple[None, ...]:
        """Returns what a replay's slots hold after the pass's tensors."""
        for slot, step in self._last_steps.items():
            step.freed.extend(self._family[self._slots[slot].untyped_storage()])
        return (None,) * (len(self._slots) - len(self.tensors))

    def _slot_of(self, view: Tensor, step: Step, by_address: bool) -> int:
        family = self._family.setdefault(storage := view.untyped_storage(), [])

        def add(tensor: Tensor | None, make: Callable[[Tensor], Any], source: int) -> int:
            family.append(len(self._slots))
            self._slots.append(tensor)
            step.made.append((family[-1], make, source))
            return family[-1]

        if not family:
            is_whole = view.is_contiguous() and view.nbytes == storage.nbytes() and not view.storage_offset()
            whole = view if is_whole else view.as_strided((storage.nbytes() // view.itemsize,), (1,), 0)
            add(whole, maker(whole, self.tensors[0]), 0)
        if family[0] > len(self.tensors):
            self._last_steps[family[0]] = step
        offset = view.storage_offset() - self._slots[family[0]].storage_offset()
        if by_address:
            return (
                add(None, functools.partial(_Address, offset * view.itemsize), family[0])
                if offset
                else family[0]
            )
        for slot in family:
            if self._slots[slot] is not None and _place(self._slots[slot]) == _place(view):
                return slot
        if offset:
            return add(view, functools.partial(_view_at, view.shape, view.stride(), offset), family[0])
        return add(view, methodcaller("as_strided", view.shape, view.stride()), family[0])


class _Address(NamedTuple):
    offset: int
    base: Tensor

    def data_ptr(self) -> int:
        return self.base.data_ptr() + self.offset


def temporary(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _like(tensor: Tensor) -> Tensor:
    """With its misalignment too."""
    shape, strides, dtype, misalignment = TensorSpec.of(tensor)
    offset = misalignment // dtype.itemsize
    extent = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    return temporary((offset + extent,), dtype).as_strided(shape, strides, offset)


def _place(view: Tensor) -> tuple[Any, ...]:
    return view.shape, view.stride(), view.storage_offset()


def _view_at(shape: Sequence[int], strides: Sequence[int], offset: int, base: Tensor) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)
