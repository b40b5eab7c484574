"""Inside a `try`, a check that fails is a branch: an *exit* from the rest of its block.

An exit opens wherever the check is met, however deep in a call, and tracing goes on in the arm in
which the check holds. The other arm only notes which failure it was, in variables of our own. The
arms join at the end of the block: the `try`'s body, a trip or an arm of an `if`. After a loop or an
`if` that may have noted a failure, another exit opens, and so the failure reaches the `try`.
"""

from __future__ import annotations

import re
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import (
    CheckError,
    Limit,
    ShapeError,
    Source,
    TraceError,
    TreadleError,
    UnsupportedError,
    WrongType,
    located,
)
from treadle.graph import ops
from treadle.graph.build import building, current_source, emit, intercepting, open_blocks, resuming
from treadle.graph.ir import Block, Effect, Node, Primitive, Value
from treadle.tracing.boxes import NO, YES
from treadle.tracing.operands import value_of
from treadle.tracing.source import choices, failures, probing, state
from treadle.tracing.source.merging import Merge, Outcome, Scope
from treadle.tracing.source.state import NOTHING
from treadle.tracing.trace import current
from treadle.tracing.tracer import wrap

_NONE = np.int64(0)  # The number of the failure, while there is none.
# Python's complaints about a stand-in, or about an option that a traced function lacks.
_ABOUT_US = re.compile(
    r"\b(Tracer|Choice|Mixed|Rows|Text|Range|Proxy|Marker|[Tt]raced\w*|keyword argument)\b"
)


class Site(NamedTuple):
    """One way to fail. `slots` names the variables that hold its details."""

    failure: ops.Failure
    source: Source | None
    slots: tuple[Any, ...]


@dataclass(eq=False)
class Catcher:
    """One `try`. `classes` gives what its handlers take, and is None for a `finally`."""

    classes: Callable[[], tuple[type[BaseException], ...]] | None
    outer: Catcher | None
    sites: dict[Site, int] = field(default_factory=dict)

    def handled(self) -> tuple[type[BaseException], ...]:
        own = self.classes() if self.classes else ()
        return own + (self.outer.handled() if self.outer else ())

    def wants(self, failure: ops.Failure) -> bool:
        cls = failures.class_of(failure)
        if isinstance(failure.message, Limit) or issubclass(cls, TraceError | UnsupportedError):
            return False
        if self.classes is None or issubclass(cls, self.classes()):
            return True
        return self.outer is not None and self.outer.wants(failure)

    def number(self, failure: ops.Failure, source: Source | None, details: Sequence[Value]) -> int:
        """Put a failure's details in their variables, and return its number."""
        slots = tuple((k, x.dtype, x.rank) for k, x in enumerate(details))
        for slot, x in zip(slots, details):
            _variable(slot).cell_contents = wrap(x)
        return self.sites.setdefault(Site(failure, source, slots), len(self.sites) + 1)


def _variable(slot: Any = None) -> types.CellType:
    """The variable for a detail, or for the failure's number. Every loop and branch sees it."""
    variables = state.context().failure
    if slot not in variables:
        variables[slot] = types.CellType(_NONE if slot is None else NOTHING)
        current().world.watch(variables[slot])
    return variables[slot]


def forget() -> None:
    for slot, cell in state.context().failure.items():
        cell.cell_contents = _NONE if slot is None else NOTHING


def failure_number() -> Value:
    return value_of(_variable().cell_contents)


def details_of(site: Site) -> list[Value] | None:
    """None if only a trace that was thrown away could fail so."""
    held = [_variable(slot).cell_contents for slot in site.slots]
    return None if any(x is NOTHING for x in held) else [value_of(x) for x in held]


class _Exit(NamedTuple):
    holds: Value
    merge: Merge
    failed: Outcome
    rest: Outcome
    stack: ExitStack


class Exits:
    """The exits that are open in one block."""

    def __init__(self, catcher: Catcher, scope: Scope) -> None:
        self.catcher, self.result = catcher, types.CellType(NOTHING)
        self.scope, self.start = scope.with_roots(self.result), open_blocks()[-1]
        self.open: list[_Exit] = []

    @property
    def is_here(self) -> bool:
        """Whether tracing is in the block itself, and not in one that a library has opened."""
        return open_blocks()[-1] is (self.open[-1].rest.block if self.open else self.start)

    def leave_unless(self, holds: Value, note: Callable[[], None]) -> None:
        if any(holds is other.holds or other.holds is NO for other in self.open):
            return
        if (known := choices.guarded(holds)) is not None:
            if known:
                return
            holds = NO
        _variable()
        merge, failed, block = Merge(self.scope), Outcome(), Block([])
        with building() as failed.block, merge.recording(failed):
            note()
        self.open.append(way := _Exit(holds, merge, failed, Outcome(block), ExitStack()))
        way.stack.enter_context(resuming(block))
        way.stack.enter_context(merge.recording(way.rest))
        forget()

    def _fail_unless(self, holds: Value, node: Node, details: Sequence[Value]) -> None:
        def note() -> None:
            number = self.catcher.number(node.params["failure"], node.source, details)
            _variable().cell_contents = np.int64(number)

        self.leave_unless(holds, note)

    def intercept(self, op: Primitive, inputs: Sequence[Value], params: Any) -> list[Value] | None:
        """See `build.intercepting`."""
        if not self.is_here:
            return None
        if op is ops.CALLBACK and type(params["target"]) is types.FunctionType:
            target = _uncatchable(params["target"], self.catcher.handled())
            return emit(op, *inputs, **params | {"target": target})
        if op is ops.CHECK:
            if not self.catcher.wants(params["failure"]):
                return None
            self._fail_unless(inputs[0], Node(op, (), params, [], current_source()), inputs[1:])
            return emit(ops.REQUIRE, *inputs, **params)  # What follows still depends on its zero.
        if op.effect is not Effect.CALLS:
            for holds, node, details in probing.probe(op, inputs, params, self.catcher.wants):
                self._fail_unless(holds, node, details)
        return None

    def join(self, outcome: Outcome) -> None:
        """End the block. `outcome.fails` says that the last arm never gets here."""
        outcome.leaves = bool(self.open) and (outcome.fails or self.open[-1].holds is NO)
        while self.open:
            (way := self.open.pop()).stack.close()
            way.rest.fails, outcome.fails = outcome.fails or way.holds is NO, False
            way.merge.branch(way.holds, [way.failed, way.rest])

    def abandon(self, kept: int = 0) -> None:
        while len(self.open) > kept:
            self.open.pop().stack.close()


def _uncatchable(target: Any, classes: tuple[type[BaseException], ...]) -> Any:
    refusal = located(
        "this call of Python raised an exception, which a compiled `try` cannot catch. "
        "Move the `try` into a function, and call that through td.callback."
    )

    def call(*arrays: Any) -> Any:
        try:
            return target(*arrays)
        except classes as error:
            raise TraceError(refusal) from error

    return call


def exits() -> Exits | None:
    """Those of the open block, if a `try` is around it."""
    found: Exits | None = state.context().exits
    return found if found is not None and found.is_here else None


@contextmanager
def _using(found: Exits | None) -> Iterator[None]:
    context = state.context()
    outer, context.exits = context.exits, found
    try:
        with intercepting(found.intercept if found else None):
            yield
    finally:
        context.exits = outer


@contextmanager
def inner_blocks() -> Iterator[Catcher | None]:
    """Meanwhile a loop or a branch is made, whose blocks are to be `run` for this catcher."""
    if (found := exits()) is None:
        yield None
        return
    with _using(None):
        yield found.catcher


def run(catcher: Catcher | None, function: Callable[[], Any], scope: Scope, end: Outcome) -> Any:
    """Call a function as the rest of a block, and join the exits that it opens."""
    if catcher is None:
        return function()
    forget()
    found = Exits(catcher, scope)
    try:
        with _using(found):
            found.result.cell_contents = function()
        with _using(None):
            found.join(end)
    finally:
        found.abandon()
    return found.result.cell_contents


def go_on(can: bool = True) -> None:
    """After a loop or a branch, trace the paths that have not failed in it, if any `can`."""
    if (found := exits()) is not None and _variable().cell_contents is not _NONE:
        with intercepting(None):
            found.leave_unless(ops.eq(failure_number(), 0) if can else NO, lambda: None)
        forget()
    if not can:
        raise failures.Unreachable


def has_not_failed(catcher: Catcher | None) -> Value:
    return YES if catcher is None else ops.eq(failure_number(), 0)


def is_programs(error: BaseException) -> bool:
    """Whether plain Python would raise an error too, which tracing has raised."""
    if error is state.context().raised or isinstance(error, WrongType | ShapeError | CheckError):
        return True
    if isinstance(error, TreadleError | RuntimeError | AssertionError):
        return False
    hidden = error.__cause__ or error.__context__
    if isinstance(hidden, TreadleError) and hidden not in current().handling:
        return is_programs(hidden)
    if isinstance(error, AttributeError) and (like := failures.plain_type(error.obj)):
        return not hasattr(like, error.name or "")
    return not _ABOUT_US.search(str(error))


def is_handled(error: BaseException) -> bool:
    """Whether a `try` around this point would catch an error that tracing has raised."""
    found = exits()
    return found is not None and isinstance(error, found.catcher.handled()) and is_programs(error)
