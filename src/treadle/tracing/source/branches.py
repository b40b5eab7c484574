"""`if` and its kin, on conditions that only the run can decide."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from treadle.errors import TraceError, TreadleError, located
from treadle.graph import ops
from treadle.graph.build import building, rewind_point
from treadle.graph.dtypes import BOOL
from treadle.graph.ir import Block, Value
from treadle.graph.rewrite import Rewriter
from treadle.tracing import operands
from treadle.tracing.boxes import journal
from treadle.tracing.operands import python_number
from treadle.tracing.source import choices, failures, lists, state
from treadle.tracing.source.merging import Merge, Outcome, Scope
from treadle.tracing.source.state import NOTHING, Snapshot, Unmergeable
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, UnknownValue

_DEEPEST = 24  # How often an `if` may be open inside itself.
# Computing these needlessly costs less than a branch, and they cannot fail or poison a gradient.
_CHEAP = {ops.SIZE, ops.add, ops.sub, ops.neg, ops.absolute, ops.cast, ops.select, ops.invert}
_CHEAP |= {ops.eq, ops.ne, ops.lt, ops.le, ops.bit_and, ops.bit_or, ops.maximum, ops.minimum}
_BOOKKEEPING = {ops.cast, ops.select, ops.invert}  # Mostly for numbers of mixed type, and dead.
_MISUSES = (TypeError, ValueError, AttributeError, IndexError, NameError)
# What tracing raises about a program, which may vanish if its branches and trips are traced singly.
PROGRAM_ERRORS = (TreadleError, *_MISUSES, RuntimeError, StopIteration, OSError, ImportError)


def truth(x: Any) -> Any:
    """`bool(x)`: True or False if that is known, and else a tracer."""
    if x is True or x is False:
        return x
    if isinstance(x, Tracer):
        return python_number(operands.truth(x))
    if isinstance(x, choices.Choice):
        return choices.apply(truth, x)
    if lists.is_growing(x) or hasattr(type(x), "__length__"):
        length = lists.length_of(x) if lists.is_growing(x) else x.__length__()
        return python_number(ops.lt(0, ops.size_value(length)))
    return bool(x)


def not_(x: Any) -> Any:
    x = truth(x)
    return not x if isinstance(x, bool) else python_number(ops.invert(x.value))


def and_(a: Any, b: Callable[[], Any]) -> Any:
    return if_(truth(a), b, lambda: a)


def or_(a: Any, b: Callable[[], Any]) -> Any:
    return if_(truth(a), lambda: choices.narrowed(a), b)  # If it is true, it is not None.


def if_(
    test: Any, then: Callable[[], Any], otherwise: Callable[[], Any], needed: Any = None
) -> Any:
    """`then() if test else otherwise()`, for the result of `truth`."""
    if test is True or test is False:
        return then() if test else otherwise()
    return branch(test, then, otherwise, Scope.of([then, otherwise], needed))


def assert_(holds: Any, message: Callable[[], Any] | None = None) -> None:
    def fail() -> None:
        raise failures.raised(failures.exception(AssertionError, *([message()] if message else [])))

    if isinstance(holds, Tracer) and message is None:
        ops.check(holds.value, ops.Failure(AssertionError, "", verbatim=True))
    else:
        if_(holds, lambda: None, fail)


def branch(
    test: Tracer, then: Callable[[], Any], otherwise: Callable[[], Any], scope: Scope
) -> Any:
    """Compile both arms. If that fails, and the arguments decide the test, pick one by guard."""
    trace, context = current(), state.context()
    site, condition = getattr(then, "__code__", None), test.value
    decidable = trace.can_decide(condition)
    opened = [was_decidable for other, was_decidable in context.sites if other is site]
    # The outer test is then tried again by guard, and so on down to the base case.
    if (
        opened
        and site is not None
        and not site.co_filename.startswith(state.FOLDERS)
        and ((decidable and any(opened)) or len(opened) >= _DEEPEST)
    ):
        advice = "Write it as a loop, with a list as its stack if it needs one."
        raise _Recursion(located(f"recursion on a run-time value cannot be compiled. {advice}"))
    context.sites.append((site, decidable))
    try:
        if not decidable:
            return choose(condition, [otherwise, then], scope, lenient=not trace.fallbacks)
        with attempt(scope) as undo, with_fallback():
            try:
                return choose(condition, [otherwise, then], scope, errors_wait=False)
            except PROGRAM_ERRORS:
                undo()
    finally:
        context.sites.pop()
    return then() if test else otherwise()


class _Recursion(TraceError):
    pass


@contextmanager
def attempt(scope: Scope | Snapshot) -> Iterator[Callable[[], None]]:
    """Trace on in the open block. Calling what this yields takes all of it back, on leaving."""
    snapshot = scope if isinstance(scope, Snapshot) else Snapshot(scope.roots)
    context, undone = state.context(), []
    rewinds = rewind_point(), current().rewind_point()
    shared, held = dict(context.shared), [len(found) for found in context.held_errors]
    try:
        with journal() as log:
            yield lambda: undone.append(True)
    finally:
        if undone:
            snapshot.restore()
            context.shared = shared
            for found, count in zip(context.held_errors, held):
                del found[count:]
            for rewind in rewinds:
                rewind()
        else:
            for box, value in log.after.items():
                box.set(value)


@contextmanager
def with_fallback(exists: bool = True) -> Iterator[None]:
    """Say that code which fails here will be traced another way, so its errors must not wait."""
    trace = current()
    trace.fallbacks += exists
    try:
        yield
    finally:
        trace.fallbacks -= exists


def run_block(
    function: Callable[[], Any],
    outcome: Outcome,
    errors_wait: bool = True,
    errors: list[Exception] | None = None,
) -> Any:
    """Call a function in a block that may never run. What it raises is raised by the run.

    If `errors_wait`, so are errors of type and shape, given a list of `errors` to note them in.
    Without one, they are held until the loop around has found the types of its state.
    """
    held, trace = state.context().held_errors, current()
    asked = len(trace.asked)
    try:
        return function()
    except (failures.Unreachable, Exception) as error:
        if not failures.defer(error):
            final = (UnknownValue, Unmergeable, _Recursion, RecursionError)
            if not (errors_wait and isinstance(error, Exception)) or isinstance(error, final):
                raise
            is_refusal = isinstance(error, TraceError) and type(error) is not TraceError
            if errors is not None and isinstance(error, _MISUSES) and not is_refusal:
                if isinstance(error, ValueError):  # Other sizes may not fail.
                    trace.guard_examples(trace.asked[asked:])
                failures.defer_misuse(error)
                errors.append(error)
            elif held:
                held[-1].append(failures.with_stack(error))
            else:
                raise
        outcome.fails = True
        return NOTHING


def choose(
    index: Value,
    arms: Sequence[Callable[[], Any]],
    scope: Scope | None = None,
    errors_wait: bool = True,
    lenient: bool = False,
) -> Any:
    """`arms[index]()`, with all that the arm does to variables, containers and arrays.

    If `lenient`, a wrong type or shape in only some arms is an error only when one of them runs.
    """
    if index.data is not None:
        return arms[int(index.data)]()
    result = types.CellType(NOTHING)
    merge = Merge((scope or Scope(list(arms))).with_roots(result))
    outcomes, errors = [Outcome() for _ in arms], list[Exception]()
    for arm, outcome in zip(arms, outcomes):
        with building() as outcome.block, merge.recording(outcome):
            result.cell_contents = run_block(arm, outcome, errors_wait, errors if lenient else None)
    if len(errors) == len(arms):
        raise errors[0]
    packs = merge.pack(outcomes)
    blocks = [outcome.block for outcome in outcomes if outcome.block is not None]
    live = [packed for packed, outcome in zip(packs, outcomes) if not outcome.fails]
    for block, packed in zip(blocks, packs):
        block.results = packed.values
    outputs = _selected(index, blocks) or ops.cond_of(index, blocks)
    if not live:
        raise failures.Unreachable
    for k, (output, *given) in enumerate(zip(list(outputs), *(packed.values for packed in live))):
        is_older = given[0].key < merge.region.symbol or given[0].data is not None
        if len(set(given)) == 1 and is_older and given[0].shape == output.shape:
            outputs[k] = given[0]
    merge.finish(outputs)
    return result.cell_contents


def _selected(index: Value, blocks: Sequence[Block]) -> list[Value] | None:
    """The results without a branch, if both arms are a few cheap steps on scalars."""
    nodes = [node for block in blocks for node in block.nodes]
    steps = sum(node.op not in _BOOKKEEPING for node in nodes)
    if index.dtype != BOOL or steps > 8 or len(nodes) > 24:
        return None
    if any(x.shape for block in blocks for x in block.results):
        return None
    if any(node.op not in _CHEAP or node.output.shape for node in nodes):
        return None
    no, yes = (Rewriter().inline(block) for block in blocks)
    return [ops.select(index, a, b) for a, b in zip(yes, no)]
