"""Taking the bounds checks out of loops over single elements.

What the checks need is tested once, before the outermost loop that it can be (see `ranges.py`). If
it holds, and no such index counts from the end, a copy of the loop runs without them. If not, the
loop runs as it was written, and fails where it should.

The first trips of a filter, which test whether its taps exist yet, run as they were written, and
the copy does the rest. A `while` has no last trip to test. Its copy runs for as many trips as the
checks, and the comparisons in its own condition, are sure to hold, and then it goes on as written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from treadle.graph import ops, sizes
from treadle.graph.analysis import is_scalar
from treadle.graph.build import building, open_blocks
from treadle.graph.dtypes import INT64
from treadle.graph.ir import Block, Node, Value, values_in
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.passes.ranges import Comparison, Ranges, conjuncts, counters, ends, none_negative

_MOST_NODES = 600
_MOST_TRIPS = 2**40
_FIRST_TRIPS = 16  # A test that changes its answer by then is about the start of the loop.

Wanted = Callable[[Node], bool]


def _is_while(loop: Node) -> bool:
    return bool(loop.params["exits"]) and loop.params["count"] == ops.FOREVER


class _Assumptions(Ranges):
    """What a loop's copy takes for granted, and the values that this decides."""

    index: Value

    def __init__(self, loop: Node) -> None:
        body = loop.blocks[0]
        super().__init__(body, body.inputs[0])
        self.local.update(body.inputs[1:])
        self.count = sizes.unclamped(loop.params["count"])
        self.note_counters(loop)
        self.is_nest = any(node.op is ops.LOOP for node in body.walk())
        self.goes_on = conjuncts(body.results[0]) if _is_while(loop) else []
        is_stacking = bool(ops.loop_outputs(loop)[1])
        self.may_start_late = not (self.goes_on or is_stacking or loop.params["reverse"])
        self.starts_late = False
        self.positional: set[Value] = set()  # Conditions on nothing but the indices.
        self.inside: set[Node] = set()  # Accesses under a branch that would be safe without it.
        self.open_branches = 0
        self.walks_inner = False  # Whether a check on the index of an innermost loop is decided.
        self.visit(body)

    def is_counted(self) -> bool:
        """Whether the comparisons are all that could end this `while`."""
        return bool(self.goes_on) and all(x.node in self.decided for x in self.goes_on)

    def _loop(self, loop: Node) -> None:
        outer, self.open_branches, before = self.open_branches, 0, len(self.decided)
        super()._loop(loop)
        self.open_branches, body = outer, loop.blocks[0]
        if all(map(is_scalar, body.walk())):
            checks = [node for node, value in [*self.decided.items()][before:] if value is None]
            indices = (ops.as_size(x) for node in checks for x in node.inputs[1:2] if _is_size(x))
            used = values_in(sizes.substitute(n, self.known) for n in indices)
            self.walks_inner |= body.inputs[0] in used

    def branch(self, node: Node) -> None:
        if node.inputs[0] not in self.positional:
            self.open_branches += 1
            super().branch(node)
            self.open_branches -= 1
        elif (side := self._assume_guard(node)) is not None:
            self.visit(node.blocks[side])

    def other(self, node: Node) -> None:
        super().other(node)
        if node.op in (ops.VIEW, ops.UPDATE):
            if self.open_branches and self._is_inside(node):
                self.inside.add(node)
        elif node.op.elementwise and not node.output.shape:
            if node.output in self.goes_on and self._assume(node, True, self.parts(node.output)):
                return
            if all(x in self.positional or self.size(x) is not None for x in node.inputs):
                self.positional.add(node.output)

    def _is_inside(self, access: Node) -> bool:
        parts: list[Comparison] = []
        for start, length in zip(access.params["window"].starts, access.inputs[0].shape):
            place, limit = self.affine(start), self.affine(length)
            if place is None or limit is None:
                return False
            parts += [(0, place), (place + 1, limit)]
        return self.rely_on(parts)

    def _assume(self, test: Node, truth: bool, parts: Sequence[Comparison | Value] | None) -> bool:
        if relies := self.rely_on(parts):
            self.decided[test] = ops.constant(truth)
        return relies

    def _assume_guard(self, branch: Node) -> int | None:
        """The arm to take for granted. A test of the index is likely there to keep an access in
        bounds, and to pass on all but the first trips, as `if t >= lag` does; or in most runs of
        the loop, as `if n - k >= 0` does. Not so `if k + 1 < len(x)`, which fails in every run."""
        test, flipped = branch.inputs[0].node, False
        if test is not None and test.op is ops.invert:
            test, flipped = test.inputs[0].node, True
        if test is None or self.goes_on:
            return None
        if (known := self.decided.get(test)) is not None:
            return bool(ops.uniform(known)) ^ flipped
        checks = [any(n.effect for n in arm.nodes) for arm in branch.blocks]
        if self.may_start_late and (found := self._in_the_end(test)) is not None:
            truth, (low, high) = found
            moving = {self.index, *self.counts}
            lag = [x for x in values_in([high - low]) if x not in moving]
            offset = sizes.fold(high - low, lambda symbol: 0)
            is_early = abs(offset) <= _FIRST_TRIPS and set(lag).isdisjoint(values_in([self.count]))
            gains = is_early and (checks[truth ^ flipped] or not lag)
            if gains and self._assume(test, truth, [(low, high)]):
                self.starts_late = True
                return truth ^ flipped
        if checks != [False, True] or flipped or self.is_nest:
            return None
        parts = self.parts(test.output)
        for low, high in (x for x in parts or () if not isinstance(x, Value)):
            gaps = (sizes.substitute(high - low, {self.index: k}) for k in (0, self.count - 1))
            if any(sizes.at_least(-1, gap) for gap in gaps):
                return None
        return 1 if self._assume(test, True, parts) else None

    def _in_the_end(self, test: Node) -> tuple[bool, Comparison] | None:
        """What a comparison comes to as the index grows, and from when on."""
        if test.op not in (ops.lt, ops.le, ops.eq, ops.ne):
            return None
        a, b = map(self.size, test.inputs)
        slope = 0 if a is None or b is None else sizes.split(b - a, self.index)[0]
        if a is None or b is None or not isinstance(slope, int) or not slope:
            return None
        if test.op in (ops.eq, ops.ne):
            is_first = isinstance(sizes.split(b - a, self.index)[1], int)
            later = (a + 1, b) if slope > 0 else (b + 1, a)
            return (test.op is ops.ne, later) if is_first else None
        strict = test.op is ops.lt
        return (True, (a + strict, b)) if slope > 0 else (False, (b + 1 - strict, a))

    def _lines(self, outer: Rewriter) -> list[tuple[Size, Size, tuple[Size, ...]]]:
        """Each gap's slope and first value, and its inner counts, in the new graph."""
        found = ((sizes.split(gap.size, self.index), gap.counts) for gap in self.gaps)
        return [(outer.size(a), outer.size(b), outer.shape(counts)) for (a, b), counts in found]

    def _most_trips(self) -> int:
        return min(self.limits.get(self.index, _MOST_TRIPS), _MOST_TRIPS)

    def lasting(self, outer: Rewriter) -> Size:
        """For how many trips the gaps last, if they hold at first, which `hold` tests."""
        rooms: dict[Size, Size] = {}  # By how much of it each trip uses.
        for rate, room, _ in self._lines(outer):
            rooms[-rate] = sizes.minimum(rooms.get(-rate, room), room)
        trips = ops.size_value(self._most_trips())
        for rate, room in rooms.items():
            if not sizes.at_least(0, rate):
                shrinks = ops.lt(0, ops.size_value(rate))
                most = ops.minimum(trips, ops.size_value(room // rate + 1))
                trips = ops.select(shrinks, most, trips)
        return ops.as_size(trips)

    def first_trip(self, outer: Rewriter) -> Size:
        """From which on the gaps that grow hold."""
        first = ops.size_value(0)
        for rate, room, _ in self._lines(outer):
            if isinstance(rate, int) and rate > 0 and not sizes.at_least(room, 0):
                first = ops.maximum(first, ops.size_value(sizes.ceildiv(-room, rate)))
        return ops.as_size(first)

    def hold(self, outer: Rewriter, count: Size, first: Size = 0) -> Value:
        """Whether there are trips from `first` up to `count`, and all is as assumed on them."""
        groups: dict[tuple[Size, ...], list[Size]] = {(): [*map(outer.size, self.magnitudes())]}
        groups[()] += [count - first - 1, self._most_trips() - count]
        for rate, room, counts in self._lines(outer):
            groups.setdefault(counts, []).extend(room + rate * k for k in ends(rate, count, first))
        holds = reduce(ops.bit_and, map(outer, self.flags), ops.constant(True))
        for counts, group in groups.items():
            idle = (ops.le(ops.size_value(inner), 0) for inner in counts)
            holds = ops.bit_and(holds, reduce(ops.bit_or, idle, none_negative(group)))
        return holds


def _is_size(value: Value) -> bool:
    return value.dtype == INT64 and not value.shape


def _assumptions(node: Node, wanted: Wanted | None = None) -> _Assumptions | None:
    if node.op is not ops.LOOP or sizes.at_least(3, count := node.params["count"]):
        return None
    inner = list(node.blocks[0].walk())
    splits = _is_while(node) and not ops.loop_outputs(node)[1]
    if (sizes.at_least(count, _MOST_TRIPS) and not splits) or len(inner) > _MOST_NODES:
        return None
    loops = [x for x in inner if x.op is ops.LOOP]
    has_arrays = not all(x.op is ops.LOOP or is_scalar(x) for x in inner)
    if has_arrays and not (node.effect and wanted and wanted(node)):
        return None
    if any(ops.varying_sizes(x.blocks[0]) for x in (node, *loops)):
        return None
    found = _Assumptions(node)
    if has_arrays:
        left = (x for x in inner if x.op is ops.COND or (x.effect and not x.blocks))
        return found if all(x in found.decided for x in left) else None
    if loops:
        return found if found.walks_inner else None
    gains = found.is_counted() or any(x.output.dtype == INT64 for x in found.decided)
    return found if gains else None


class _Copier(Rewriter):
    """Follows the accesses that are `inside` their arrays whatever branch is taken."""

    def __init__(self, inside: set[Node], replaced: dict[Value, Value] | None = None) -> None:
        super().__init__(replaced)
        self.inside = inside

    def is_inside(self, node: Node) -> bool:
        return node in self.inside

    def node(self, node: Node) -> Sequence[Value]:
        made = open_blocks()[-1].nodes
        before, outputs = len(made), super().node(node)
        if self.is_inside(node):
            self.inside.update(x for x in made[before:] if x.op is node.op)
        return outputs


class _AsWritten(_Copier):
    """Writes the loops that seldom run, and are not worth unrolling."""

    def params(self, node: Node) -> dict[str, Any]:
        return super().params(node) | ({"hints": ops.SELDOM} if node.op is ops.LOOP else {})


class _Unchecked(_Copier):
    """Writes the copy of a loop that takes its assumptions for granted."""

    def __init__(self, outer: _Copier, found: _Assumptions) -> None:
        super().__init__(outer.inside, outer.replaced)
        self.found = found

    def is_inside(self, node: Node) -> bool:
        return node in self.found.inside or node in self.inside

    def node(self, node: Node) -> Sequence[Value]:
        if node in self.found.decided:
            operand = self.found.decided[node]
            return [ops.size_value(0) if operand is None else self(operand)]
        if node.op is ops.LOOP and any(x in self.found.known for x in node.blocks[0].inputs):
            return self.trips(node, list(map(self, node.inputs)), self.size(node.params["count"]))
        return super().node(node)

    def trips(
        self, loop: Node, init: list[Value], count: Size, first: Size = 0, counted: bool = False
    ) -> list[Value]:
        """`count` trips from `first` on. If they are `counted`, none is the last of a `while`."""
        body = loop.blocks[0]
        formulas = {x: n for x, n in counters(loop).items() if x in self.found.known}

        def at(trip: Size, state: Sequence[Value]) -> list[Value]:
            """The counters as formulas, which later passes can see through."""
            state = list(state)
            for carry, size in formulas.items():
                step, start = map(self.size, sizes.split(size, body.inputs[0]))
                state[body.inputs.index(carry) - 1] = ops.size_value(start + step * trip)
            return state

        def step(index: Size, state: list[Value]) -> list[Value]:
            return self.inline(body, [ops.size_value(first + index), *at(first + index, state)])

        options = {name: loop.params[name] for name in ("reverse", "hints")}
        outputs = ops.loop(count, init, step, exits=loop.params["exits"] and not counted, **options)
        if counted:
            outputs = [ops.constant(True), *outputs[1:], ops.size_value(count)]
        done = ops.as_size(outputs[-1]) if loop.params["exits"] else count
        moved = at(first + done, outputs)
        # Trips before `first` may have ended the loop, and then the counters stay where they were.
        return outputs if first != 0 and loop.params["exits"] else moved


class _Unchecker(_Copier):
    def __init__(
        self, inside: set[Node], done: Sequence[Node] = (), wanted: Wanted | None = None
    ) -> None:
        super().__init__(inside)
        self.done, self.wanted = done, wanted

    def node(self, node: Node) -> Sequence[Value]:
        if node in self.done or (found := _assumptions(node, self.wanted)) is None:
            return super().node(node)
        init = [self(x) for x in node.inputs]
        if _is_while(node):
            return self._unchecked_first(node, found, init)
        count = self.size(node.params["count"])
        if found.starts_late:
            return self._unchecked_last(node, found, init, count)
        copies = [
            lambda: _AsWritten(self.inside, self.replaced).node(node),
            lambda: self._unchecked(node, found, init, count),
        ]
        return ops.cond(found.hold(self, count), copies)

    def _unchecked(
        self, node: Node, found: _Assumptions, init: list[Value], count: Size, first: Size = 0
    ) -> list[Value]:
        copy, is_counted = _Unchecked(self, found), found.is_counted()
        inner = [x for x in node.blocks[0].walk() if x.op is ops.LOOP]
        checks = (x for loop in inner for x in loop.blocks[0].walk() if x.effect and not x.blocks)
        if all(x in found.decided for x in checks):
            return copy.trips(node, init, count, first, is_counted)
        with building() as block:  # Its inner loops may yet decide more, each time they start.
            block.results = copy.trips(node, init, count, first, is_counted)
        return _Unchecker(self.inside, block.nodes).inline(block)

    def _as_written(self, node: Node, state: list[Value], count: Size, first: Size) -> list[Value]:
        copy = _AsWritten(self.inside, self.replaced)

        def step(index: Size, state: list[Value]) -> list[Value]:
            return copy.inline(node.blocks[0], [ops.size_value(first + index), *state])

        return ops.loop(count, state, step, exits=node.params["exits"], hints=ops.SELDOM)

    def _unchecked_first(self, node: Node, found: _Assumptions, init: list[Value]) -> list[Value]:
        count = found.lasting(self)
        *state, done = ops.cond(
            ops.bit_and(init[0], found.hold(self, count)),
            [lambda: [*init, ops.size_value(0)], lambda: self._unchecked(node, found, init, count)],
        )
        *state, more = self._as_written(node, state, ops.FOREVER, ops.as_size(done))
        return [*state, ops.size_value(ops.as_size(done) + ops.as_size(more))]

    def _unchecked_last(
        self, node: Node, found: _Assumptions, init: list[Value], count: Size
    ) -> list[Value]:
        first = found.first_trip(self)
        holds = found.hold(self, count, first)
        start = ops.select(holds, ops.size_value(first), ops.size_value(count))
        before = self._as_written(node, init, sizes.positive(ops.as_size(start)), 0)
        state, left = before[: len(init)], sizes.positive(count - first)
        after = ops.cond(
            holds,
            [
                lambda: state + [ops.size_value(0)] * node.params["exits"],
                lambda: self._unchecked(node, found, state, left, first),
            ],
        )
        if node.params["exits"]:
            after[-1] = ops.size_value(ops.as_size(before[-1]) + ops.as_size(after[-1]))
        return after


def hoist_checks(
    graph: Block, inside: set[Node] | None = None, wanted: Wanted | None = None
) -> Block:
    """`inside` gets the accesses that stay in their arrays whether or not their branch is taken.

    A loop over arrays spends little on checks, so it is copied only if `wanted` without them.
    """
    if not any(_assumptions(node, wanted) for node in graph.walk()):
        return graph
    return _Unchecker(set() if inside is None else inside, wanted=wanted).graph(graph)
