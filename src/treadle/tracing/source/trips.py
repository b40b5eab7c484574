"""Compiling one of Python's loops: its state is whatever a trip changes.

A body is first traced on the state as it stands, which shows what it changes. It is then traced
on carried state until the layout of that state stops widening.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

from treadle.graph import ops
from treadle.graph.ir import Block, Value
from treadle.graph.sizes import Size
from treadle.tracing.boxes import NO
from treadle.tracing.looping import FirstTripDiffers, trace_loop
from treadle.tracing.operands import value_of
from treadle.tracing.regions import keep_tested_sizes_symbolic
from treadle.tracing.source import branches, catching, lists, state
from treadle.tracing.source.catching import Catcher
from treadle.tracing.source.layouts import Packed
from treadle.tracing.source.merging import Merge, Outcome, Scope
from treadle.tracing.trace import current


class Peel(enum.Enum):
    """When a loop is given up, for its first trip to be traced apart."""

    NEVER = enum.auto()
    TO_BROADCAST = enum.auto()  # Only if the loop could not be compiled otherwise.
    IF_UNLIKE = enum.auto()


def compile_loop(
    count: Size,
    trip: Callable[[Size], Any],
    first: Any,
    scope: Scope,
    hints: ops.Hints = ops.NO_HINTS,
    peel: Peel = Peel.NEVER,
) -> bool:
    """Emit the loop. `trip(index)` says whether to go on, and `first` whether to start.

    Returns whether it changes the length of a list.
    """
    starts = value_of(first)
    with catching.inner_blocks() as catcher:
        new_state = functools.partial(_Variables, trip, starts, scope, peel, catcher)
        loop = trace_loop(count, new_state, exits=True, hints=hints)
    carried, finals = loop.state, loop.finals[1:]
    before, after = carried.start.values, carried.packed.values
    keep_tested_sizes_symbolic(carried.going)
    ran = ops.bit_and(starts, ops.lt(0, ops.size_value(count)))
    for k, (old, new) in enumerate(zip(before, after)):
        if new.data is not None and not new.shape:  # So flags stay known, and decidable.
            finals[k] = ops.select(ran, new, old)
    _read_off_extremes(before, loop.carries[1:], after, finals)
    carried.merge.finish(finals)
    if loop.is_draft:
        _assume_stacked(carried.merge, carried.end, loop.trips)
    else:
        carried.appends.finish(loop.stacked, loop.trips)
    catching.go_on()
    return bool(carried.appends.given)


class _Variables:
    """A `looping.State`: whether to go on, and then the variables, containers and arrays."""

    may_draft = True

    def __init__(
        self,
        trip: Callable[[Size], Any],
        starts: Value,
        scope: Scope,
        peel: Peel,
        catcher: Catcher | None,
    ) -> None:
        self.catcher = catcher
        self.trip, self.starts, self.peel = trip, starts, peel
        self.alias_reads = current().alias_reads
        self.merge = Merge(scope, looping=True)
        self.start = self.packed = self.merge.pack([Outcome()])[0]

    def first(self) -> tuple[list[Value], list[tuple[int, int]]]:
        return [self.starts, *self.start.values], [(k + 1, axis) for k, axis in self.start.varying]

    def trace(self, body: Block, index: Size, carries: list[Value]) -> None:
        merge, held = self.merge, state.context().held_errors
        self.version, self.end = merge.region.version, Outcome(body)
        # An error in a branch may come from state that the first trips have not widened yet, such
        # as a None that stays only until the next trip. It counts only if it outlasts the widening.
        held.append([])
        try:
            with merge.recording(self.end):
                merge.unpack(carries[1:])
                self.appends = _Appends(merge)
                trip = functools.partial(self.trip, index)
                run = functools.partial(branches.run_block, trip, self.end, errors_wait=False)
                going = catching.run(self.catcher, run, merge.scope, self.end)
                going = NO if self.end.fails or self.end.leaves else value_of(going)
                self.going = ops.bit_and(going, catching.has_not_failed(self.catcher))
                self.appends.check(self.end)
        finally:
            self.errors = held.pop()

    def widen(self) -> bool:
        self.start, self.packed = self.merge.pack([Outcome(), self.end])
        reads_aliases = current().alias_reads > self.alias_reads
        ends = self.merge, self.start, self.packed
        if self.peel is Peel.IF_UNLIKE and (reads_aliases or _starts_unlike(*ends)):
            raise FirstTripDiffers
        if self.peel is not Peel.NEVER and _broadcasts(*ends):
            raise FirstTripDiffers
        return self.version != self.merge.region.version

    def last(self) -> tuple[list[Value], list[Value]]:
        if self.errors:
            if not (held := state.context().held_errors):
                raise self.errors[0]
            held[-1] += self.errors
        with self.merge.entered(self.end):
            return [self.going, *self.packed.values], self.appends.rows()


def _broadcasts(merge: Merge, start: Packed, last: Packed) -> bool:
    """A size that changes from trip to trip never broadcasts, and a 1 may be meant to."""
    after = dict(last.arrays)
    pairs = (pair for option, x in start.arrays for pair in zip(x.dims, after.get(option, x).dims))
    changing, example = [(a, b) for a, b in pairs if a != b], current().example
    grown = (b for a, b in changing if a == 1 or example(a) == 1 != example(b))
    return not all(map(merge.region.is_local, grown))


def _starts_unlike(merge: Merge, start: Packed, last: Packed) -> bool:
    """Whether some state is of another nature after the first trip than before it."""
    # A number that becomes an array, or an array that changes its dtype, would be a choice.
    for layout, kinds in start.kinds.items():
        later = last.kinds.get(layout, [])
        numeric = all(kind[0] in ("number", "array") for kind in (*kinds, *later))
        # PyTorch's cells start from None. A branch on that in every trip would slow the gradient.
        if kinds == [("value", type(None), None)]:
            numeric = any(option.is_tensor for option, _ in last.arrays)
        if kinds and later and (numeric or layout.is_outside) and set(kinds).isdisjoint(later):
            return True
    after = dict(last.arrays)
    for _, x in start.arrays:
        # The first trip writes to an argument and then drops it, so nothing would hold the write.
        is_argument = x.box.value.node is None and x.box.value.data is None
        if is_argument and x.box.flags.get("outdated") in merge.boxes:
            return not any(x.box in z.box.aliases for z in after.values())
    return False


def _read_off_extremes(
    first: list[Value], carries: list[Value], last: list[Value], finals: list[Value]
) -> None:
    """Find after the loop each flag that only says whether a running maximum or minimum moved.

    The type of `best = max(best, x)` is such a flag, and carrying it would double the loop's time.
    """
    steps = {
        k: node.inputs[:2]
        for k, result in enumerate(last)
        if (node := result.made_by(ops.select))
        and node.inputs[2] is carries[k]
        and not result.shape
    }
    moved = {}
    for k, (test, new) in steps.items():
        if (node := test.made_by(ops.lt)) and set(node.inputs) == {new, carries[k]}:
            moved[test] = [finals[k] if x is new else first[k] for x in node.inputs]
    for k, (test, new) in steps.items():
        if new.data is not None and test in moved:
            finals[k] = ops.select(ops.lt(*moved[test]), new, first[k])


class _Appends:
    """The lists that every trip adds the same number of items to, and never reads.

    They are the loop's stacked outputs, so the buffers that carry them are dead code.
    """

    def __init__(self, merge: Merge) -> None:
        self.places, self.added = merge.snapshot.places, dict[int, list[Any]]()
        held = {key: self.places[key][0] for key in merge.layouts}
        self.given = {
            key: x[0] for key, x in held.items() if type(x) is list and lists.is_growing(x[:1])
        }

    def check(self, end: Outcome) -> None:
        for key, rows in self.given.items():
            first, *added = self.places[key][0] or [None]
            if first is rows and not (
                rows.is_read or rows.pool or end.fails or lists.is_growing(added)
            ):
                self.added[key] = added

    def rows(self) -> list[Value]:
        stacked = []
        for key, items in self.added.items():
            for parts in zip(*(lists.packed(self.given[key].layout, x) for x in items)):
                stacked.append(ops.concat([ops.broadcast(x, (1, *x.shape)) for x in parts], 0))
        return stacked

    def finish(self, stacked: list[Value], trips: Size) -> None:
        left = iter(stacked)
        for key, items in self.added.items():
            place, before = self.places[key]
            rows, length = self.given[key], trips * len(items)
            columns = [next(left) for _ in rows.columns] if items else []
            columns = [ops.reshape(x, (length, *x.shape[2:])) for x in columns]
            place[:] = before + [lists.Rows(rows.layout, columns, length)] * bool(items)


def _assume_stacked(merge: Merge, end: Outcome, trips: Size) -> None:
    """After a draft, give the lists that were only appended to the lengths that `_Appends` would.

    A length that seemed to come from data would widen the loops around for good.
    """
    for key, new in end.changes.items():
        place, old = merge.snapshot.places[key]
        if type(place) is list and len(place) == 1 and isinstance(rows := place[0], lists.Rows):
            added = new[len(old) :]
            if added and not lists.is_growing(added) and all(map(operator.is_, old, new)):
                length = lists.length_of(old) + trips * len(added)
                place[0] = lists.Rows(rows.layout, rows.columns, length, rows.pool)
