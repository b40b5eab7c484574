"""Keeping a loaded graph inside its arrays, whoever wrote the file.

Views and gathers never check, because tracing has seen to it that they need not. A file's word is
not taken for that. Each access is proved to be in range, from bounds that are worked out afresh and
from the checks that it waits for. If it cannot be, it gets a check of its own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle.errors import FormatError
from treadle.graph import ops, sizes
from treadle.graph.build import building, emit, open_blocks
from treadle.graph.dtypes import BOOL, INT64
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.rewrite import Rewriter, prune
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window
from treadle.saving.graphs import expect
from treadle.saving.limits import Limits
from treadle.saving.operands import TRUSTED, alike, check_operands
from treadle.tracing.trace import Guard
from treadle.transforms.editing import expansion

_MOST_ELEMENTS = 2**56
_OUTSIDE = ops.Failure(FormatError, "the saved function reaches outside an array")
_NEGATIVE = ops.Failure(FormatError, "the saved function makes an array of negative size")


class Fact(NamedTuple):
    """`low + gap <= high`, where `low` and `high` are what the machine compared."""

    low: Size
    high: Size
    gap: int = 0


def confined(graph: Block, axes: int, guards: Sequence[Guard]) -> Block:
    """A safe copy of a verified graph, with the same inputs, of which the first are `axes`."""
    for k, x in enumerate(graph.inputs):
        x.low, x.high = 0 if k < axes else None, None
    with building(graph.inputs, alone=True) as copy:
        copy.results = _Confiner(copy, axes, guards).inline(graph, graph.inputs)
    return prune(copy)


class _Confiner(Rewriter):
    def __init__(self, graph: Block, axes: int, guards: Sequence[Guard]) -> None:
        super().__init__()
        self.limits = Limits(graph.inputs[:axes])
        self.guarded = [
            Fact(int(guard.relation == "!="), guard.size)
            for guard in guards
            if guard.relation != "!=" or sizes.at_least(guard.size, 0)
        ]
        self.guarded += [Fact(guard.size, 0) for guard in guards if guard.relation == "=="]
        # The sizes that are known to be lengths, each with the zero that waits for its check.
        self.lengths: dict[tuple[Block, Size], Size] = {
            (graph, n): 0 for x in graph.inputs for n in x.shape
        }
        self.checks = 0

    def fresh(self, inputs: Sequence[Value]) -> list[Value]:
        for x in inputs:
            x.low = x.high = None
        return super().fresh(inputs)

    def node(self, node: Node) -> Sequence[Value]:
        check_operands(node)
        outputs = self._copy(node)
        for x in outputs:
            fixed = math.prod(n for n in x.shape if isinstance(n, int) and n)
            expect(abs(fixed) <= _MOST_ELEMENTS, "an array's size")
        return outputs

    def _copy(self, node: Node) -> Sequence[Value]:
        op, inputs = node.op, [self(x) for x in node.inputs]
        if op is ops.LOOP:
            return self._loop(node, inputs)
        if node.blocks:
            return super().node(node)
        params = self.params(node)
        if op is ops.VIEW:
            return [self._view(inputs[0], params["window"])]
        if op is ops.EMPTY:  # Its memory could hold what another call left there.
            fill = ops.constant(0, params["dtype"])
            return [self._view(fill, Window.arrange(0, [None] * node.output.rank, params["shape"]))]
        if op is ops.IOTA:
            zero = self._length(length := params["length"])
            return [_after(ops.iota([length]), zero)]
        if op is ops.RESHAPE:
            inputs[0] = _after(inputs[0], sizes.total(map(self._length, params["shape"])))
        elif op is ops.CONCAT:
            self.limits.fit(ops.offsets(inputs, params["axis"])[-1])
        elif op is ops.UPDATE:
            params["window"] = self._inside(params["window"], inputs[0].shape)
        elif op in (ops.GATHER, ops.SCATTER):
            shape = inputs[0].shape
            inputs[-len(shape) :] = map(self._positions, inputs[-len(shape) :], shape)
        elif op.name == "eigh_within":
            chosen = Window((params["count"],), (params["start"],), ((1,),))
            zero = self._length(params["count"]) + self._axis_inside(chosen, 0, inputs[0].shape[-1])
            inputs[0] = _after(inputs[0], zero)
        elif op.expand is not None and op.name not in TRUSTED:
            with building() as parts:
                parts.results = expansion(node, inputs, params)
            checks = self.checks
            with building():
                made = self.inline(parts)
            inferred = op.infer(*inputs, **params)
            outputs = inferred if isinstance(inferred, list) else [inferred]
            expect(alike(made, outputs), f"a node of {op.name}")
            if self.checks > checks:
                return self.inline(parts)
        return emit(op, *inputs, **params)

    def _loop(self, node: Node, init: list[Value]) -> list[Value]:
        body, count = node.blocks[0], self.size(node.params["count"])
        self.limits.fit(count)
        trips = count if self._proves(count) else sizes.positive(count)
        index, varying = ops.loop_index(trips), ops.varying_sizes(body)
        self.limits.counts[index] = trips
        self.replaced[body.inputs[0]] = index
        for k, carry in enumerate(body.inputs[1:]):
            carry.low, carry.high = 0 if k in varying else None, None
        carries = Rewriter.fresh(self, body.inputs[1:])

        def keep_lengths(state: list[Value]) -> None:
            for k in varying:
                self._length(ops.as_size(state[k]))

        keep_lengths(init)
        with building([index, *carries]) as copy:
            copy.results = self.inline(body, copy.inputs)
            keep_lengths(copy.results)
        outputs = emit(ops.LOOP, *init, **node.params | {"count": trips, "body": copy})
        if trips != count and not node.params["exits"]:
            for k, y in enumerate(outputs[len(init) :], len(init)):
                outputs[k] = self._view(y, Window.whole((count, *y.shape[1:])))
        return outputs

    def _length(self, size: Size) -> Size:
        """A zero that exists once `size` is known not to be negative."""
        blocks = open_blocks()
        for block in blocks:
            if (block, size) in self.lengths:
                return self.lengths[block, size]
        self.limits.fit(size)
        zero: Size = 0
        if not self._proves(size):
            self.checks += 1
            zero = ops.check(ops.le(0, ops.size_value(size)), _NEGATIVE)
        return self.lengths.setdefault((blocks[-1], size), zero)

    def _view(self, x: Value, window: Window) -> Value:
        zero = sizes.total(map(self._length, window.shape))
        return _after(ops.view(x, self._inside(window, x.shape)), zero)

    def _inside(self, window: Window, shape: Shape) -> Window:
        """The window, made to wait for any check that it needs to stay in an array of `shape`."""
        zeros = [self._axis_inside(window, axis, n) for axis, n in enumerate(shape)]
        return replace(window, starts=tuple(a + b for a, b in zip(window.starts, zeros)))

    def _axis_inside(self, window: Window, axis: int, length: Size) -> Size:
        for size in window.sizes():
            self.limits.fit_parts(size)
        # An empty window may lie anywhere, but not for being repeated zero times: passes read the
        # element of a broadcast once, ahead of its repeats.
        walks = [(n, [d for d in step if d != 0]) for n, step in zip(window.shape, window.steps)]
        surely = [n for n, step in walks if any(isinstance(d, int) for d in step)]
        if 0 in surely:
            return 0
        low, high = replace(window, shape=tuple(map(sizes.unclamped, window.shape))).span(axis)
        facts = [*_facts(window.starts[axis]), *(Fact(1, sizes.unclamped(n)) for n in surely)]
        if self._proves(low, facts) and self._proves(length - 1 - high, facts):
            return 0
        holds = self._between(*window.span(axis), length)
        for n, step in walks:
            for d in step:
                moves = ops.ne(ops.size_value(d), 0)
                holds = ops.bit_or(holds, ops.bit_and(ops.eq(ops.size_value(n), 0), moves))
        return ops.require(holds, _OUTSIDE)

    def _between(self, low: Size, high: Size, length: Size) -> Value:
        self.checks += 1
        self.limits.fit(low)
        self.limits.fit(high)
        below = ops.lt(ops.size_value(high), ops.size_value(length))
        return ops.bit_and(ops.le(0, ops.size_value(low)), below)

    def _positions(self, index: Value, length: Size) -> Value:
        """An index array of a gather or scatter, made to wait for any check that it needs."""
        base, window = ops.unview(index)
        if self._are_positions(base, length):
            return index
        repeated = window.repeated_axes()
        distinct = functools.reduce(lambda x, axis: ops.pick(x, axis, 0), repeated[::-1], index)
        if not distinct.shape:
            zero = self._axis_inside(Window((), (ops.as_size(distinct),), ()), 0, length)
        elif base.made_by(ops.IOTA):
            zero = self._axis_inside(window, 0, length)
        else:
            zero = ops.require(self._between(*_extremes(distinct), length), _OUTSIDE)
        if zero == 0:
            return index
        kept = [axis for axis in range(index.rank) if axis not in repeated]
        return ops.broadcast(ops.add(distinct, ops.size_value(zero)), index.shape, kept)

    def _are_positions(self, index: Value, length: Size) -> bool:
        """Whether this is a sort's order, or what indexing makes of indices that it has checked."""
        node = index.node
        if node is None or not index.shape:
            return False
        if node.op.name == "argsort":
            return index.shape[-1] == length
        if node.op is not ops.add or (zero := _splat_size(node.inputs[1])) is None:
            return False
        if not (sizes.at_least(zero, 0) and sizes.at_least(0, zero)):
            return False
        given = _counted_from_end(node.inputs[0], length)
        low, high = _extremes(given or node.inputs[0])
        facts = list(_facts(zero))
        least = low + length if given else low
        return self._proves(least, facts) and self._proves(length - 1 - high, facts)

    def _proves(self, size: Size, facts: Sequence[Fact] = ()) -> bool:
        """Whether `size` is never negative, outright or by one of the facts or guards."""
        if sizes.at_least(size, 0):
            return True
        symbols = set(values_in([size]))
        for low, high, gap in dict.fromkeys([*facts, *self.guarded]):
            related = not symbols.isdisjoint(values_in([low, high]))
            if related and sizes.at_least(size, high - low - gap):
                self.limits.fit(low)
                self.limits.fit(high)
                return True
        return False


def _facts(size: Size) -> Iterator[Fact]:
    """What has been checked by the time that `size` exists."""
    checks = [x.node for x in values_in([size]) if x.made_by(ops.CHECK) or x.made_by(ops.REQUIRE)]
    conditions = [check.inputs[0].node for check in checks if check]
    for node in conditions:
        if node is not None and node.op is ops.bit_and:
            conditions += [x.node for x in node.inputs]
        elif node and node.op in (ops.le, ops.lt, ops.eq) and node.inputs[0].dtype == INT64:
            a, b = map(ops.as_size, node.inputs)
            yield Fact(a, b, int(node.op is ops.lt))
            if node.op is ops.eq:
                yield Fact(b, a)


def _extremes(index: Value) -> tuple[Size, Size]:
    return ops.as_size(ops.reduce(index, "minimum")), ops.as_size(ops.reduce(index, "maximum"))


def _splat_size(x: Value) -> Size | None:
    scalar = ops.splat(x)
    return None if scalar is None else ops.as_size(scalar)


def _counted_from_end(x: Value, length: Size) -> Value | None:
    """`i`, if `x` is `where(i < 0, i + length, i)`."""
    if (choice := x.made_by(ops.select)) is None:
        return None
    test, moved, given = choice.inputs[0].made_by(ops.lt), choice.inputs[1], choice.inputs[2]
    for node, other in ((test, 0), (moved.made_by(ops.add), length)):
        if node is None or node.inputs[0] is not given or _splat_size(node.inputs[1]) != other:
            return None
    return given


def _after(x: Value, zero: Size) -> Value:
    """`x`, in a form that no pass can compute ahead of the check that `zero` comes from."""
    if zero == 0:
        return x
    never = ops.cast(ops.size_value(zero), dtype=BOOL)
    return ops.select(never, ops.constant(ops.uniform(x) == 0, x.dtype), x)
