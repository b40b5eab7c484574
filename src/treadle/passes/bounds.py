"""Taking the bounds checks out of a loop over single elements.

A comparison of sizes that are affine in the loop's index holds on every trip if it holds on the
first and the last. If all such do, and no such index counts from the end, a copy of the loop runs
without them. If not, the loop runs as it was written, and fails where it should.

A `while` has no last trip to test. It runs without checks for as many trips as they, and the
comparisons in its own condition, are sure to hold, and then goes on as it was written.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.graph import ops, sizes
from treadle.graph.analysis import index_behind, is_scalar
from treadle.graph.dtypes import BOOL, INT64
from treadle.graph.ir import Block, Node, Primitive, Value, values_in
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.graph.slicing import is_affine

_MOST_NODES = 600
_MOST_TRIPS, _LONGEST_STEP = 2**40, 2**22  # Within these, no index wraps around on the way.
_ROOM: dict[Primitive, int] = {ops.add_fits: 2**61, ops.sub_fits: 2**61, ops.mul_fits: 2**31}

Comparison = tuple[ops.Elementwise, Size, Size]


class _Assumptions:
    """What a loop's copy takes for granted, and the values that this decides."""

    def __init__(self, loop: Node) -> None:
        body = loop.blocks[0]
        self.index = body.inputs[0]
        self.local = {*body.inputs[1:], *(x for node in body.walk() for x in node.outputs)}
        self.counters = _counters(loop, self.local)
        self.known = dict(self.counters)  # Local integers, in terms of the index.
        self.goes_on = _conjuncts(body.results[0]) if _is_while(loop) else []
        self.ends = () if self.goes_on else (0, sizes.unclamped(loop.params["count"]) - 1)
        self.positional: set[Value] = set()  # Conditions on nothing but the index.
        self.comparisons: dict[Comparison, None] = {}
        self.flags: dict[Value, None] = {}  # Conditions that are the same on every trip.
        self.decided: dict[Node, Value | None] = {}  # By a value, or None for a check.
        self._visit(body)

    def is_counted(self) -> bool:
        """Whether the comparisons are all that could end this `while`."""
        return bool(self.goes_on) and all(x.node in self.decided for x in self.goes_on)

    def _size(self, value: Value) -> Size | None:
        if value.dtype != INT64 or value.shape:
            return None
        size = sizes.substitute(ops.as_size(value), self.known)
        return size if is_affine([size], self.index, self.local) else None

    def _parts(self, condition: Value) -> list[Comparison | Value] | None:
        """What must all hold for a condition to, if the first and last trips settle each."""
        node = condition.node
        if both := _both(condition):
            left, right = map(self._parts, both)
            if left is not None and right is not None:
                return left + right
        if node is not None and node.op in _ROOM and condition in self.local:
            return self._small(node)
        if node is not None and node.op in (ops.lt, ops.le) and condition in self.local:
            a, b = map(self._size, node.inputs)
            return (
                None
                if a is None or b is None
                else [(ops.lt if node.op is ops.lt else ops.le, a, b)]
            )
        return None if condition in self.local else [condition]

    def _small(self, test: Node) -> list[Comparison | Value] | None:
        """Limits on two operands, within which arithmetic on them cannot overflow."""
        parts: list[Comparison | Value] = []
        for x, other in (test.inputs, test.inputs[::-1]):
            if (size := self._size(x)) is None:
                return None
            factor = ops.uniform(other) if test.op is ops.mul_fits else None
            room = _ROOM[ops.add_fits] // abs(factor) if factor else _ROOM[test.op]
            if x.data is None or abs(int(x.data)) > _ROOM[ops.add_fits]:
                parts += [(ops.le, -room, size), (ops.le, size, room)]
        return parts

    def _visit(self, block: Block) -> None:
        for node in block.nodes:
            if node.op in (ops.CHECK, ops.REQUIRE):
                self._assume(node)
            elif node.op is ops.COND and node.inputs[0] not in self.positional:
                for branch in node.blocks:
                    self._visit(branch)
            elif node.op is ops.COND:
                if self._assume_guard(node):
                    self._visit(node.blocks[1])
            elif node.op.elementwise and node.output in self.goes_on and self._assume_true(node):
                continue
            elif node.op.elementwise and not node.output.shape:
                operands = [self._size(x) for x in node.inputs]
                pairs = zip(node.inputs, operands)
                if all(n is not None or x in self.positional for x, n in pairs):
                    self.positional.add(node.output)
                a, b, *_ = *operands, None, None
                if node.op in (ops.add, ops.sub) and a is not None and b is not None:
                    self.known[node.output] = a + b if node.op is ops.add else a - b

    def _assume(self, check: Node) -> None:
        found = index_behind(check.inputs[0])
        size = self._size(found.given) if found and found.position in self.local else None
        if found is not None and found.position.node is not None and size is not None:
            self.known[found.position], self.decided[found.position.node] = size, found.given
            self.comparisons[ops.le, 0, size] = None
        if (parts := self._parts(check.inputs[0])) is not None:
            self.known[check.output], self.decided[check] = 0, None
            self._rely_on(parts)

    def _assume_guard(self, branch: Node) -> bool:
        """A test of the index is likely there to keep an access in bounds, and to pass in most runs
        of the loop, as `if n - k >= 0` does. Not so `if k > 0`, which fails in every run."""
        test, effects = (
            branch.inputs[0].node,
            [any(n.effect for n in b.nodes) for b in branch.blocks],
        )
        parts = self._parts(branch.inputs[0]) if self.ends and effects == [False, True] else None
        for op, low, high in (x for x in parts or () if not isinstance(x, Value)):
            gaps = (sizes.substitute(high - low, {self.index: trip}) for trip in self.ends)
            if any(sizes.at_least(-(op is ops.le), gap) for gap in gaps):
                return False
        return parts is not None and test is not None and self._assume_true(test)

    def _assume_true(self, test: Node) -> bool:
        if (parts := self._parts(test.output)) is not None:
            self.decided[test] = ops.constant(True)
            self._rely_on(parts)
        return parts is not None

    def _rely_on(self, parts: list[Comparison | Value]) -> None:
        self.flags.update((x, None) for x in parts if isinstance(x, Value))
        self.comparisons.update((x, None) for x in parts if not isinstance(x, Value))

    def lasting(self, outer: Rewriter) -> Size:
        """For how many trips the comparisons last, if they hold at first, which `hold` tests."""
        rooms: dict[Size, Size] = {}  # By how much of it each trip uses.
        for op, low, high in self.comparisons:
            rate, room = map(outer.size, sizes.split(high - low - (op is ops.lt), self.index))
            rooms[-rate] = sizes.minimum(rooms.get(-rate, room), room)
        trips = ops.size_value(_MOST_TRIPS)
        for rate, room in rooms.items():
            if not sizes.at_least(0, rate):
                shrinks = ops.lt(0, ops.size_value(rate))
                most = ops.minimum(trips, ops.size_value(room // rate + 1))
                trips = ops.select(shrinks, most, trips)
        return ops.as_size(trips)

    def hold(self, outer: Rewriter, count: Size) -> Value:
        tests = [(ops.lt, 0, count), (ops.le, count, _MOST_TRIPS)]
        counting = [(ops.le, size, size) for size in self.counters.values()]  # For their steps.
        for op, *sides in [*self.comparisons, *counting]:
            (a, first), (b, second) = (
                map(outer.size, sizes.split(side, self.index)) for side in sides
            )
            tests += [(op, a * trip + first, b * trip + second) for trip in (0, count - 1)]
            tests += [(ops.le, n, _LONGEST_STEP) for n in (a, -a, b, -b)]
        holds = ops.constant(True)
        for op, low, high in dict.fromkeys(tests):
            holds = ops.bit_and(holds, op(ops.size_value(low), ops.size_value(high)))
        for flag in self.flags:
            holds = ops.bit_and(holds, outer(flag))
        return holds


def _is_while(loop: Node) -> bool:
    return bool(loop.params["exits"]) and loop.params["count"] == ops.FOREVER


def _both(condition: Value) -> Sequence[Value]:
    """The operands of `a & b`, or of an `a and b` that needs no branch."""
    if choice := condition.made_by(ops.select):
        first, second, otherwise = choice.inputs
        return (first, second) if otherwise is first or ops.uniform(otherwise) is False else ()
    return both.inputs if (both := condition.made_by(ops.bit_and)) else ()


def _conjuncts(condition: Value) -> list[Value]:
    """What must all be true for a condition to be."""
    if both := _both(condition):
        return [part for x in both for part in _conjuncts(x)]
    if (branch := condition.made_by(ops.COND)) and branch.inputs[0].dtype == BOOL:
        otherwise, then = (b.results[branch.outputs.index(condition)] for b in branch.blocks)
        if otherwise is branch.inputs[0] or ops.uniform(otherwise) is False:
            return _conjuncts(branch.inputs[0]) + _conjuncts(then)
    return [condition]


def _counters(loop: Node, local: set[Value]) -> dict[Value, Size]:
    """The carries that move by the same step on every trip, in terms of the index."""
    index, *carries = loop.blocks[0].inputs
    found = {}
    for first, carry, result in zip(loop.inputs, carries, loop.blocks[0].results):
        if carry.dtype == INT64 and not carry.shape and not loop.params["reverse"]:
            step = ops.as_size(result) - carry.expr
            if (node := result.node) and node.op in (ops.add, ops.sub) and node.inputs[0] is carry:
                step = ops.as_size(node.inputs[1]) * (1 if node.op is ops.add else -1)
            if {index, *local}.isdisjoint(values_in([step])):
                found[carry] = ops.as_size(first) + step * index.expr
    return found


def _assumptions(node: Node) -> _Assumptions | None:
    if node.op is not ops.LOOP or sizes.at_least(3, count := node.params["count"]):
        return None
    inner = list(node.blocks[0].walk())
    splits = _is_while(node) and not ops.loop_outputs(node)[1]
    if (sizes.at_least(count, _MOST_TRIPS) and not splits) or len(inner) > _MOST_NODES:
        return None
    if not all(map(is_scalar, inner)) or ops.varying_sizes(node.blocks[0]):
        return None
    found = _Assumptions(node)
    gains = found.is_counted() or any(x.output.dtype == INT64 for x in found.decided)
    return found if gains else None


class _Unchecker(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.decided: dict[Node, Value | None] = {}

    def node(self, node: Node) -> Sequence[Value]:
        if node in self.decided:
            operand = self.decided[node]
            return [ops.size_value(0) if operand is None else self(operand)]
        if (found := _assumptions(node)) is None:
            return super().node(node)
        if _is_while(node):
            return self._in_two_parts(node, found)
        count = self.size(node.params["count"])
        copies = [lambda: Rewriter.node(self, node), lambda: self._unchecked(node, found, count)]
        return ops.cond(found.hold(self, count), copies)

    def _unchecked(self, node: Node, found: _Assumptions, count: Size) -> list[Value]:
        body, init = node.blocks[0], [self(x) for x in node.inputs]

        def counted(state: list[Value], trips: Size) -> list[Value]:
            """The counters as formulas, which later passes can see through."""
            for k, carry in enumerate(body.inputs[1:]):
                if carry in found.counters:
                    step, first = map(self.size, sizes.split(found.counters[carry], found.index))
                    state[k] = ops.size_value(first + step * trips)
            return state

        def trip(index: Size, state: list[Value]) -> list[Value]:
            return self.inline(body, [ops.size_value(index), *counted(list(state), index)])

        options = {name: node.params[name] for name in ("reverse", "exits", "hints")}
        self.decided = found.decided
        if found.is_counted():
            outputs = ops.loop(count, init, trip, hints=node.params["hints"])
            outputs = [ops.constant(True), *outputs[1:], ops.size_value(count)]
        else:
            outputs = ops.loop(count, init, trip, **options)
        self.decided = {}
        return counted(list(outputs), ops.as_size(outputs[-1]) if node.params["exits"] else count)

    def _in_two_parts(self, node: Node, found: _Assumptions) -> list[Value]:
        init, count = [self(x) for x in node.inputs], found.lasting(self)
        *state, done = ops.cond(
            ops.bit_and(init[0], found.hold(self, count)),
            [lambda: [*init, ops.size_value(0)], lambda: self._unchecked(node, found, count)],
        )

        def trip(index: Size, state: list[Value]) -> list[Value]:
            return self.inline(node.blocks[0], [ops.size_value(index + ops.as_size(done)), *state])

        *state, more = ops.loop(ops.FOREVER, state, trip, exits=True, hints=node.params["hints"])
        return [*state, ops.size_value(ops.as_size(done) + ops.as_size(more))]


def hoist_checks(graph: Block) -> Block:
    return _Unchecker().graph(graph) if any(map(_assumptions, graph.walk())) else graph
