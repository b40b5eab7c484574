"""`if` and its kin, on conditions that only the run can decide."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from treadle.errors import TraceError, TreadleError, WrongType, located
from treadle.graph import ops
from treadle.graph.build import building, rewind_point
from treadle.graph.dtypes import BOOL
from treadle.graph.ir import Value
from treadle.tracing import operands
from treadle.tracing.boxes import Journal
from treadle.tracing.dispatch import traced_method
from treadle.tracing.operands import python_number
from treadle.tracing.source import catching, choices, facts, failures, lists, state
from treadle.tracing.source.merging import Merge, Outcome, Scope
from treadle.tracing.source.state import NOTHING, Snapshot, Unmergeable
from treadle.tracing.tensors import TracedTensor
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, UnknownValue

_DEEPEST = 24  # How often an `if` may be open inside itself.
_MISUSES = (TypeError, ValueError, AttributeError, IndexError, NameError)
# What tracing raises about a program, which may vanish if its branches and trips are traced singly.
PROGRAM_ERRORS = (TreadleError, *_MISUSES, RuntimeError, StopIteration, OSError, ImportError)


def truth(x: Any) -> Any:
    """`bool(x)`: True or False if that is known, and else a tracer."""
    if x is True or x is False:
        return x
    if isinstance(x, Tracer | TracedTensor):
        return python_number(operands.truth(x))
    if isinstance(x, choices.Choice):
        return choices.apply(truth, x)
    if lists.is_growing(x) or hasattr(type(x), "__length__"):
        length = lists.length_of(x) if lists.is_growing(x) else x.__length__()
        return python_number(ops.lt(0, ops.size_value(length)))
    test = traced_method(x, "__bool__")
    return bool(x) if test is None else truth(test(x))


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
    if (implied := facts.decided(condition)) is not None:
        return then() if implied else otherwise()
    # A library checks sizes at every turn, and the arm that is not taken seldom fits the other.
    in_module = trace.world.settings and trace.world.declare is not None  # So do PyTorch's.
    if (context.libraries or in_module) and (known := choices.guarded(condition)) is not None:
        return then() if known else otherwise()
    decidable = trace.can_decide(condition)
    opened = [was_decidable for other, was_decidable in context.sites if other is site]
    # The outer test is then tried again by guard, and so on down to the base case.
    recurs = opened and site is not None and not site.co_filename.startswith(state.FOLDERS)
    if recurs and ((decidable and any(opened)) or len(opened) >= _DEEPEST):
        raise _recursion()
    context.sites.append((site, decidable))
    try:
        if not decidable:
            return choose(condition, [otherwise, then], scope, lenient=not trace.fallbacks)
        with attempt(scope) as undo, with_fallback():
            try:
                return choose(condition, [otherwise, then], scope, errors_wait=False)
            except PROGRAM_ERRORS:
                undo()
    except RecursionError:
        if not recurs or len(opened) > 1:  # Further out, there is room to say why.
            raise
        raise _recursion() from None
    finally:
        context.sites.pop()
    return then() if test else otherwise()


class _Recursion(TraceError):
    pass


def _recursion() -> _Recursion:
    advice = "Have the function call itself directly, and not in a `try`, a `with` or a lambda."
    return _Recursion(located(f"this recursion on a run-time value cannot be compiled. {advice}"))


@contextmanager
def attempt(scope: Scope | Snapshot) -> Iterator[Callable[[], None]]:
    """Trace on in the open block. Calling what this yields takes all of it back, on leaving."""
    snapshot = scope if isinstance(scope, Snapshot) else Snapshot(scope.roots)
    context, undone = state.context(), []
    rewinds = rewind_point(), current().rewind_point()
    shared, held = dict(context.shared), [len(found) for found in context.held_errors]
    wanted = len(context.wanted)
    opened = len(exits.open) if (exits := catching.exits()) else 0
    (journals := current().journals).append(log := Journal())
    try:
        yield lambda: undone.append(True)
    finally:
        if undone and exits:
            exits.abandon(opened)
        # The journals of the exits that stay open are above this one.
        del journals[place := journals.index(log)]
        if undone:
            log.undo()
            snapshot.restore()
            snapshot.restore_arrays()
            context.shared = shared
            del context.wanted[wanted:]
            for found, count in zip(context.held_errors, held):
                del found[count:]
            for rewind in rewinds:
                rewind()
        elif place:
            journals[place - 1].take_over(log)


@contextmanager
def with_fallback(exists: bool = True) -> Iterator[None]:
    """Say that code which fails here will be traced another way, so its errors must not wait."""
    trace = current()
    trace.fallbacks += exists
    try:
        yield
    finally:
        trace.fallbacks -= exists


def guard_failing_sizes(error: BaseException, asked: int) -> None:
    """Hold the sizes that tracing has looked at since it had `asked` so many: others may work."""
    if isinstance(error, ValueError) and error is not state.context().raised:
        current().guard_examples(current().asked[asked:])


def leave_to_the_run(error: BaseException, asked: int) -> bool:
    """`failures.defer`, also for the errors of type and shape that a `try` is to catch."""
    if is_handled := catching.is_handled(error):
        guard_failing_sizes(error, asked)
    return failures.defer(error, is_handled)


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
    held, asked = state.context().held_errors, len(current().asked)
    try:
        return function()
    except (failures.Unreachable, Exception) as error:
        if not leave_to_the_run(error, asked):
            final = (UnknownValue, Unmergeable, _Recursion, RecursionError)
            if not (errors_wait and isinstance(error, Exception)) or isinstance(error, final):
                raise
            is_refusal = isinstance(error, TraceError) and type(error) not in (
                TraceError,
                WrongType,
            )
            # A check in its place would be caught, and hide that the code cannot be compiled.
            is_refusal |= (exits := catching.exits()) is not None and isinstance(
                error, exits.catcher.handled()
            )
            if errors is not None and isinstance(error, _MISUSES) and not is_refusal:
                guard_failing_sizes(error, asked)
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
    result, scope = types.CellType(NOTHING), scope or Scope(list(arms))
    merge = Merge(scope.with_roots(result))
    outcomes, errors = [Outcome() for _ in arms], list[Exception]()
    with catching.inner_blocks() as catcher:
        for k, (arm, outcome) in enumerate(zip(arms, outcomes)):
            run = functools.partial(
                run_block, arm, outcome, errors_wait, errors if lenient else None
            )
            with building() as outcome.block, merge.recording(outcome):
                if index.dtype == BOOL:
                    facts.assume(index, bool(k))
                result.cell_contents = catching.run(catcher, run, scope, outcome)
        is_hopeless = len(errors) == len(arms) and all(outcome.fails for outcome in outcomes)
        if is_hopeless and not current().is_wrong:  # The next trace leaves each to its own arm.
            raise errors[0]
        merge.branch(index, outcomes)
    catching.go_on(not all(outcome.fails or outcome.leaves for outcome in outcomes))
    return result.cell_contents
