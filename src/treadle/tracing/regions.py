"""The loops and branches of `td.scan`, `td.cond` and their kin, whose state is a list of tracers.

A body may change the types of its state, which NumPy's promotion joins, and write to arrays that it
closes over.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.errors import ShapeError, located
from treadle.graph import ops
from treadle.graph.build import building, resuming
from treadle.graph.dtypes import BOOL, INT64, UINT64, DType, kind
from treadle.graph.ir import Block, Value, values_in
from treadle.graph.sizes import Shape, Size
from treadle.tracing.boxes import NO, YES, Alias, Box, journal, serials
from treadle.tracing.integers import carrying, ranges
from treadle.tracing.integers import values as ints
from treadle.tracing.looping import trace_loop
from treadle.tracing.operands import PYTHON_TYPES, conform, describe, promoted, value_of
from treadle.tracing.tensors import TracedTensor, dressed, like
from treadle.tracing.trace import current
from treadle.tracing.tracer import Form, Tracer, joined_order, wrap


@dataclass(frozen=True)
class Slot:
    """The type of one piece of a loop's state, or of one result of a branch."""

    dtype: DType
    shape: Shape
    form: Form
    varying: frozenset[int] = frozenset()  # The axes whose size is decided at run time.
    is_tensor: bool = False

    @staticmethod
    def of(x: Any) -> Slot:
        array = promoted(x)
        return Slot(array.dtype, array.dims, array.form, is_tensor=isinstance(x, TracedTensor))

    def holding(self, value: Value) -> Any:
        return dressed(wrap(value, self.form), self.is_tensor)

    def join(self, other: Slot, name: str, resizable: bool) -> Slot:
        """The type that can hold both. `name` says what they are, for an error."""
        weak = [
            PYTHON_TYPES[kind(x.dtype)]() if x.form is Form.PYTHON else x.dtype
            for x in (self, other)
        ]
        dtype = self.dtype if self.dtype == other.dtype else np.result_type(*weak)
        if all(type(x) is int for x in weak) and UINT64 in (self.dtype, other.dtype):
            dtype = UINT64
        form, is_tensor = max(self.form, other.form), self.is_tensor or other.is_tensor
        joined = replace(self, dtype=dtype, form=form, is_tensor=is_tensor)
        for scalar, array in ((self, other), (other, self)):
            if not scalar.shape and (resizable or scalar.form is Form.PYTHON):
                return replace(joined, shape=array.shape, varying=array.varying)
        gaps = [current().example(a - b) for a, b in zip(self.shape, other.shape)]
        if len(self.shape) != len(other.shape) or (any(gaps) and not resizable):
            shapes = f"{describe(self.shape)} and then {describe(other.shape)}"
            raise ShapeError(located(f"{name} must keep one shape, but has {shapes}"))
        changing = {axis for axis, gap in enumerate(gaps) if gap != 0 and resizable}
        return replace(joined, varying=self.varying | changing)

    def blank(self) -> Value:
        """A value of this type that nothing will read."""
        known = (0 if current().example(n) is None else n for n in self.shape)
        return ops.empty(tuple(known), self.dtype)

    def fit(self, x: Tracer, name: str) -> Value:
        """`x` as a value of this type."""
        value = value_of(x, self.dtype)
        if not value.shape:
            return ops.broadcast(value, self.shape)
        shape = (value.shape[k] if k in self.varying else n for k, n in enumerate(self.shape))
        return conform(value, tuple(shape), f"{name} must keep one shape")


def keep_symbolic(count: Size) -> None:
    """Note that this is a loop's length, which must never cause a compile."""
    current().loop_lengths.update(values_in([count]))


def keep_tested_sizes_symbolic(condition: Value) -> None:
    """The same, for the sizes that an exit test compares with."""
    stack, seen = [condition], set()
    while stack:
        value = stack.pop()
        if value not in seen and not value.shape:
            seen.add(value)
            if value.node is None:
                current().loop_lengths.add(value)
            elif value.node.op.elementwise or value.node.op is ops.SIZE:
                stack += value.node.reads()
            elif value.node.op is ops.COND and value.dtype == BOOL:
                k = value.node.outputs.index(value)
                stack += [*value.node.inputs, *(block.results[k] for block in value.node.blocks)]


def keep_walked_symbolic(length: Size, position: Size) -> None:
    """The same, for an axis that a loop of no fixed length slices its way along."""
    trace = current()
    for symbol in values_in([position]):
        of_loop = symbol.node is None and symbol not in trace.examples
        if of_loop and not isinstance(symbol.high, int):
            keep_symbolic(length)


def _is_local(shape: Shape, block: Block) -> bool:
    symbols = values_in(shape)
    made = {*block.inputs, *(x for node in block.nodes for x in node.outputs)} if symbols else set()
    return not made.isdisjoint(symbols)


def _counters(state: Sequence[Tracer], among: Iterable[int], stepped: bool) -> list[int]:
    """The places of the Python ints that may be counters, which need no check for overflow."""
    found = [k for k in among if state[k].weak and state[k].dtype == INT64]
    return [k for k in found if carrying.is_count(ints.of(state[k]), stepped)]


_Step = Callable[[Size, list[Tracer]], tuple[Sequence[Any], Sequence[Any]]]


class _Leaves:
    """A `looping.State` that is passed by value, and the older arrays that the step writes to."""

    may_draft = False  # A wider dtype would change the results.

    def __init__(self, state: Sequence[Any], step: _Step, names: Sequence[str]) -> None:
        self.given, self.step, self.names = [promoted(x) for x in state], step, names
        self.slots = [Slot.of(x) for x in state]
        self.ys: Sequence[Any] = ()
        self.boxes: list[Box] = []
        self.counters = _counters(self.given, range(len(self.given)), stepped=False)
        self.results: tuple[list[Value], list[Value]] | None = None

    def _packed(self, state: Sequence[Tracer]) -> list[Value]:
        fitted = [slot.fit(x, name) for slot, x, name in zip(self.slots, state, self.names)]
        return fitted + [box.get() for box in self.boxes]

    def first(self) -> tuple[list[Value], list[tuple[int, int]]]:
        return self._packed(self.given), []

    def unpack(self, values: Sequence[Value]) -> list[Tracer]:
        for k in self.counters:
            ranges.note(values[k], carrying.COUNTER)
        for box, value in zip(self.boxes, values[len(self.slots) :]):
            box.set(value)
        return [slot.holding(x) for x, slot in zip(values, self.slots)]

    def trace(self, body: Block, index: Size, carries: list[Value]) -> None:
        with journal() as log:
            new, self.ys = self.step(index, self.unpack(carries))
            last = [promoted(x) for x in new]
            pairs = zip(self.slots, new, self.names)
            slots = [slot.join(Slot.of(x), name, resizable=False) for slot, x, name in pairs]
            counters = _counters(last, self.counters, stepped=True)
            if (slots, counters, len(log.before)) == (self.slots, self.counters, len(self.boxes)):
                self.results = self._packed(last), [promoted(y).value for y in self.ys]
        for slot, name in zip(slots, self.names):
            if _is_local(slot.shape, body):
                raise ShapeError(located(f"{name} starts as a scalar, so its size cannot change"))
        if self.results and any(_is_local(y.shape, body) for y in self.results[1]):
            problem = "the outputs of a loop are stacked, so their shape cannot change"
            raise ShapeError(located(problem))
        self.slots, self.counters, self.boxes = slots, counters, list(log.before)

    def widen(self) -> bool:
        return self.results is None

    def last(self) -> tuple[list[Value], list[Value]]:
        assert self.results is not None
        return self.results


def trace_steps(
    count: Size,
    state: Sequence[Any],
    step: _Step,
    names: Sequence[str],
    *,
    reverse: bool = False,
    exits: bool = False,
    hints: ops.Hints = ops.NO_HINTS,
) -> tuple[list[Tracer], list[Tracer]]:
    """Trace `step(index, state) -> (state, ys)` as a loop. Returns the last state and stacked ys.

    The state is passed by value: the step gets arrays of its own. With `exits`, its first piece is
    a bool that is tested before each trip.
    """
    loop = trace_loop(
        count, lambda: _Leaves(state, step, names), reverse=reverse, exits=exits, hints=hints
    )
    stacked = [like(model, wrap(y)) for model, y in zip(loop.state.ys, loop.stacked)]
    return loop.state.unpack(loop.finals), stacked


def trace_branches(
    index: Value,
    branches: Sequence[Callable[[], Sequence[Any] | None]],
    names: Callable[[], Sequence[str]],
    *,
    resizable: bool = False,
) -> list[Tracer]:
    """Trace each branch once, and give the results of the one that `index` picks at run time.

    Sizes from data may differ between the branches; others only if `resizable`. A branch that
    always fails returns None.
    """
    traced, serial, are_tensors = [], next(serials), set[int]()
    for branch in branches:
        with building() as block, journal() as log:
            given = branch()
            are_tensors.update(k for k, x in enumerate(given or ()) if isinstance(x, TracedTensor))
            results = None if given is None else [(x, x.value) for x in map(promoted, given)]
        traced.append((block, results, log.after))
    slots = []
    for name, *options in zip(names(), *(results for _, results, _ in traced if results)):
        slot, *others = (Slot.of(x) for x, _ in options)
        for other in others:
            from_data = any(current().example(n) is None for n in slot.shape + other.shape)
            slot = slot.join(other, name, resizable or (from_data and bool(other.shape)))
        slots.append(slot)
    boxes = list({box: None for _, _, written in traced for box in written})
    for block, results, written in traced:
        with resuming(block):
            fitted = zip(slots, results or (), names())
            block.results = [
                slot.fit(wrap(value, x.form), name) for slot, (x, value), name in fitted
            ]
            block.results += [slot.blank() for slot in slots if results is None]
            block.results += [written.get(box, box.value) for box in boxes]
    outputs = ops.cond_of(index, [block for block, _, _ in traced])
    for box, value in zip(boxes, outputs[len(slots) :]):
        box.set(value)
    merged = [wrap(x, slot.form) for x, slot in zip(outputs, slots)]
    for k, (value, slot) in enumerate(zip(outputs, slots)):
        if slot.form is Form.PYTHON and value.dtype == INT64:
            bounds = (ranges.of_value(block.results[k]) for block, _, _ in traced)
            ranges.note(value, functools.reduce(operator.or_, bounds))
    for k, (_, results, _) in enumerate(traced):
        for made, (x, _) in zip(merged, results or ()):
            if x.form is Form.ARRAY:
                _may_be(made.box, x, ops.eq(ops.cast(index, dtype=INT64), k), serial)
    return [dressed(x, k in are_tensors) for k, x in enumerate(merged)]


def _may_be(made: Box, x: Tracer, chosen: Value, serial: int) -> None:
    """Note that `made` is `x` if `chosen`. Boxes from before `serial` outlast the branch."""
    own = x.box.owner
    made.order = joined_order(made.order, x)
    made.order_decided |= own.order_decided
    read_only = own.flags["read-only"].value if "read-only" in own.flags else NO
    if x.read_only or read_only is not NO:
        is_seen = not x.read_only and own.serial < serial  # Else the flag ended with the branch.
        read_only = ops.bit_and(chosen, own.flag("read-only") if is_seen else YES)
        made.set_flag("read-only", ops.bit_or(made.flag("read-only"), read_only))
    for box, alias in {own: Alias(YES, True), **own.linked()}.items():
        if box.serial < serial:
            made.frozen = "whether it is another array depends on a branch. Copy it first."
            before = made.aliases.get(box, Alias(NO, True))
            # A link made inside the branch has a flag that cannot be seen from here.
            same = ops.bit_and(chosen, alias.same) if own.serial < serial else chosen
            whole = before.whole and alias.whole and x.is_whole and own.serial < serial
            made.link(box, Alias(ops.bit_or(before.same, same), whole))
