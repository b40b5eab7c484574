"""The one way that a loop is traced, be it Python's own or `td.scan` and its kin.

What a loop carries is found by tracing its body, so the body is traced again until the types of
that state stop widening. Done at every level of a nest, that would take exponential time. So a loop
finds its types with *drafts*: traces that will be thrown away, in which an inner loop is traced
once and its results only have types. When a draft widens nothing, one full trace follows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from treadle.graph import ops
from treadle.graph.build import building, emit, resuming
from treadle.graph.dtypes import BOOL
from treadle.graph.ir import Block, Value
from treadle.graph.sizes import Size
from treadle.tracing.boxes import YES
from treadle.tracing.trace import current


class State(Protocol):
    """What a loop carries, in types that only ever widen."""

    may_draft: bool  # Whether types that are wider than they need be give the same results.

    def first(self) -> tuple[list[Value], list[tuple[int, int]]]:
        """The carries before the loop, and the position and axis of each size that changes."""

    def trace(self, body: Block, index: Size, carries: list[Value]) -> None:
        """Trace a trip into the open block, and take back what it did."""

    def widen(self) -> bool:
        """Make the types hold what that trip left. Returns whether any changed."""

    def last(self) -> tuple[list[Value], list[Value]]:
        """The carries after that trip, and the values to stack."""


class FirstTripDiffers(Exception):
    """From `State.widen`: the first trip should be traced apart from the loop."""


S = TypeVar("S", bound=State)


@dataclass(eq=False)
class Loop(Generic[S]):
    """A loop that is in the graph."""

    state: S
    carries: list[Value]  # As the body sees them.
    finals: list[Value]
    stacked: list[Value]
    trips: Size
    is_draft: bool  # It was traced once, so only the types of its results mean anything.


def trace_loop(
    count: Size,
    new_state: Callable[[], S],
    *,
    reverse: bool = False,
    exits: bool = False,
    hints: ops.Hints = ops.NO_HINTS,
) -> Loop[S]:
    """Add a loop to the graph. With `exits`, the first carry is tested before each trip."""
    trace, state = current(), new_state()
    is_draft = False
    if trace.is_drafting and state.may_draft:
        body, init, varying = _trace_trip(count, state, as_draft=True)
        if is_draft := state.widen():
            trace.drafted_loops += 1
            init, varying = _first(state)
            body.inputs[1:] = ops.carry_inputs(init, varying)
    else:
        drafted = trace.drafted_loops
        try:
            body, init, varying = _settle(count, state, state.may_draft)
        except FirstTripDiffers:
            raise
        except Exception:
            if trace.drafted_loops == drafted or not state.may_draft:
                raise
            # The code may have needed more of an inner loop's results than their types.
            body, init, varying = _settle(count, state := new_state(), drafts=False)
    with resuming(body):
        last, ys = state.last()
        sizes = [ops.size_value(last[k].shape[axis]) for k, axis, _ in varying]
    # An undefined value keeps a draft from being evaluated for a guard.
    body.results = [*last, *sizes, *ys, *[Value(BOOL)] * is_draft]
    carries, endless = body.inputs[1:], exits and init[0] is YES and last[0] is YES
    if endless:
        del init[0], body.inputs[1], body.results[0]
    exits &= not endless
    outputs = [YES] * endless + emit(
        ops.LOOP, *init, count=count, body=body, reverse=reverse, exits=exits, hints=hints
    )
    stacked = outputs[len(carries) : len(carries) + len(ys)]
    trips = ops.as_size(outputs[-1]) if exits else count
    return Loop(state, carries, outputs[: len(last)], stacked, trips, is_draft)


_Varying = list[tuple[int, int, int]]  # See `ops.carry_inputs`.


def _settle(count: Size, state: State, drafts: bool) -> tuple[Block, list[Value], _Varying]:
    """Trace the body until a full trace of it widens nothing."""
    trace, as_draft, rounds = current(), drafts, itertools.count(1)
    while True:
        drafted = trace.drafted_loops
        traced = _trace_trip(count, state, as_draft)
        widened = state.widen()
        if not widened and not (as_draft and trace.drafted_loops > drafted):
            return traced
        # Types seldom widen a third time, and with one inner loop little is lost if they do.
        is_likely_last = next(rounds) == 2 and trace.drafted_loops == drafted + 1
        as_draft = drafts and widened and not is_likely_last


def _first(state: State) -> tuple[list[Value], _Varying]:
    """The last carries are the sizes of those whose shapes change."""
    init, places = state.first()
    varying = [(k, axis, len(init) + j) for j, (k, axis) in enumerate(places)]
    return [*init, *(ops.size_value(init[k].shape[axis]) for k, axis in places)], varying


def _trace_trip(count: Size, state: State, as_draft: bool) -> tuple[Block, list[Value], _Varying]:
    trace, (init, varying) = current(), _first(state)
    index, carries = ops.loop_index(count), ops.carry_inputs(init, varying)
    outer, trace.is_drafting = trace.is_drafting, as_draft
    try:
        with building([index, *carries]) as body:
            state.trace(body, index.expr, carries[: len(carries) - len(varying)])
    finally:
        trace.is_drafting = outer
    return body, init, varying
