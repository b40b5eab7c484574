"""`for` and `while`: as compiled loops wherever they can be, and else unrolled.

A body is first traced on the state as it stands, which shows what it changes. It is then traced
on carried state until the layout of that state stops widening.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from treadle.errors import located
from treadle.graph import ops, sizes
from treadle.graph.build import building, emit
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.tracing.boxes import NO, YES, serials
from treadle.tracing.operands import python_number, value_of
from treadle.tracing.outside import proxies
from treadle.tracing.regions import keep_symbolic, keep_tested_sizes_symbolic
from treadle.tracing.source import branches, choices, lists, state
from treadle.tracing.source.branches import attempt, not_, with_fallback
from treadle.tracing.source.layouts import Packed
from treadle.tracing.source.merging import Merge, Outcome, Scope
from treadle.tracing.source.sequences import Generator, Indexed, indexed, spend
from treadle.tracing.source.state import Snapshot, Unmergeable
from treadle.tracing.trace import current
from treadle.tracing.tracer import UnknownValue, python_int

SHORT = 4  # A loop of this many trips is unrolled,
MOST_COPIES = 16  # unless that, with the loops around it, makes more copies of its body than this.
MOST_UNROLLED = 2048  # The limit for a loop that cannot be compiled as one.

Body = Callable[[Any], Any]
Stop = Callable[[], Any] | None


def for_(iterable: Any, body: Body, needed: Any = None, stop: Stop = None) -> None:
    """`for item in iterable: body(item)`, until `stop()` holds."""
    run_over(iterable, body, Scope.of([body], needed), stop)


def run_over(iterable: Any, body: Body, scope: Scope, stop: Stop, short: int = SHORT) -> None:
    iterable = proxies.iterated(choices.narrowed(iterable))
    if isinstance(iterable, Indexed):
        spend(iterable)
        iterable = iterable.rest()
    if isinstance(iterable, choices.Choice):
        choices.apply(lambda option: run_over(option, body, scope, stop, short), iterable)
    elif isinstance(iterable, Generator) and iterable.running is None:
        spend(iterable)
        step = functools.partial(_generate, iterable, body, scope, stop, short)
        run_over(iterable.iterable, step, scope.with_roots(iterable), stop, short)
    elif (sequence := indexed(iterable)) is None or (type(iterable) is list and sequence.unrolls):
        state.before_advancing(iterable)
        _unroll(iterable, body, scope, stop)
        spend(iterable)
    elif sequence.factors:
        _nest(list(sequence.factors), (), body, scope, stop)
    else:
        _run_indexed(sequence, body, scope.with_roots(sequence), stop, short)
        for source, length in sequence.sources:
            if lists.length_of(source) != length:
                lists.refuse_growth()


def _generate(clause: Generator, body: Body, scope: Scope, stop: Stop, short: int, x: Any) -> None:
    ((result, *tests),) = clause.step(x)

    def proceed() -> None:
        if clause.innermost:
            body(result())
        else:
            run_over(result(), body, scope, stop, short)

    holds = True
    for test in tests:
        holds = branches.and_(holds, test)
    _when(holds, proceed, scope)


def _when(holds: Any, then: Callable[[], Any], scope: Scope, otherwise: Any = None) -> Any:
    if isinstance(holds, bool):
        return then() if holds else otherwise
    return branches.branch(holds, then, lambda: otherwise, scope.with_roots(then))


def _nest(factors: list[Indexed], chosen: Any, body: Body, scope: Scope, stop: Stop) -> None:
    if factors:
        run_over(
            factors[0].rest(),
            lambda x: _nest(factors[1:], (*chosen, x), body, scope, stop),
            scope,
            stop,
        )
    else:
        body(chosen)


def _unroll(items: Iterable[Any], body: Body, scope: Scope, stop: Stop) -> None:
    unsure = 0
    for item in items:
        if isinstance(item, lists.Rows):
            lists.refuse_growth()
        going = True if stop is None else not_(stop())
        _when(going, functools.partial(body, item), scope)
        if stop is not None and stop() is True:
            return
        if (unsure := unsure + (going is not True)) > MOST_UNROLLED:
            advice = "Loop over a range or an array, or use `while`."
            raise Unmergeable(
                located(f"this loop over Python objects is too long to unroll. {advice}")
            )


def _run_indexed(sequence: Indexed, body: Body, scope: Scope, stop: Stop, short: int) -> None:
    count, context = sequence.length, state.context()
    known = count if isinstance(count, int) else None

    def unroll() -> None:
        copies = context.copies
        context.copies *= max(int(python_int(count)), 1)
        try:
            _unroll(sequence.rest(), body, scope, stop)
        finally:
            context.copies = copies

    def trip(index: Size) -> Any:
        body(sequence.item(index))
        return True if stop is None else not_(stop())

    if known is not None and sequence.hints is None:
        if known <= 1 or (known <= short and known * context.copies <= max(MOST_COPIES, short)):
            return unroll()
        if known <= MOST_UNROLLED and not (snapshot := Snapshot([body, sequence])).has_tracers:
            trips = iter(range(known))
            if _in_python(snapshot, lambda: (k := next(trips, None)) is not None and trip(k), 0):
                return None
    if sequence.unrolls and current().example(count) is not None:
        return unroll()
    with attempt(scope) as undo, with_fallback(known is not None and known <= MOST_UNROLLED):
        try:
            lists_grew = _loop(count, trip, True, scope, sequence.hints)
            if not (lists_grew and sequence.hints is None and (known or 99) <= 2 * SHORT):
                return keep_symbolic(count)
            undo()  # A short list is better as separate items, which can be written to.
        except Exception as error:
            # A length that is not written in the program causes a compile only if it must.
            example = current().example(count)
            example = example if isinstance(error, UnknownValue) or example == 0 else known
            if example is None or example > MOST_UNROLLED:
                raise
            undo()
    return unroll()


def _in_python(snapshot: Snapshot, trip: Callable[[], Any], traced_trips: int) -> bool:
    """Run a loop as Python would, and keep the result if it ends soon, having traced little."""
    regions = state.context().regions
    with attempt(snapshot) as undo:
        regions.append(snapshot)
        try:
            for _ in range(MOST_UNROLLED + 1):
                before = next(serials)
                going = trip()
                traced_trips -= next(serials) > before + 1
                if going is not True or traced_trips < 0:
                    break
            if going is False and traced_trips >= 0:
                return True
        except Unmergeable:
            pass
        finally:
            regions.pop()
        undo()
    return False


def while_(
    test: Callable[[], Any], body: Callable[[], Any], needed: Any, stop: Stop = None
) -> None:
    """`while test(): body()`, until `stop()` holds."""
    scope = Scope.of([test, body], needed)

    def trip(_: Size = 0) -> Any:
        body()
        return _when(True if stop is None else not_(stop()), test, scope, False)

    if (first := test()) is False:
        return
    room = min(SHORT, MOST_COPIES // state.context().copies)
    if first is True and _in_python(Snapshot(scope.roots), trip, room):
        return
    with attempt(scope) as undo, with_fallback(first is True):
        try:
            _loop(ops.FOREVER, trip, first, scope)
            return
        except Exception as error:
            if first is not True and not (
                isinstance(error, UnknownValue) and current().can_decide(first.value)
            ):
                raise
            refusal = error
            undo()
    going = first
    for _ in range(MOST_UNROLLED):
        if not isinstance(going, bool) and not current().can_decide(going.value):
            if isinstance(refusal, UnknownValue):
                break
            _loop(ops.FOREVER, trip, going, scope)  # The error may now wait for the run.
            return
        if not going:
            return
        going = trip()
    raise refusal


def _loop(
    count: Size,
    trip: Callable[[Size], Any],
    first: Any,
    scope: Scope,
    hints: ops.Hints | None = None,
) -> bool:
    """Compile a loop, with its first trip apart if that is unlike the others. See `_compile`."""
    if hints is not None and hints.tiles:
        return _compile(count, trip, first, scope, hints)
    with attempt(scope) as undo:
        try:
            return _compile(count, trip, first, scope, ops.NO_HINTS, may_peel=True)
        except Unmergeable:
            undo()

    def peeled() -> None:
        rest = count if count == ops.FOREVER else sizes.positive(count - 1)
        if (going := trip(0)) is not False:
            _compile(rest, lambda index: trip(index + 1), going, scope, ops.NO_HINTS)

    starts = python_number(ops.bit_and(value_of(first), ops.lt(0, ops.size_value(count))))
    if isinstance(starts, bool) or (first is True and current().can_decide(starts.value)):
        starts = bool(starts)
    _when(starts, peeled, scope)
    return False


def _starts_unlike(merge: Merge, start: Packed, last: Packed) -> bool:
    """Whether some state is of another nature after the first trip than before it."""
    # A number that becomes an array, or an array that changes its dtype, would be a choice.
    for layout, kinds in start.kinds.items():
        later = last.kinds.get(layout, [])
        numeric = all(kind[0] in ("number", "array") for kind in (*kinds, *later))
        if kinds and later and numeric and set(kinds).isdisjoint(later):
            return True
    after = dict(last.arrays)
    for option, x in start.arrays:
        y = after.get(option, x)
        # A size that changes at run time never broadcasts, and a 1 may be meant to.
        if any(a == 1 != b and not merge.region.is_local(b) for a, b in zip(x.dims, y.dims)):
            return True
        # The first trip writes to an argument and then drops it, so nothing would hold the write.
        is_argument = x.box.value.node is None and x.box.value.data is None
        if is_argument and x.box.flags.get("outdated") in merge.boxes:
            return not any(x.box in z.box.aliases for z in after.values())
    return False


def _compile(
    count: Size,
    trip: Callable[[Size], Any],
    first: Any,
    scope: Scope,
    hints: ops.Hints,
    may_peel: bool = False,
) -> bool:
    """Emit the loop. `trip(index)` says whether to go on, and `first` whether to start.

    Returns whether it changes the length of a list.
    """
    doubts = current().doubts
    merge, context = Merge(scope, looping=True), state.context()
    start, version = merge.pack([Outcome()])[0], None
    while version != merge.region.version:
        version = merge.region.version
        # The last carries are the sizes of those whose shapes change.
        init = [value_of(first), *start.values]
        varying = [(k + 1, axis, len(init) + j) for j, (k, axis) in enumerate(start.varying)]
        init += [ops.size_value(init[k].shape[axis]) for k, axis, _ in varying]
        index, carries, end = ops.loop_index(count), ops.carry_inputs(init, varying), Outcome()
        # An error in a branch may come from state that the first trips have not widened yet, such
        # as a None that stays only until the next trip. It counts only if it outlasts the widening.
        context.excuses.append([])
        try:
            with building([index, *carries]) as end.block, merge.recording(end):
                merge.unpack(carries[1:])
                appends = _Appends(merge)
                going = branches.run_block(functools.partial(trip, index.expr), end, excusing=False)
                going = NO if end.fails else value_of(going)
                appends.check(end)
        finally:
            excuses = context.excuses.pop()
        start, last = merge.pack([Outcome(), end])
        if may_peel and (current().doubts > doubts or _starts_unlike(merge, start, last)):
            raise Unmergeable
    if excuses and not context.excuses:
        raise excuses[0]
    for found in context.excuses[-1:]:
        found += excuses
    body = end.block
    assert body is not None
    with merge.entered(end):
        body.results = [going, *last.values]
        body.results += [ops.size_value(body.results[k].shape[axis]) for k, axis, _ in varying]
        body.results += appends.rows()
    ran = ops.bit_and(init[0], ops.lt(0, ops.size_value(count)))
    if exits := not (init[0] is YES and going is YES):
        keep_tested_sizes_symbolic(going)
    else:
        del init[0], body.inputs[1], body.results[0]
    outputs = emit(ops.LOOP, *init, count=count, body=body, reverse=False, exits=exits, hints=hints)
    finals = outputs[exits : len(init)]
    for k, (before, after) in enumerate(zip(start.values, last.values)):
        if after.data is not None and not after.shape:  # So flags stay known, and decidable.
            finals[k] = ops.select(ran, after, before)
    _read_off_extremes(start.values, carries[1:], last.values, finals)
    merge.finish(finals)
    trips = ops.as_size(outputs[-1]) if exits else count
    appends.finish(outputs[len(init) :], trips)
    return bool(appends.given)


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


def collect(items: Any) -> list[Any]:
    """`list(items)`."""
    found: list[Any] = []
    run_over(items, found.append, Scope([found, items]), None, MOST_COPIES)
    return found
