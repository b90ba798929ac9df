"""What a kernel body does with a row, with tails, alignment and barriers out of sight."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import cutlass.cute as cute
from cutlass import Float32

from cutekernels.ops._cute import ptx
from cutekernels.ops._cute.fragment import Fragment
from cutekernels.ops._cute.loads import load_table
from cutekernels.ops._cute.plan import Operand
from cutekernels.ops._cute.ptx import Value, Words
from cutekernels.ops._cute.reduce import Lanes, Merge, add_up
from cutekernels.ops._cute.stores import store_row
from cutekernels.ops._cute.thread import Thread
from cutekernels.ops._operands import Role

if TYPE_CHECKING:
    from cutekernels.ops._cute.rows import Rows

Measure = Callable[["Row"], Sequence[Fragment]]


class Place(NamedTuple):
    addresses: Mapping[Operand, Value]
    present: Value  # False past the last row.
    live: Value  # Present, and not masked.


class Row:
    """One row of every operand. Masked rows read as zeros, are written as zeros and join no column sum.

    A row that is too wide to hold has no words of its own, and is reached through `parts` and `reduce`.
    """

    def __init__(
        self, rows: "Rows", thread: Thread, place: Place, words: Mapping[Operand, Words] | None
    ) -> None:
        self.width = rows.width
        self._rows, self._thread, self._place, self._words = rows, thread, place, words

    def load(self, operand: Operand) -> Fragment:
        """In fp32, with zeros past the operand's end."""
        if operand.role is Role.TABLE:
            return self._fragment(
                load_table(self._thread, operand, self._place.addresses[operand], self._place.live)
            )
        assert self._words is not None
        return self._fragment(ptx.unpack(self._words[operand], operand.dtype))

    def store(self, operand: Operand, fragment: Fragment) -> None:
        thread, (addresses, present, live) = self._thread, self._place
        if operand.role is Role.ROW_RESULT:
            return ptx.store(
                "st.global.b32", addresses[operand], fragment.values, ptx.both(present, thread.column == 0)
            )
        count = thread.tile.steps * thread.tile.vector
        words = ptx.pack([*fragment.values] * (count // len(fragment.values)), operand.dtype)
        if thread.plan.having(Role.MASK):
            words = [ptx.select(live, word, 0) for word in words]
        store_row(thread, operand, addresses[operand], words, present)

    def accumulate(self, operand: Operand, fragment: Fragment) -> None:
        """Add this row's term to a column sum."""
        self._rows.partials[operand].add(fragment, self._place.live)

    def before(self, limit: int, fragment: Fragment, otherwise: Fragment | float) -> Fragment:
        """`fragment` in the columns before `limit`, and `otherwise` in the rest."""
        tile = self._thread.tile
        tests = [
            self._thread.is_before(limit, *at)
            for at in itertools.product(range(tile.steps), range(tile.vector))
        ]
        if all(test is True for test in tests):
            return fragment
        others = otherwise.values if isinstance(otherwise, Fragment) else [otherwise] * len(tests)
        return self._fragment(
            [ptx.select(*each) for each in zip(tests, fragment.values, others, strict=True)]
        )

    def inside(self, fragment: Fragment, padding: float = 0.0) -> Fragment:
        """With `padding` past the row's end, where it must not enter a reduction."""
        return self.before(self.width, fragment, padding)

    def shifted(self, fragment: Fragment, columns: int) -> Fragment:
        """Each column gets the value from `columns` further on, or any value if there is none there.

        For rows that one warp holds. A move by whole steps stays within each thread, and is free.
        """
        thread, tile = self._thread, self._thread.tile
        assert tile.strips == 1
        values = []
        for step, element in itertools.product(range(tile.steps), range(tile.vector)):
            vectors, source = divmod(element + columns, tile.vector)
            steps, lanes = divmod(vectors, tile.lanes)
            near, far = (
                fragment.values[(step + steps + i) % tile.steps * tile.vector + source] for i in (0, 1)
            )
            if lanes:
                # The first lanes serve the last ones, whose source lies in the next step.
                sent = ptx.select(thread.lane < lanes, far, near)
                near = Float32(cute.arch.shuffle_sync(sent, thread.lane_after(lanes)))
            values.append(near)
        return self._fragment(values)

    def sum(self, *fragments: Fragment) -> Sequence[Fragment]:
        """The sum of each fragment over the whole row. Several together cost little more than one."""
        return self._rows.reducer.reduce(add_up, fragments, [0.0] * len(fragments))

    def mean(self, *fragments: Fragment) -> Sequence[Fragment]:
        return [(total * (1 / self.width)).settled() for total in self.sum(*fragments)]

    def parts(self) -> Iterator["Row"]:
        """The row itself if it is held in registers; or else each part, loaded anew."""
        if self._words is not None:
            yield self
            return
        for part in ptx.loop(0, self._thread.tile.parts):
            thread = self._thread.in_part(part)
            yield Row(self._rows, thread, self._place, self._rows.load(thread, self._place))

    def reduce(
        self, measure: Measure, identity: Sequence[float], merge: Merge = add_up
    ) -> Sequence[Fragment]:
        """Merge, or by default add, the values that `measure` gives for each thread's share of each part."""
        if self._words is not None:
            return self._rows.reducer.reduce(merge, measure(self), identity)
        running = ptx.Variable([Float32(value) for value in identity])
        for part in self.parts():
            pairs = zip(running.get(), measure(part), strict=True)
            merged = merge(Lanes(1), *(self._fragment([old, *new.values]) for old, new in pairs))
            running.set([fragment.values[0] for fragment in merged])
        return self._rows.reducer.reduce(
            merge, [self._fragment([value]) for value in running.get()], identity
        )

    def _fragment(self, values: Sequence[Value]) -> Fragment:
        return Fragment(self._thread.arch, values)
