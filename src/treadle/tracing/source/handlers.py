"""The `try` statement. `catching` brings a failure out of its body, and the handlers are branches.

If nothing in the body can fail at run time, it is Python's own `try`, around the tracing.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle.errors import TraceError, located
from treadle.graph import ops
from treadle.graph.build import at_source
from treadle.graph.ir import Value
from treadle.tracing.source import branches, catching, choices, failures, state
from treadle.tracing.source.catching import Catcher
from treadle.tracing.source.failures import Caught
from treadle.tracing.source.merging import Outcome, Scope
from treadle.tracing.trace import current

Block = Callable[[], Any]


class _Failed(NamedTuple):
    """How a `try`'s body may end: by `number`, with one of these errors, or with none for 0."""

    number: Value
    errors: dict[int, Caught]
    always: bool

    def raise_again(self, numbers: Sequence[int]) -> None:
        for k in numbers:
            error = self.errors[k]
            with at_source(error.source):
                ops.check(ops.ne(self.number, k), error.failure, *error.details)

    def group(self, groups: Sequence[Sequence[int]]) -> Value:
        """Which group the number is in."""
        index = ops.size_value(0)
        for k, group in list(enumerate(groups))[1:]:
            for number in group:
                index = ops.select(ops.eq(self.number, number), ops.size_value(k), index)
        return index


def _run(body: Block, classes: Any, scope: Scope) -> _Failed | None:
    """Trace a `try`'s body. What it raises on every path, as Python would, it raises now."""
    end, asked = Outcome(), len(current().asked)
    if (earlier := sys.exception()) is not None:
        current().handling.append(earlier)

    def traced() -> None:
        try:
            body()
        except (failures.Unreachable, Exception) as error:
            found = catching.exits()
            if not ((found and found.open) or isinstance(error, failures.Pending)):
                raise
            if not branches.leave_to_the_run(error, asked):
                raise
            end.fails = True

    with catching.inner_blocks() as outer:
        catching.run(catcher := Catcher(classes, outer), traced, scope, end)
    if end.fails:
        raise failures.Unreachable
    number, errors = catching.failure_number(), {}
    for site, k in catcher.sites.items():
        details = catching.details_of(site)
        if details is not None and (number.data is None or number.data == k):
            errors[k] = Caught(site.failure, details, site.source)
    catching.forget()
    return _Failed(number, errors, end.leaves) if errors else None


def _classes(named: Any) -> tuple[type[BaseException], ...]:
    if isinstance(named, tuple):
        return tuple(cls for part in named for cls in _classes(part))
    if not (isinstance(named, type) and issubclass(named, BaseException)):
        raise TraceError(located(f"`except` needs a class of exceptions, not {named!r}"))
    return (named,)


def _handle(handler: Callable[[Any], Any], error: Any) -> None:
    handling = state.context().handling
    handling.append(error)
    try:
        handler(error)
    finally:
        handling.pop()


def handled() -> Any:
    """What a bare `raise` raises."""
    handling = state.context().handling
    if handling:
        return handling[-1]
    return sys.exception() or RuntimeError("No active exception to reraise")


def try_(named: Sequence[Block], body: Block, orelse: Block, *rest: Any) -> None:
    """`try: body()`, with a handler for each of the `named` classes. The last of `rest` is as the
    `needed` of `Scope.of`."""
    *handlers, needed = rest
    scope, asked = Scope.of([body, orelse, *handlers], needed), len(current().asked)
    each = functools.cache(lambda: [_classes(name()) for name in named])

    def handler_of(cls: type) -> Any:
        return next((x for x, classes in zip(handlers, each()) if issubclass(cls, classes)), None)

    try:
        failed = _run(body, lambda: sum(each(), ()), scope)
    except Exception as error:
        if not catching.is_programs(error) or (handler := handler_of(type(error))) is None:
            raise
        branches.guard_failing_sizes(error, asked)
        return _handle(handler, error)
    if failed is None:
        return orelse()  # type: ignore[no-any-return]
    groups: dict[Any, list[int]] = {} if failed.always else {orelse: [0]}
    for k, caught in failed.errors.items():
        groups.setdefault(handler_of(caught.cls), []).append(k)
    failed.raise_again(groups.pop(None, []))
    if not groups:
        raise failures.Unreachable

    def arm(block: Any, numbers: list[int]) -> None:
        if block is orelse:
            return block()  # type: ignore[no-any-return]
        errors = [failed.errors[k].as_seen() for k in numbers]
        return _handle(block, choices.choice(failed.group([[k] for k in numbers]), errors))

    index = failed.group(list(groups.values()))
    arms = [functools.partial(arm, *group) for group in groups.items()]
    branches.choose(ops.ne(index, 0) if len(arms) == 2 else index, arms, scope, lenient=True)
    return None


def finally_(body: Block, final: Block, needed: Any) -> None:
    try:
        failed = _run(body, None, Scope.of([body], needed))
    except Exception as error:
        if catching.is_programs(error):
            raised = state.context().raised
            final()
            state.context().raised = raised
        raise
    final()
    if failed is not None:
        failed.raise_again(list(failed.errors))
        if failed.always:
            raise failures.Unreachable
