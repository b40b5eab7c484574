"""`for` and `while`: as compiled loops wherever they can be, and else unrolled.

A loop is unrolled if it is short, and run by Python if it touches nothing traced. Otherwise it is
compiled, with its first trip apart if that is unlike the others. If its body cannot be compiled for
an unknown index and carried state, and its length is known, it is unrolled after all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

from treadle.errors import located
from treadle.graph import ops, sizes
from treadle.graph.sizes import Size
from treadle.tracing.boxes import serials
from treadle.tracing.looping import FirstTripDiffers
from treadle.tracing.operands import python_number, value_of
from treadle.tracing.outside import proxies
from treadle.tracing.regions import keep_symbolic
from treadle.tracing.source import branches, choices, lists, origins, state
from treadle.tracing.source.branches import PROGRAM_ERRORS, attempt, not_, with_fallback
from treadle.tracing.source.functions import special_method
from treadle.tracing.source.generators import Yielding
from treadle.tracing.source.merging import Scope
from treadle.tracing.source.sequences import Clause, Indexed, indexed, spend
from treadle.tracing.source.state import Snapshot, Unmergeable
from treadle.tracing.source.trips import Peel, compile_loop
from treadle.tracing.trace import current
from treadle.tracing.tracer import UnknownValue, python_int

SHORT = 4  # A loop of this many trips is unrolled,
MOST_COPIES = 16  # unless that, with the loops around it, makes more copies of its body than this.
SHORT_LIST = 8  # So is one of this many that appends: separate items can be written to.
_MOST_APART = 4  # Trips that are traced before their loop.
MOST_UNROLLED = 2048  # The limit for a loop that cannot be compiled as one.

P = ParamSpec("P")
Body = Callable[[Any], Any]
Stop = Callable[[], Any] | None


def for_(iterable: Any, body: Body, needed: Any = None, stop: Stop = None) -> None:
    """`for item in iterable: body(item)`, until `stop()` holds."""
    run_over(iterable, body, Scope.of([body], needed), stop)


def opened(iterable: Any) -> Any:
    """What to loop over: for an object whose `__iter__` can be converted, what that gives."""
    iterable = proxies.iterated(choices.narrowed(iterable))
    if isinstance(iterable, state.Container):
        return iterable.__iter__()  # type: ignore[attr-defined]
    is_walked = origins.is_users_class(cls := iterable.__class__) and not hasattr(cls, "__next__")
    method = special_method(iterable, "__iter__") if is_walked else None
    return iterable if method is None else method()


def run_over(iterable: Any, body: Body, scope: Scope, stop: Stop, short: int = SHORT) -> None:
    iterable = opened(iterable)
    if isinstance(iterable, Indexed):
        spend(iterable)
        iterable = iterable.rest()
    if isinstance(iterable, choices.Choice):
        choices.apply(lambda option: run_over(option, body, scope, stop, short), iterable)
    elif isinstance(iterable, Yielding) and iterable.can_push:
        spend(iterable)
        iterable.push_to(body, scope, stop)
    elif isinstance(iterable, Clause) and iterable.can_push:
        spend(iterable)
        step = functools.partial(_generate, iterable, body, scope, stop, short)
        run_over(iterable.iterable, step, scope.with_roots(iterable), stop, short)
    elif (sequence := indexed(iterable)) is None or (type(iterable) is list and sequence.unrolls):
        state.before_advancing(iterable)
        _unroll(iterable, body, scope, stop)
        if not isinstance(iterable, Yielding) or (stop and not isinstance(stop(), bool)):
            spend(iterable)
    elif sequence.factors:
        _nest(list(sequence.factors), (), body, scope, stop)
    else:
        _run_indexed(sequence, body, scope.with_roots(sequence), stop, short)
        for source, length in sequence.sources:
            if lists.length_of(source) != length:
                lists.refuse_growth()


def _generate(clause: Clause, body: Body, scope: Scope, stop: Stop, short: int, x: Any) -> None:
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


def _remembers_long_loops(function: Callable[P, None]) -> Callable[P, None]:
    """An inner loop is met many times, and Python should try to run it only once."""

    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        context = state.context()
        outer = context.long_loops
        context.long_loops = set() if outer is None else outer
        try:
            function(*args, **kwargs)
        finally:
            context.long_loops = outer

    return call


@_remembers_long_loops
def _run_indexed(sequence: Indexed, body: Body, scope: Scope, stop: Stop, short: int) -> None:
    count, context = sequence.length, state.context()
    # The length, if it is written in the program and the loop could be unrolled.
    written = count if isinstance(count, int) and count <= MOST_UNROLLED else None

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

    is_plain = written is not None and sequence.hints is None
    if written is not None and is_plain:
        few_copies = written * context.copies <= max(MOST_COPIES, short)
        if written <= 1 or (written <= short and few_copies):
            return unroll()
        if not (snapshot := Snapshot([body, sequence])).has_tracers:
            trips = iter(range(written))
            if _in_python(body, snapshot, lambda: (k := next(trips, -1)) >= 0 and trip(k), 0):
                return None
    if sequence.unrolls and current().example(count) is not None:
        return unroll()
    with attempt(scope) as undo, with_fallback(written is not None):
        try:
            appends = _loop(count, trip, True, scope, sequence.hints)
        except PROGRAM_ERRORS as error:
            if written is None and not _must_unroll(count, error):
                raise
        else:
            if not (appends and is_plain and sizes.at_least(SHORT_LIST, count)):
                return keep_symbolic(count)
        undo()
    return unroll()


def _must_unroll(count: Size, error: Exception) -> bool:
    """Whether to unroll for this call's length, though every other will then compile again."""
    example = current().example(count)
    if example is None or example > MOST_UNROLLED:
        return False
    # With no trips Python never meets the error. With some, it makes changes before it does.
    return isinstance(error, UnknownValue) or example == 0 or current().is_wrong


def _in_python(body: Any, snapshot: Snapshot, trip: Callable[[], Any], traced_trips: int) -> bool:
    """Run a loop as Python would, and keep the result if it ends soon, having traced little."""
    context, code = state.context(), getattr(body, "__code__", None)
    assert context.long_loops is not None
    if code in context.long_loops:
        return False
    with attempt(snapshot) as undo:
        context.regions.append(snapshot)
        try:
            for _ in range(MOST_UNROLLED + 1):
                before = next(serials)
                going = trip()
                traced_trips -= next(serials) > before + 1
                if going is not True or traced_trips < 0:
                    break
            if going is False and traced_trips >= 0:
                return True
        except (Unmergeable, state.Unseen):
            pass
        finally:
            context.regions.remove(snapshot)
        undo()
    if code is not None and not code.co_filename.startswith(state.FOLDERS):
        context.long_loops.add(code)
    return False


@_remembers_long_loops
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
    if first is True and _in_python(body, Snapshot(scope.roots), trip, room):
        return
    with attempt(scope) as undo, with_fallback(first is True):
        try:
            _loop(ops.FOREVER, trip, first, scope)
            return
        except PROGRAM_ERRORS as error:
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
    apart: int = 0,
) -> bool:
    """`compile_loop`, with the first trip apart if that is unlike the others.

    In a recurrence of a higher order, each further trip `apart` lets one more variable broadcast.
    """
    if apart == _MOST_APART:
        return compile_loop(count, trip, first, scope)
    if hints is not None and hints.tiles:
        return compile_loop(count, trip, first, scope, hints)
    with attempt(scope) as undo:
        try:
            peel = Peel.TO_BROADCAST if apart else Peel.IF_UNLIKE
            return compile_loop(count, trip, first, scope, peel=peel)
        except (FirstTripDiffers, Unmergeable) as error:
            if apart and isinstance(error, Unmergeable):
                raise
            undo()

    def peeled() -> None:
        rest = count if count == ops.FOREVER else sizes.positive(count - 1)
        if (going := trip(0)) is not False:
            _loop(rest, lambda index: trip(index + 1), going, scope, apart=apart + 1)

    starts = python_number(ops.bit_and(value_of(first), ops.lt(0, ops.size_value(count))))
    if isinstance(starts, bool) or (first is True and current().can_decide(starts.value)):
        starts = bool(starts)
    _when(starts, peeled, scope)
    return False


def collect(items: Any) -> list[Any]:
    """`list(items)`."""
    found: list[Any] = []
    run_over(items, found.append, Scope([found, items]), None, MOST_COPIES)
    return found
